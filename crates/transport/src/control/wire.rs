//! What control connections say once the handshake is done: length-prefixed postcard frames.

use crate::Error;
use ferrule_base::Rank;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::SocketAddr;

pub(super) const MAGIC: [u8; 8] = *b"Ferrule\0";
/// Raised whenever anything that ranks exchange changes: frames, cards, FIFOs or schedules.
pub(super) const VERSION: u16 = 1;
/// Room for the roster of a million ranks.
pub(super) const FRAME_LIMIT: usize = 256 << 20;

/// A process's random name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct NodeId(pub u64);

/// How to reach a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub node: NodeId,
    pub address: SocketAddr,
}

/// One rank of one communicator, anywhere in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Address {
    pub node: NodeId,
    pub mailbox: u64,
}

/// A rank, as the other ranks know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub(super) endpoint: Endpoint,
    pub(super) mailbox: u64,
    /// Equal for ranks on one host.
    pub host: u64,
    /// The host's name, for messages.
    pub host_name: String,
    /// The process's id, for messages.
    pub pid: u32,
    /// What the layers above want all ranks to know.
    pub card: Vec<u8>,
}

impl Member {
    pub(super) fn address(&self) -> Address {
        Address { node: self.endpoint.node, mailbox: self.mailbox }
    }

    /// A number that is equal for ranks in one process, and only for those.
    pub fn process(&self) -> u64 {
        self.endpoint.node.0
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host_name, self.pid)
    }
}

/// What a letter is about. Letters from one rank with one tag arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tag {
    /// Setting up the host link of this channel.
    Link(u32),
    /// Memory that may be read in place over the host link of this channel.
    Region(u32),
    /// Setting up GPU connections; the number is that code's to choose.
    Gpu(u32),
    /// The unique id with which the communicator grows for this time.
    Grow(u32),
    /// Between watchdogs: calls to compare, and questions with their answers.
    Watchdog,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// To a root: seat me in this meeting.
    Join {
        meeting: u64,
        rank: u32,
        size: u32,
        member: Member,
    },
    /// To a root: this meeting can never be whole.
    Cancel {
        meeting: u64,
        why: Error,
    },
    /// To a root: who has not come yet?
    Roll {
        meeting: u64,
    },
    /// The answer to `Roll`: how many, and the first few.
    Absent(u32, Vec<u32>),
    /// The answer to `Join`.
    Roster(Result<Vec<Member>, Error>),
    Letter {
        from: u32,
        tag: Tag,
        bytes: Vec<u8>,
    },
    /// Tell me if you fail or leave.
    Watch,
    /// The communicator has failed; pass it on.
    Failed(Error),
    /// My mailbox is closed.
    Left,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Frame {
    /// The sender's mailbox; 0 from a root.
    pub from: u64,
    /// The receiver's mailbox; 0 for a root.
    pub to: u64,
    pub message: Message,
}

/// Some ranks in words: "rank 3", or "ranks 1, 2 and 7 more".
pub(super) fn list_ranks(count: u32, first: &[u32]) -> String {
    let names: Vec<String> = first.iter().map(|&rank| Rank(rank).to_string()).collect();
    match (count, (count as usize).saturating_sub(first.len())) {
        (1, _) => format!("rank {}", names.join("")),
        (_, 0) => format!("ranks {}", names.join(", ")),
        (_, more) => format!("ranks {} and {more} more", names.join(", ")),
    }
}
