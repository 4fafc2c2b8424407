//! The control thread: it moves bytes between sockets and the [`Exchange`], and never blocks on
//! anything else.

use super::exchange::{Exchange, Output};
use super::handshake::Handshake;
use super::id::{Job, Secret};
use super::inbox::Inbox;
use super::stream::Stream;
use super::wire::{Endpoint, Frame, NodeId};
use crate::Error;
use crate::process::{Descriptor, random};
use ferrule_base::{ErrorKind, info, log};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};

/// Connections that may be waiting to prove themselves. Beyond it the oldest is dropped, so
/// strangers cost bounded memory and cannot keep real peers out.
const UNPROVEN_LIMIT: usize = 512;
/// How long to stop accepting when the process has no descriptor to spare.
const ACCEPT_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The epoll keys of the doorbell and of the TCP and Unix listeners. Connections follow.
const DOORBELL: u64 = 0;
const LISTENERS: [u64; 2] = [1, 2];

pub(super) enum Command {
    Host(Secret),
    Withdraw(Job),
    Open {
        secret: Secret,
        mailbox: u64,
        inbox: Arc<Inbox>,
    },
    Close {
        job: Job,
        mailbox: u64,
    },
    /// `nearby`: the peer may be on this host, so its Unix socket is worth a try.
    Post {
        job: Job,
        to: Endpoint,
        nearby: bool,
        frame: Frame,
        descriptors: Vec<Descriptor>,
    },
    Fail {
        job: Job,
        mailbox: u64,
        error: Error,
    },
    /// Answers once the kernel has everything that this job has queued.
    Flush(Job, SyncSender<()>),
}

struct Connection {
    stream: Stream,
    /// Known from the start for a connection that we dialled, else after the handshake.
    peer: Option<(Job, NodeId)>,
    dialled: Option<Endpoint>,
    handshake: Option<Handshake>,
    /// Frames that wait for the handshake.
    held: Vec<(Frame, Vec<Descriptor>)>,
    /// It has carried a frame, so is not a newcomer whose request is still on its way.
    used: bool,
    closing: bool,
    wants_to_write: bool,
}

impl Connection {
    fn is_flushed(&self) -> bool {
        !self.stream.has_output() && self.held.is_empty()
    }
}

pub(super) struct Reactor {
    me: NodeId,
    exchange: Exchange,
    epoll: Descriptor,
    doorbell: Arc<Descriptor>,
    listeners: [Descriptor; 2],
    accepting: bool,
    connections: HashMap<u64, Connection>,
    /// The connections to each process. Frames go by the first, which keeps them in order; there
    /// are two when both ends dialled at once.
    routes: HashMap<(Job, NodeId), Vec<u64>>,
    unproven: BTreeSet<u64>,
    next_key: u64,
    flushes: Vec<(Job, SyncSender<()>)>,
}

impl Reactor {
    pub(super) fn new(
        me: NodeId,
        doorbell: Arc<Descriptor>,
        listeners: [Descriptor; 2],
    ) -> io::Result<Self> {
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        epoll::add(&epoll, &doorbell, EventData::new_u64(DOORBELL), EventFlags::IN)?;
        for (listener, key) in listeners.iter().zip(LISTENERS) {
            epoll::add(&epoll, listener, EventData::new_u64(key), EventFlags::IN)?;
        }
        Ok(Self {
            me,
            exchange: Exchange::new(me),
            epoll,
            doorbell,
            listeners,
            accepting: true,
            connections: HashMap::new(),
            routes: HashMap::new(),
            unproven: BTreeSet::new(),
            next_key: LISTENERS[1] + 1,
            flushes: Vec::new(),
        })
    }

    pub(super) fn run(mut self, commands: &Receiver<Command>) {
        let mut events = [MaybeUninit::uninit(); 64];
        loop {
            let timeout = (!self.accepting).then_some(&ACCEPT_PAUSE);
            let ready = match rustix::io::retry_on_intr(|| {
                epoll::wait(&self.epoll, &mut events, timeout).map(|(ready, _)| {
                    ready.iter().map(|event| event.data.u64()).collect::<Vec<_>>()
                })
            }) {
                Ok(ready) => ready,
                Err(cause) => return log::error(format_args!("the control thread stops: {cause}")),
            };
            self.set_accepting(true);
            // Commands first: a peer's frame may be for a mailbox that one of them opens.
            let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
            for command in commands.try_iter() {
                self.obey(command);
                self.send_output();
            }
            for key in ready.into_iter().filter(|&key| key != DOORBELL) {
                match LISTENERS.iter().position(|&listener| listener == key) {
                    Some(listener) => self.accept(listener),
                    None => self.serve(key),
                }
                self.send_output();
            }
            let connections = &self.connections;
            self.flushes.retain(|(job, done)| {
                let mut ours =
                    connections.values().filter(|c| c.peer.is_some_and(|peer| peer.0 == *job));
                let pending = !ours.all(Connection::is_flushed);
                if !pending {
                    let _ = done.try_send(());
                }
                pending
            });
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Host(secret) => self.exchange.host(secret),
            Command::Withdraw(job) => self.exchange.withdraw(job),
            Command::Open { secret, mailbox, inbox } => self.exchange.open(secret, mailbox, inbox),
            Command::Close { job, mailbox } => self.exchange.close(job, mailbox),
            Command::Fail { job, mailbox, error } => self.exchange.fail(job, mailbox, error),
            Command::Flush(job, done) => self.flushes.push((job, done)),
            Command::Post { job, to, nearby, frame, descriptors } => {
                if to.node != self.me
                    && !self.routes.contains_key(&(job, to.node))
                    && let Err(cause) = self.dial(job, to, nearby)
                {
                    self.exchange.handle_loss(job, to.node, &loss(Some(to), cause));
                }
                self.exchange.post(job, to.node, frame, descriptors);
            }
        }
    }

    fn send_output(&mut self) {
        while let Some(output) = self.exchange.poll_output() {
            match output {
                Output::Send { job, node, frame, descriptors } => {
                    // With no route the process is lost, which its contacts have been told.
                    let Some(&[key, ..]) = self.routes.get(&(job, node)).map(Vec::as_slice) else {
                        continue;
                    };
                    let connection =
                        self.connections.get_mut(&key).expect("routes are connections");
                    connection.used = true;
                    match connection.handshake {
                        Some(_) => connection.held.push((frame, descriptors)),
                        None => connection.stream.queue_frame(&frame, descriptors),
                    }
                    self.write(key);
                }
                Output::Disconnect(job) => {
                    let ours = |c: &Connection| c.used && c.peer.is_some_and(|peer| peer.0 == job);
                    let keys: Vec<u64> = self
                        .connections
                        .iter()
                        .filter(|(_, c)| ours(c))
                        .map(|(&key, _)| key)
                        .collect();
                    for key in keys {
                        self.unroute(key);
                        self.connections
                            .entry(key)
                            .and_modify(|connection| connection.closing = true);
                        self.write(key);
                    }
                }
            }
        }
    }

    fn dial(&mut self, job: Job, peer: Endpoint, nearby: bool) -> io::Result<()> {
        let Some(secret) = self.exchange.secret(job) else { return Ok(()) };
        let nonce = random().map_err(io::Error::other)?;
        let (handshake, hello) = Handshake::dial(secret, self.me, peer.node, nonce);
        let mut stream = Stream::dial(peer, nearby)?;
        stream.queue_bytes(hello);
        let key = self.add(stream, handshake, Some((job, peer)))?;
        self.routes.insert((job, peer.node), vec![key]);
        Ok(())
    }

    fn accept(&mut self, listener: usize) {
        let accepted =
            Stream::accept(&self.listeners[listener], listener == 1).and_then(|stream| {
                let nonce = random().map_err(io::Error::other)?;
                self.add(stream, Handshake::Hello { me: self.me, nonce }, None)
            });
        let no_descriptor =
            |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        match accepted {
            Ok(key) => drop(self.unproven.insert(key)),
            Err(cause) if no_descriptor(&cause) => match self.unproven.pop_first() {
                Some(oldest) => drop(self.connections.remove(&oldest)),
                None => {
                    log::warn(format_args!("{}", Error::system("accept a peer", cause)));
                    self.set_accepting(false);
                }
            },
            Err(_) => {}
        }
        if self.unproven.len() > UNPROVEN_LIMIT {
            self.unproven.pop_first().and_then(|oldest| self.connections.remove(&oldest));
        }
    }

    fn set_accepting(&mut self, accepting: bool) {
        if std::mem::replace(&mut self.accepting, accepting) != accepting {
            let flags = if accepting { EventFlags::IN } else { EventFlags::empty() };
            for (listener, key) in self.listeners.iter().zip(LISTENERS) {
                // It is registered, and changing its flags needs no memory.
                let _ = epoll::modify(&self.epoll, listener, EventData::new_u64(key), flags);
            }
        }
    }

    fn add(
        &mut self,
        stream: Stream,
        handshake: Handshake,
        dialled: Option<(Job, Endpoint)>,
    ) -> io::Result<u64> {
        let key = self.next_key;
        self.next_key += 1;
        epoll::add(&self.epoll, &stream, EventData::new_u64(key), EventFlags::IN)?;
        let connection = Connection {
            stream,
            peer: dialled.map(|(job, endpoint)| (job, endpoint.node)),
            dialled: dialled.map(|(_, endpoint)| endpoint),
            handshake: Some(handshake),
            held: Vec::new(),
            used: false,
            closing: false,
            wants_to_write: false,
        };
        self.connections.insert(key, connection);
        Ok(key)
    }

    fn serve(&mut self, key: u64) {
        let read = self.read(key);
        // Even after a failed handshake: the answer says why.
        self.write(key);
        if let Err(cause) = read {
            self.remove(key, cause);
        }
    }

    fn read(&mut self, key: u64) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(()) };
        while let Some(handshake) = &mut connection.handshake {
            let Some(message) = connection.stream.read_bytes(handshake.wanted())? else {
                return Ok(());
            };
            let mut reply = Vec::new();
            let proved = handshake.handle(&message, |job| self.exchange.secret(job), &mut reply);
            connection.stream.queue_bytes(reply);
            let Some(peer) = proved.map_err(io::Error::other)? else { continue };
            connection.handshake = None;
            for (frame, descriptors) in connection.held.drain(..) {
                connection.stream.queue_frame(&frame, descriptors);
            }
            if self.unproven.remove(&key) {
                connection.peer = Some(peer);
                self.routes.entry(peer).or_default().push(key);
            }
        }
        let (job, node) = connection.peer.expect("the handshake has named the peer");
        while let Some((frame, descriptors)) = connection.stream.read_frame()? {
            connection.used = true;
            self.exchange.handle_frame(job, node, frame, descriptors);
        }
        Ok(())
    }

    fn write(&mut self, key: u64) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        let written = connection.stream.write().and_then(|()| {
            let wanted = connection.stream.has_output();
            if std::mem::replace(&mut connection.wants_to_write, wanted) != wanted {
                let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                epoll::modify(&self.epoll, &connection.stream, EventData::new_u64(key), flags)?;
            }
            Ok(())
        });
        match written {
            Ok(()) if connection.closing && connection.is_flushed() => {
                drop(self.connections.remove(&key))
            }
            Ok(()) => {}
            Err(cause) => {
                // The peer's last words may still be waiting, and they explain more than this.
                let _ = self.read(key);
                self.remove(key, cause);
            }
        }
    }

    /// Takes a connection out of the routes, and says whether it was its process's last.
    fn unroute(&mut self, key: u64) -> bool {
        let Some(peer) = self.connections.get(&key).and_then(|connection| connection.peer) else {
            return false;
        };
        let Some(keys) = self.routes.get_mut(&peer) else { return false };
        keys.retain(|&other| other != key);
        keys.is_empty() && self.routes.remove(&peer).is_some()
    }

    fn remove(&mut self, key: u64, cause: io::Error) {
        let was_last = self.unroute(key);
        self.unproven.remove(&key);
        let Some(connection) = self.connections.remove(&key) else { return };
        match connection.peer {
            Some((job, node)) if was_last => {
                let dialling = connection.dialled.filter(|_| connection.handshake.is_some());
                self.exchange.handle_loss(job, node, &loss(dialling, cause));
            }
            Some(_) => {}
            None => info!(Bootstrap, "turned away a connection: {cause}"),
        }
    }
}

/// Why a process is out of reach: we failed `dialling` it, or a working connection ended.
fn loss(dialling: Option<Endpoint>, cause: io::Error) -> Error {
    let ours = matches!(
        cause.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ETOOMANYREFS)
    );
    let words = match (dialling, cause.kind()) {
        _ if ours => return Error::system("talk to it", cause),
        (Some(peer), io::ErrorKind::ConnectionRefused) => {
            format!(
                "nothing listens at {}: its process has ended, or NCCL_SOCKET_IFNAME is wrong",
                peer.address
            )
        }
        (Some(peer), _) => format!("connecting to {} failed: {cause}", peer.address),
        (
            None,
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::ConnectionReset
            | io::ErrorKind::BrokenPipe,
        ) => "its process has ended".into(),
        (None, _) => format!("the connection to it broke: {cause}"),
    };
    Error::new(ErrorKind::Remote, words)
}
