//! The control thread: it moves packets between sockets and the [`Plane`], and never blocks on
//! anything else.

use super::folder::Folder;
use super::stream::{Stream, abstract_name};
use crate::Error;
use crate::control::Time;
use crate::control::id::{Job, Secret};
use crate::control::links::{Action, Event, Fault, Route, Site, SocketId};
use crate::control::plane::{Command, FolderNeed, Plane};
use crate::process::{Descriptor, lock};
use ferrule_base::{log, warn};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, Result, retry_on_intr};
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// How long to stop accepting when the process has no descriptor to spare.
const ACCEPT_PAUSE: Time = Time::from_millis(100);
/// How long that may go on before those who wait for peers are told. In a burst, it soon passes.
const SHORTAGE_LIMIT: Time = Time::from_secs(3);
const KNOCK_INTERVAL: Time = Time::from_millis(50);
/// The packets read from one socket before the others have their turn.
const BURST: usize = 64;

/// Epoll keys, above those of all sockets. Listeners' follow, with the folder's last.
const DOORBELL: u64 = 1 << 63;
const FIRST_LISTENER: u64 = DOORBELL + 1;

/// What the control thread shares with the others.
pub(super) struct Shared {
    doorbell: Descriptor,
    /// Set from a ring until the control thread has woken, so that a burst rings once.
    is_rung: AtomicBool,
    shortage: Mutex<Option<Error>>,
}

impl Shared {
    pub(super) fn ring(&self) {
        if !self.is_rung.swap(true, Ordering::AcqRel) {
            // It fails only when it has been rung 2^64 times already.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    pub(super) fn shortage(&self) -> Option<Error> {
        lock(&self.shortage).clone()
    }
}

struct Socket {
    stream: Stream,
    is_dialling: bool,
    wants_to_write: bool,
}

pub(super) struct Reactor {
    plane: Plane,
    start: Instant,
    silence_limit: Time,
    epoll: Descriptor,
    shared: Arc<Shared>,
    listeners: Vec<Descriptor>,
    folder: Folder,
    /// When to look for a knock next, and whether making the folder's socket has failed.
    knock_due: Option<Time>,
    folder_has_failed: bool,
    /// Since when accepting has failed for want of descriptors, and when it is tried again.
    short_since: Option<Time>,
    paused_until: Option<Time>,
    sockets: HashMap<u64, Socket>,
}

impl Reactor {
    pub(super) fn new(
        site: Site,
        seed: Secret,
        listeners: Vec<Descriptor>,
        folder: Folder,
    ) -> Result<(Self, Arc<Shared>)> {
        let epoll = Descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let doorbell =
            Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        for (source, key) in [&doorbell].into_iter().chain(&listeners).zip(DOORBELL..) {
            epoll::add(&epoll, source, EventData::new_u64(key), EventFlags::IN)?;
        }
        let shared =
            Arc::new(Shared { doorbell, is_rung: false.into(), shortage: Mutex::new(None) });
        let reactor = Self {
            silence_limit: site.silence_limit(),
            plane: Plane::new(site, seed),
            start: Instant::now(),
            epoll,
            shared: shared.clone(),
            listeners,
            folder,
            knock_due: None,
            folder_has_failed: false,
            short_since: None,
            paused_until: None,
            sockets: HashMap::new(),
        };
        Ok((reactor, shared))
    }

    pub(super) fn run(mut self, commands: &Receiver<(Job, Command)>) {
        let (mut events, mut ready) = ([MaybeUninit::uninit(); 64], Vec::new());
        loop {
            let due = self.plane.deadline();
            let wake = [due, self.knock_due, self.paused_until].into_iter().flatten().min();
            let timeout =
                wake.and_then(|wake| Timespec::try_from(wake.saturating_sub(self.now())).ok());
            let waited = retry_on_intr(|| {
                let (events, _) = epoll::wait(&self.epoll, &mut events, timeout.as_ref())?;
                ready.extend(events.iter().map(|event| event.data.u64()));
                Ok(())
            });
            if let Err(cause) = waited {
                return log::error(format_args!("the control thread stops: {cause}"));
            }
            if ready.contains(&DOORBELL) {
                let _ = rustix::io::read(&self.shared.doorbell, &mut [0; 8]);
                self.shared.is_rung.swap(false, Ordering::AcqRel);
            }
            // Commands first: a peer's frame may be for a mailbox that one of them opens.
            self.obey(commands);
            for key in ready.drain(..).filter(|&key| key != DOORBELL) {
                match key.checked_sub(FIRST_LISTENER) {
                    Some(listener) => self.accept(listener as usize),
                    None => self.serve(SocketId(key)),
                }
            }
            let now = self.now();
            if due.is_some_and(|due| due <= now) {
                self.plane.tick(now);
            }
            // A command that was left without a ring may bear on a failure that has just come.
            fence(Ordering::SeqCst);
            self.obey(commands);
            self.mind_the_doors(now);
            let has_output = |socket: SocketId| {
                self.sockets.get(&socket.0).is_some_and(|s| s.stream.has_output())
            };
            self.plane.settle(has_output, now);
            self.act();
        }
    }

    fn now(&self) -> Time {
        self.start.elapsed()
    }

    fn obey(&mut self, commands: &Receiver<(Job, Command)>) {
        for (job, command) in commands.try_iter() {
            self.plane.obey(job, command, self.now());
        }
        self.act();
    }

    /// Does all that the plane wants done, and all that follows from that.
    fn act(&mut self) {
        while let Some(action) = self.plane.poll_action() {
            match action {
                Action::Dial(id, route) => match self.dial(id, route) {
                    Ok(()) if route.is_local() => self.tell(id, Event::Connected),
                    Ok(()) => {}
                    Err(fault) => self.tell(id, Event::Failed(fault)),
                },
                Action::Write(id, packet) => {
                    self.sockets.entry(id.0).and_modify(|socket| socket.stream.queue(packet));
                    self.write(id);
                }
                Action::Close(id) => self.close(id),
            }
        }
    }

    fn tell(&mut self, id: SocketId, event: Event) {
        self.plane.handle(id, event, self.now());
    }

    fn dial(&mut self, id: SocketId, route: Route) -> std::result::Result<(), Fault> {
        let stream = match route {
            Route::Abstract(node) => Stream::dial_locally(abstract_name(node))?,
            Route::Folder(node) => self.folder.dial(node)?,
            Route::Tcp(address) => Stream::dial(address, self.silence_limit)?,
        };
        Ok(self.add(id, stream, !route.is_local())?)
    }

    fn add(&mut self, id: SocketId, stream: Stream, is_dialling: bool) -> Result<()> {
        epoll::add(&self.epoll, &stream, EventData::new_u64(id.0), interest(is_dialling))?;
        self.sockets.insert(id.0, Socket { stream, is_dialling, wants_to_write: is_dialling });
        Ok(())
    }

    fn accept(&mut self, listener: usize) {
        let Some(listener) = self.listeners.get(listener).or(self.folder.listener.as_ref()) else {
            return;
        };
        let now = self.now();
        match Stream::accept(listener, self.silence_limit) {
            Ok((stream, from)) => {
                if self.short_since.take().is_some() {
                    *lock(&self.shared.shortage) = None;
                }
                let id = self.plane.accept(from, now);
                match self.add(id, stream, false) {
                    Ok(()) => self.serve(id),
                    Err(cause) => self.tell(id, Event::Failed(cause.into())),
                }
            }
            Err(Errno::MFILE | Errno::NFILE) if self.plane.turn_a_stranger_away() => self.act(),
            Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                if now - *self.short_since.get_or_insert(now) >= SHORTAGE_LIMIT {
                    *lock(&self.shared.shortage) = Some(Error::system("accept a peer", cause));
                }
                self.paused_until = Some(now + ACCEPT_PAUSE);
                self.set_accepting(EventFlags::empty());
            }
            Err(_) => {}
        }
    }

    fn set_accepting(&self, flags: EventFlags) {
        for (listener, key) in
            self.listeners.iter().chain(&self.folder.listener).zip(FIRST_LISTENER..)
        {
            // It is registered, and changing its flags needs no memory.
            let _ = epoll::modify(&self.epoll, listener, EventData::new_u64(key), flags);
        }
    }

    /// Ends a pause in accepting, and opens or closes the socket in the folder.
    fn mind_the_doors(&mut self, now: Time) {
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.set_accepting(EventFlags::IN);
        }
        let need = self.plane.folder_need();
        if need == FolderNeed::None {
            self.folder.close();
        }
        if need < FolderNeed::OnKnock || self.folder.listener.is_some() || self.folder_has_failed {
            self.knock_due = None;
            return;
        }
        let is_due = self.knock_due.take_if(|due| *due <= now).is_some();
        self.knock_due.get_or_insert(now + KNOCK_INTERVAL);
        if need == FolderNeed::Socket || (is_due && self.folder.has_knock()) {
            let key = EventData::new_u64(FIRST_LISTENER + self.listeners.len() as u64);
            let listening = self.folder.listen();
            if let Err(cause) = listening
                .and_then(|listener| Ok(epoll::add(&self.epoll, listener, key, EventFlags::IN)?))
            {
                warn!(
                    "{}; see FERRULE_SOCKET_DIR",
                    Error::system("make a socket for this host's other containers", cause)
                );
                self.folder_has_failed = true;
                self.folder.close();
            }
        }
    }

    fn serve(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id.0) else { return };
        if std::mem::take(&mut socket.is_dialling) {
            match socket.stream.finish_dialling() {
                Ok(()) => self.tell(id, Event::Connected),
                Err(cause) => self.fail(id, cause.into()),
            }
            return self.act();
        }
        if socket.wants_to_write {
            self.write(id);
        }
        for _ in 0..BURST {
            let read = self.read(id);
            if let Err(fault) = &read {
                self.fail(id, fault.clone());
            }
            // Before the next read: this may close the socket.
            self.act();
            if read != Ok(true) {
                break;
            }
        }
    }

    /// Hands the plane one packet, and says whether there was one.
    fn read(&mut self, id: SocketId) -> std::result::Result<bool, Fault> {
        let Some(socket) = self.sockets.get_mut(&id.0) else { return Ok(false) };
        let packet = socket.stream.read(self.plane.wanted(id))?;
        Ok(packet.map(|packet| self.tell(id, Event::Read(packet))).is_some())
    }

    fn write(&mut self, id: SocketId) {
        let Some(socket) = self.sockets.get_mut(&id.0) else { return };
        let written = socket.stream.write().and_then(|()| {
            let wanted = socket.stream.has_output();
            if std::mem::replace(&mut socket.wants_to_write, wanted) != wanted {
                epoll::modify(
                    &self.epoll,
                    &socket.stream,
                    EventData::new_u64(id.0),
                    interest(wanted),
                )?;
            }
            Ok(())
        });
        if let Err(cause) = written {
            // The peer's last words may still be waiting, and they explain more than this.
            while self.plane.wanted(id).is_none() && self.read(id) == Ok(true) {}
            self.fail(id, cause.into());
        }
    }

    fn fail(&mut self, id: SocketId, fault: Fault) {
        self.close(id);
        self.tell(id, Event::Failed(fault));
    }

    fn close(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.remove(&id.0) {
            // Closing alone would leave it registered while a child, about to exec, shares it.
            let _ = epoll::delete(&self.epoll, &socket.stream);
        }
    }
}

fn interest(wants_to_write: bool) -> EventFlags {
    if wants_to_write { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}
