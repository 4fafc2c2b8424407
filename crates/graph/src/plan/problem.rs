//! One node and one pattern, reduced to numbers: which hops exist, and what each takes from which
//! link.

use ferrule_topo::{Arch, DeviceId, DeviceKind, LinkKind, Path, PathKind, Topology};

use super::Pattern;

/// GPUs that reach each other without the network, and the ports that they may use.
pub(super) struct Node {
    /// One index into the topology's GPUs for each device, in order of address: ranks play no part.
    pub(super) gpus: Vec<usize>,
    /// Empty if there are no other nodes.
    pub(super) nets: Vec<usize>,
    /// GB/s of each link that this node may count on.
    pub(super) capacity: Vec<f64>,
}

/// A way from one stop of a channel to the next.
#[derive(Clone)]
pub(super) struct Leg {
    pub(super) kind: PathKind,
    /// The links that the data crosses.
    pub(super) crossed: Vec<usize>,
    /// The links that it loads, each with a multiple of the channel's width.
    pub(super) charges: Vec<(usize, f64)>,
    /// Decides between tours of equal bandwidth.
    pub(super) length: f64,
}

/// The worst paths that a search may take, and whether entry and exit may differ.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub(super) inside: PathKind,
    pub(super) between: PathKind,
    pub(super) cross_nic: bool,
}

impl Level {
    pub(super) const ANY: Self =
        Self { inside: PathKind::Net, between: PathKind::Net, cross_nic: true };
}

/// GPUs and ports are numbered by their place in the [`Node`].
pub(super) struct Problem {
    pub(super) pattern: Pattern,
    pub(super) gpus: usize,
    pub(super) capacity: Vec<f64>,
    /// By source, then destination.
    between_gpus: Vec<Option<Leg>>,
    /// By port, then GPU.
    entries: Vec<Option<Leg>>,
    exits: Vec<Option<Leg>>,
    /// The most channels that may enter by each port.
    pub(super) connections: Vec<usize>,
    /// The sets of ports that a channel may enter and leave by, without and with cross-NIC.
    port_sets: [Vec<Vec<usize>>; 2],
}

/// A channel in a [`Problem`]'s numbers.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Tour {
    pub(super) order: Vec<usize>,
    pub(super) ports: Option<(usize, usize)>,
}

impl Problem {
    pub(super) fn new(topology: &Topology, node: &Node, pattern: Pattern) -> Self {
        let charger = Charger::new(topology);
        let ring = pattern == Pattern::Ring;
        let (mut between_gpus, mut entries, mut exits) = (Vec::new(), Vec::new(), Vec::new());
        for &from in &node.gpus {
            between_gpus.extend(node.gpus.iter().map(|&to| {
                match ring {
                    _ if from == to => None,
                    true => charger.leg(&[topology.gpu_to_gpu(from, to)], 1.0),
                    false => charger
                        .leg(&[topology.gpu_to_gpu(from, to), topology.gpu_to_gpu(to, from)], 1.0),
                }
            }));
        }
        let ports = || node.nets.iter().map(|&net| &topology.nets()[net].port);
        for (&net, port) in node.nets.iter().zip(ports()) {
            for &gpu in &node.gpus {
                let paths = [topology.net_to_gpu(net, gpu), topology.gpu_to_net(gpu, net)];
                entries.push(match pattern {
                    Pattern::Ring => charger.leg(&paths[..1], 1.0),
                    Pattern::Tree => charger.leg(&paths, 2.0),
                    Pattern::CollNet => charger.leg(&paths, 1.0).filter(|_| port.collnet),
                });
                // A chain's entry has paid for both directions.
                exits.push(charger.leg(if ring { &paths[1..] } else { &[] }, 1.0));
            }
        }

        let sets = |together: &dyn Fn(usize, usize) -> bool| {
            let all = 0..node.nets.len();
            let set = |a| all.clone().filter(|&b| a == b || ring && together(a, b)).collect();
            let mut sets: Vec<Vec<usize>> = all.clone().map(set).collect();
            sets.sort();
            sets.dedup();
            sets
        };
        let ports: Vec<_> = ports().collect();
        let planes_given = ports.iter().any(|port| port.plane.is_some());
        let plane = |a: usize, b: usize| {
            ports[a].plane == ports[b].plane || planes_given && ports[b].plane.is_none()
        };
        let rail = |a: usize, b: usize| {
            plane(a, b) && ports[a].rail.is_some() && ports[a].rail == ports[b].rail
        };
        Self {
            pattern,
            gpus: node.gpus.len(),
            capacity: node.capacity.clone(),
            between_gpus,
            entries,
            exits,
            connections: ports.iter().map(|port| port.max_connections.max(1) as usize).collect(),
            port_sets: [sets(&rail), sets(&plane)],
        }
    }

    pub(super) fn ports(&self) -> usize {
        self.connections.len()
    }

    pub(super) fn port_sets(&self, level: Level) -> &[Vec<usize>] {
        &self.port_sets[usize::from(level.cross_nic)]
    }

    pub(super) fn inside(&self, level: Level, from: usize, to: usize) -> Option<&Leg> {
        self.between_gpus[from * self.gpus + to].as_ref().filter(|leg| leg.kind <= level.inside)
    }

    pub(super) fn entry(&self, level: Level, port: usize, gpu: usize) -> Option<&Leg> {
        self.entries[port * self.gpus + gpu].as_ref().filter(|leg| leg.kind <= level.between)
    }

    pub(super) fn exit(&self, level: Level, port: usize, gpu: usize) -> Option<&Leg> {
        self.exits[port * self.gpus + gpu].as_ref().filter(|leg| leg.kind <= level.between)
    }

    pub(super) fn inside_legs(&self, level: Level) -> impl Iterator<Item = &Leg> {
        self.between_gpus.iter().flatten().filter(move |leg| leg.kind <= level.inside)
    }

    pub(super) fn port_legs(&self, level: Level) -> impl Iterator<Item = &Leg> {
        let legs = self.entries.iter().chain(&self.exits).flatten();
        legs.filter(move |leg| leg.kind <= level.between && !leg.crossed.is_empty())
    }

    pub(super) fn legs_of<'a>(&'a self, tour: &'a Tour) -> impl Iterator<Item = &'a Leg> {
        let (first, last) = (tour.order[0], tour.order[self.gpus - 1]);
        let ends = match tour.ports {
            Some((entry, exit)) => {
                [self.entry(Level::ANY, entry, first), self.exit(Level::ANY, exit, last)]
            }
            None if self.pattern == Pattern::Ring => [self.inside(Level::ANY, last, first), None],
            None => [None, None],
        };
        let steps = tour.order.windows(2).map(|pair| self.inside(Level::ANY, pair[0], pair[1]));
        steps.chain(ends).flatten()
    }
}

/// Knows what traffic costs beyond its own width.
struct Charger<'a> {
    topology: &'a Topology,
    /// The link that each link's load counts against: itself, unless one port is listed twice.
    accounts: Vec<usize>,
}

impl<'a> Charger<'a> {
    fn new(topology: &'a Topology) -> Self {
        let (links, nets) = (topology.links(), topology.nets());
        let mut accounts = Vec::from_iter(0..links.len());
        let identity = |net: &ferrule_topo::NetPort| {
            (topology.device(net.device).host, net.port.guid, net.port.number)
        };
        for net in nets.iter().filter(|net| net.port.guid.is_some()) {
            let first = nets.iter().find(|other| identity(other) == identity(net)).unwrap_or(net);
            if first.device == net.device {
                continue;
            }
            let leaving = |device| links.iter().position(|link| link.from == device);
            let arriving = |device| links.iter().position(|link| link.to == device);
            let pairs = [
                leaving(net.device).zip(leaving(first.device)),
                arriving(net.device).zip(arriving(first.device)),
            ];
            pairs.into_iter().flatten().for_each(|(own, shared)| accounts[own] = shared);
        }
        Self { topology, accounts }
    }

    fn leg(&self, paths: &[Path], multiple: f64) -> Option<Leg> {
        let mut leg = Leg { kind: PathKind::Loc, crossed: vec![], charges: vec![], length: 0.0 };
        for path in paths {
            if path.bandwidth == 0.0 {
                return None;
            }
            leg.kind = leg.kind.max(path.kind);
            leg.length += if path.relay.is_some() { 4.0 } else { 0.0 };
            self.charge(path, multiple, &mut leg);
        }
        Some(leg)
    }

    fn charge(&self, path: &Path, multiple: f64, leg: &mut Leg) {
        let kind = |device: DeviceId| &self.topology.device(device).kind;
        let links = || path.links.iter().map(|&id| (id.0, self.topology.link(id)));
        let from_gpu =
            links().take(1).any(|(_, link)| matches!(kind(link.from), DeviceKind::Gpu { .. }));
        let intel = links()
            .any(|(_, link)| matches!(kind(link.to), DeviceKind::Cpu(cpu) if cpu.is_intel()));
        // Intel's root complex cuts a GPU's packets in half, which adds headers.
        let pcie = if path.kind == PathKind::Phb && from_gpu && intel { 1.2 } else { 1.0 };
        for (id, link) in links() {
            let forward = multiple * if link.kind == LinkKind::Pcie { pcie } else { 1.0 };
            let backward = match kind(link.to) {
                DeviceKind::Gpu { sm: ..80 } if !from_gpu => forward / 8.0,
                DeviceKind::Cpu(cpu)
                    if cpu.arch == Some(Arch::Power) && link.kind == LinkKind::NvLink =>
                {
                    forward
                }
                _ => 0.0,
            };
            leg.crossed.push(id);
            leg.length += if link.kind == LinkKind::Interconnect { 32.0 } else { 1.0 };
            add(&mut leg.charges, id, forward);
            if self.accounts[id] != id {
                add(&mut leg.charges, self.accounts[id], forward);
            }
            if let Some(reverse) = link.reverse.filter(|_| backward > 0.0) {
                add(&mut leg.charges, reverse.0, backward);
            }
        }
    }
}

fn add(charges: &mut Vec<(usize, f64)>, link: usize, amount: f64) {
    match charges.iter_mut().find(|charge| charge.0 == link) {
        Some(charge) => charge.1 += amount,
        None => charges.push((link, amount)),
    }
}
