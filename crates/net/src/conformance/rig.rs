//! What the checks share: waiting, connecting, and keeping in step with the other end.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::link::{Link, Message};
use super::{Options, Outcome};
use crate::{Error, Handle, Listener, Net, Properties};

/// A check stops at the first thing that it has to report. It stops with `Passed` where the other
/// end has something to report.
pub(super) type Checked<T = ()> = Result<T, Outcome>;

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err($crate::conformance::Outcome::Failed(format!($($why)+)));
        }
    };
}
pub(super) use ensure;

/// Polls between looks at anything else.
const SPINS: u64 = 64;

/// Which ends of a connection are here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Both,
    Sender,
    Receiver,
}

/// The listener, if the receiver is here, and its handle, if the sender is.
type Invitation = (Option<Box<dyn Listener>>, Option<Handle>);

pub(super) struct Rig {
    pub(super) net: Arc<dyn Net>,
    pub(super) options: Options,
    pub(super) role: Role,
    /// Counts turns of the polling loops, to show that no call is stuck.
    turns: Arc<AtomicU64>,
}

impl Rig {
    pub(super) fn new(net: Arc<dyn Net>, options: Options, role: Role) -> Self {
        Self { net, options, role, turns: Arc::default() }
    }

    pub(super) fn pulse(&self) -> impl Fn() -> u64 + use<> {
        let turns = self.turns.clone();
        move || turns.load(Relaxed)
    }

    pub(super) fn device(&self) -> Checked<&Properties> {
        let (device, count) = (self.options.device, self.net.devices().len());
        ensure!(device < count, "there is no device {device}: the network has {count}");
        Ok(&self.net.devices()[device])
    }

    /// `size`, or the largest message allowed.
    pub(super) fn at_most(&self, size: usize) -> Checked<usize> {
        Ok(size.min(self.device()?.max_message).min(self.options.max_message))
    }

    /// Calls `poll` until it gives something or `time` has passed.
    pub(super) fn poll_for<T, E>(
        &self,
        time: Duration,
        mut poll: impl FnMut() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        let start = Instant::now();
        loop {
            let is_last = start.elapsed() >= time;
            let turn = self.turns.fetch_add(1, Relaxed);
            match poll()? {
                None if is_last => return Ok(None),
                None if turn.is_multiple_of(SPINS) => std::thread::yield_now(),
                None => {}
                answer => return Ok(answer),
            }
        }
    }

    /// Calls `poll` until it gives something, which it must.
    pub(super) fn wait<T>(
        &self,
        what: impl Display,
        mut poll: impl FnMut() -> Checked<Option<T>>,
    ) -> Checked<T> {
        let (patience, mut polls) = (self.options.patience, 0_u64);
        let answer = self.poll_for(patience, || {
            polls += 1;
            let peer = self.options.peer.as_ref().filter(|_| polls.is_multiple_of(SPINS));
            if peer.is_some_and(|peer| peer.has_failed()) { Err(Outcome::Passed) } else { poll() }
        });
        answer?.ok_or_else(|| Outcome::Failed(format!("waited {patience:?} for {what}")))
    }

    /// Swaps notes with the other end. Alone, it gives `note` back.
    fn swap(&self, note: &[u8]) -> Checked<Vec<u8>> {
        let Some(peer) = &self.options.peer else { return Ok(note.into()) };
        peer.tell(note);
        let heard = self.poll_for(self.options.patience_with_peer(), || peer.hear())?;
        heard.ok_or_else(|| Outcome::Failed("the other end does not answer".into()))
    }

    /// Waits for the other end to come this far, and says whether `holds` here or there.
    pub(super) fn at_either_end(&self, holds: bool) -> Checked<bool> {
        Ok(self.swap(&[holds.into()])? == [1] || holds)
    }

    /// Waits for the other end to come this far.
    pub(super) fn meet(&self) -> Checked {
        self.at_either_end(false).map(drop)
    }

    /// Whether the other end waits in one of the two methods above.
    pub(super) fn is_awaited(&self) -> bool {
        self.options.peer.as_ref().is_some_and(|peer| peer.has_spoken())
    }

    /// Listens at the receiving end, and carries the handle to the sending one.
    pub(super) fn invite(&self, role: Role) -> Checked<Invitation> {
        if role == Role::Sender {
            let handle = self.swap(&[])?.try_into();
            let handle = handle.map_err(|_| Outcome::Failed("the ends are out of step".into()))?;
            return Ok((None, Some(Handle(handle))));
        }
        let (handle, listener) = self.net.listen(self.options.device)?;
        self.swap(&handle.0)?;
        Ok((Some(listener), (role == Role::Both).then_some(handle)))
    }

    /// Accepts on `listener`, connects to `handle`, and registers memory for `messages` at those ends.
    pub(super) fn join(
        &self,
        mut listener: Option<Box<dyn Listener>>,
        handle: Option<Handle>,
        messages: &[Message],
    ) -> Checked<Link> {
        let device = self.options.peer_device.unwrap_or(self.options.device);
        let mut connector = handle.map(|handle| self.net.connect(device, &handle)).transpose()?;
        let (mut sender, mut receiver) = (None, None);
        self.wait("connect and accept", || {
            if let (Some(connector), None) = (&mut connector, &sender) {
                sender = connector.poll()?;
            }
            if let (Some(listener), None) = (&mut listener, &receiver) {
                receiver = listener.accept()?;
            }
            let has_sender = sender.is_some() == connector.is_some();
            Ok((has_sender && receiver.is_some() == listener.is_some()).then_some(()))
        })?;
        Link::new(self, sender, receiver, messages)
    }

    /// A connection with registered memory for `messages`, none of them posted yet.
    pub(super) fn link(&self, messages: &[Message]) -> Checked<Link> {
        self.link_as(self.role, messages)
    }

    pub(super) fn link_as(&self, role: Role, messages: &[Message]) -> Checked<Link> {
        let (listener, handle) = self.invite(role)?;
        self.join(listener, handle, messages)
    }

    /// Moves `messages` over a new connection and checks them.
    pub(super) fn transfer(&self, messages: &[Message]) -> Checked {
        let mut link = self.link(messages)?;
        link.finish(self)?;
        link.deregister()
    }
}
