//! Accepted connections that carry no link yet. Whoever makes them, they take bounded memory and
//! cannot keep a job's own processes out.

use super::handshake::{Handshake, Nonce};
use super::{Peer, SocketId};
use crate::control::Time;
use crate::control::wire::NodeId;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// Connections that have said nothing of worth. Beyond it the oldest goes; a real peer dials again.
const STRANGER_LIMIT: usize = 512;
const STRANGER_PATIENCE: Time = Time::from_secs(30);
/// Connections past a good hello. They have no time limit, since their processes may be frozen.
const CALLER_LIMIT: usize = 32 << 10;

pub(super) struct Applicant {
    /// `None` once it has proved the secret.
    pub handshake: Option<Handshake>,
    pub from: Option<IpAddr>,
    /// Who it claims to be.
    pub peer: Option<Peer>,
}

#[derive(Default)]
pub(super) struct Admission {
    applicants: BTreeMap<SocketId, Applicant>,
    /// With the times at which they are turned away.
    strangers: BTreeMap<SocketId, Time>,
    callers: BTreeSet<(Peer, SocketId)>,
}

impl Admission {
    pub(super) fn add(
        &mut self,
        socket: SocketId,
        from: Option<IpAddr>,
        me: NodeId,
        nonce: Nonce,
        now: Time,
    ) {
        let handshake = Some(Handshake::Hello { me, nonce });
        self.applicants.insert(socket, Applicant { handshake, from, peer: None });
        self.strangers.insert(socket, now + STRANGER_PATIENCE);
    }

    pub(super) fn get(&self, socket: SocketId) -> Option<&Applicant> {
        self.applicants.get(&socket)
    }

    /// Puts back, as a caller, one that was removed and has got further.
    pub(super) fn promote(&mut self, socket: SocketId, applicant: Applicant) {
        self.callers.extend(applicant.peer.map(|peer| (peer, socket)));
        self.applicants.insert(socket, applicant);
    }

    pub(super) fn remove(&mut self, socket: SocketId) -> Option<Applicant> {
        let applicant = self.applicants.remove(&socket)?;
        self.strangers.remove(&socket);
        applicant.peer.map(|peer| self.callers.remove(&(peer, socket)));
        Some(applicant)
    }

    pub(super) fn has_call_from(&self, peer: Peer) -> bool {
        self.callers.range((peer, SocketId(0))..=(peer, SocketId(u64::MAX))).next().is_some()
    }

    pub(super) fn oldest_stranger(&self) -> Option<(SocketId, Time)> {
        self.strangers.first_key_value().map(|(&socket, &deadline)| (socket, deadline))
    }

    /// One that is over a limit of number or of time.
    pub(super) fn unwanted(&self, now: Time) -> Option<SocketId> {
        match self.oldest_stranger() {
            Some((oldest, deadline))
                if self.strangers.len() > STRANGER_LIMIT || deadline <= now =>
            {
                Some(oldest)
            }
            _ if self.callers.len() > CALLER_LIMIT => self.applicants.keys().next().copied(),
            _ => None,
        }
    }
}
