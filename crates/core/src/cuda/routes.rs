//! Which NIC each network connection takes, and where that NIC finds its slices.

use ferrule_base::{Channel, Rank, info};
use ferrule_graph::Layout;
use ferrule_graph::plan::{Job, Pattern};
use ferrule_kernels::cuda::Direction;
use ferrule_topo::{Machine, NvPeer, PathKind, Topology};
use ferrule_transport::gpu::{Place, Route, Routes};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How one host's GPUs reach each other and its ports. A GPU's *seat* is its rank's place among the
/// host's ranks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Wiring {
    gpus: Vec<Seat>,
    /// By device, the CPUs next to it, as a mask in hexadecimal.
    cpus: BTreeMap<u32, String>,
    /// Whether the GPUs hang on NVSwitches, and the NVLink domain that those span, if it has a name.
    switched: bool,
    clique: Option<(u128, u32)>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Seat {
    /// The seats on the same GPU, or one NVLink hop away.
    nvlinked: Vec<usize>,
    /// The devices that it takes in turn where no ring or tree names one.
    nearest: Vec<u32>,
    /// The devices that may write its memory.
    receives: Vec<u32>,
    /// Those that may read what it sends, each with the seat whose memory they read it in.
    sends: BTreeMap<u32, usize>,
}

impl Wiring {
    pub(crate) fn new(machine: &Machine, topology: &Topology) -> Self {
        let (gpus, nets) = (topology.gpus(), topology.nets());
        let seat = |gpu: usize| {
            let nvlinked = |other: &usize| topology.gpu_to_gpu(gpu, *other).kind <= PathKind::Nvl;
            let nearest = (0..nets.len()).filter_map(|channel| topology.net_for(gpu, channel));
            let mut seat = Seat {
                nvlinked: (0..gpus.len()).filter(nvlinked).collect(),
                nearest: nearest.map(|net| nets[net].port.dev).collect(),
                receives: Vec::new(),
                sends: BTreeMap::new(),
            };
            for (net, device) in nets.iter().map(|net| net.port.dev).enumerate() {
                let (path, gdr) = (topology.gpu_to_net(gpu, net), topology.gdr(gpu, net));
                let relay = gpus.iter().position(|other| Some(other.device) == path.relay);
                let relay = relay.filter(|_| path.kind == PathKind::Pxn);
                seat.sends.extend(gdr.send.then_some((device, relay.unwrap_or(gpu))));
                // PXN is for sending only.
                seat.receives.extend((gdr.receive && relay.is_none()).then_some(device));
            }
            seat
        };
        let on_cards = machine.devices().map(|(cpu, pci)| (cpu, &pci.ports));
        let ports = on_cards.chain(machine.cpus.iter().map(|cpu| (cpu, &cpu.ports)));
        let cpus = ports.flat_map(|(cpu, ports)| {
            ports.iter().filter_map(|port| Some((port.dev, cpu.affinity.clone()?)))
        });
        let first = gpus.first().map(|first| &first.gpu);
        Self {
            gpus: (0..gpus.len()).map(seat).collect(),
            cpus: cpus.collect(),
            switched: first
                .is_some_and(|gpu| gpu.nvlinks.iter().any(|link| link.peer == NvPeer::Switch)),
            clique: first.and_then(|gpu| gpu.clique).map(|clique| (clique.cluster, clique.id)),
        }
    }
}

/// The whole job's wiring and channels.
pub(crate) struct Atlas {
    job: Job,
    layout: Layout,
    hosts: Vec<(Wiring, Vec<Rank>)>,
    /// Each rank's host and seat.
    seats: Vec<(usize, usize)>,
    /// The channels of collectives. Later ones carry sends and receives.
    pub(super) channels: u32,
}

impl Atlas {
    /// `hosts` has each host's wiring, and its ranks in order.
    pub(crate) fn new(job: &Job, hosts: Vec<(Wiring, Vec<Rank>)>) -> Self {
        let mut seats = vec![(0, 0); job.nodes.len()];
        for (host, (_, ranks)) in hosts.iter().enumerate() {
            ranks.iter().enumerate().for_each(|(seat, rank)| seats[rank.index()] = (host, seat));
        }
        Self { job: job.clone(), layout: job.layout(), hosts, seats, channels: Channel::LIMIT }
    }

    fn host(&self, rank: Rank) -> &(Wiring, Vec<Rank>) {
        &self.hosts[self.seats[rank.index()].0]
    }

    fn seat(&self, rank: Rank) -> &Seat {
        &self.host(rank).0.gpus[self.seats[rank.index()].1]
    }

    /// The other ranks that NVLink joins `rank` to, or that share its GPU.
    pub(super) fn nvlinked(&self, rank: Rank) -> Vec<Rank> {
        let ranks = self.seat(rank).nvlinked.iter().map(|&seat| self.host(rank).1[seat]);
        ranks.filter(|&other| other != rank).collect()
    }

    /// Whether any NIC may reach into any GPU.
    pub(super) fn is_direct(&self) -> bool {
        let mut seats = self.hosts.iter().flat_map(|(wiring, _)| &wiring.gpus);
        self.layout.hosts() > 1 && seats.any(|seat| !seat.receives.is_empty())
    }

    /// The ranks whose rings, trees and rails leave through `relay`'s GPU, and by how many connections.
    pub(super) fn clients(&self, relay: Rank) -> Vec<(Rank, u32)> {
        let relayed = |rank: Rank, channel| {
            let tree = self.layout.tree(Channel(channel), rank);
            let next = self.layout.ring_neighbours(Channel(channel), rank).1;
            let mut peers = Vec::from_iter(tree.parent.into_iter().chain(tree.children));
            let host = self.layout.host_of(rank);
            let head = |host| self.layout.chain(Channel(channel), host % self.layout.hosts())[0];
            peers.extend([next].into_iter().chain((head(host) == rank).then(|| head(host + 1))));
            peers.sort();
            peers.dedup();
            let is_relayed = |peer: &Rank| {
                self.job.nodes[peer.index()] != self.job.nodes[rank.index()]
                    && self.route(rank, *peer, channel, Direction::Send).place
                        == Place::Relay(relay)
            };
            peers.into_iter().filter(is_relayed).count() as u32
        };
        let count = |rank| (rank, (0..self.channels).map(|channel| relayed(rank, channel)).sum());
        self.nvlinked(relay).into_iter().map(count).filter(|(_, count)| *count > 0).collect()
    }

    /// The port of the ring that joins the two in this direction, if one does.
    fn ring_port(&self, rank: Rank, peer: Rank, channel: u32, direction: Direction) -> Option<u32> {
        let channel = (channel < self.channels).then_some(Channel(channel))?;
        let (before, after) = self.layout.ring_neighbours(channel, rank);
        let ports = self.job.ports(Pattern::Ring, channel, rank)?;
        match direction {
            Direction::Send => (peer == after).then_some(ports.exit),
            Direction::Receive => (peer == before).then_some(ports.entry),
        }
    }

    /// The port of the trees and rails, if both head their hosts; or else one next to `rank`.
    fn other_port(&self, rank: Rank, peer: Rank, channel: u32) -> u32 {
        let in_tree = (channel < self.channels).then_some(Channel(channel)).and_then(|channel| {
            let is_head = |one| self.layout.chain(channel, self.layout.host_of(one))[0] == one;
            let ports = self.job.ports(Pattern::Tree, channel, rank)?;
            (is_head(rank) && is_head(peer)).then_some(ports.entry)
        });
        // Going by the pair, so that an all-to-all spreads over the ports.
        let (nearest, turn) = (&self.seat(rank).nearest, channel + rank.0 + peer.0);
        in_tree.or_else(|| Some(nearest[(turn as usize).checked_rem(nearest.len())?])).unwrap_or(0)
    }

    /// How many of the job's hosts are in `rank`'s multi-node NVLink domain.
    fn hosts_in_clique(&self, rank: Rank) -> usize {
        let cliques = self.hosts.iter().filter_map(|(wiring, _)| wiring.clique);
        cliques.filter(|clique| Some(*clique) == self.host(rank).0.clique).count()
    }

    /// Tells what is used in place of hardware that Ferrule has no transport for.
    pub(super) fn explain(&self, rank: Rank, multicast: bool) {
        let (wiring, ranks) = self.host(rank);
        if ranks[0] != rank {
            return;
        }
        if multicast && wiring.switched && ranks.len() > 1 {
            info!(
                Init,
                "NVLS is not supported: the NVSwitches here could reduce, but the GPUs do, by \
                 one-shot, two-shot and rings over NVLink P2P"
            );
        }
        if let hosts @ 2.. = self.hosts_in_clique(rank) {
            info!(
                Init,
                "multi-node NVLink is not supported: it joins {hosts} hosts here, which use the \
                 network between them instead"
            );
        }
    }
}

impl Routes for Atlas {
    fn route(&self, rank: Rank, peer: Rank, channel: u32, direction: Direction) -> Route {
        let port = self.ring_port(rank, peer, channel, direction);
        let port = port.unwrap_or_else(|| self.other_port(rank, peer, channel));
        let (seat, ranks) = (self.seat(rank), &self.host(rank).1);
        let place = match (direction, seat.sends.get(&port).map(|&seat| ranks[seat])) {
            (Direction::Receive, _) if seat.receives.contains(&port) => Place::Gpu,
            (Direction::Send, Some(owner)) if owner == rank => Place::Gpu,
            (Direction::Send, Some(owner)) => Place::Relay(owner),
            _ => Place::Host,
        };
        Route { device: port as usize, place }
    }

    fn device(&self, rank: Rank, peer: Rank, channel: u32) -> usize {
        let mut in_ring = [Direction::Send, Direction::Receive].into_iter();
        let port = in_ring.find_map(|direction| self.ring_port(rank, peer, channel, direction));
        port.unwrap_or_else(|| self.other_port(rank, peer, channel)) as usize
    }

    fn cpus(&self, rank: Rank, device: usize) -> Vec<usize> {
        let mask = self.host(rank).0.cpus.get(&(device as u32)).map_or("", String::as_str);
        // In groups of 32 CPUs, the highest first.
        let groups =
            mask.rsplit(',').map(|group| u32::from_str_radix(group.trim(), 16).unwrap_or(0));
        let bits = groups.flat_map(|group| (0..32).map(move |bit| group >> bit & 1 == 1));
        bits.enumerate().filter_map(|(cpu, is_set)| is_set.then_some(cpu)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferrule_graph::plan::{Options, join, plan};
    use ferrule_topo::{Clique, Rules};

    fn atlas(machines: &[Machine]) -> Atlas {
        let ranks = Vec::from_iter((0..8 * machines.len() as u32).map(Rank));
        let topology = Topology::new(&machines[0], &Rules::default());
        let plan = plan(&topology, &Options::for_hosts(machines.len())).unwrap();
        let job = join(&Vec::from_iter(ranks.chunks(8).map(|ranks| (&plan, ranks)))).unwrap();
        let wiring = |machine| Wiring::new(machine, &Topology::new(machine, &Rules::default()));
        let hosts = machines.iter().map(wiring).zip(ranks.chunks(8).map(Vec::from));
        Atlas { channels: 16, ..Atlas::new(&job, hosts.collect()) }
    }

    #[test]
    fn every_connection_between_nodes_has_its_slices_next_to_its_port() {
        for machine in [Machine::dgx_a100(), Machine::dgx_h100()] {
            let topology = Topology::new(&machine, &Rules::default());
            let atlas = atlas(&[machine.clone(), machine]);
            let pairs = (0..8).flat_map(|rank| (8..16).map(move |peer| (Rank(rank), Rank(peer))));
            let ways = (0..18).flat_map(|at| [(at, Direction::Send), (at, Direction::Receive)]);
            for (rank, peer) in pairs {
                for (channel, direction) in ways.clone() {
                    let route = atlas.route(rank, peer, channel, direction);
                    let owner = match route.place {
                        Place::Gpu => rank,
                        Place::Relay(owner) => {
                            assert!(atlas.clients(owner).iter().any(|(client, _)| *client == rank));
                            owner
                        }
                        Place::Host => panic!("{rank} and {peer} stage on channel {channel}"),
                    };
                    let path = topology.gpu_to_net(owner.index(), route.device);
                    assert!(path.kind <= PathKind::Pxb, "{rank} and {peer}, {channel}: {route:?}");
                }
            }
        }
    }

    #[test]
    fn hosts_that_nvlink_joins_are_told_from_those_that_it_does_not() {
        let in_clique = |id: Option<u32>| {
            let mut machine = Machine::dgx_h100();
            let switches = machine.cpus.iter_mut().flat_map(|cpu| &mut cpu.devices);
            let gpus = switches.flat_map(|pci| &mut pci.children).flat_map(|card| &mut card.gpus);
            gpus.for_each(|gpu| gpu.clique = id.map(|id| Clique { cluster: 7, id }));
            machine
        };
        let atlas = atlas(&[Some(1), Some(2), Some(1), None, None].map(in_clique));
        assert_eq!([0, 8, 24].map(|rank| atlas.hosts_in_clique(Rank(rank))), [2, 1, 0]);
    }
}
