//! From a machine's topology to the order of ranks in each channel.
//!
//! Each host plans its own GPUs with [`plan`]. Hosts then exchange their [`HostPlan`]s, and every
//! rank [`join`]s the same list into the same [`Job`].
//!
//! All channels of one pattern have the same width, because a collective deals its data out evenly:
//! the narrowest channel would set the time of all. The search is bounded by a count of steps, not
//! by a clock, so its answer is the same everywhere.
//!
//! ```
//! use ferrule_base::Rank;
//! use ferrule_graph::plan::{Options, join, plan, validate};
//! use ferrule_topo::{Machine, Rules, Topology};
//!
//! let topology = Topology::new(&Machine::dgx1(), &Rules::default());
//! let host = plan(&topology, &Options::default())?;
//! validate(&topology, &host)?;
//! assert_eq!(host.nodes[0].rings.bandwidth(), 120.0);
//!
//! let ranks: Vec<Rank> = (0..8).map(Rank).collect();
//! let job = join(&[(&host, &ranks)])?;
//! assert_eq!(job.layout().ranks(), 8);
//! # Ok::<(), ferrule_graph::plan::PlanError>(())
//! ```

mod cut;
mod file;
mod join;
mod pack;
mod problem;
mod search;
mod tour;
mod validate;
mod wire;

use std::sync::Arc;

use ferrule_topo::{LinkId, PathKind, Topology};

pub use join::{Job, JobChannels, join};
pub use search::{bound, plan};
pub use validate::validate;

/// The most channels of one pattern.
pub const MAX_CHANNELS: usize = 32;
/// The most GPUs in one topology.
pub const MAX_GPUS: usize = 256;

/// What to plan for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Whether the job has other hosts, so that channels must pass through network ports.
    pub other_hosts: bool,
    /// Whether a ring may leave by another port than it entered by, where that gains bandwidth.
    pub cross_nic: bool,
}

impl Options {
    /// The defaults for a job of so many hosts.
    pub fn for_hosts(hosts: usize) -> Self {
        Self { other_hosts: hosts > 1, cross_nic: true }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::for_hosts(1)
    }
}

/// The shape of a channel inside a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Data goes one way round. Between nodes it enters at the first GPU and leaves at the last.
    Ring,
    /// A chain that data goes up and down. Its first GPU is the node's part in a double binary
    /// tree, and on average sends and receives twice the channel's width.
    Tree,
    /// A chain whose first GPU exchanges the data once with a network that reduces.
    CollNet,
}

impl Pattern {
    /// Every pattern, in the order of their ids in graph files.
    pub const ALL: [Self; 3] = [Self::Ring, Self::Tree, Self::CollNet];

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        ["ring", "tree", "collnet"][self as usize]
    }
}

/// One host's channels, as plain data.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPlan {
    /// One node, unless the network is faster than some of the host's own links. The node with the
    /// lowest rank is first.
    pub nodes: Vec<NodePlan>,
}

/// The channels of GPUs that reach each other without the network.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NodePlan {
    /// Never empty.
    pub rings: Channels,
    /// Never empty. Between nodes they come in equal pairs, one for each of the two trees.
    pub trees: Channels,
    /// Empty unless a port offers CollNet.
    pub collnet: Channels,
    /// GB/s that rings could have inside the node, if the network did not limit them.
    pub inside_bandwidth: f64,
    /// Whether any two GPUs are joined about as well as all the rings join neighbours.
    pub all_pairs: bool,
    /// Whether every two GPUs may use P2P.
    pub p2p: bool,
}

impl NodePlan {
    /// The channels of one pattern.
    pub fn channels(&self, pattern: Pattern) -> &Channels {
        [&self.rings, &self.trees, &self.collnet][pattern as usize]
    }

    fn channels_mut(&mut self, pattern: Pattern) -> &mut Channels {
        match pattern {
            Pattern::Ring => &mut self.rings,
            Pattern::Tree => &mut self.trees,
            Pattern::CollNet => &mut self.collnet,
        }
    }
}

/// A node's channels of one pattern. They fit the links together; the other patterns run at
/// other times.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Channels {
    /// At most [`MAX_CHANNELS`].
    pub list: Vec<NodeChannel>,
    /// GB/s of each.
    pub width: f64,
}

impl Channels {
    /// GB/s of all together.
    pub fn bandwidth(&self) -> f64 {
        self.width * self.list.len() as f64
    }

    /// The worst kind of path that they take between GPUs, and the worst to or from a port.
    pub fn worst_kinds(
        &self,
        topology: &Topology,
        pattern: Pattern,
    ) -> (PathKind, Option<PathKind>) {
        let hops = self.list.iter().flat_map(|channel| channel.hops(topology, pattern));
        hops.fold((PathKind::Loc, None), |(inside, between), hop| match hop.ends {
            Ends::Gpus(..) => (inside.max(hop.path.kind), between),
            Ends::Entry(..) | Ends::Exit(..) => (inside, between.max(Some(hop.path.kind))),
        })
    }
}

/// One channel's way through a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeChannel {
    /// The topology's ranks, in order.
    pub order: Vec<u32>,
    /// Its ports, if there are other nodes.
    pub ports: Option<Ports>,
}

/// The network ports of a channel, by `dev`. A chain's two are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    /// Where data comes in.
    pub entry: u32,
    /// Where data goes out.
    pub exit: u32,
}

/// One flow of data in a channel.
#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    /// Its source and destination.
    pub ends: Ends,
    /// The path that it takes.
    pub path: ferrule_topo::Path,
}

/// The source and destination of a [`Hop`], as ranks and port numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ends {
    /// From one rank to another.
    Gpus(u32, u32),
    /// From a port to a rank.
    Entry(u32, u32),
    /// From a rank to a port.
    Exit(u32, u32),
}

impl NodeChannel {
    /// Every flow of the channel. Those with an end that the topology lacks are left out.
    pub fn hops(&self, topology: &Topology, pattern: Pattern) -> Vec<Hop> {
        let (Some(&first), Some(&last)) = (self.order.first(), self.order.last()) else {
            return vec![];
        };
        let ring = pattern == Pattern::Ring;
        let mut ends = Vec::from_iter(self.ports.map(|ports| Ends::Entry(ports.entry, first)));
        ends.extend(self.order.windows(2).map(|pair| Ends::Gpus(pair[0], pair[1])));
        if !ring {
            ends.extend(self.order.windows(2).rev().map(|pair| Ends::Gpus(pair[1], pair[0])));
        }
        match self.ports {
            Some(ports) => ends.push(Ends::Exit(if ring { last } else { first }, ports.exit)),
            None if ring => ends.push(Ends::Gpus(last, first)),
            None => {}
        }
        let gpu = |rank| topology.gpu_of_rank(rank);
        let net = |dev, rank| {
            let host = |device| topology.device(device).host;
            let near = host(topology.gpus()[gpu(rank)?].device);
            topology.nets().iter().position(|net| net.port.dev == dev && host(net.device) == near)
        };
        let hop = |ends| {
            let path = match ends {
                Ends::Gpus(from, to) => topology.gpu_to_gpu(gpu(from)?, gpu(to)?),
                Ends::Entry(dev, rank) => topology.net_to_gpu(net(dev, rank)?, gpu(rank)?),
                Ends::Exit(rank, dev) => topology.gpu_to_net(gpu(rank)?, net(dev, rank)?),
            };
            Some(Hop { ends, path })
        };
        ends.into_iter().filter_map(hop).collect()
    }
}

/// A limit that no set of rings can pass, because each ring crosses one of `links`.
#[derive(Clone, Debug, PartialEq)]
pub struct Bound {
    /// GB/s.
    pub bandwidth: f64,
    /// The narrowest cut; empty for a lone GPU.
    pub links: Vec<LinkId>,
}

/// Why there is no plan, or why one is wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The topology has no GPU with a rank.
    #[error("the machine has no GPU")]
    NoGpu,
    /// The topology has more than [`MAX_GPUS`].
    #[error("the machine has {0} GPUs; plans hold at most {MAX_GPUS} a host")]
    TooManyGpus(usize),
    /// There are other nodes, and no way to them.
    #[error("there is no network port by which to reach the other nodes")]
    NoPort,
    /// Some GPUs cannot be put in a row.
    #[error("no {} passes through all GPUs in the group of rank {rank}", pattern.name())]
    NoChannel {
        /// What was looked for.
        pattern: Pattern,
        /// The group's lowest rank.
        rank: u32,
    },
    /// A graph file is broken, or is for another machine.
    #[error(transparent)]
    File(#[from] ferrule_topo::Error),
    /// A plan does not fit its machine or its job.
    #[error("invalid plan: {0}")]
    Invalid(String),
}

/// Recent plans, by topology (which includes the set of GPUs) and options.
#[derive(Debug, Default)]
pub struct PlanCache {
    /// The last used is last.
    entries: Vec<(Topology, Options, Arc<HostPlan>)>,
}

impl PlanCache {
    const CAPACITY: usize = 16;

    /// An empty cache.
    pub const fn new() -> Self {
        Self { entries: Vec::new() }
    }

    /// As [`plan`], searching only for what it has not seen lately.
    pub fn plan(
        &mut self,
        topology: &Topology,
        options: &Options,
    ) -> Result<Arc<HostPlan>, PlanError> {
        let known =
            self.entries.iter().position(|entry| entry.1 == *options && entry.0 == *topology);
        let entry = match known {
            Some(index) => self.entries.remove(index),
            None => (topology.clone(), *options, Arc::new(plan(topology, options)?)),
        };
        if self.entries.len() == Self::CAPACITY {
            self.entries.remove(0);
        }
        let plan = Arc::clone(&entry.2);
        self.entries.push(entry);
        Ok(plan)
    }
}
