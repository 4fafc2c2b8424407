//! Links between the processes of a job: proved, ordered, and made when first needed.
//!
//! A link outlives its connections. Its frames are numbered, so when a connection is reset or its
//! NIC fails, either end dials all the other's addresses and sends again what may have been lost.
//! What comes of that dial tells the three fates of a peer apart:
//!
//! | the peer's kernel | the peer's process | so the peer is |
//! |---|---|---|
//! | closes the connection, or refuses a new one | | gone |
//! | says nothing | | cut off, after `FERRULE_PEER_TIMEOUT` |
//! | accepts, and answers keep-alive probes | says nothing | frozen or late, and is waited for |

mod admission;
mod dial;
mod handshake;
mod packet;
mod sequence;
mod switchboard;

pub(super) use packet::Packet;
pub(super) use switchboard::Switchboard;

use super::Time;
use super::id::Job;
use super::wire::{Endpoint, Frame, NodeId};
use crate::Error;
use handshake::Refusal;
use std::net::SocketAddr;
use std::sync::Arc;

/// Another process, as a member of one job.
type Peer = (Job, NodeId);

/// Never used twice, and higher for a later socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SocketId(pub u64);

/// This process's place in the network.
#[derive(Clone)]
pub(super) struct Site {
    pub endpoint: Arc<Endpoint>,
    /// The interfaces through which IPv6 link-local addresses may be reached.
    pub scopes: Vec<u32>,
    /// The longest that a cut-off host may go unnoticed; `None` for ever.
    pub peer_timeout: Option<Time>,
}

impl Site {
    /// The silence after which the kernel is to break a TCP connection, or give up making one.
    pub(super) fn silence_limit(&self) -> Time {
        let (least, most) = (Time::from_secs(1), Time::from_secs(5));
        self.peer_timeout.map_or(most, |limit| (limit / 12).clamp(least, most))
    }

    /// How long to keep dialling. The rest of the time-out goes on noticing, and on the last try.
    fn patience(&self) -> Option<Time> {
        self.peer_timeout.map(|limit| limit.saturating_sub(self.silence_limit() * 4))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// The process's abstract Unix socket.
    Abstract(NodeId),
    /// Its Unix socket in the folder.
    Folder(NodeId),
    Tcp(SocketAddr),
}

impl Route {
    pub(super) fn is_local(self) -> bool {
        !matches!(self, Self::Tcp(_))
    }
}

/// What is to be done with a socket.
pub(super) enum Action {
    Dial(SocketId, Route),
    Write(SocketId, Packet),
    Close(SocketId),
}

/// What has happened to a socket.
pub(super) enum Event {
    Connected,
    Read(Packet),
    /// The socket has been closed, after all that it had received was read.
    Failed(Fault),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// Nothing listens there.
    Refused,
    /// The peer has no socket in the folder, and has been asked to make one.
    NoSocketFile,
    /// The queue of its Unix socket is full.
    Busy,
    /// The other end has closed it.
    Ended,
    /// It was reset, has timed out or has no route, in the kernel's words.
    Broken(String),
    /// The handshake failed.
    Rejected(Refusal),
    /// The trouble is at this end, as when descriptors have run out.
    Ours(Error),
}

/// What the switchboard has to tell of a peer.
pub(super) enum News {
    Frame(Frame),
    /// Nothing more will come from it, for this reason.
    Loss(Error),
}
