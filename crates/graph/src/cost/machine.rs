//! What the cost model is told about a communicator.

use ferrule_base::{Algorithm, Allowed, Channel, DataType, OpKind, Protocol};

/// What runs a communicator's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankKind {
    /// One CPU thread a rank, for all channels.
    Host,
    /// One block of GPU threads a channel.
    Gpu,
}

/// How slices cross a [`Link`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    /// Through a GPU's memory.
    P2p,
    /// Through host memory that both ranks map.
    Shm,
    /// Through a network plugin.
    Net,
}

/// The slowest way between two ranks, of those on one host or of those on different hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// How slices cross it.
    pub kind: LinkKind,
    /// Microseconds from the start of a small send to the end of its receive, at best.
    pub latency: f32,
    /// GB/s in one direction, over all channels: a rank's inside a host, a host's between hosts.
    pub bandwidth: f32,
}

impl Link {
    /// Between the caches of two cores.
    pub const SHARED_MEMORY: Self = Self { kind: LinkKind::Shm, latency: 0.15, bandwidth: 25.0 };
    /// TCP, as fast as a core drives it. Lower the bandwidth to that of a slower wire.
    pub const TCP: Self = Self { kind: LinkKind::Net, latency: 7.0, bandwidth: 4.0 };
    /// TCP between hosts, through their NICs' queues and a switch.
    pub const ETHERNET: Self = Self { latency: 20.0, ..Self::TCP };
    /// An A100's NVLinks.
    pub const NVLINK: Self = Self { kind: LinkKind::P2p, latency: 0.7, bandwidth: 240.0 };
    /// GPUs that meet in host memory, over PCIe 4.
    pub const PCIE: Self = Self { kind: LinkKind::Shm, latency: 2.0, bandwidth: 12.0 };
    /// One 200 Gbit/s RDMA port, driven by a proxy thread.
    pub const RDMA: Self = Self { kind: LinkKind::Net, latency: 5.0, bandwidth: 24.0 };
}

/// A network that reduces, which all hosts have joined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CollNet {
    /// The channels that are connected to it.
    pub channels: u32,
    /// How many of them it takes to fill its ports.
    pub period: u32,
    /// GB/s in one direction that it gives each host, over all channels.
    pub bandwidth: f32,
    /// For each [`DataType`], bit `n` says that it does the [`OpKind`] numbered `n`.
    pub operators: [u8; DataType::ALL.len()],
    /// Whether it takes the hosts' slices one after another, where a switch takes all at once.
    pub is_server: bool,
    /// The most payload in one of its slices.
    pub slot_bytes: u64,
}

impl CollNet {
    /// Whether it can do its part of `op` on `data`.
    pub fn supports(&self, data: DataType, op: OpKind) -> bool {
        self.operators[data as usize] >> op.combining() as u8 & 1 == 1
    }
}

/// The fewest and the most channels that a collective may use. Where they cross, `max` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelLimits {
    /// The fewest.
    pub min: u32,
    /// The most.
    pub max: u32,
}

impl ChannelLimits {
    /// No restriction.
    pub const ANY: Self = Self { min: 1, max: Channel::LIMIT };

    pub(super) fn clamp(self, channels: u32) -> u32 {
        channels.max(self.min).min(self.max).clamp(1, Channel::LIMIT)
    }
}

/// The values that a communicator's ranks agreed at init. They must be equal on all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    /// What runs the steps.
    pub kind: RankKind,
    /// The number of ranks.
    pub ranks: u32,
    /// The number of hosts.
    pub hosts: u32,
    /// The most ranks on one of them.
    pub fullest_host: u32,
    /// Between ranks of one host.
    pub inside: Link,
    /// Between hosts; unused if there is only one.
    pub between: Link,
    /// The network that reduces between hosts, if there is one.
    pub collnet: Option<CollNet>,
    /// Whether any two ranks of a host are joined as well as neighbours in a ring are.
    pub all_pairs: bool,
    /// Whether the tree of a lone host is a planned chain, as [`Layout::with_trees`] makes it.
    ///
    /// [`Layout::with_trees`]: crate::Layout::with_trees
    pub planned_trees: bool,
    /// How many planned rings it takes to fill the links. Only a multiple of this many channels
    /// loads them evenly.
    pub ring_period: u32,
    /// The same for trees.
    pub tree_period: u32,
    /// Host ranks for each core that they may use, on the most crowded host.
    pub ranks_per_core: f32,
    /// The smallest second-level cache of a host rank's core.
    pub l2_bytes: u64,
    /// The payload of a FIFO slot, for each [`Protocol`] by number; 0 where it is not available.
    /// At least one is 16 or more.
    pub slot_bytes: [u64; Protocol::ALL.len()],
    /// Limits on the number of channels.
    pub channels: ChannelLimits,
    /// The most sources, and the most sinks, that the executor takes in one step: at least 4, or
    /// where `deterministic`, at least `ranks`.
    pub max_sources: u32,
    /// The algorithms and protocols that the user allows.
    pub allowed: Allowed,
    /// Whether reductions must take all inputs in rank order, in one step. It overrides `allowed`.
    pub deterministic: bool,
}

impl Machine {
    /// Host ranks with cores of their own: shared memory inside a host, and TCP between hosts.
    pub fn host(ranks: u32, hosts: u32) -> Self {
        Self {
            kind: RankKind::Host,
            ranks,
            hosts,
            fullest_host: ranks.div_ceil(hosts.max(1)),
            inside: Link::SHARED_MEMORY,
            between: Link::TCP,
            collnet: None,
            all_pairs: true,
            planned_trees: false,
            ring_period: 1,
            tree_period: 1,
            ranks_per_core: 1.0,
            l2_bytes: 1 << 20,
            slot_bytes: [3584, 0, 512 << 10],
            channels: ChannelLimits::ANY,
            max_sources: u32::MAX,
            allowed: Allowed::ANY,
            deterministic: false,
        }
    }

    /// The number of channels after which `algorithm` takes the same links again.
    pub(super) fn period(&self, algorithm: Algorithm) -> u32 {
        match algorithm {
            Algorithm::Ring => self.ring_period.max(1),
            Algorithm::Tree | Algorithm::Hierarchical => self.tree_period.max(1),
            _ if algorithm.is_collnet() => self.collnet.map_or(1, |net| net.period.max(1)),
            // Host ranks change ports only from channel to channel.
            _ if self.kind == RankKind::Host => self.ring_period.max(1),
            _ => 1,
        }
    }

    /// GPU ranks: an NVSwitch inside a host, and RDMA between hosts.
    pub fn gpu(ranks: u32, hosts: u32) -> Self {
        Self {
            kind: RankKind::Gpu,
            inside: Link::NVLINK,
            between: Link::RDMA,
            slot_bytes: [32 << 10, 224 << 10, 512 << 10],
            max_sources: 64,
            ..Self::host(ranks, hosts)
        }
    }
}
