//! Entries for fuzzers into all that reads bytes from outside. None may panic, whatever the bytes.

use super::Time;
use super::beacon::Announcement;
use super::id::{Secret, UniqueId};
use super::joining::Venue;
use super::links::{Action, Event, Fault, Packet, Site, SocketId};
use super::meeting::{Arrival, Invitation, roster};
use super::plane::{Command, Plane};
use super::wire::{Endpoint, Member, NodeId};
use ferrule_base::stable_hash;
use std::sync::Arc;

pub use crate::net::fuzz::frames;

const SECRET: Secret = Secret([1; 32]);

/// A unique id, an announcement of rank 0's, and a roster.
pub fn records(bytes: &[u8]) {
    // Under a right checksum, as the fuzzer would never find one.
    let mut id = UniqueId::at(SECRET, &endpoint(1)).to_bytes();
    id[10..].iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    let (body, checksum) = id.split_at_mut(UniqueId::BYTES - 8);
    checksum.copy_from_slice(&stable_hash(body).to_le_bytes());
    if let Ok(id) = UniqueId::from_bytes(&id) {
        drop((format!("{id:?}"), Venue::from(&id)));
    }
    if let Some(Ok(announcement)) = Announcement::read(&[&id[..10], bytes].concat()) {
        announcement.id(SECRET);
    }
    if let [size, rest @ ..] = bytes {
        drop(roster::read(rest, (*size).into(), |_| true));
    }
}

/// What a stranger sends. It must never get in.
pub fn stranger(mut bytes: &[u8]) {
    let mut plane = root();
    let socket = plane.accept(None, Time::ZERO);
    while let Some(wanted) = plane.wanted(socket) {
        let Some((message, rest)) = bytes.split_at_checked(wanted) else { return };
        plane.handle(socket, Event::Read(Packet::plain(message.into())), Time::ZERO);
        bytes = rest;
    }
    let mut actions = std::iter::from_fn(|| plane.poll_action());
    assert!(actions.any(|action| matches!(action, Action::Close(_))), "a stranger has got in");
}

/// What a process sends that knows the secret, to one that is a root and a rank. Each packet is a
/// byte for the length of its head, one for that of its body, and those two.
pub fn peer(mut bytes: &[u8]) {
    let (mut plane, socket) = admitted();
    let mut now = Time::ZERO;
    while let [head, body, rest @ ..] = bytes
        && let Some((head, rest)) = rest.split_at_checked((*head).into())
        && let Some((body, rest)) = rest.split_at_checked((*body).into())
    {
        let head = [&[0; Packet::PREFIX], head].concat();
        plane.handle(
            socket,
            Event::Read(Packet { body: body.to_vec().into(), ..Packet::plain(head) }),
            now,
        );
        (bytes, now) = (rest, now + Time::from_millis(60));
        plane.tick(now);
        while let Some(action) = plane.poll_action() {
            if let Action::Dial(dialled, _) = action {
                plane.handle(dialled, Event::Failed(Fault::Refused), now);
            }
        }
        plane.settle(|_| false, now);
    }
    plane.handle(socket, Event::Failed(Fault::Ended), now);
}

fn endpoint(node: u64) -> Arc<Endpoint> {
    let addresses = vec![[10, 0, 0, node as u8].into()];
    Arc::new(Endpoint { node: NodeId(node), network: node, folder: 0, port: 1, addresses })
}

/// Process `node`, whose mailbox 1 is rank `node - 1` of 3 at the desk in process 1.
fn guest(node: u64) -> Plane {
    let site = Site { endpoint: endpoint(node), scopes: Vec::new(), peer_timeout: None };
    let (mut plane, (host, host_name, pid, card)) = (Plane::new(site, SECRET), Default::default());
    let member =
        Member { endpoint: endpoint(node), mailbox: 1, turn: 0, host, host_name, pid, card };
    let desk = (node == 1).then_some(Command::OpenDesk(SECRET));
    let arrival = Arrival {
        invitation: Invitation::Desk(endpoint(1)),
        rank: node as u32 - 1,
        size: 3,
        member,
    };
    for command in
        desk.into_iter().chain([Command::Open(SECRET, 1, Arc::default(), Some(arrival.into()))])
    {
        plane.obey(SECRET.job(), command, Time::ZERO);
    }
    plane
}

fn root() -> Plane {
    guest(1)
}

/// The root, and its socket on which a second guest has joined.
fn admitted() -> (Plane, SocketId) {
    let mut planes = [guest(2), root()];
    let Some(Action::Dial(dialled, _)) = planes[0].poll_action() else { panic!("a guest dials") };
    let sockets = [dialled, planes[1].accept(None, Time::ZERO)];
    planes[0].handle(dialled, Event::Connected, Time::ZERO);
    for (from, to) in [(0, 1), (1, 0), (0, 1)] {
        while let Some(Action::Write(_, packet)) = planes[from].poll_action() {
            planes[to].handle(sockets[to], Event::Read(packet), Time::ZERO);
        }
    }
    let [_, root] = planes;
    assert_eq!(root.wanted(sockets[1]), None);
    (root, sockets[1])
}

#[test]
fn random_bytes_are_survived() {
    let mut dice = super::simulation::Dice(1);
    for _ in 0..2000 {
        // Small numbers are the likeliest to mean something.
        let (length, limit) = (dice.below(200), [3, 14, 256][dice.below(3)]);
        let bytes = Vec::from_iter((0..length).map(|_| dice.below(limit) as u8));
        [records, stranger, peer].iter().for_each(|entry| entry(&bytes));
    }
}
