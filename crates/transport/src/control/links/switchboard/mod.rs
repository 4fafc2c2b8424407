//! All the links of a process, and the sockets under them.

mod connecting;

use super::admission::Admission;
use super::dial::{Dial, Subnets};
use super::handshake::Handshake;
use super::packet::{Head, LinkId, Packet};
use super::sequence::Sequence;
use super::{Action, Event, Fault, News, Peer, Route, Site, SocketId};
use crate::Error;
use crate::control::Time;
use crate::control::id::{Job, Secret};
use crate::control::wire::{Endpoint, Frame, NodeId};
use ferrule_base::{ErrorKind, info};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// How long a link whose job has ended here waits for a frozen peer to take its last frames.
const CLOSING_LIMIT: Time = Time::from_secs(600);
/// The same, if it has never reached the peer.
const LAST_DIAL: Time = Time::from_secs(2);

struct Link {
    peer: Peer,
    secret: Secret,
    endpoint: Arc<Endpoint>,
    sequence: Sequence,
    /// Its proved connections, each with whether it is local. Frames go by the newest.
    sockets: Vec<(SocketId, bool)>,
    has_connected: bool,
    /// We have sent our last frame.
    is_parting: bool,
    /// The peer has closed one of its connections, which it does only with the link.
    has_ended: bool,
    /// The peer has said farewell: it has no more use for the job.
    has_left: bool,
}

/// A socket that we dialled, or that carries a link.
struct Connection {
    link: LinkId,
    /// Until the handshake is over: the handshake, the route, and a hello still to be sent.
    greeting: Option<(Handshake, Route, Vec<u8>)>,
}

pub(in crate::control) struct Switchboard {
    site: Site,
    seed: Secret,
    /// Numbers sockets, links and nonces.
    counter: u64,
    admission: Admission,
    connections: BTreeMap<SocketId, Connection>,
    links: BTreeMap<LinkId, Link>,
    /// The links in use. Frames go by the first; there are two where both ends dialled at once.
    routes: BTreeMap<Peer, Vec<LinkId>>,
    dials: BTreeMap<LinkId, Dial>,
    closing: BTreeMap<LinkId, Time>,
    /// Losses that wait, since the peer's last words may yet come by another way.
    losses: BTreeMap<Peer, Error>,
    subnets: Subnets,
    actions: VecDeque<Action>,
    news: VecDeque<(Peer, News)>,
}

impl Switchboard {
    pub(in crate::control) fn new(site: Site, seed: Secret) -> Self {
        let (admission, connections, links, routes, dials, closing, losses, subnets, actions, news) =
            Default::default();
        Self {
            site,
            seed,
            counter: 0,
            admission,
            connections,
            links,
            routes,
            dials,
            closing,
            losses,
            subnets,
            actions,
            news,
        }
    }

    pub(in crate::control) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(in crate::control) fn poll_news(&mut self) -> Option<(Peer, News)> {
        self.news.pop_front().or_else(|| {
            let is_silent = |peer: &&Peer| {
                !self.routes.contains_key(peer) && !self.admission.has_call_from(**peer)
            };
            let peer = *self.losses.keys().find(is_silent)?;
            Some((peer, News::Loss(self.losses.remove(&peer)?)))
        })
    }

    /// Starts a link to the process at `endpoint`, unless there is one.
    pub(in crate::control) fn reach(
        &mut self,
        job: Job,
        secret: Secret,
        endpoint: Arc<Endpoint>,
        now: Time,
    ) {
        if !self.routes.contains_key(&(job, endpoint.node)) {
            let id = (self.site.endpoint.node, self.next_number());
            self.add_link(id, (job, endpoint.node), secret, endpoint);
            self.dial(id, now);
        }
    }

    /// Sends a frame, unless there is no link: then the peer's loss has been or will be reported.
    pub(in crate::control) fn send(&mut self, peer: Peer, frame: Frame, is_last: bool) {
        if let Some(&[id, ..]) = self.routes.get(&peer).map(Vec::as_slice) {
            self.push(id, Some(frame), is_last);
        }
    }

    /// Closes a job's links once their frames have arrived. `spares_new` leaves those open that
    /// have carried nothing: their question is still on its way.
    pub(in crate::control) fn disconnect(&mut self, job: Job, spares_new: bool, now: Time) {
        let routes = self.routes.range((job, NodeId(0))..=(job, NodeId(u64::MAX)));
        for id in Vec::from_iter(routes.flat_map(|(_, ids)| ids).copied()) {
            match (self.links[&id].sequence.is_unused(), id.0 == self.site.endpoint.node) {
                (true, false) if spares_new => {}
                (true, true) => drop(self.remove_link(id)),
                _ => {
                    self.unroute(id);
                    let limit =
                        if self.links[&id].has_connected { CLOSING_LIMIT } else { LAST_DIAL };
                    self.closing.insert(id, now + limit);
                    self.push(id, None, false);
                }
            }
        }
    }

    pub(in crate::control) fn finish_closing(
        &mut self,
        has_output: &impl Fn(SocketId) -> bool,
        now: Time,
    ) {
        let is_done = |&(id, &deadline): &(&LinkId, &Time)| {
            let link = &self.links[id];
            now >= deadline || (link.sequence.is_delivered() && link.is_flushed(has_output))
        };
        for id in Vec::from_iter(self.closing.iter().filter(is_done).map(|(&id, _)| id)) {
            self.remove_link(id);
        }
    }

    /// Whether the kernel has all that `job` has sent to `peers`, or with `None`, to anyone.
    pub(in crate::control) fn is_flushed(
        &self,
        job: Job,
        peers: Option<&[NodeId]>,
        has_output: &impl Fn(SocketId) -> bool,
    ) -> bool {
        let is_meant = |link: &&Link| {
            link.peer.0 == job && peers.is_none_or(|peers| peers.contains(&link.peer.1))
        };
        self.links.values().filter(is_meant).all(|link| link.is_flushed(has_output))
    }

    pub(in crate::control) fn deadline(&self) -> Option<Time> {
        let stranger = self.admission.oldest_stranger().map(|(_, deadline)| deadline);
        let dials = self.dials.values().filter_map(Dial::deadline);
        dials.chain(self.closing.values().copied()).chain(stranger).min()
    }

    pub(in crate::control) fn tick(&mut self, now: Time) {
        for id in Vec::from_iter(self.dials.keys().copied()) {
            self.start_attempts(id, now);
        }
        self.turn_the_unwanted_away(now);
    }

    pub(in crate::control) fn handle(
        &mut self,
        socket: SocketId,
        event: Event,
        secret_of: impl Fn(Job) -> Option<Secret>,
        now: Time,
    ) {
        if let Some(applicant) = self.admission.remove(socket) {
            if let Event::Read(packet) = event
                && let Err(why) = self.examine(socket, applicant, &packet, secret_of)
            {
                info!(Bootstrap, "turned away a connection: {why}");
                self.actions.push_back(Action::Close(socket));
            }
            return;
        }
        let Some(Connection { link, greeting }) = self.connections.get_mut(&socket) else { return };
        let id = *link;
        match (event, greeting) {
            (Event::Connected, Some((_, _, hello))) => {
                self.actions.push_back(Action::Write(socket, Packet::plain(std::mem::take(hello))));
                self.dials.entry(id).and_modify(|dial| dial.connected(socket));
            }
            (Event::Connected, None) => {}
            (Event::Read(packet), Some((handshake, route, _))) => {
                let (route, mut proof) = (*route, Vec::new());
                match handshake.handle(&packet.head, |_| None, &mut proof) {
                    Ok(_) => self.open(id, socket, route, proof),
                    Err(refusal) => {
                        self.actions.push_back(Action::Close(socket));
                        self.attempt_failed(id, socket, Fault::Rejected(refusal), now);
                    }
                }
            }
            (Event::Read(packet), None) => self.receive(id, packet),
            (Event::Failed(fault), Some(_)) => self.attempt_failed(id, socket, fault, now),
            (Event::Failed(fault), None) => self.connection_failed(id, socket, fault, now),
        }
    }

    fn receive(&mut self, id: LinkId, packet: Packet) {
        let broken = |why| Error::new(ErrorKind::Remote, why);
        let (head, link) = (packet.read_head(), self.link(id));
        match head {
            Some(Head::Receipt(count)) => link.sequence.acknowledge(count),
            Some(Head::Numbered { number, received, is_last, contents }) => {
                link.sequence.acknowledge(received);
                match link.sequence.admit(number, packet.body.len()) {
                    Some(true) => {}
                    Some(false) => {
                        link.sequence.owe_receipt();
                        return self.write(id);
                    }
                    None => return self.lose(id, broken("some of its messages are missing")),
                }
                if contents.is_none() && !is_last {
                    link.has_left = true;
                    link.sequence.owe_receipt();
                }
                let (peer, is_parting, Packet { body, descriptors, .. }) =
                    (link.peer, link.is_parting, packet);
                if let Some((from, to, message)) = contents {
                    let frame =
                        Frame { from, to, message: message.into_owned(), body, descriptors };
                    self.news.push_back((peer, News::Frame(frame)));
                }
                match (is_last, is_parting) {
                    (true, true) => drop(self.remove_link(id)),
                    (true, false) => self.push(id, None, true),
                    (false, _) => self.write(id),
                }
            }
            Some(Head::Forgotten) => {
                self.lose(id, broken("it has left, or has given this process up for lost"))
            }
            Some(Head::Open { .. }) | None => {
                self.lose(id, broken("it sent a message that cannot be read"))
            }
        }
    }

    fn connection_failed(&mut self, id: LinkId, socket: SocketId, fault: Fault, now: Time) {
        self.connections.remove(&socket);
        let link = self.link(id);
        let place =
            link.sockets.iter().position(|&(each, _)| each == socket).expect("it is attached");
        let (_, is_local) = link.sockets.remove(place);
        link.has_ended |= is_local || fault == Fault::Ended;
        if place == link.sockets.len() {
            link.sequence.rewind();
        }
        match fault {
            Fault::Ours(cause) => self.lose(id, cause),
            _ if !link.sockets.is_empty() => self.write(id),
            _ if link.has_ended && link.has_left => {
                self.lose(id, Error::new(ErrorKind::Remote, "it has ended all its communicators"))
            }
            _ if link.has_ended => {
                self.lose(id, Error::new(ErrorKind::Remote, "its process has ended"))
            }
            _ => self.dial(id, now),
        }
    }

    fn push(&mut self, id: LinkId, frame: Option<Frame>, is_last: bool) {
        if is_last {
            self.unroute(id);
            self.link(id).is_parting = true;
        }
        self.link(id).sequence.push(frame, is_last);
        self.write(id);
    }

    fn write(&mut self, id: LinkId) {
        let link = self.links.get_mut(&id).expect("the link exists");
        if let Some(&(socket, is_local)) = link.sockets.last() {
            let packets = std::iter::from_fn(|| link.sequence.next_packet(is_local));
            self.actions.extend(packets.map(|packet| Action::Write(socket, packet)));
        }
    }

    fn add_link(&mut self, id: LinkId, peer: Peer, secret: Secret, endpoint: Arc<Endpoint>) {
        let (sequence, sockets, has_connected, is_parting, has_ended, has_left) =
            Default::default();
        self.links.insert(
            id,
            Link {
                peer,
                secret,
                endpoint,
                sequence,
                sockets,
                has_connected,
                is_parting,
                has_ended,
                has_left,
            },
        );
        self.routes.entry(peer).or_default().push(id);
    }

    /// Ends a link, which loses its peer if it was in use.
    fn lose(&mut self, id: LinkId, cause: Error) {
        let was_in_use = self.unroute(id);
        let link = self.remove_link(id);
        if was_in_use {
            // After trouble at our own end, another link would only hide that frames are lost.
            while cause.kind() != ErrorKind::Remote
                && let Some(ids) = self.routes.get(&link.peer)
            {
                self.remove_link(ids[0]);
            }
            self.losses.entry(link.peer).or_insert(cause);
        }
    }

    fn remove_link(&mut self, id: LinkId) -> Link {
        self.unroute(id);
        self.closing.remove(&id);
        let link = self.links.remove(&id).expect("the link exists");
        let attempts = self.dials.remove(&id).map_or(Vec::new(), |dial| dial.sockets().collect());
        link.sockets
            .iter()
            .map(|&(socket, _)| socket)
            .chain(attempts)
            .for_each(|socket| self.close(socket));
        link
    }

    /// Takes a link out of use, and says whether it was in use.
    fn unroute(&mut self, id: LinkId) -> bool {
        let peer = self.links[&id].peer;
        let Some(ids) = self.routes.get_mut(&peer).filter(|ids| ids.contains(&id)) else {
            return false;
        };
        ids.retain(|&other| other != id);
        if ids.is_empty() {
            self.routes.remove(&peer);
        }
        true
    }

    fn close(&mut self, socket: SocketId) {
        self.connections.remove(&socket);
        self.actions.push_back(Action::Close(socket));
    }

    fn link(&mut self, id: LinkId) -> &mut Link {
        self.links.get_mut(&id).expect("the link exists")
    }

    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }
}

impl Link {
    fn is_flushed(&self, has_output: &impl Fn(SocketId) -> bool) -> bool {
        !self.sequence.has_unwritten()
            && self.sockets.last().is_none_or(|&(socket, _)| !has_output(socket))
    }
}
