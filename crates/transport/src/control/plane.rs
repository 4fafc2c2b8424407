//! A process's whole control plane, as a state machine: commands, socket events and time go in, and
//! actions on sockets come out.

use super::Time;
use super::exchange::{Exchange, Output};
use super::id::{Job, Secret};
use super::inbox::Inbox;
use super::links::{Action, Event, News, Site, SocketId, Switchboard};
use super::meeting::Arrival;
use super::wire::{Endpoint, Frame, Member, NodeId};
use crate::Error;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

/// Jobs that are remembered after their end here, to tell latecomers what it was.
const RETIRED_LIMIT: usize = 64;
/// How long a rank's last words may take to reach the kernel. A frozen peer must not hold it.
pub(super) const FLUSH_LIMIT: Time = Time::from_millis(300);
/// As `FLUSH_LIMIT`, for a roster, which may be megabytes long and without which the children fail.
const ROSTER_LIMIT: Time = Time::from_secs(5);

/// What the process's other threads ask for. Numbers are those of mailboxes.
pub(super) enum Command {
    OpenDesk(Secret),
    CloseDesk(Error),
    /// A mailbox goes to its meeting as it opens, so that no frame for the meeting falls in between.
    Open(Secret, u64, Arc<Inbox>, Option<Box<Arrival>>),
    Enrol(u64, u32, Arc<[Member]>),
    Post(Arc<Endpoint>, Frame),
    Fail(u64, Error),
    Close(u64),
    /// Hangs up once the kernel has everything that the job has queued.
    Flush(SyncSender<()>),
}

/// What the plane needs of the socket folder, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FolderNeed {
    /// There is no job.
    None,
    /// No more than it has.
    Same,
    /// A socket, if anyone knocks.
    OnKnock,
    Socket,
}

/// Someone who waits until frames have left the process.
struct Waiter {
    job: Job,
    /// Those for these processes; `None` for all.
    peers: Option<Vec<NodeId>>,
    deadline: Time,
    guest: Option<Arc<Inbox>>,
    _caller: Option<SyncSender<()>>,
}

pub(super) struct Plane {
    me: Arc<Endpoint>,
    switchboard: Switchboard,
    jobs: BTreeMap<Job, Exchange>,
    retired: VecDeque<Job>,
    waiters: Vec<Waiter>,
    /// Some communicator has had a rank that only the folder leads to.
    needs_folder: bool,
}

impl Plane {
    /// `seed` is secret and random: the handshakes' nonces come from it.
    pub(super) fn new(site: Site, seed: Secret) -> Self {
        let (me, (jobs, retired, waiters)) = (site.endpoint.clone(), Default::default());
        Self {
            me,
            switchboard: Switchboard::new(site, seed),
            jobs,
            retired,
            waiters,
            needs_folder: false,
        }
    }

    pub(super) fn obey(&mut self, job: Job, command: Command, now: Time) {
        if let Command::OpenDesk(secret) | Command::Open(secret, ..) = command {
            self.jobs.entry(job).or_insert_with(|| Exchange::new(self.me.node, secret));
        }
        match (command, self.jobs.get_mut(&job)) {
            (Command::Flush(caller), _) => {
                let deadline = now + FLUSH_LIMIT;
                return self.waiters.push(Waiter {
                    job,
                    peers: None,
                    deadline,
                    guest: None,
                    _caller: Some(caller),
                });
            }
            (_, None) => return,
            (Command::OpenDesk(_), Some(exchange)) => exchange.open_desk(),
            (Command::CloseDesk(why), Some(exchange)) => exchange.close_desk(&why),
            (Command::Open(_, number, inbox, arrival), Some(exchange)) => {
                exchange.open(number, inbox, arrival.map(|arrival| *arrival), now)
            }
            (Command::Enrol(number, rank, members), Some(exchange)) => {
                self.needs_folder |=
                    members.iter().any(|member| self.me.needs_folder(&member.endpoint));
                exchange.enrol(number, rank, members);
            }
            (Command::Post(to, frame), Some(exchange)) => exchange.post(to, frame),
            (Command::Fail(number, error), Some(exchange)) => exchange.fail(number, &error),
            (Command::Close(number), Some(exchange)) => exchange.close(number),
        }
        self.send_output(job, now);
        self.read_news(now);
    }

    /// Names a socket that a listener has given, and that leads to `from` if it is TCP.
    pub(super) fn accept(&mut self, from: Option<std::net::IpAddr>, now: Time) -> SocketId {
        let socket = self.switchboard.accept(from, now);
        self.read_news(now);
        socket
    }

    /// Closes the oldest connection that has proved nothing, and says whether there was one.
    pub(super) fn turn_a_stranger_away(&mut self) -> bool {
        self.switchboard.turn_a_stranger_away()
    }

    /// The size of the handshake message that `socket` is to be read for; `None` for a packet.
    pub(super) fn wanted(&self, socket: SocketId) -> Option<usize> {
        self.switchboard.wanted(socket)
    }

    pub(super) fn handle(&mut self, socket: SocketId, event: Event, now: Time) {
        let secret_of = |job| self.jobs.get(&job).map(|exchange| exchange.secret);
        self.switchboard.handle(socket, event, secret_of, now);
        self.read_news(now);
    }

    /// When [`Self::tick`] and [`Self::settle`] are next due.
    pub(super) fn deadline(&self) -> Option<Time> {
        let waiters = self.waiters.iter().map(|waiter| waiter.deadline);
        let jobs = self.jobs.values().filter_map(Exchange::deadline);
        waiters.chain(jobs).chain(self.switchboard.deadline()).min()
    }

    pub(super) fn tick(&mut self, now: Time) {
        let is_due = |exchange: &Exchange| exchange.deadline().is_some_and(|due| due <= now);
        let due = self.jobs.iter().filter(|(_, exchange)| is_due(exchange)).map(|(&job, _)| job);
        for job in due.collect::<Vec<_>>() {
            self.jobs.entry(job).and_modify(|exchange| exchange.tick(now));
            self.send_output(job, now);
        }
        self.switchboard.tick(now);
        self.read_news(now);
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.switchboard.poll_action()
    }

    /// Ends the waits for output that the kernel has taken. All actions must have been taken.
    pub(super) fn settle(&mut self, has_output: impl Fn(SocketId) -> bool, now: Time) {
        self.switchboard.finish_closing(&has_output, now);
        self.waiters.retain(|waiter| {
            let is_done = now >= waiter.deadline
                || self.switchboard.is_flushed(waiter.job, waiter.peers.as_deref(), &has_output);
            if let Some(guest) = waiter.guest.as_ref().filter(|_| is_done) {
                guest.excuse();
            }
            !is_done
        });
    }

    pub(super) fn folder_need(&self) -> FolderNeed {
        let need = |exchange: &Exchange| match exchange {
            _ if exchange.is_idle() => FolderNeed::None,
            _ if self.needs_folder => FolderNeed::Socket,
            _ if exchange.expects_strangers() => FolderNeed::OnKnock,
            _ => FolderNeed::Same,
        };
        self.jobs.values().map(need).max().unwrap_or(FolderNeed::None)
    }

    fn read_news(&mut self, now: Time) {
        while let Some(((job, node), news)) = self.switchboard.poll_news() {
            let Some(exchange) = self.jobs.get_mut(&job) else { continue };
            match news {
                News::Frame(frame) => exchange.receive(node, frame, now),
                News::Loss(cause) => exchange.lose(node, &cause),
            }
            self.send_output(job, now);
        }
    }

    fn send_output(&mut self, job: Job, now: Time) {
        let Some(exchange) = self.jobs.get_mut(&job) else { return };
        let (mut peers, mut guests) = (Vec::new(), Vec::new());
        while let Some(output) = exchange.poll_output(now) {
            match output {
                Output::Reach(peer) => self.switchboard.reach(job, exchange.secret, peer, now),
                Output::Send(node, frame) => {
                    peers.push(node);
                    self.switchboard.send((job, node), frame, false);
                }
                Output::SendLast(node, frame) => self.switchboard.send((job, node), frame, true),
                Output::Excuse(guest) => guests.push(guest),
            }
        }
        for guest in guests {
            let has_roster = matches!(guest.lock().roster, Some(Ok(_)));
            let deadline = now + if has_roster { ROSTER_LIMIT } else { FLUSH_LIMIT };
            let (peers, guest) = (Some(peers.clone()), Some(guest));
            self.waiters.push(Waiter { job, peers, deadline, guest, _caller: None });
        }
        if exchange.is_idle() {
            self.retire(job, now);
        }
    }

    /// Lets go of an idle job's links, and of the oldest such job.
    fn retire(&mut self, job: Job, now: Time) {
        self.switchboard.disconnect(job, true, now);
        if !self.retired.contains(&job) {
            self.retired.push_back(job);
        }
        if self.retired.len() > RETIRED_LIMIT
            && let Some(oldest) = self.retired.pop_front()
            && self.jobs.get(&oldest).is_some_and(Exchange::is_idle)
        {
            self.jobs.remove(&oldest);
            self.switchboard.disconnect(oldest, false, now);
        }
    }
}
