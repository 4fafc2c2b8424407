//! A rank's place in the control plane: joining a communicator, then writing to its other ranks.

use super::exchange::FIRST_MEETING;
use super::id::{Job, Secret, UniqueId};
use super::inbox::{Inbox, Letter};
use super::node::Node;
use super::reactor::Command;
use super::wire::{Endpoint, Frame, Member, Message, Tag, list_ranks};
use crate::process::Descriptor;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, Rank, log, stable_hash};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// How long to wait for the kernel to take our last words. A frozen peer must not hold us.
const FLUSH_LIMIT: Duration = Duration::from_millis(500);

/// Where a communicator's ranks meet.
#[derive(Clone, Copy)]
pub struct Venue {
    secret: Secret,
    root: Endpoint,
    meeting: u64,
}

impl From<&UniqueId> for Venue {
    fn from(id: &UniqueId) -> Self {
        Self { secret: id.secret, root: id.root, meeting: FIRST_MEETING }
    }
}

/// An open mailbox, closed when this is dropped.
struct Seat {
    node: &'static Node,
    secret: Secret,
    job: Job,
    number: u64,
    inbox: Arc<Inbox>,
}

impl Seat {
    fn open(node: &'static Node, secret: Secret) -> Arc<Self> {
        let (number, inbox) = (node.new_mailbox(), Arc::<Inbox>::default());
        node.submit(Command::Open { secret, mailbox: number, inbox: inbox.clone() });
        Arc::new(Self { node, secret, job: secret.job(), number, inbox })
    }

    fn post(
        &self,
        to: Endpoint,
        mailbox: u64,
        nearby: bool,
        message: Message,
        descriptors: Vec<Descriptor>,
    ) {
        let frame = Frame { from: self.number, to: mailbox, message };
        self.node.submit(Command::Post { job: self.job, to, nearby, frame, descriptors });
    }

    fn flush(&self, limit: Duration) {
        let (done, wait) = mpsc::sync_channel(1);
        self.node.submit(Command::Flush(self.job, done));
        let _ = wait.recv_timeout(limit);
    }

    fn close(&self) {
        self.node.submit(Command::Close { job: self.job, mailbox: self.number });
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.close();
    }
}

/// A rank that waits for the others to come.
pub struct Joining {
    seat: Arc<Seat>,
    venue: Venue,
    expected: Vec<(Rank, Member)>,
}

impl Joining {
    /// Joins as `rank` of `size`, bringing a `card` for all the others to read.
    pub fn new(
        venue: Venue,
        rank: Rank,
        size: u32,
        card: Vec<u8>,
        settings: &Settings,
    ) -> Result<Self> {
        let node = Node::get(settings)?;
        let joining = Self { seat: Seat::open(node, venue.secret), venue, expected: Vec::new() };
        let member = Member {
            endpoint: node.endpoint,
            mailbox: joining.seat.number,
            host: host_identity(settings),
            host_name: settings.host_id.clone().unwrap_or_else(log::host_name),
            pid: std::process::id(),
            card,
        };
        joining.tell_root(Message::Join { meeting: venue.meeting, rank: rank.0, size, member });
        Ok(joining)
    }

    /// Has the meeting fail if the process of one of these ranks ends before it has come.
    #[must_use]
    pub fn expecting(self, expected: Vec<(Rank, Member)>) -> Self {
        for (_, member) in &expected {
            // Any message makes a connection, whose end we then hear of.
            self.seat.post(member.endpoint, 0, true, Message::Watch, Vec::new());
        }
        Self { expected, ..self }
    }

    /// All who came, in the order of the ranks that they gave. It is handed out once.
    pub fn poll(&self) -> Result<Option<Vec<Member>>> {
        let mut contents = self.seat.inbox.lock();
        let Some(roster) = contents.roster.take() else {
            let is_lost = |(rank, member): &(Rank, Member)| {
                let cause = contents.lost.get(&member.endpoint.node)?;
                Some(cause.context(format_args!(
                    "rank {rank} ({member}) of the parent communicator is gone"
                )))
            };
            if let Some(why) = self.expected.iter().find_map(is_lost) {
                self.tell_root(Message::Cancel { meeting: self.venue.meeting, why });
            }
            let lost = contents.lost.get(&self.venue.root.node);
            return lost.map_or(Ok(None), |cause| {
                Err(cause.context(match self.venue.meeting {
                    FIRST_MEETING => "cannot reach the process that made the unique id",
                    _ => "cannot reach the rank that leads this call",
                }))
            });
        };
        drop(contents);
        if self.venue.root.node == self.seat.node.endpoint.node {
            // The others get their answer from this process, which may now be about to exit.
            self.seat.flush(10 * FLUSH_LIMIT);
        }
        roster.map(Some)
    }

    /// Whom the meeting waits for, in words. Asks the root, and gives it a moment to answer.
    pub fn absent(&self) -> String {
        self.tell_root(Message::Roll { meeting: self.venue.meeting });
        for _ in 0..200 {
            std::thread::sleep(Duration::from_millis(1));
            if let Some((count, first)) = self.seat.inbox.lock().absent.take() {
                return format!("{} to join", list_ranks(count, &first));
            }
        }
        format!("the root at {}, which does not answer", self.venue.root.address)
    }

    /// The mailbox of `rank` among `members`, who are some or all of those who came.
    pub fn mailbox(&self, rank: Rank, members: Vec<Member>) -> Mailbox {
        Mailbox { seat: self.seat.clone(), rank, members: members.into() }
    }

    fn tell_root(&self, message: Message) {
        self.seat.post(self.venue.root, 0, true, message, Vec::new());
    }
}

/// Equal for processes that share a kernel and a host name, unless `NCCL_HOSTID` says otherwise.
fn host_identity(settings: &Settings) -> u64 {
    let probed = || {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        log::host_name() + &boot.unwrap_or_default()
    };
    stable_hash(settings.host_id.clone().unwrap_or_else(probed).as_bytes())
}

/// How a rank writes to the others of its communicator. No call waits for a peer.
#[derive(Clone)]
pub struct Mailbox {
    seat: Arc<Seat>,
    rank: Rank,
    members: Arc<[Member]>,
}

impl Mailbox {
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
        format!("rank {peer} ({})", self.members[peer.index()])
    }

    /// Sends a letter, with up to 64 descriptors.
    pub fn send(&self, peer: Rank, tag: Tag, bytes: Vec<u8>, descriptors: Vec<Descriptor>) {
        self.post(peer, Message::Letter { from: self.rank.0, tag, bytes }, descriptors);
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
            None => absence.map_or(Ok(None), Err),
            letter => Ok(letter),
        }
    }

    /// The next letter with this tag, from any rank.
    pub fn try_receive_any(&self, tag: Tag) -> Option<Letter> {
        self.seat.inbox.take_any(tag)
    }

    /// Why `peer` is gone, if it is known to be. The first call starts to watch it.
    pub fn absence(&self, peer: Rank) -> Option<Error> {
        let member = &self.members[peer.index()];
        let mut contents = self.seat.inbox.lock();
        if contents.watched.insert(peer) {
            self.post(peer, Message::Watch, Vec::new());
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
        self.seat.node.submit(Command::Fail {
            job: self.seat.job,
            mailbox: self.seat.number,
            error,
        });
        self.seat.flush(FLUSH_LIMIT);
    }

    /// Waits briefly until the kernel has all that was sent.
    pub fn flush(&self) {
        self.seat.flush(FLUSH_LIMIT);
    }

    /// Tells the other ranks that this one has gone, even if clones of the mailbox remain.
    pub fn close(&self) {
        self.seat.close();
        self.seat.flush(FLUSH_LIMIT);
    }

    /// As [`Self::close`], but this rank can still lead a meeting while the result is kept.
    #[must_use]
    pub fn retire(&self) -> Self {
        let retired = Self { seat: Seat::open(self.seat.node, self.seat.secret), ..self.clone() };
        self.close();
        retired
    }

    /// A place, at `leader`, for some of these ranks to meet again. Each `occasion` is used once.
    pub fn venue(&self, leader: Rank, occasion: u64) -> Venue {
        let root = self.members[leader.index()].endpoint;
        Venue { secret: self.seat.secret, root, meeting: occasion.max(FIRST_MEETING + 1) }
    }

    fn post(&self, peer: Rank, message: Message, descriptors: Vec<Descriptor>) {
        let member = &self.members[peer.index()];
        self.seat.post(
            member.endpoint,
            member.mailbox,
            self.shares_host(peer),
            message,
            descriptors,
        );
    }
}
