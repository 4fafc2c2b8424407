//! How a socket, accepted or dialled, comes to carry a link.

use super::{Connection, Switchboard};
use crate::control::Time;
use crate::control::id::{Job, Secret};
use crate::control::links::admission::Applicant;
use crate::control::links::dial::Dial;
use crate::control::links::handshake::{Handshake, Nonce};
use crate::control::links::packet::{Head, LinkId, Packet};
use crate::control::links::{Action, Fault, Peer, Route, SocketId};
use crate::control::wire::Body;
use std::net::IpAddr;

impl Switchboard {
    pub(in crate::control) fn accept(&mut self, from: Option<IpAddr>, now: Time) -> SocketId {
        let socket = SocketId(self.next_number());
        self.admission.add(socket, from, self.site.endpoint.node, self.nonce(socket), now);
        self.turn_the_unwanted_away(now);
        socket
    }

    pub(in crate::control) fn turn_a_stranger_away(&mut self) -> bool {
        self.admission.oldest_stranger().map(|(socket, _)| self.turn_away(socket)).is_some()
    }

    pub(in crate::control) fn wanted(&self, socket: SocketId) -> Option<usize> {
        match self.admission.get(socket) {
            Some(applicant) => applicant.handshake.as_ref().map(Handshake::wanted),
            None => Some(self.connections.get(&socket)?.greeting.as_ref()?.0.wanted()),
        }
    }

    /// Takes the next message of an accepted connection: a hello, a proof, then the link's name.
    pub(super) fn examine(
        &mut self,
        socket: SocketId,
        mut applicant: Applicant,
        packet: &Packet,
        secret_of: impl Fn(Job) -> Option<Secret>,
    ) -> Result<(), String> {
        if let Some(handshake) = &mut applicant.handshake {
            let mut reply = Vec::new();
            let proved = handshake.handle(&packet.head, secret_of, &mut reply);
            if !reply.is_empty() {
                self.actions.push_back(Action::Write(socket, Packet::plain(reply)));
            }
            applicant.peer = handshake.caller();
            if proved.map_err(|refusal| refusal.to_string())?.is_some() {
                applicant.handshake = None;
            }
            self.admission.promote(socket, applicant);
            return Ok(());
        }
        let (Some(peer), Some(Head::Open { link: id, from, resumes })) =
            (applicant.peer, packet.read_head())
        else {
            return Err("it named no link".into());
        };
        match (self.links.get(&id), secret_of(peer.0)) {
            (Some(link), _) if link.peer == peer => {}
            (None, Some(secret)) if !resumes && id.0 == peer.1 && from.node == peer.1 => {
                self.add_link(id, peer, secret, from.into());
                self.replace_own_attempt(peer, id);
            }
            (_, secret) => {
                let forgotten = Packet::new(&Head::Forgotten, Body::default());
                self.actions.extend(secret.map(|_| Action::Write(socket, forgotten)));
                return Err("its link has been closed".into());
            }
        }
        self.attach(id, socket, applicant.from);
        Ok(())
    }

    /// Lets the peer's link `id` take the place of one that we are still trying to make.
    fn replace_own_attempt(&mut self, peer: Peer, id: LinkId) {
        let first = self.routes[&peer][0];
        if first != id && !self.links[&first].has_connected {
            let unsent = self.remove_link(first).sequence;
            self.link(id).sequence.append(unsent);
        }
    }

    /// Finishes our side of a handshake, and names the link.
    pub(super) fn open(&mut self, id: LinkId, socket: SocketId, route: Route, proof: Vec<u8>) {
        let resumes =
            id.0 != self.site.endpoint.node || self.links[&id].sequence.has_been_answered();
        let open = Head::Open { link: id, from: (*self.site.endpoint).clone(), resumes };
        let packets = [Packet::plain(proof), Packet::new(&open, Body::default())];
        self.actions.extend(packets.map(|packet| Action::Write(socket, packet)));
        self.attach(
            id,
            socket,
            if let Route::Tcp(address) = route { Some(address.ip()) } else { None },
        );
    }

    /// Makes a proved connection the one that a link sends by.
    fn attach(&mut self, id: LinkId, socket: SocketId, remote: Option<IpAddr>) {
        let attempts = self.dials.remove(&id).map_or(Vec::new(), |dial| dial.sockets().collect());
        attempts.into_iter().filter(|&other| other != socket).for_each(|other| self.close(other));
        self.connections.insert(socket, Connection { link: id, greeting: None });
        if let Some(ip) = remote {
            self.subnets.learn(ip);
        }
        let link = self.link(id);
        link.sockets.push((socket, remote.is_none()));
        link.has_connected = true;
        link.sequence.rewind();
        self.write(id);
    }

    pub(super) fn attempt_failed(&mut self, id: LinkId, socket: SocketId, fault: Fault, now: Time) {
        self.connections.remove(&socket);
        match self.dials.get_mut(&id).and_then(|dial| dial.failed(socket, fault, now)) {
            Some(cause) => self.lose(id, cause),
            None => self.start_attempts(id, now),
        }
    }

    pub(super) fn dial(&mut self, id: LinkId, now: Time) {
        match Dial::new(&self.site, &self.subnets, &self.links[&id].endpoint, now) {
            Ok(dial) => {
                self.dials.insert(id, dial);
                self.start_attempts(id, now);
            }
            Err(cause) => self.lose(id, cause),
        }
    }

    pub(super) fn start_attempts(&mut self, id: LinkId, now: Time) {
        while let Some(route) =
            self.dials.get_mut(&id).and_then(|dial| dial.start(SocketId(self.counter + 1), now))
        {
            let (socket, link) = (SocketId(self.next_number()), &self.links[&id]);
            let (handshake, hello) = Handshake::dial(
                link.secret,
                self.site.endpoint.node,
                link.peer.1,
                self.nonce(socket),
            );
            self.connections
                .insert(socket, Connection { link: id, greeting: Some((handshake, route, hello)) });
            self.actions.push_back(Action::Dial(socket, route));
        }
    }

    pub(super) fn turn_the_unwanted_away(&mut self, now: Time) {
        while let Some(socket) = self.admission.unwanted(now) {
            self.turn_away(socket);
        }
    }

    fn turn_away(&mut self, socket: SocketId) {
        self.admission.remove(socket);
        self.actions.push_back(Action::Close(socket));
    }

    fn nonce(&self, socket: SocketId) -> Nonce {
        *self.seed.derive(&socket.0.to_le_bytes()).0.first_chunk().expect("a secret is longer")
    }
}
