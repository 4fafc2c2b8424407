//! A rank's jobs, run one at a time and in order: by whoever waits for one, or else by a thread of
//! the queue's own. Other waiters sleep, and so leave the cores to the model.

use crate::call::Call;
use ferrule::raw::{self, Handle};
use ferrule::{Error, ErrorKind, Result};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

/// How long the thread stays without work.
const LINGER: Duration = Duration::from_secs(10);

pub(crate) enum Job {
    /// See these ranks' init through.
    Join(Vec<Handle>),
    /// Run these as a group. Whoever made the job vouches for their buffers.
    Calls(Vec<Call>),
}

pub(crate) struct Queue {
    handle: Handle,
    pid: u32,
    state: Mutex<State>,
    /// For the thread: a job can be taken.
    available: Condvar,
    /// For waiters: a job has ended.
    ended: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Entry>,
    is_running: bool,
    has_thread: bool,
    sleepers: usize,
}

struct Entry {
    job: Job,
    /// Owns the job's buffers.
    owner: Box<dyn Send>,
    outcome: Outcome,
}

type Outcome = Arc<OnceLock<Result<()>>>;

/// A job that has been started.
pub(crate) struct Task {
    queue: Arc<Queue>,
    outcome: Outcome,
}

impl State {
    fn has_free_job(&self) -> bool {
        !self.is_running && !self.waiting.is_empty()
    }
}

impl Queue {
    pub(crate) fn new(handle: Handle) -> Arc<Self> {
        let (state, available, ended) = Default::default();
        Arc::new(Self { handle, pid: process::id(), state, available, ended })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Runs a job to its end, after those that were started before it.
    pub(crate) fn run(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = self.lock();
        if state.is_running || !state.waiting.is_empty() {
            drop(state);
            return self.start(job, Box::new(()))?.wait(None).expect("there is no deadline");
        }
        state.is_running = true;
        drop(state);
        let outcome = self.execute(&job);
        drop(self.release());
        outcome
    }

    /// Has a job run in the background.
    pub(crate) fn start(self: &Arc<Self>, job: Job, owner: Box<dyn Send>) -> Result<Task> {
        if process::id() != self.pid {
            // No thread survives a fork. The rank has the words for that.
            self.handle.status()?;
        }
        let mut state = self.lock();
        if !state.has_thread {
            let queue = self.clone();
            let spawned =
                thread::Builder::new().name("ferrule-queue".into()).spawn(|| serve(queue));
            spawned.map_err(|error| {
                Error::new(ErrorKind::System, format_args!("cannot start a thread: {error}"))
            })?;
            state.has_thread = true;
        }
        let outcome = Outcome::default();
        state.waiting.push_back(Entry { job, owner, outcome: outcome.clone() });
        drop(state);
        self.available.notify_one();
        Ok(Task { queue: self.clone(), outcome })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the oldest job, which is free.
    fn run_next<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let Entry { job, owner, outcome } = state.waiting.pop_front().expect("a job is free");
        state.is_running = true;
        drop(state);
        let result = self.execute(&job);
        drop(owner);
        outcome.get_or_init(|| result);
        self.release()
    }

    /// Ends this thread's turn. It makes no system call if nobody is waiting.
    fn release(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        state.is_running = false;
        if state.sleepers > 0 {
            self.ended.notify_all();
        }
        if !state.waiting.is_empty() {
            self.available.notify_one();
        }
        state
    }

    fn execute(&self, job: &Job) -> Result<()> {
        // SAFETY: the job's maker keeps the buffers until it has ended, and calls block.
        let submit = |call: &Call| unsafe { self.handle.submit(&call.0) };
        let ran = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Join(ranks) => Handle::finish_init(ranks),
            Job::Calls(calls) if calls.len() == 1 => submit(&calls[0]),
            Job::Calls(calls) => {
                raw::group_start();
                // A refused call fails the group, whose end gives the error.
                calls.iter().for_each(|call| drop(submit(call)));
                raw::group_end()
            }
        }));
        ran.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))).map(drop)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.handle.abort();
    }
}

fn serve(queue: Arc<Queue>) {
    let mut state = queue.lock();
    loop {
        let waited =
            queue.available.wait_timeout_while(state, LINGER, |state| !state.has_free_job());
        state = waited.unwrap_or_else(PoisonError::into_inner).0;
        if state.has_free_job() {
            state = queue.run_next(state);
        } else if state.waiting.is_empty() {
            state.has_thread = false;
            return;
        }
    }
}

impl Task {
    pub(crate) fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// How the job ended, or `None` at the deadline. Without one, this thread runs jobs itself.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        let mut state = self.queue.lock();
        while !self.is_done() {
            let left = match deadline {
                Some(deadline) => deadline.checked_duration_since(Instant::now())?,
                None if state.has_free_job() => {
                    state = self.queue.run_next(state);
                    continue;
                }
                None => Duration::MAX,
            };
            state.sleepers += 1;
            let woken = self.queue.ended.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
        self.outcome.get().cloned()
    }
}
