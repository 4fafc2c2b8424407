//! Stream capture, and the graphs that come of it.

use super::call::thread_number;
use super::objects::new_handle;
use super::{Call, Callback, EventState, Handle, TaskId, Work};
use crate::error::{Code, Result, bail, ensure};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxHashMap;
use std::sync::{Arc, mpsc};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum CaptureMode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

pub(crate) struct Capture {
    pub origin: Handle,
    pub invalid: bool,
    mode: CaptureMode,
    thread: u64,
}

#[derive(Clone)]
pub(crate) enum Step {
    Work(Work),
    /// An event outside the graph, as it is at each launch.
    RecordEvent(Handle),
    WaitForEvent(Handle),
}

#[derive(Clone)]
pub(crate) struct Node {
    pub context: usize,
    pub step: Step,
    pub after: Vec<Handle>,
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    /// Each comes after those that it depends on.
    pub nodes: IndexMap<Handle, Node>,
    /// With the number of references held.
    pub objects: FxHashMap<Handle, (Arc<UserObject>, u32)>,
}

impl Graph {
    pub(crate) fn add(&mut self, node: Node) -> Result<Handle> {
        self.check_nodes(&node.after)?;
        let handle = new_handle();
        self.nodes.insert(handle, node);
        Ok(handle)
    }

    pub(crate) fn check_nodes(&self, nodes: &[Handle]) -> Result {
        let are_ours = nodes.iter().all(|node| self.nodes.contains_key(node));
        ensure!(are_ours, INVALID_VALUE, "a dependency is not a node of the graph");
        Ok(())
    }

    /// These nodes, and all that they depend on.
    fn ancestry(&self, nodes: &[Handle]) -> IndexSet<Handle> {
        let mut found: IndexSet<_> = nodes.iter().copied().collect();
        for (handle, node) in self.nodes.iter().rev() {
            if found.contains(handle) {
                found.extend(&node.after);
            }
        }
        found
    }
}

pub(crate) struct Executable {
    pub graph: Graph,
    /// Launches of one graph never overlap.
    pub last_launch: Option<TaskId>,
}

/// Its destructor runs as a host function when the last reference goes.
pub(crate) struct UserObject {
    pub destructor: Callback,
    pub callbacks: mpsc::Sender<(Callback, Option<TaskId>)>,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let _ = self.callbacks.send((self.destructor, None));
    }
}

impl Call {
    pub(crate) fn begin_capture(&mut self, origin: Handle, mode: CaptureMode) -> Result {
        let stream = self.streams.get(origin)?;
        ensure!(
            !stream.is_legacy(),
            STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot be captured"
        );
        ensure!(stream.capture.is_none(), ILLEGAL_STATE, "the stream is being captured already");
        let graph = self.graphs.insert(Graph::default());
        self.captures
            .insert(graph, Capture { origin, invalid: false, mode, thread: thread_number() });
        self.streams.get_mut(origin)?.capture = Some((graph, Vec::new()));
        Ok(())
    }

    pub(crate) fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some((graph, frontier)) = self.streams.get(stream)?.capture.clone() else {
            bail!(ILLEGAL_STATE, "the stream is not being captured");
        };
        let Capture { origin, invalid, mode, thread } = *self.capture(graph)?;
        ensure!(origin == stream, STREAM_CAPTURE_UNMATCHED, "another stream began the capture");
        let may_end = mode == CaptureMode::Relaxed || thread == thread_number();
        ensure!(may_end, STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
        self.captures.remove(&graph);
        let (joined, mut unjoined) = (self.graphs.get(graph)?.ancestry(&frontier), false);
        for stream in self.streams.values_mut() {
            if let Some((_, frontier)) = stream.capture.take_if(|(into, _)| *into == graph) {
                unjoined |= frontier.iter().any(|node| !joined.contains(node));
            }
        }
        if invalid || unjoined {
            self.graphs.remove(graph)?;
        }
        ensure!(!invalid, STREAM_CAPTURE_INVALIDATED, "an earlier error spoilt the capture");
        ensure!(
            !unjoined,
            STREAM_CAPTURE_UNJOINED,
            "a stream that joined the capture was not joined back"
        );
        Ok(graph)
    }

    pub(crate) fn capture(&mut self, graph: Handle) -> Result<&mut Capture> {
        let ended = || Code::CAPTURED_EVENT.because("the capture has ended");
        self.captures.get_mut(&graph).ok_or_else(ended)
    }

    pub(crate) fn capture_step(&mut self, stream: Handle, step: Step) -> Result {
        let context = self.streams.get(stream)?.context;
        let Some((graph, after)) = self.streams.get(stream)?.capture.clone() else {
            bail!(ILLEGAL_STATE, "the stream is not being captured");
        };
        if self.capture(graph)?.invalid {
            return Err(Code::STREAM_CAPTURE_INVALIDATED.quietly());
        }
        let node = self.graphs.get_mut(graph)?.add(Node { context, step, after })?;
        self.streams.get_mut(stream)?.capture = Some((graph, vec![node]));
        Ok(())
    }

    /// Makes a stream follow nodes of a graph that is being captured.
    pub(super) fn join_capture(
        &mut self,
        handle: Handle,
        graph: Handle,
        nodes: Vec<Handle>,
    ) -> Result {
        self.capture(graph)?;
        let stream = self.streams.get_mut(handle)?;
        let error = if stream.is_legacy() {
            Code::STREAM_CAPTURE_IMPLICIT.because("the legacy stream cannot join a capture")
        } else {
            let (into, frontier) = stream.capture.get_or_insert((graph, Vec::new()));
            if *into == graph {
                frontier.retain(|node| !nodes.contains(node));
                frontier.extend(nodes);
                return Ok(());
            }
            let into = *into;
            self.capture(into)?.invalid = true;
            Code::STREAM_CAPTURE_MERGE.because("the stream and the event are in different captures")
        };
        self.capture(graph)?.invalid = true;
        Err(error)
    }

    /// Spoils the captures of the streams that `test` picks. Says whether there were any.
    pub(crate) fn spoil_captures(&mut self, test: impl Fn(&super::Stream) -> bool) -> bool {
        let super::Driver { streams, captures, .. } = &mut **self;
        let graphs =
            streams.values().filter(|s| test(s)).filter_map(|s| Some(s.capture.as_ref()?.0));
        graphs.map(|graph| _ = captures.entry(graph).and_modify(|c| c.invalid = true)).count() > 0
    }

    pub(super) fn forbid_legacy_during_capture(&mut self, stream: Handle) -> Result {
        let stream = self.streams.get(stream)?;
        let context = stream.context;
        let clashes =
            stream.is_legacy() && self.spoil_captures(|s| s.context == context && s.blocking);
        ensure!(!clashes, STREAM_CAPTURE_IMPLICIT, "the legacy stream is used during capture");
        Ok(())
    }

    /// For lazy loading, which is legal during capture.
    pub(crate) fn relaxed<T>(&mut self, f: impl FnOnce(&mut Call) -> T) -> T {
        let mode = std::mem::replace(&mut self.thread().capture_mode, CaptureMode::Relaxed);
        let result = f(self);
        self.thread().capture_mode = mode;
        result
    }

    /// For calls that cannot be captured, and that the capture modes therefore guard against.
    pub(crate) fn forbid_during_capture(&mut self) -> Result {
        let (ours, mut is_legal) = (self.thread().capture_mode, true);
        for capture in self.captures.values_mut() {
            let forbids = match (ours, capture.mode) {
                (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
                (CaptureMode::Global, CaptureMode::Global) => true,
                _ => capture.thread == thread_number(),
            };
            capture.invalid |= forbids;
            is_legal &= !forbids;
        }
        ensure!(is_legal, STREAM_CAPTURE_UNSUPPORTED, "illegal during capture");
        Ok(())
    }

    pub(crate) fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        let is_captured = self.streams.get(stream)?.capture.is_some();
        ensure!(
            !is_captured,
            STREAM_CAPTURE_UNSUPPORTED,
            "a graph launch is illegal during capture"
        );
        let Executable { graph, last_launch } = self.executables.get(executable)?;
        let (graph, after) = (graph.clone(), last_launch.iter().copied().collect());
        for node in graph.nodes.values() {
            if let Step::RecordEvent(event) | Step::WaitForEvent(event) = node.step {
                self.events.get(event).map_err(|error| error.within("a node of the graph"))?;
            }
        }
        let mut tasks = vec![self.enqueue_after(stream, Work::Nothing, after)?];
        for node in graph.nodes.values() {
            let parents = node.after.iter().filter_map(|parent| graph.nodes.get_index_of(parent));
            let mut after: Vec<_> =
                parents.map(|index| tasks[index + 1]).chain([tasks[0]]).collect();
            let time = Arc::default();
            let work = match node.step {
                Step::Work(ref work) => work.clone(),
                Step::RecordEvent(_) => Work::Mark(Arc::clone(&time)),
                Step::WaitForEvent(event) => {
                    after.extend(self.recorded_task(event)?);
                    Work::Nothing
                }
            };
            let task = self.submit(node.context, work, after, None);
            if let Step::RecordEvent(event) = node.step {
                self.events.get_mut(event)?.state = EventState::Recorded(task, time);
            }
            tasks.push(task);
        }
        // It stands in no hardware queue, so it holds up no other stream.
        let objects = graph.objects.into_values().map(|(object, _)| object).collect();
        let context = self.streams.get(stream)?.context;
        let end = Some(self.submit(context, Work::Hold(objects), tasks, None));
        self.streams.get_mut(stream)?.last = end;
        self.executables.get_mut(executable)?.last_launch = end;
        Ok(())
    }
}
