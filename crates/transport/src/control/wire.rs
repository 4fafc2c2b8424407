//! What the processes of a job say to each other.

use super::meeting::Roll;
use crate::Error;
use crate::process::Descriptor;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(super) const MAGIC: [u8; 8] = *b"Ferrule\0";
/// Raised whenever anything that ranks exchange changes: frames, cards, FIFOs or schedules.
pub(super) const VERSION: u16 = 3;

/// A process's random name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct NodeId(#[serde(with = "postcard::fixint::le")] pub u64);

/// All the ways to reach a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub node: NodeId,
    /// Equal within one network namespace, where abstract Unix sockets reach.
    #[serde(with = "postcard::fixint::le")]
    pub network: u64,
    /// Equal for processes of one host that see the same socket folder; 0 without one.
    #[serde(with = "postcard::fixint::le")]
    pub folder: u64,
    pub port: u16,
    /// Likeliest first.
    pub addresses: Vec<IpAddr>,
}

impl Endpoint {
    /// Whether descriptors can pass between the two through their folder, and only so.
    pub(super) fn needs_folder(&self, other: &Self) -> bool {
        self.folder != 0 && self.folder == other.folder && self.network != other.network
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.addresses.iter().map(|&ip| SocketAddr::new(ip, self.port).to_string());
        f.write_str(&each.collect::<Vec<_>>().join(" or "))
    }
}

/// An `Arc` travels as what it holds.
mod shared {
    use super::{Arc, Deserialize, Endpoint, Serialize};

    pub(super) fn serialize<S: serde::Serializer>(
        endpoint: &Endpoint,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        endpoint.serialize(to)
    }

    pub(super) fn deserialize<'a, D: serde::Deserializer<'a>>(
        from: D,
    ) -> Result<Arc<Endpoint>, D::Error> {
        Endpoint::deserialize(from).map(Arc::new)
    }
}

/// Serde would read bytes one by one.
fn all_at_once<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Vec<u8>, D::Error> {
    <&[u8]>::deserialize(from).map(Vec::from)
}

/// The mailbox number of the desk at which the ranks of a unique id check in.
pub(super) const DESK: u64 = 0;

/// One rank of one communicator, anywhere in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Address {
    pub node: NodeId,
    pub mailbox: u64,
}

/// A rank, as the other ranks know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// What the layers above want all ranks to know.
    #[serde(deserialize_with = "all_at_once")]
    pub card: Vec<u8>,
    #[serde(with = "shared")]
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) mailbox: u64,
    /// Its place in the tree of its meeting. Later meetings keep the order, and so the connections.
    pub(super) turn: u32,
    /// Equal for ranks on one host.
    pub host: u64,
    /// The host's name, for messages.
    pub host_name: String,
    /// The process's id, for messages.
    pub pid: u32,
}

impl Member {
    pub(super) fn address(&self) -> Address {
        Address { node: self.endpoint.node, mailbox: self.mailbox }
    }

    /// A number that is equal for ranks in one process, and only for those.
    pub fn process(&self) -> u64 {
        self.endpoint.node.0
    }

    /// This member as `rank`, in words.
    pub(super) fn describe(&self, rank: u32) -> String {
        format!("rank {rank} ({self})")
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
    /// Between watchdogs: calls to compare, and questions with their answers.
    Watchdog,
}

/// A guest of a meeting, as a neighbour in the tree has to know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Neighbour {
    #[serde(with = "shared")]
    pub endpoint: Arc<Endpoint>,
    pub mailbox: u64,
    pub rank: u32,
    /// For messages.
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// To the desk: seat me.
    Join { rank: u32, size: u32, member: Member },
    /// From the desk: wait under this guest.
    Refer(Neighbour),
    /// To that guest: I am your child, and this is my name.
    Follow(String),
    /// Its answer.
    Adopted,
    /// To the desk: my parent watches me now.
    Settled,
    /// To a parent: the body holds the entries of my subtree.
    Entries,
    /// To a child: the body holds the entries of all.
    Roster,
    /// Those whom the meeting waits for, on my side of the tree.
    Absent(Roll),
    /// The meeting has failed; pass it on.
    Over(Error),
    /// The body is the letter.
    Letter { from: u32, tag: Tag },
    /// Tell me if you fail or leave.
    Watch,
    /// The communicator has failed; pass it on.
    Failed(Error),
    /// My mailbox is closed, and this had failed it.
    Left(Option<Error>),
}

/// Bytes that are passed on unread. A roster is held once, for however many children.
pub(super) type Body = Arc<Vec<u8>>;

/// A message from one mailbox to another.
#[derive(Debug)]
pub(super) struct Frame {
    pub from: u64,
    pub to: u64,
    pub message: Message,
    pub body: Body,
    /// They arrive only over a Unix socket.
    pub descriptors: Vec<Descriptor>,
}

impl Frame {
    pub(super) fn new(from: u64, to: u64, message: Message) -> Self {
        Self { from, to, message, body: Body::default(), descriptors: Vec::new() }
    }
}
