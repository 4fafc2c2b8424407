//! Connections between GPU ranks, as the links that kernels use.
//!
//! Mapping and allocating may wait for running kernels, and kernels wait for peers, so all of that
//! happens at init: a [`Meeting`] gives each pair of ranks on a host their FIFOs for every channel,
//! in device memory (P2P) or else in pinned host memory (SHM). Other peers are reached through a
//! FIFO in host memory and a proxy thread (NET), which connects behind the kernel's back. Asking
//! for a link therefore never waits for a peer.

mod inbox;
mod meeting;
mod pool;
mod proxy;
mod sizes;

pub use meeting::{Meeting, Policy};
pub use pool::{DevicePool, HostPool, Piece};
pub use proxy::Health;
pub use sizes::{Demand, Sizes};

use crate::{Error, Fabric, Result};
use ferrule_base::{Channel, ErrorKind, Protocol, Rank, info};
use ferrule_kernels::cuda::{Direction, Link, Reach};
use inbox::Inbox;
use proxy::Proxy;
use std::collections::HashMap;
use std::sync::Arc;

impl From<ferrule_cuda::Error> for Error {
    fn from(error: ferrule_cuda::Error) -> Self {
        Self::new(ErrorKind::Cuda, error)
    }
}

/// A peer on this host, with the two inboxes that have been proved.
struct Neighbour {
    /// Where the peer writes.
    ours: Inbox,
    /// Where this rank writes.
    theirs: Inbox,
    protocols: u8,
    reach: Reach,
}

/// All of one rank's connections, and the memory that lives as long as they do.
pub struct Connections {
    /// First, so that its thread has ended before any memory goes.
    proxy: Proxy,
    fabric: Fabric,
    sizes: Sizes,
    neighbours: HashMap<Rank, Neighbour>,
    /// Both directions, for each peer and channel in use.
    links: HashMap<(Rank, u32), [Link; 2]>,
    /// For each channel, the network device.
    devices: Vec<usize>,
    /// Device memory that peers write to.
    arena_bytes: usize,
    /// Inboxes that failed their proof. Unmapping them could wait for a peer's first kernel.
    rejected: Vec<Inbox>,
    /// Device memory for this rank's kernels alone.
    pub device_pool: DevicePool,
    /// Host memory for them.
    pub host_pool: HostPool,
}

impl Connections {
    /// One direction of the connection to `peer` on `channel`.
    pub fn link(&mut self, peer: Rank, channel: u32, direction: Direction) -> Result<Link> {
        if !self.links.contains_key(&(peer, channel)) {
            let links = self.connect(peer, channel)?;
            self.links.insert((peer, channel), links);
        }
        Ok(self.links[&(peer, channel)][direction as usize])
    }

    fn connect(&mut self, peer: Rank, channel: u32) -> Result<[Link; 2]> {
        let mut links = [Link::default(); 2];
        // In NCCL's lines, sends and receives have a second set of channels.
        let (number, set) = match channel.checked_sub(self.sizes.channels) {
            Some(stripe) => (stripe, 1),
            None => (channel, 0),
        };
        if let Some(Neighbour { ours, theirs, protocols, reach }) = self.neighbours.get(&peer) {
            let fifo = self.sizes.fifo_offset(channel) as u64;
            let credit = self.sizes.credit_offset(channel) as u64;
            // Each end polls its own memory and writes to the other's.
            for (link, (receiver, sender)) in links.iter_mut().zip([(ours, theirs), (theirs, ours)])
            {
                (link.fifo, link.credit) = (receiver.address() + fifo, sender.address() + credit);
                (link.protocols, link.reach) = (*protocols, *reach);
                link.slots = self.sizes.fifo.slots as u8;
            }
            let (rank, way) = (self.fabric.mailbox.rank(), theirs.way());
            info!(Init, "Channel {number:02}/{set} : {rank}[gpu] -> {peer}[gpu] via {way}");
        } else {
            let device = self.devices[channel as usize % self.devices.len()];
            let wire = self.fabric.net_link(peer, Channel(set * Channel::LIMIT + number), device);
            let fifos = self.proxy.add(peer, wire, &mut self.host_pool)?;
            for (link, fifo) in links.iter_mut().zip(fifos) {
                (link.fifo, link.credit, link.slots) = fifo;
                link.protocols = 1 << Protocol::Simple as u8;
                // So that a process may exit as soon as its stream is idle.
                link.drains = 1;
            }
        }
        for link in &mut links {
            link.counter = self.device_pool.take(size_of::<u64>())?;
        }
        Ok(links)
    }

    /// Whether `peer` is reached without the network.
    pub fn is_neighbour(&self, peer: Rank) -> bool {
        self.neighbours.contains_key(&peer)
    }

    /// The device memory that this rank has allocated.
    pub fn device_bytes(&self) -> usize {
        self.arena_bytes + self.device_pool.bytes()
    }

    /// What the proxy has to tell.
    pub fn health(&self) -> Arc<Health> {
        self.proxy.health()
    }

    /// Tells the proxy that a kernel has been launched.
    #[inline]
    pub fn wake(&self) {
        self.proxy.wake();
    }

    /// Keeps the proxy alert while clones of the token exist, for kernels that start unannounced.
    pub fn replay_token(&self) -> &Arc<()> {
        self.proxy.replay_token()
    }

    /// Ends the proxy and closes its connections. It makes no CUDA call.
    pub fn disconnect(&mut self) {
        self.proxy.stop();
    }
}
