//! A rank's place in the control plane, from which it writes to its communicator's other ranks.

use super::id::{Job, Secret};
use super::inbox::{Inbox, Letter};
use super::joining::Venue;
use super::meeting::{Arrival, Invitation};
use super::os::Node;
use super::plane::{Command, FLUSH_LIMIT};
use super::wire::{Frame, Member, Message, Tag};
use crate::process::Descriptor;
use crate::{Error, Result};
use ferrule_base::{ErrorKind, Rank};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, mpsc};

/// An open mailbox, closed when this is dropped.
pub(super) struct Seat {
    node: &'static Node,
    secret: Secret,
    job: Job,
    pub number: u64,
    pub inbox: Arc<Inbox>,
}

impl Seat {
    pub(super) fn open(
        node: &'static Node,
        secret: Secret,
        number: u64,
        arrival: Option<Arrival>,
    ) -> Arc<Self> {
        let seat = Self { node, secret, job: secret.job(), number, inbox: Arc::default() };
        seat.submit(Command::Open(secret, number, seat.inbox.clone(), arrival.map(Box::new)));
        Arc::new(seat)
    }

    pub(super) fn submit(&self, command: Command) {
        self.node.submit(self.job, command);
    }

    pub(super) fn flush(&self) {
        let (done, wait) = mpsc::sync_channel(0);
        self.submit(Command::Flush(done));
        let _ = wait.recv_timeout(FLUSH_LIMIT);
    }

    pub(super) fn close(&self) {
        self.submit(Command::Close(self.number));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.close();
    }
}

/// How a rank writes to the others of its communicator. No call waits for a peer.
#[derive(Clone)]
pub struct Mailbox {
    seat: Arc<Seat>,
    rank: Rank,
    members: Arc<[Member]>,
}

impl Mailbox {
    pub(super) fn new(seat: Arc<Seat>, rank: Rank, members: Arc<[Member]>) -> Self {
        let Seat { node, job, number, .. } = *seat;
        node.leave(job, Command::Enrol(number, rank.0, members.clone()));
        // The members matter only to a failure and to the folder, so the thread may sleep on.
        // This pairs with the control thread's fence: it sees the command, or we see the failure.
        fence(SeqCst);
        let needs_folder = |member: &Member| node.endpoint.needs_folder(&member.endpoint);
        if seat.inbox.failure().is_some() || members.iter().any(needs_folder) {
            node.wake();
        }
        Self { seat, rank, members }
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// All ranks, in order.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Whether `peer` is on this host.
    pub fn shares_host(&self, peer: Rank) -> bool {
        self.members[peer.index()].host == self.members[self.rank.index()].host
    }

    /// Whether `peer` is in this process.
    pub fn shares_process(&self, peer: Rank) -> bool {
        self.members[peer.index()].endpoint.node == self.seat.node.endpoint.node
    }

    /// `peer` in words, with its host and process.
    pub fn describe(&self, peer: Rank) -> String {
        self.members[peer.index()].describe(peer.0)
    }

    /// Sends a letter, with up to 64 descriptors.
    pub fn send(&self, peer: Rank, tag: Tag, bytes: Vec<u8>, descriptors: Vec<Descriptor>) {
        self.post(peer, Message::Letter { from: self.rank.0, tag }, bytes, descriptors);
    }

    /// As [`Self::send`], for a value that [`Letter::value`] reads.
    pub fn send_value(
        &self,
        peer: Rank,
        tag: Tag,
        value: &impl serde::Serialize,
        descriptors: Vec<Descriptor>,
    ) {
        self.send(
            peer,
            tag,
            postcard::to_stdvec(value).expect("a vector takes any value"),
            descriptors,
        );
    }

    /// The next letter from `peer` with this tag. An error if none can come any more.
    pub fn try_receive(&self, peer: Rank, tag: Tag) -> Result<Option<Letter>> {
        // In this order, since a peer's letters arrive before the news that it has gone.
        let absence = self.absence(peer);
        match self.seat.inbox.take(peer, tag) {
            None => absence.or_else(|| self.seat.node.shortage()).map_or(Ok(None), Err),
            letter => Ok(letter),
        }
    }

    /// The next letter with this tag, from any rank.
    pub fn try_receive_any(&self, tag: Tag) -> Option<Letter> {
        self.seat.inbox.take_any(tag)
    }

    /// Why `peer` is gone or cut off, if it is known to be. The first call starts to watch it.
    pub fn absence(&self, peer: Rank) -> Option<Error> {
        let member = &self.members[peer.index()];
        let mut contents = self.seat.inbox.lock();
        if contents.watched.insert(peer) {
            self.post(peer, Message::Watch, Vec::new(), Vec::new());
        }
        let left = || {
            Error::new(ErrorKind::Remote, "it has destroyed, aborted or revoked the communicator")
        };
        let cause = contents.left.contains(&member.address()).then(left);
        let cause = cause.or_else(|| contents.lost.get(&member.endpoint.node).cloned())?;
        Some(cause.context(format_args!("{} is gone", self.describe(peer))))
    }

    /// The failure that some rank has announced.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.seat.inbox.failure()
    }

    /// Tells the other ranks that the communicator has failed, before this process can exit.
    pub fn announce_failure(&self, error: Error) {
        self.seat.submit(Command::Fail(self.seat.number, error));
        self.seat.flush();
    }

    /// Waits briefly until the kernel has all that was sent.
    pub fn flush(&self) {
        self.seat.flush();
    }

    /// Tells the other ranks that this one has gone, even if clones of the mailbox remain.
    pub fn close(&self) {
        self.seat.close();
        self.seat.flush();
    }

    /// As [`Self::close`], but the job's connections stay for later meetings while the result is kept.
    #[must_use]
    pub fn retire(&self) -> Self {
        let Seat { node, secret, .. } = *self.seat;
        let retired =
            Self { seat: Seat::open(node, secret, node.new_mailbox(), None), ..self.clone() };
        self.close();
        retired
    }

    /// A place for these ranks to meet again, but for the `excluded`, which are in order and do not
    /// hold this one. Each `occasion` is used once.
    pub fn venue(&self, excluded: &[u32], occasion: u64) -> Venue {
        let invitation = Invitation::reunion(&self.members, self.rank.0, excluded, occasion);
        Venue::known(self.seat.secret, invitation, occasion)
    }

    /// Why the process of some rank is gone, among those that this one has talked to.
    pub fn any_loss(&self) -> Option<Error> {
        let contents = self.seat.inbox.lock();
        let ranks = self.members.iter().zip(0..).take_while(|_| !contents.lost.is_empty());
        ranks.into_iter().find_map(|(member, rank)| {
            let cause = contents.lost.get(&member.endpoint.node)?;
            Some(cause.context(format_args!("{} is gone", member.describe(rank))))
        })
    }

    fn post(&self, peer: Rank, message: Message, body: Vec<u8>, descriptors: Vec<Descriptor>) {
        let (from, to) = (self.seat.number, &self.members[peer.index()]);
        let frame = Frame { from, to: to.mailbox, message, body: body.into(), descriptors };
        self.seat.submit(Command::Post(to.endpoint.clone(), frame));
    }
}
