//! The ways in which a rank pauses and stops.

use super::{
    ABORTED, Engine, FINALIZED, REVOKED, RankState, STOPPED, SUSPENDED, Ticket, Work, wait_for,
};
use crate::journal::trace;
use crate::{Error, Result};
use ferrule_base::{ErrorKind, info};
use ferrule_transport::process::lock;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

/// A broken connection is often a peer's failure seen second-hand: its own account, which is
/// better, gets this many milliseconds to arrive.
const ACCOUNT_WAIT: u32 = 50;

impl RankState {
    /// This rank, for messages.
    pub(super) fn name(&self, engine: &Engine) -> String {
        match (self.membership.get(), engine) {
            (Some(member), _) => member.mailbox.describe(member.rank),
            (None, Engine::Init(init)) => init.name(),
            (None, _) => "a rank".into(),
        }
    }

    /// Stops the rank because its work has met `error`, and tells the other ranks.
    #[cold]
    pub(super) fn fail(&self, work: &mut Work, mut error: Error) {
        let is_wanted = || self.flags.load(Acquire) & (ABORTED | REVOKED | STOPPED) != 0;
        if self.is_host() && self.membership.get().is_some() && error.kind() == ErrorKind::Remote {
            for _ in (0..ACCOUNT_WAIT).take_while(|_| self.news().is_none() && !is_wanted()) {
                std::thread::sleep(Duration::from_millis(1));
            }
            // So is the last note of a peer that has left, if it made another call than ours.
            if let Err(disagreement) = self.read_notes() {
                error = disagreement;
            }
        }
        if !is_wanted() {
            error = match self.news() {
                Some(news) => self.notice(news),
                None => {
                    self.notice(error.context(format_args!("{} failed", self.name(&work.engine))))
                }
            };
        }
        self.stop(work, error);
    }

    /// Makes a failure known here and on the other ranks. It stays the same from then on. No thread
    /// gets it before that is done, since the application may then exit at once.
    #[cold]
    pub(super) fn notice(&self, error: Error) -> Error {
        self.failure.get_or_init(|| self.raise(error)).clone()
    }

    fn raise(&self, error: Error) -> Error {
        error.print_once();
        if let Some((_, journal)) = self.joined() {
            journal.failed(&error);
            if error.kind() == ErrorKind::Timeout {
                let _ = self.dump("on a time-out");
            }
        }
        // What went wrong on one rank's own machine is a remote error to the others.
        let kind = match error.kind() {
            shared @ (ErrorKind::InvalidUsage | ErrorKind::Timeout) => shared,
            _ => ErrorKind::Remote,
        };
        if let Some(member) = self.membership.get() {
            member.mailbox.announce_failure(ferrule_transport::Error::new(kind, &error));
        }
        if self.settings.exit_on_error {
            // SAFETY: it runs no handlers, which might wait for this thread or for a held kernel.
            unsafe { libc::_exit(error.kind() as i32) };
        }
        error
    }

    /// Ends all work. A failed GPU rank keeps its engine, whose kernels hold their streams until
    /// the application gives up.
    fn stop(&self, work: &mut Work, reason: Error) {
        if !matches!(work.engine, Engine::Cuda(_))
            || self.flags.load(Acquire) & (ABORTED | REVOKED) != 0
        {
            work.engine = Engine::None;
        }
        self.stop.get_or_init(|| reason);
        self.flags.fetch_or(STOPPED, Release);
    }

    /// Sets `flag`, which makes whoever holds the lock let go of it, and stops. Says whether the
    /// flag is new.
    fn interrupt(&self, flag: u8) -> bool {
        if self.ours().is_err() {
            return false;
        }
        let before = self.flags.fetch_or(flag, AcqRel);
        if let Some(monitor) = self.membership.get().and_then(|member| member.monitor.as_ref()) {
            monitor.abort();
        }
        self.stop(&mut self.work.lock(), self.refusal(flag));
        if let Some((_, journal)) = self.joined() {
            journal.set_waits([]);
            trace::flush();
        }
        before & flag == 0
    }

    /// Gives init up because of `error`, if it is still under way.
    pub(crate) fn cancel_init(&self, error: &Error) {
        let mut work = self.work.lock();
        if matches!(work.engine, Engine::Init(_)) {
            self.stop(&mut work, error.clone());
        }
    }

    /// Ends all work, leaving the rank fit to be split or shrunk.
    pub(crate) fn revoke(&self) {
        self.revocations.fetch_add(1, Release);
        if self.interrupt(REVOKED)
            && self.flags.load(Acquire) & ABORTED == 0
            && let Some(member) = self.membership.get()
        {
            lock(&self.family).retired = Some(member.mailbox.retire());
        }
    }

    /// Ends all work and leaves the communicator.
    pub(crate) fn abort(&self) {
        if self.interrupt(ABORTED)
            && let Some(member) = self.membership.get()
        {
            lock(&self.family).retired = None;
            member.mailbox.close();
            info!(
                Init,
                "comm {:#x} rank {} nranks {} - Destroy COMPLETE",
                member.id,
                member.rank,
                member.size
            );
        }
    }

    /// Finishes all work, then leaves. Failures on the way are printed where they happen.
    pub(crate) fn destroy(self: &Arc<Self>) {
        if self.membership().is_ok() {
            let _ = self.fence().and_then(|ticket| wait_for(&[ticket]));
            self.last_audit();
        }
        self.abort();
    }

    /// A ticket for all work so far, kernels included.
    pub(crate) fn fence(self: &Arc<Self>) -> Result<Ticket> {
        // SAFETY: no calls, so no buffers.
        unsafe { self.submit(&[]) }
    }

    /// Takes no more operations. The ticket is for those that it has.
    pub(crate) fn finalize(self: &Arc<Self>) -> Result<Ticket> {
        self.membership()?;
        match self.flags.fetch_or(FINALIZED, AcqRel) & !SUSPENDED {
            0 => self.fence(),
            flags if flags & (FINALIZED | REVOKED) != 0 => {
                Err(Error::argument("comm has been finalized or revoked already"))
            }
            flags => Err(self.refusal(flags)),
        }
    }

    /// Finishes all work, and takes no more until [`Self::resume`].
    pub(crate) fn suspend(self: &Arc<Self>) -> Result<()> {
        self.usable()?;
        wait_for(&[self.fence()?])?;
        self.flags.fetch_or(SUSPENDED, Release);
        Ok(())
    }

    pub(crate) fn resume(&self) -> Result<()> {
        self.membership()?;
        match self.flags.fetch_and(!SUSPENDED, AcqRel) & SUSPENDED {
            0 => Err(Error::usage("the communicator is not suspended")),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.flags.load(Acquire) & SUSPENDED != 0
    }

    /// The bytes of GPU memory that the rank holds.
    pub(crate) fn gpu_bytes(&self) -> Result<u64> {
        Ok(self.membership()?.monitor.as_ref().map_or(0, |monitor| monitor.gpu_bytes()))
    }
}
