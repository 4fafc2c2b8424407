//! One rank of one communicator, from joining to closing.
//!
//! A rank is a state machine behind a lock. Each piece of work that it is given, init first, gets
//! the next [`Ticket`], and whoever polls the rank moves that work along: the caller, a thread that
//! drives several ranks, or the [`progress`] thread. Work ends in order. It ends for good, with its
//! buffers let go, when the rank stops.

pub(crate) mod collnet;
mod family;
mod hardware;
mod init;
mod lifecycle;
mod planning;
pub(crate) mod progress;
mod rails;
mod report;
mod round;
mod stall;
mod survey;
mod terms;
mod wait;
mod watchdog;

pub use hardware::Hardware;
pub(crate) use init::open_gpu;
pub(crate) use rails::Rails;
pub(crate) use survey::Survey;
pub(crate) use terms::Terms;
pub(crate) use wait::{Patience, Ticket, wait_for};

use crate::call::{Call, Route, pair_with_self};
use crate::journal::{CHECKS, Journal};
use crate::raw::{Resources, Status};
use crate::{Config, Error, Result, cuda, host};
use ferrule_base::Rank;
use ferrule_base::settings::Settings;
use ferrule_graph::CostModel;
use ferrule_transport::process::Generation;
use ferrule_transport::{Latch, LatchGuard, Mailbox};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use wait::{Backoff, Poll};

/// Bits of [`RankState::flags`]. Each forbids new operations.
const STOPPED: u8 = 1;
const FINALIZED: u8 = 2;
const SUSPENDED: u8 = 4;
const REVOKED: u8 = 8;
const ABORTED: u8 = 16;

pub(crate) struct RankState {
    pub settings: Settings,
    /// For communicators made from this one.
    config: Config,
    /// `None` for a host rank.
    gpu: Option<cuda::Device>,
    /// The GPU's number, or the label that a host rank was given.
    device_number: Option<u32>,
    generation: Generation,
    /// Whether the call that makes this rank waits for it: the parent's choice, where there is one.
    init_blocks: bool,
    /// Set when init ends well.
    membership: OnceLock<Membership>,
    /// Its executor's, set just after.
    journal: OnceLock<Arc<Journal>>,
    ward: Mutex<watchdog::Ward>,
    /// Never held while blocked in anything but a [`Backoff`], whose user watches `flags`.
    work: Latch<Work>,
    /// Tickets handed out, and how many of them have ended well. Both change under `work`.
    issued: AtomicU64,
    completed: AtomicU64,
    flags: AtomicU8,
    /// The first failure, on this rank or another.
    failure: OnceLock<Error>,
    /// Why the rank has stopped. Set once no buffer is in use, and before `STOPPED`.
    stop: OnceLock<Error>,
    /// Communicators being made from this one.
    children_joining: AtomicU32,
    /// Each ends the joining of the children that there are, but not of later ones.
    revocations: AtomicU32,
    family: Mutex<family::Family>,
    pub resources: Resources,
}

/// What a rank knows once it has joined.
pub(crate) struct Membership {
    pub rank: Rank,
    pub size: u32,
    /// The same on all ranks, and different for every communicator.
    pub id: u64,
    mailbox: Mailbox,
    model: CostModel,
    tuner: Option<Arc<crate::tuner::Tuner>>,
    /// Whether ranks outnumber cores, so that spinning only delays the peer.
    is_crowded: bool,
    /// Reaches running kernels without the lock.
    monitor: Option<Arc<cuda::Monitor>>,
}

struct Work {
    engine: Engine,
    stall: stall::Stall,
}

enum Engine {
    Init(Box<init::Init>),
    Host(Box<host::Engine>),
    Cuda(Box<cuda::Engine>),
    None,
}

impl Engine {
    fn journal(&self) -> Option<&Arc<Journal>> {
        match self {
            Self::Host(engine) => Some(engine.journal()),
            Self::Cuda(engine) => Some(engine.journal()),
            Self::Init(_) | Self::None => None,
        }
    }
}

impl RankState {
    #[inline]
    pub(crate) fn is_host(&self) -> bool {
        self.gpu.is_none()
    }

    pub(crate) fn device_number(&self) -> Option<u32> {
        self.device_number
    }

    /// `None` for a host rank.
    pub(crate) fn gpu_number(&self) -> Option<u32> {
        self.device_number.filter(|_| !self.is_host())
    }

    /// Whether calls wait for their work to end.
    #[inline]
    pub(crate) fn is_blocking(&self) -> bool {
        self.settings.blocking != Some(false)
    }

    #[inline(always)]
    pub(crate) fn membership(&self) -> Result<&Membership> {
        self.ours()?;
        self.membership.get().ok_or_else(|| {
            self.stop.get().cloned().unwrap_or_else(|| {
                Error::argument(
                    "comm is still being made: end the group, or poll ncclCommGetAsyncError",
                )
            })
        })
    }

    /// The membership of a rank that can take operations.
    #[inline(always)]
    pub(crate) fn usable(&self) -> Result<&Membership> {
        let member = self.membership()?;
        match self.flags.load(Ordering::Acquire) {
            _ if !CHECKS => Ok(member),
            0 if member.monitor.is_none() && member.mailbox.failure().is_none() => Ok(member),
            0 => self.news().map_or(Ok(member), |error| Err(self.notice(error))),
            flags => Err(self.refusal(flags)),
        }
    }

    /// As [`Self::usable`], for calls that were admitted before any `ncclCommFinalize`.
    pub(crate) fn still_usable(&self) -> Result<&Membership> {
        if self.flags.load(Ordering::Acquire) == FINALIZED {
            self.membership()
        } else {
            self.usable()
        }
    }

    #[inline]
    fn ours(&self) -> Result<()> {
        match self.generation.is_inherited() {
            true => Err(Error::usage(
                "this communicator belongs to the parent process: a forked child must make its own",
            )),
            false => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, flags: u8) -> Error {
        self.stop.get().cloned().unwrap_or_else(|| {
            let names = [(ABORTED, "aborted"), (REVOKED, "revoked"), (FINALIZED, "finalized")];
            let state = names.iter().find(|(flag, _)| flags & flag != 0);
            Error::usage(format_args!(
                "the communicator has been {}",
                state.map_or("suspended", |state| state.1)
            ))
        })
    }

    /// Runs one call: on the host to its end, on a GPU until it is on its stream.
    ///
    /// # Safety
    /// The call's buffers stay valid, and otherwise unused, until it has ended.
    pub(crate) unsafe fn run(&self, member: &Membership, call: &Call) -> Result<()> {
        let mut work = self.work.lock();
        let attempt = match &mut work.engine {
            // SAFETY: the caller's promise.
            Engine::Host(engine) => unsafe { engine.attempt(call) },
            _ => Ok(host::Attempt::Unsuited),
        };
        match attempt {
            Ok(host::Attempt::Finished) => Ok(()),
            // SAFETY: the caller's promise.
            unfinished => unsafe { self.run_on(work, member, call, unfinished) },
        }
    }

    #[inline(never)]
    unsafe fn run_on(
        &self,
        mut work: LatchGuard<'_, Work>,
        member: &Membership,
        call: &Call,
        attempt: Result<host::Attempt>,
    ) -> Result<()> {
        let calls = std::slice::from_ref(call);
        let ticket = match attempt {
            Ok(host::Attempt::Unsuited)
                if [Route::Send, Route::Receive]
                    .map(|way| way(member.rank))
                    .contains(&call.route) =>
            {
                return pair_with_self(&mut vec![*call], member.rank);
            }
            Ok(host::Attempt::Unsuited) if !self.is_host() => {
                drop(work);
                // SAFETY: the caller's promise.
                return Self::with_gpu_engines([(self, calls)].into_iter(), |work| unsafe {
                    cuda::launch(work)
                });
            }
            // SAFETY: the caller's promise.
            Ok(host::Attempt::Unsuited) => unsafe { self.enqueue(&mut work, calls)? },
            Ok(_) => self.issue(),
            Err(error) => {
                self.fail(&mut work, error);
                self.issue()
            }
        };
        let mut backoff = Backoff::new(member.is_crowded);
        loop {
            let poll = self.poll(&mut work, backoff.is_slow());
            if let Some(outcome) = self.outcome(ticket) {
                return outcome;
            }
            backoff.after(poll);
        }
    }

    /// Starts one group's calls on a host rank. With none, the ticket is for all earlier work.
    ///
    /// # Safety
    /// As [`Self::run`].
    pub(crate) unsafe fn submit(self: &Arc<Self>, calls: &[Call]) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        let number = unsafe { self.enqueue(&mut self.work.lock(), calls)? };
        Ok(Ticket { rank: self.clone(), number })
    }

    #[inline]
    unsafe fn enqueue(&self, work: &mut Work, calls: &[Call]) -> Result<u64> {
        match &mut work.engine {
            // SAFETY: the caller's promise.
            Engine::Host(engine) => unsafe { engine.submit(calls) },
            Engine::Cuda(_) => debug_assert!(calls.is_empty()),
            Engine::Init(_) | Engine::None => return Err(self.refusal(ABORTED)),
        }
        Ok(self.issue())
    }

    /// The next ticket's number, for a caller that holds the lock.
    fn issue(&self) -> u64 {
        let number = self.issued.load(Ordering::Relaxed) + 1;
        self.issued.store(number, Ordering::Release);
        number
    }

    /// Hands `launch` the engines of some GPU ranks, each with its calls.
    pub(crate) fn with_gpu_engines<'a>(
        parts: impl Iterator<Item = (&'a Self, &'a [Call])>,
        launch: impl FnOnce(&mut [(&mut cuda::Engine, &[Call])]) -> Result<()>,
    ) -> Result<()> {
        /// With room for a host's GPUs, so that a launch allocates nothing.
        type List<T> = smallvec::SmallVec<[T; 16]>;
        let mut parts: List<_> = parts.collect();
        // One order of locking for all threads.
        parts.sort_unstable_by_key(|&(rank, _)| std::ptr::from_ref(rank));
        let mut guards: List<_> = parts.iter().map(|(rank, _)| rank.work.lock()).collect();
        let engines =
            guards.iter_mut().zip(&parts).map(|(work, &(rank, calls))| match &mut work.engine {
                Engine::Cuda(engine) => Ok((&mut **engine, calls)),
                _ => Err(rank.refusal(ABORTED)),
            });
        launch(&mut engines.collect::<Result<List<_>>>()?)
    }

    /// The microseconds that the cost model expects one group's calls to take.
    pub(crate) fn estimate(&self, calls: &[Call]) -> Result<f32> {
        let Membership { model, tuner, .. } = self.usable()?;
        let (mut sending, mut receiving, mut together) = (0.0, 0.0, 0.0);
        for call in calls {
            *match call.route {
                Route::Send(_) => &mut sending,
                Route::Receive(_) => &mut receiving,
                Route::Collective | Route::Copy => &mut together,
            } += call.choice(model, tuner.as_deref()).microseconds;
        }
        Ok(together + f32::max(sending, receiving))
    }

    /// How the work with this ticket ended, once it has.
    #[inline]
    fn outcome(&self, ticket: u64) -> Option<Result<()>> {
        // In this order: work that completes does so before the rank stops.
        let stop = self.stop.get();
        if self.completed.load(Ordering::Acquire) >= ticket {
            return Some(Ok(()));
        }
        stop.cloned().or_else(|| self.ours().err()).map(Err)
    }

    /// What `ncclCommGetAsyncError` says. It never waits for the lock.
    pub(crate) fn status(&self) -> Result<Status> {
        self.ours()?;
        // Watchdogs of blocking communicators take anything but success for a failure.
        let status = |is_busy: bool| {
            let is_busy = is_busy || self.children_joining.load(Ordering::Acquire) > 0;
            let blocks =
                if self.membership.get().is_some() { self.is_blocking() } else { self.init_blocks };
            Ok(if is_busy && !blocks { Status::InProgress } else { Status::Done })
        };
        match self.flags.load(Ordering::Acquire) & (REVOKED | ABORTED) {
            0 => {}
            REVOKED => return status(false),
            // Its kernels end before it has stopped, and their streams must not pass for done.
            _ if !self.is_host() => return Err(self.refusal(ABORTED)),
            _ => {}
        }
        if let Some(stop) = self.stop.get() {
            return Err(stop.clone());
        }
        let is_busy = self.completed.load(Ordering::Acquire) < self.issued.load(Ordering::Acquire);
        // Work in flight finds the failure itself. Reporting it before that work has let go of its
        // buffers would invite the caller to free them.
        if let Some(error) = self.news().filter(|_| !is_busy || !self.is_host()) {
            return Err(self.notice(error));
        }
        status(is_busy)
    }

    /// A failure that a kernel or another rank has found.
    #[inline]
    fn news(&self) -> Option<Error> {
        let member = self.membership.get()?;
        let on_gpu = member.monitor.as_ref().and_then(|monitor| monitor.error());
        on_gpu.or_else(|| Some(member.mailbox.failure()?.clone().into()))
    }

    /// Moves the work along without waiting. With `attentive`, also looks into why it is stuck.
    #[inline]
    fn poll(&self, work: &mut Work, attentive: bool) -> Poll {
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let poll = self.advance(&mut work.engine)?;
            match poll {
                Poll::Stuck if attentive => work.stall.examine(self, &mut work.engine)?,
                Poll::Stuck => {}
                Poll::Moved | Poll::Idle => work.stall.clear(self),
            }
            Ok(poll)
        }));
        polled.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))).unwrap_or_else(|error| {
            self.fail(work, error);
            Poll::Idle
        })
    }

    #[inline]
    fn advance(&self, engine: &mut Engine) -> Result<Poll> {
        let flags = self.flags.load(Ordering::Relaxed);
        if flags & (ABORTED | REVOKED) != 0 {
            return Err(self.refusal(flags));
        }
        let completed = self.completed.load(Ordering::Relaxed);
        if completed == self.issued.load(Ordering::Relaxed) {
            return Ok(Poll::Idle);
        }
        let progress = match engine {
            Engine::Host(engine) => engine.poll()?,
            Engine::Cuda(engine) => match engine.is_finished()? {
                true => host::Progress::Finished,
                false => host::Progress::Stuck,
            },
            Engine::Init(init) => match init.poll(self)? {
                Some(ready) => {
                    ready.journal().inspect(|&journal| _ = self.journal.set(journal.clone()));
                    *engine = ready;
                    host::Progress::Finished
                }
                None => host::Progress::Stuck,
            },
            Engine::None => return Ok(Poll::Idle),
        };
        match progress {
            host::Progress::Stuck => return self.news().map_or(Ok(Poll::Stuck), Err),
            host::Progress::Finished => self.completed.store(completed + 1, Ordering::Release),
            host::Progress::Moved => {}
        }
        Ok(Poll::Moved)
    }
}
