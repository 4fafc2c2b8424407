//! Work that has been asked for, and what each piece of it waits for.

use super::call::{FINISHED, WORK};
use super::{Driver, UserObject};
use crate::error::{Code, Result};
use crate::gpu::{Block, Launch};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub(crate) type TaskId = u64;

/// A function of the application's, with its argument.
#[derive(Clone, Copy)]
pub(crate) struct Callback(pub unsafe extern "C" fn(*mut c_void), pub usize);

/// One end of a copy.
#[derive(Clone)]
pub(crate) enum End {
    /// Device or pinned memory, looked up when the copy runs.
    Known(u64),
    Pageable(usize),
    /// What pageable memory held at the time of the call.
    Staged(Arc<[u8]>),
}

#[derive(Clone)]
pub(crate) enum Work {
    Nothing,
    Kernel(Arc<Launch>),
    Copy {
        to: End,
        from: End,
        bytes: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        bytes: usize,
    },
    Host(Callback),
    /// Notes the time, for an event.
    Mark(Arc<OnceLock<Instant>>),
    /// Keeps a graph's objects alive until its launch has finished.
    Hold(#[expect(dead_code, reason = "only dropped")] Vec<Arc<UserObject>>),
}

pub(super) struct Task {
    pub context: usize,
    pub work: Work,
    started: bool,
    /// How many other tasks must still finish, and whether one in its hardware queue must start.
    unfinished: usize,
    queued: bool,
    followers: Vec<TaskId>,
    next_in_queue: Option<TaskId>,
}

impl Task {
    /// Nothing but the sharing of a hardware queue holds it back.
    pub(super) fn is_falsely_blocked(&self) -> bool {
        self.queued && self.unfinished == 0
    }
}

/// A kernel that has started.
pub(super) struct Grid {
    pub task: TaskId,
    pub launch: Arc<Launch>,
    pub started_blocks: usize,
    pub finished_blocks: usize,
}

#[derive(Default)]
pub(super) struct Scheduler {
    last_id: TaskId,
    /// Those that have not finished.
    pub tasks: FxHashMap<TaskId, Task>,
    pub ready: VecDeque<TaskId>,
    pub grids: Vec<Grid>,
    /// The resident blocks of all GPUs, in the order of their turns.
    pub blocks: VecDeque<(TaskId, Block)>,
    /// The thread, context and call of each implicit synchronisation.
    pub implicit_waiters: Vec<(u64, usize, &'static str)>,
}

impl Driver {
    /// Adds a task that starts once those in `after` have finished, and the one before it in its
    /// hardware queue has started.
    pub(crate) fn submit(
        &mut self,
        context: usize,
        work: Work,
        after: impl IntoIterator<Item = TaskId>,
        queue: Option<usize>,
    ) -> TaskId {
        let Scheduler { last_id, tasks, ready, .. } = &mut self.scheduler;
        *last_id += 1;
        let (id, mut unfinished) = (*last_id, 0);
        for earlier in after {
            if let Some(earlier) = tasks.get_mut(&earlier) {
                earlier.followers.push(id);
                unfinished += 1;
            }
        }
        let ahead = queue.and_then(|queue| self.contexts[context].queues[queue].replace(id));
        let ahead = ahead.and_then(|ahead| tasks.get_mut(&ahead)).filter(|ahead| !ahead.started);
        let queued = ahead.map(|ahead| ahead.next_in_queue = Some(id)).is_some();
        let (started, followers, next_in_queue) = (false, Vec::new(), None);
        tasks.insert(
            id,
            Task { context, work, started, unfinished, queued, followers, next_in_queue },
        );
        if unfinished == 0 && !queued {
            ready.push_back(id);
            WORK.notify_one();
        }
        id
    }

    pub(crate) fn is_pending(&self, task: Option<TaskId>) -> bool {
        task.is_some_and(|task| self.scheduler.tasks.contains_key(&task))
    }

    pub(super) fn tasks_of(&self, context: usize) -> Vec<TaskId> {
        let tasks = self.scheduler.tasks.iter().filter(|(_, task)| task.context == context);
        tasks.map(|(&id, _)| id).collect()
    }

    fn unblock(&mut self, id: TaskId, change: impl FnOnce(&mut Task)) {
        let Some(task) = self.scheduler.tasks.get_mut(&id) else { return };
        change(task);
        if task.unfinished == 0 && !task.queued {
            self.scheduler.ready.push_back(id);
            WORK.notify_one();
        }
    }

    pub(super) fn start(&mut self, id: TaskId) {
        let Some(task) = self.scheduler.tasks.get_mut(&id) else { return };
        task.started = true;
        let (context, work) = (task.context, task.work.clone());
        if let Some(next) = task.next_in_queue {
            self.unblock(next, |next| next.queued = false);
        }
        let outcome = match work {
            Work::Kernel(launch) => {
                *self.system.counters.kernels.entry(launch.kernel().name.clone()).or_default() += 1;
                let grid = Grid { task: id, launch, started_blocks: 0, finished_blocks: 0 };
                return self.scheduler.grids.push(grid);
            }
            Work::Host(callback) => return self.callbacks.send((callback, Some(id))).unwrap_or(()),
            Work::Copy { to, from, bytes } => self.copy(&to, &from, bytes),
            Work::Fill { to, pattern, bytes } => self.fill(to, &pattern, bytes),
            Work::Mark(time) => time.set(Instant::now()).or(Ok(())),
            Work::Nothing | Work::Hold(_) => Ok(()),
        };
        if let Err(mut error) = outcome {
            error.code = Code::ILLEGAL_ADDRESS;
            self.poison(context, &error.within("a queued copy or memset"));
        }
        self.finish(id);
    }

    pub(super) fn finish(&mut self, id: TaskId) {
        let Some(task) = self.scheduler.tasks.remove(&id) else { return };
        task.followers.iter().for_each(|&next| self.unblock(next, |next| next.unfinished -= 1));
        FINISHED.notify_all();
    }

    /// Stops a context's kernels, and empties its other tasks so that their followers go on.
    pub(super) fn cancel(&mut self, context: usize) {
        let Scheduler { tasks, grids, blocks, .. } = &mut self.scheduler;
        for task in tasks.values_mut().filter(|task| task.context == context) {
            task.work = Work::Nothing;
        }
        blocks.retain(|(_, block)| block.launch.accessor.context != context);
        let stopped = grids.extract_if(.., |grid| grid.launch.accessor.context == context);
        stopped.collect::<Vec<_>>().into_iter().for_each(|grid| self.finish(grid.task));
        FINISHED.notify_all();
    }

    pub(crate) fn pieces(&self, end: &End, bytes: usize) -> Result<Vec<(*mut u8, usize)>> {
        match end {
            End::Known(address) => self.system.memory.pieces(*address, bytes),
            End::Pageable(address) => Ok(vec![(*address as *mut u8, bytes)]),
            End::Staged(contents) => Ok(vec![(contents.as_ptr().cast_mut(), bytes)]),
        }
    }

    pub(crate) fn copy(&self, to: &End, from: &End, bytes: usize) -> Result {
        let mut sources = VecDeque::from(self.pieces(from, bytes)?);
        for (mut to, mut room) in self.pieces(to, bytes)? {
            while room > 0 {
                let (from, left) = sources.pop_front().expect("both ends have the same size");
                let length = left.min(room);
                // SAFETY: known memory was just checked, and the caller answers for the pageable.
                unsafe { std::ptr::copy(from, to, length) };
                (to, room) = (to.wrapping_add(length), room - length);
                if left > length {
                    sources.push_front((from.wrapping_add(length), left - length));
                }
            }
        }
        Ok(())
    }

    fn fill(&self, to: u64, pattern: &[u8], bytes: usize) -> Result {
        for (start, length) in self.system.memory.pieces(to, bytes)? {
            // SAFETY: the piece is mapped, and no kernel of this process runs meanwhile.
            let piece = unsafe { std::slice::from_raw_parts_mut(start, length) };
            match pattern {
                [byte] => piece.fill(*byte),
                _ => {
                    piece.iter_mut().zip(pattern.iter().cycle()).for_each(|(to, from)| *to = *from)
                }
            }
        }
        Ok(())
    }
}
