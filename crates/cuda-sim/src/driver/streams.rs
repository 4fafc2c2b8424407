//! Streams and events: the order in which work is done.

use super::call::thread_number;
use super::{Call, Handle, Step, TaskId, Work};
use crate::error::{Result, bail, ensure};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Legacy,
    PerThread(u64),
    Created,
}

pub(crate) struct Stream {
    pub context: usize,
    /// It takes turns with the legacy stream.
    pub blocking: bool,
    pub priority: i32,
    pub last: Option<TaskId>,
    /// The graph that it is captured into, and the nodes that the next one will follow.
    pub capture: Option<(Handle, Vec<Handle>)>,
    role: Role,
    queue: Option<usize>,
}

impl Stream {
    pub(crate) fn new(context: usize, blocking: bool, priority: i32) -> Stream {
        Stream {
            context,
            blocking,
            priority,
            last: None,
            capture: None,
            role: Role::Created,
            queue: None,
        }
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.role == Role::Legacy
    }
}

pub(crate) struct Event {
    pub context: usize,
    pub timed: bool,
    pub state: EventState,
}

#[derive(Clone)]
pub(crate) enum EventState {
    Unrecorded,
    Recorded(TaskId, Arc<OnceLock<Instant>>),
    Captured(Handle, Vec<Handle>),
}

impl Call {
    /// Resolves the handles that stand for a default stream, and checks the stream's context.
    pub(crate) fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let role = match (handle, self.per_thread) {
            (0, false) | (1, _) => Role::Legacy,
            (0, true) | (2, _) => Role::PerThread(thread_number()),
            _ => return self.usable(self.streams.get(handle)?.context).map(|_| handle),
        };
        let context = self.current()?.context;
        let found = self.streams.find(|stream| stream.context == context && stream.role == role);
        Ok(found.unwrap_or_else(|| {
            self.streams.insert(Stream { role, ..Stream::new(context, true, 0) })
        }))
    }

    /// Adds work to a resolved stream. Gives no task if the work was captured.
    pub(crate) fn enqueue(&mut self, stream: Handle, work: Work) -> Result<Option<TaskId>> {
        if self.streams.get(stream)?.capture.is_some() {
            return self.capture_step(stream, Step::Work(work)).map(|()| None);
        }
        self.enqueue_after(stream, work, Vec::new()).map(Some)
    }

    /// The tasks that the next one in a stream must follow.
    pub(crate) fn predecessors(&mut self, handle: Handle) -> Result<Vec<TaskId>> {
        self.forbid_legacy_during_capture(handle)?;
        let stream = self.streams.get(handle)?;
        let takes_turns = |other: &&Stream| {
            let both_block = other.context == stream.context && other.blocking && stream.blocking;
            both_block && (other.is_legacy() || stream.is_legacy())
        };
        let others = self.streams.values().filter(takes_turns);
        Ok(others.chain([stream]).filter_map(|stream| stream.last).collect())
    }

    pub(crate) fn enqueue_after(
        &mut self,
        handle: Handle,
        work: Work,
        mut after: Vec<TaskId>,
    ) -> Result<TaskId> {
        after.extend(self.predecessors(handle)?);
        let Stream { context, queue, .. } = *self.streams.get(handle)?;
        let queue = queue.or_else(|| {
            let users = |queue| {
                self.streams
                    .values()
                    .filter(move |s| s.context == context && s.queue == Some(queue))
            };
            (0..self.settings.hardware_queues).min_by_key(|&queue| users(queue).count())
        });
        let task = self.submit(context, work, after, queue);
        let stream = self.streams.get_mut(handle)?;
        (stream.last, stream.queue) = (Some(task), queue);
        Ok(task)
    }

    /// The task that an event was last recorded as, outside any capture.
    pub(crate) fn recorded_task(&mut self, event: Handle) -> Result<Option<TaskId>> {
        match self.events.get(event)?.state {
            EventState::Unrecorded => Ok(None),
            EventState::Recorded(task, _) => Ok(Some(task)),
            EventState::Captured(graph, _) => {
                self.captures.entry(graph).and_modify(|capture| capture.invalid = true);
                bail!(CAPTURED_EVENT, "the event was last recorded during capture");
            }
        }
    }

    pub(crate) fn record_event(&mut self, event: Handle, stream: Handle) -> Result {
        let Stream { context, ref capture, .. } = *self.streams.get(stream)?;
        let is_alike = self.events.get(event)?.context == context;
        ensure!(is_alike, INVALID_HANDLE, "the event and the stream belong to different contexts");
        self.events.get_mut(event)?.state = match capture.clone() {
            Some((graph, frontier)) => EventState::Captured(graph, frontier),
            None => {
                let time = Arc::default();
                let task = self.enqueue_after(stream, Work::Mark(Arc::clone(&time)), Vec::new())?;
                EventState::Recorded(task, time)
            }
        };
        Ok(())
    }

    pub(crate) fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result {
        let capture = self.streams.get(stream)?.capture.as_ref().map(|&(graph, _)| graph);
        match (self.events.get(event)?.state.clone(), capture) {
            (EventState::Unrecorded, _) => Ok(()),
            (EventState::Recorded(task, _), None) => {
                self.enqueue_after(stream, Work::Nothing, vec![task]).map(drop)
            }
            (EventState::Recorded(..), Some(graph)) => {
                self.captures.entry(graph).and_modify(|capture| capture.invalid = true);
                bail!(STREAM_CAPTURE_ISOLATION, "a capturing stream waits for uncaptured work");
            }
            (EventState::Captured(graph, frontier), _) => {
                self.join_capture(stream, graph, frontier)
            }
        }
    }
}
