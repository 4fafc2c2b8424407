//! Processes with real [`Plane`]s, on a pretend network under a pretend clock.

use crate::control::Time;
use crate::control::id::{Job, Secret};
use crate::control::links::{Action, Event, Fault, Packet, Route, Site, SocketId};
use crate::control::plane::{Command, Plane};
use crate::control::wire::{Endpoint, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

pub(super) const PEER_TIMEOUT: Time = Time::from_secs(60);
/// The one-way delay. With jitter, it is up to four times as long.
pub(super) const HOP: Time = Time::from_micros(100);
/// What the kernel takes to notice silence, as the real sockets are told to.
const SILENCE: Time = Time::from_secs(5);

/// SplitMix64.
pub(in crate::control) struct Dice(pub u64);

impl Dice {
    pub(in crate::control) fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |bits: u64, shift: u32, factor| (bits ^ (bits >> shift)).wrapping_mul(factor);
        let bits =
            mix(mix(mix(self.0, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1);
        (bits % limit as u64) as usize
    }

    pub(super) fn within(&mut self, limit: Time) -> Time {
        Time::from_nanos(self.below(limit.as_nanos() as usize + 1) as u64)
    }
}

pub(super) struct Process {
    plane: Plane,
    pub endpoint: Arc<Endpoint>,
    pub host: usize,
    pub is_dead: bool,
    /// What has happened to it since it was frozen.
    backlog: Option<Vec<Happening>>,
    timer: Option<Time>,
    /// The wire and the end of it that each open socket is.
    pub sockets: BTreeMap<SocketId, (usize, usize)>,
    pub most_sockets: usize,
    pub bytes_sent: usize,
}

/// A connection. End 0 has dialled.
struct Wire {
    processes: [usize; 2],
    sockets: [Option<SocketId>; 2],
    is_closed: [bool; 2],
    /// When the last thing sent to each end arrives, since nothing overtakes.
    arrivals: [Time; 2],
    /// The NIC that it uses on both hosts, if it is TCP.
    nic: Option<u8>,
    /// What was on its way is lost, and so is all that follows.
    is_severed: bool,
}

enum Happening {
    Accept(usize),
    /// For one end of a wire.
    Arrival(usize, usize, Event),
    NoAnswer(SocketId, Fault),
    Timer,
    /// The process's own threads have something to do.
    Wake,
}

pub(super) struct Network {
    pub now: Time,
    pub dice: Dice,
    pub has_jitter: bool,
    pub processes: Vec<Process>,
    wires: Vec<Wire>,
    /// Hosts' NICs that are cut.
    cut: BTreeSet<(usize, u8)>,
    agenda: BTreeMap<(Time, u64), (usize, Happening)>,
    scheduled: u64,
}

impl Network {
    pub(super) fn new(seed: u64) -> Self {
        let (processes, wires, cut, agenda) = Default::default();
        Self {
            now: Time::ZERO,
            dice: Dice(seed),
            has_jitter: false,
            processes,
            wires,
            cut,
            agenda,
            scheduled: 0,
        }
    }

    /// Adds a process with an address on each of `nics`. NICs 0 and 1 work; at NIC 2's address
    /// something else refuses, and NIC 3's leads nowhere.
    pub(super) fn spawn(&mut self, host: usize, nics: &[u8]) {
        let index = self.processes.len();
        let address = |&nic| {
            IpAddr::from(Ipv4Addr::from_bits(u32::from_be_bytes([10, nic, 0, 0]) + host as u32))
        };
        let (node, addresses) = (NodeId(index as u64), nics.iter().map(address).collect());
        let endpoint = Arc::new(Endpoint {
            node,
            network: host as u64,
            folder: 0,
            port: index as u16,
            addresses,
        });
        let site = Site {
            endpoint: endpoint.clone(),
            scopes: Vec::new(),
            peer_timeout: Some(PEER_TIMEOUT),
        };
        let (is_dead, backlog, timer, sockets, most_sockets, bytes_sent) = Default::default();
        let plane = Plane::new(site, Secret([index as u8; 32]));
        self.processes.push(Process {
            plane,
            endpoint,
            host,
            is_dead,
            backlog,
            timer,
            sockets,
            most_sockets,
            bytes_sent,
        });
    }

    pub(super) fn submit(&mut self, process: usize, job: Job, command: Command) {
        self.processes[process].plane.obey(job, command, self.now);
        self.act(process);
    }

    pub(super) fn wake(&mut self, process: usize, after: Time) {
        self.schedule(self.now + after, process, Happening::Wake);
    }

    /// Lets the next thing happen, if that is by `limit`, and says to which process.
    pub(super) fn step(&mut self, limit: Time) -> Option<usize> {
        loop {
            let ((time, _), (index, happening)) =
                self.agenda.first_entry().filter(|next| next.key().0 <= limit)?.remove_entry();
            self.now = time;
            match &mut self.processes[index] {
                Process { is_dead: true, .. } => {}
                Process { backlog: Some(backlog), .. } => backlog.push(happening),
                _ => {
                    self.deliver(index, happening);
                    self.act(index);
                    return Some(index);
                }
            }
        }
    }

    fn deliver(&mut self, index: usize, happening: Happening) {
        let (process, now) = (&mut self.processes[index], self.now);
        match happening {
            Happening::Accept(number) => {
                let wire = &mut self.wires[number];
                let from = wire.nic.map(|nic| [10, nic, 0, 0].into());
                let socket = *wire.sockets[1].insert(process.plane.accept(from, now));
                process.sockets.insert(socket, (number, 1));
            }
            Happening::Arrival(number, end, event) => {
                let wire = &mut self.wires[number];
                let is_lost = wire.is_severed && !matches!(event, Event::Failed(Fault::Broken(_)));
                let Some(socket) = wire.sockets[end].filter(|_| !is_lost && !wire.is_closed[end])
                else {
                    return;
                };
                match &event {
                    Event::Failed(_) => {
                        (wire.is_closed[end], _) = (true, process.sockets.remove(&socket))
                    }
                    Event::Read(packet) => assert!(
                        process.plane.wanted(socket).is_none_or(|size| size == packet.head.len())
                    ),
                    Event::Connected => {}
                }
                let is_connected = matches!(event, Event::Connected);
                process.plane.handle(socket, event, now);
                if is_connected {
                    self.transmit(number, 1, Happening::Accept(number));
                }
            }
            Happening::NoAnswer(socket, fault) => {
                process.plane.handle(socket, Event::Failed(fault), now)
            }
            Happening::Timer if process.timer.take_if(|due| *due <= now).is_some() => {
                process.plane.tick(now)
            }
            Happening::Timer | Happening::Wake => {}
        }
    }

    /// Does what a process's plane wants done, as the control thread would.
    fn act(&mut self, index: usize) {
        for settles in [true, false] {
            while let Some(action) = self.processes[index].plane.poll_action() {
                match action {
                    Action::Dial(socket, route) => self.dial(index, socket, route),
                    Action::Write(socket, packet) => self.write(index, socket, packet),
                    Action::Close(socket) => {
                        if let Some((wire, end)) = self.processes[index].sockets.remove(&socket) {
                            self.close(wire, end, Fault::Ended);
                        }
                    }
                }
            }
            if settles {
                self.processes[index].plane.settle(|_| false, self.now);
            }
        }
        let process = &mut self.processes[index];
        process.most_sockets = process.most_sockets.max(process.sockets.len());
        if let Some(due) =
            process.plane.deadline().filter(|&due| process.timer.is_none_or(|set| due < set))
        {
            process.timer = Some(due);
            self.schedule(due.max(self.now), index, Happening::Timer);
        }
    }

    fn dial(&mut self, index: usize, socket: SocketId, route: Route) {
        let (target, nic) = match route {
            Route::Abstract(node) | Route::Folder(node) => (node.0 as usize, None),
            Route::Tcp(std::net::SocketAddr::V4(address)) => {
                (address.port().into(), Some(address.ip().octets()[1]))
            }
            Route::Tcp(_) => unreachable!("all addresses are IPv4"),
        };
        let processes = [index, target];
        let (delay, fault) = match nic {
            Some(nic) if self.is_blocked(processes, nic) => {
                (SILENCE, Fault::Broken("timed out".into()))
            }
            _ if nic == Some(2) || self.processes[target].is_dead => (2 * HOP, Fault::Refused),
            _ => {
                let (number, arrivals) = (self.wires.len(), [self.now + HOP; 2]);
                self.wires.push(Wire {
                    processes,
                    sockets: [Some(socket), None],
                    is_closed: [false; 2],
                    arrivals,
                    nic,
                    is_severed: false,
                });
                self.processes[index].sockets.insert(socket, (number, 0));
                return self.schedule(
                    self.now + 2 * HOP,
                    index,
                    Happening::Arrival(number, 0, Event::Connected),
                );
            }
        };
        self.schedule(self.now + delay, index, Happening::NoAnswer(socket, fault));
    }

    fn is_blocked(&self, processes: [usize; 2], nic: u8) -> bool {
        let [here, there] = processes.map(|process| self.processes[process].host);
        here != there
            && (nic == 3 || [here, there].iter().any(|&host| self.cut.contains(&(host, nic))))
    }

    fn write(&mut self, index: usize, socket: SocketId, packet: Packet) {
        let process = &mut self.processes[index];
        if let Some(&(wire, end)) = process.sockets.get(&socket) {
            process.bytes_sent += packet.head.len() + packet.body.len();
            self.transmit(wire, 1 - end, Happening::Arrival(wire, 1 - end, Event::Read(packet)));
        }
    }

    /// The other end learns of it as `fault`, after all that was sent.
    fn close(&mut self, wire: usize, end: usize, fault: Fault) {
        if !std::mem::replace(&mut self.wires[wire].is_closed[end], true)
            && !self.wires[wire].is_severed
        {
            self.transmit(wire, 1 - end, Happening::Arrival(wire, 1 - end, Event::Failed(fault)));
        }
    }

    fn transmit(&mut self, wire: usize, end: usize, happening: Happening) {
        let delay = HOP + if self.has_jitter { self.dice.within(3 * HOP) } else { Time::ZERO };
        let wire = &mut self.wires[wire];
        let (time, process) = (wire.arrivals[end].max(self.now + delay), wire.processes[end]);
        wire.arrivals[end] = time;
        if !wire.is_severed {
            self.schedule(time, process, happening);
        }
    }

    fn schedule(&mut self, time: Time, process: usize, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), (process, happening));
    }

    /// Ends a process without a word. Its kernel closes its sockets, or resets those with unread data.
    pub(super) fn kill(&mut self, index: usize) {
        self.processes[index].is_dead = true;
        for wire in 0..self.wires.len() {
            if let Some(end) = self.wires[wire].processes.iter().position(|&each| each == index) {
                let fault = if self.dice.below(2) == 0 {
                    Fault::Ended
                } else {
                    Fault::Broken("reset".into())
                };
                self.close(wire, end, fault);
            }
        }
    }

    pub(super) fn freeze(&mut self, index: usize) {
        self.processes[index].backlog.get_or_insert_default();
    }

    pub(super) fn thaw(&mut self, index: usize) {
        // They go before all that is still to come.
        for (happening, place) in
            self.processes[index].backlog.take().into_iter().flatten().zip(0..)
        {
            self.agenda.insert(
                (self.now - Time::from_nanos(1), (1 << 63) + self.scheduled + place),
                (index, happening),
            );
        }
    }

    /// Resets one of the TCP connections, if there is any.
    pub(super) fn reset_a_connection(&mut self) {
        let is_live =
            |wire: &&Wire| wire.nic.is_some() && !wire.is_severed && wire.is_closed == [false; 2];
        let live =
            Vec::from_iter((0..self.wires.len()).filter(|&wire| is_live(&&self.wires[wire])));
        if !live.is_empty() {
            let wire = live[self.dice.below(live.len())];
            self.sever(wire, Time::ZERO, 10 * HOP);
        }
    }

    pub(super) fn cut(&mut self, host: usize, nic: u8) {
        self.cut.insert((host, nic));
        for number in 0..self.wires.len() {
            let wire = &self.wires[number];
            if !wire.is_severed && wire.nic.is_some_and(|nic| self.is_blocked(wire.processes, nic))
            {
                self.sever(number, SILENCE / 2, SILENCE);
            }
        }
    }

    /// Each end notices at its own time.
    fn sever(&mut self, wire: usize, soonest: Time, spread: Time) {
        self.wires[wire].is_severed = true;
        for end in 0..2 {
            let time =
                self.wires[wire].arrivals[end].max(self.now) + soonest + self.dice.within(spread);
            let broken = Event::Failed(Fault::Broken("reset or timed out".into()));
            self.schedule(
                time,
                self.wires[wire].processes[end],
                Happening::Arrival(wire, end, broken),
            );
        }
    }
}
