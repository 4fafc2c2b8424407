//! Connections between GPU ranks, as the links that kernels use.
//!
//! Mapping and allocating may wait for running kernels, and kernels wait for peers, so all of that
//! happens at init: a [`Meeting`] gives each pair of ranks on a host their FIFOs for every channel,
//! in device memory (P2P) or else in pinned host memory (SHM). Other peers are reached through a
//! FIFO in host memory and a proxy thread (NET), which connects behind the kernel's back. Asking
//! for a link therefore never waits for a peer. [`Loans`] and GPUDirect lanes are short cuts past
//! those FIFOs, which kernels take once they are there.

mod direct;
mod inbox;
mod lease;
mod loans;
mod meeting;
mod pool;
mod proxy;
mod relay;
mod sizes;
mod slabs;

pub use direct::{Place, Route, Routes};
pub use loans::{Fence, Loans, Registration};
pub use meeting::{Meeting, Policy};
pub use pool::{DevicePool, HostPool, Piece};
pub use proxy::Health;
pub use sizes::{Demand, Sizes};
pub use slabs::trim;

use crate::{Fabric, Result};
use direct::{Lane, Ring, Rings};
use ferrule_base::{Channel, Protocol, Rank, info};
use ferrule_kernels::cuda::{Direction, Link, Reach};
use inbox::Inbox;
use proxy::Proxy;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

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
    routes: Box<dyn Routes>,
    /// The directions of network connections that are in use.
    routed: HashSet<(Rank, u32, Direction)>,
    /// Device memory for lanes: on this rank's GPU, and on those of the neighbours that relay for it.
    rings: Vec<(Place, Rings)>,
    has_warned: Arc<AtomicBool>,
    /// `None` where no peer could read this rank's buffers by mapping them.
    pub loans: Option<Arc<Loans>>,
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
        if !self.is_neighbour(peer) && self.routed.insert((peer, channel, direction)) {
            self.open_lane(peer, channel, direction)?;
        }
        Ok(self.links[&(peer, channel)][direction as usize])
    }

    /// One direction of `channel`'s connection to a CollNet, which `wire` gives the first time.
    pub fn collnet_link(
        &mut self,
        channel: u32,
        direction: Direction,
        wire: impl FnOnce() -> crate::Link,
    ) -> Result<Link> {
        let key = (Rank::COLLNET, channel);
        if !self.links.contains_key(&key) {
            let links = self.relayed(key, wire())?;
            let links = self.counted(links)?;
            self.links.insert(key, links);
        }
        Ok(self.links[&key][direction as usize])
    }

    /// Starts a lane, if the NIC at either end reaches into a GPU.
    fn open_lane(&mut self, peer: Rank, channel: u32, direction: Direction) -> Result<()> {
        let (rank, is_send) = (self.fabric.mailbox.rank(), direction == Direction::Send);
        let back = if is_send { Direction::Receive } else { Direction::Send };
        let mut route = self.routes.route(rank, peer, channel, direction);
        if [route, self.routes.route(peer, rank, channel, back)].map(|end| end.place)
            == [Place::Host; 2]
        {
            return Ok(());
        }
        let rings = self.rings.iter_mut().find(|(place, _)| *place == route.place);
        let on_device = rings.and_then(|(_, rings)| rings.take());
        route.place = if on_device.is_some() { route.place } else { Place::Host };
        let ring = match on_device {
            Some(ring) => ring,
            None if is_send => self.proxy.staging(peer, channel),
            None => {
                let memory = self.host_pool.take(self.sizes.ring_bytes())?;
                Ring::on_host(memory.pointer().as_ptr(), memory.address(), self.fabric.slot_bytes)
            }
        };
        if is_send && route.place != Place::Host {
            self.links.entry((peer, channel)).and_modify(|[_, send]| send.reach = Reach::NIC);
        }
        let end = (peer, channel, direction);
        self.proxy.add_lane(end, Lane::new(&self.fabric, end, route, ring, &self.has_warned))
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
                (link.protocols, link.slots) = (*protocols, self.sizes.fifo.slots as u8);
            }
            links[Direction::Send as usize].reach = *reach;
            let (rank, way) = (self.fabric.mailbox.rank(), theirs.way());
            info!(Init, "Channel {number:02}/{set} : {rank}[gpu] -> {peer}[gpu] via {way}");
        } else {
            let rank = self.fabric.mailbox.rank();
            let device = self.routes.device(rank, peer, channel);
            self.proxy.settle(|| self.routes.cpus(rank, device))?;
            let wire = self.fabric.net_link(peer, Channel(set * Channel::LIMIT + number), device);
            links = self.relayed((peer, channel), wire)?;
        }
        self.counted(links)
    }

    /// Hands `wire` to the proxy.
    fn relayed(&mut self, (peer, channel): (Rank, u32), wire: crate::Link) -> Result<[Link; 2]> {
        let fifos = self.proxy.add(peer, channel, wire, &mut self.host_pool)?;
        Ok(fifos.map(|fifo| {
            let mut link = Link::default();
            (link.fifo, link.credit, link.slots) = fifo;
            link.protocols = 1 << Protocol::Simple as u8;
            // So that a process may exit as soon as its stream is idle.
            link.drains = 1;
            link
        }))
    }

    fn counted(&mut self, mut links: [Link; 2]) -> Result<[Link; 2]> {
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
        self.device_pool.bytes()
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

    /// Ends the proxy, closes its connections and withdraws all loans. It waits for no kernel.
    pub fn disconnect(&mut self) {
        self.loans.iter().for_each(|loans| loans.close());
        self.proxy.stop();
    }
}
