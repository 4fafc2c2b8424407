//! The machine as a graph, and the questions that it answers.

mod build;
mod path;
mod rules;
mod search;

use std::sync::OnceLock;

pub use path::{Path, PathKind, Routes};
pub use rules::{Gdr, P2p, Rules};

use crate::{BusId, CpuModel, Gpu, Machine, Port};
use rules::Ruled;
use search::Tree;

const UNLIMITED: f64 = Path::UNLIMITED;

/// A device's index in [`Topology::devices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(pub usize);

/// A link's index in [`Topology::links`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub usize);

/// A vertex of the graph.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Device {
    /// What it is.
    pub kind: DeviceKind,
    /// A short name for people, such as `GPU 3` or `NET 0`.
    pub label: String,
    /// Its PCI address, if it has one.
    pub bus_id: Option<BusId>,
    /// What it hangs under, on the way to its CPU.
    pub parent: Option<DeviceId>,
    /// Which host it is in, counted from 0. Only multi-node NVLink files have more than one.
    pub host: usize,
}

/// The kinds of device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A NUMA node.
    Cpu(CpuModel),
    /// A PCIe switch.
    Switch,
    /// A GPU, or one partition of a GPU.
    Gpu {
        /// Its compute capability.
        sm: u32,
    },
    /// A network card.
    Nic,
    /// A port of a network card.
    Port,
    /// All NVSwitches, as one.
    NvSwitch,
    /// Where the partitions of a GPU join its chip-to-chip link.
    Junction,
}

/// One direction of a connection between two devices.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// The sender.
    pub from: DeviceId,
    /// The receiver.
    pub to: DeviceId,
    /// What it is made of.
    pub kind: LinkKind,
    /// GB/s, over all the lanes or NVLinks between the two.
    pub bandwidth: f64,
    /// Microseconds: a port's own figure, and otherwise a nominal one for the kind.
    pub latency: f64,
    /// The other direction, if there is one.
    pub reverse: Option<LinkId>,
}

/// The kinds of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LinkKind {
    /// Inside one GPU, or a cable between two switches: it adds no distance of its own.
    Local,
    /// NVLink.
    NvLink,
    /// Chip to chip, between a GPU and its CPU.
    C2c,
    /// PCI Express.
    Pcie,
    /// Between NUMA nodes.
    Interconnect,
    /// Between a network card and its port.
    Network,
}

impl std::fmt::Display for LinkKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Local => "local",
            Self::NvLink => "NVLink",
            Self::C2c => "C2C",
            Self::Pcie => "PCIe",
            Self::Interconnect => "CPU interconnect",
            Self::Network => "network",
        })
    }
}

/// A rank's GPU. Ranks that share a GPU have the same `device`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RankedGpu {
    /// The rank.
    pub rank: u32,
    /// The card's address.
    pub bus_id: BusId,
    /// Its vertex.
    pub device: DeviceId,
    /// Its description.
    pub gpu: Gpu,
}

/// A network port.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NetPort {
    /// Its vertex.
    pub device: DeviceId,
    /// Its description.
    pub port: Port,
}

/// A machine's graph, with the P2P, GPUDirect RDMA and PXN rules applied to its paths.
///
/// Methods that take a `gpu` or a `net` take an index into [`gpus`](Self::gpus) or
/// [`nets`](Self::nets), and panic if it is out of range. Each path is searched for once. Nothing
/// depends on the order in which the machine lists its parts.
#[derive(Clone, Debug)]
pub struct Topology {
    devices: Vec<Device>,
    links: Vec<Link>,
    /// For each device, the links that end at it, widest first.
    incoming: Vec<Vec<LinkId>>,
    gpus: Vec<RankedGpu>,
    nets: Vec<NetPort>,
    rules: Rules,
    /// For each device, the best route to it from every other.
    trees: Vec<OnceLock<Tree>>,
    ruled: Ruled,
}

/// Equal topologies give equal answers to every question.
impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        (&self.rules, &self.gpus, &self.nets) == (&other.rules, &other.gpus, &other.nets)
            && (&self.devices, &self.links) == (&other.devices, &other.links)
    }
}

impl Topology {
    /// Builds the graph of the machine's ranked GPUs and its ports.
    pub fn new(machine: &Machine, rules: &Rules) -> Self {
        let mut topology = build::graph(machine, rules);
        topology.ruled = rules::apply(&topology);
        topology
    }

    /// All devices, parents before their children.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// One device.
    pub fn device(&self, id: DeviceId) -> &Device {
        &self.devices[id.0]
    }

    /// All links, in order of sender, receiver and kind.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// One link.
    pub fn link(&self, id: LinkId) -> &Link {
        &self.links[id.0]
    }

    /// The GPUs in rank order.
    pub fn gpus(&self) -> &[RankedGpu] {
        &self.gpus
    }

    /// The network ports in `dev` order, host by host.
    pub fn nets(&self) -> &[NetPort] {
        &self.nets
    }

    /// The index of a rank's GPU.
    pub fn gpu_of_rank(&self, rank: u32) -> Option<usize> {
        self.gpus.binary_search_by_key(&rank, |gpu| gpu.rank).ok()
    }

    /// The best path that the wiring offers between any two devices, before the [`Rules`].
    pub fn path(&self, from: DeviceId, to: DeviceId) -> Path {
        let tree = self.tree(to);
        let (kind, bandwidth) = tree.reach(from);
        Path::new(self, kind, bandwidth, tree.links(from).collect())
    }

    /// The routes between two devices that can each carry at least `min_bandwidth` while all are
    /// in use, best first. Each is given what the ones before it left.
    pub fn routes(&self, from: DeviceId, to: DeviceId, min_bandwidth: f64) -> Routes {
        let mut left: Vec<f64> = self.links.iter().map(|link| link.bandwidth).collect();
        let mut routes = Routes { paths: vec![], total: 0.0 };
        loop {
            let usable = |link: LinkId| Some(left[link.0]).filter(|&left| left >= min_bandwidth);
            let tree = Tree::search(self, to, |link| usable(link).filter(|&left| left > 1e-9));
            let (kind, bandwidth) = tree.reach(from);
            if kind == PathKind::Dis {
                return routes;
            }
            let path = Path::new(self, kind, bandwidth, tree.links(from).collect());
            path.links.iter().for_each(|link| left[link.0] -= bandwidth);
            routes.total += bandwidth;
            routes.paths.push(path);
            if from == to {
                return routes;
            }
        }
    }

    fn tree(&self, to: DeviceId) -> &Tree {
        self.trees[to.0].get_or_init(|| Tree::search(self, to, |id| Some(self.link(id).bandwidth)))
    }

    fn is_gpu(&self, id: DeviceId) -> bool {
        matches!(self.device(id).kind, DeviceKind::Gpu { .. })
    }

    fn is_cpu(&self, id: DeviceId) -> bool {
        matches!(self.device(id).kind, DeviceKind::Cpu(_))
    }
}
