//! Planning a host: splitting it into nodes, and choosing which paths each search may take.

use ferrule_topo::{LinkId, P2p, PathKind, Topology};

use super::{
    Bound, Channels, HostPlan, MAX_CHANNELS, MAX_GPUS, NodeChannel, NodePlan, Options, Pattern,
    PlanError, Ports,
    cut::cuts,
    pack::{Goal, Packer, Packing, TOLERANCE},
    problem::{Level, Node, Problem, Tour},
};

/// GB/s that one block of GPU threads moves with ease. Wider channels are split.
const CHANNEL_BANDWIDTH: f64 = 24.0;
/// A channel this many times narrower than it could be costs a block and gains next to nothing.
const NARROWEST: f64 = 8.0;
/// The steps that the search for a host's rings may take; chains get a part of that.
const STEPS: u64 = 14_000_000;

/// Plans the rings, trees and CollNet chains of one host.
pub fn plan(topology: &Topology, options: &Options) -> Result<HostPlan, PlanError> {
    let nodes = nodes(topology, options)?;
    let plan_node = |node: &Node| {
        let channels = |pattern| {
            let rank = node.gpus.iter().map(|&gpu| topology.gpus()[gpu].rank).min().unwrap_or(0);
            channels(topology, node, pattern, options, STEPS / nodes.len() as u64)
                .ok_or(PlanError::NoChannel { pattern, rank })
        };
        let alone = Node { gpus: node.gpus.clone(), nets: vec![], capacity: node.capacity.clone() };
        let rings = channels(Pattern::Ring)?;
        let inside_bandwidth = match node.nets.is_empty() {
            true => rings.bandwidth(),
            false => narrowest(topology, &alone).bandwidth,
        };
        let pairs = || node.gpus.iter().flat_map(|&a| node.gpus.iter().map(move |&b| (a, b)));
        let reduces = node.nets.iter().any(|&net| topology.nets()[net].port.collnet);
        Ok(NodePlan {
            rings,
            trees: channels(Pattern::Tree)?,
            collnet: reduces.then(|| channels(Pattern::CollNet).ok()).flatten().unwrap_or_default(),
            inside_bandwidth,
            all_pairs: pairs().all(|(a, b)| topology.gpu_to_gpu(a, b).kind <= PathKind::Nvl),
            p2p: pairs().all(|(a, b)| topology.p2p(a, b) == P2p::Allowed),
        })
    };
    Ok(HostPlan { nodes: nodes.iter().map(plan_node).collect::<Result<_, PlanError>>()? })
}

/// The limit on the rings of the host's first node, over every path and port that it has.
pub fn bound(topology: &Topology, options: &Options) -> Result<Bound, PlanError> {
    let mut node = nodes(topology, options)?.swap_remove(0);
    node.capacity = topology.links().iter().map(|link| link.bandwidth).collect();
    if !node.nets.is_empty() {
        node.nets = (0..topology.nets().len()).collect();
    }
    Ok(narrowest(topology, &node))
}

fn narrowest(topology: &Topology, node: &Node) -> Bound {
    let cuts = cuts(topology, node, &Problem::new(topology, node, Pattern::Ring), Level::ANY);
    let narrower =
        |a: &super::cut::Cut, b: &super::cut::Cut| b.bandwidth() < a.bandwidth() - TOLERANCE;
    match cuts.into_iter().reduce(|a, b| if narrower(&a, &b) { b } else { a }) {
        Some(cut) => Bound {
            bandwidth: cut.bandwidth(),
            links: cut.0.iter().map(|&(link, _)| LinkId(link)).collect(),
        },
        None => Bound { bandwidth: topology.gpu_to_gpu(0, 0).bandwidth, links: vec![] },
    }
}

fn nodes(topology: &Topology, options: &Options) -> Result<Vec<Node>, PlanError> {
    match topology.gpus().len() {
        0 => return Err(PlanError::NoGpu),
        count if count > MAX_GPUS => return Err(PlanError::TooManyGpus(count)),
        _ => {}
    }
    let groups = topology.groups();
    let networked = options.other_hosts || groups.len() > 1;
    let distance =
        |net, group: &[usize]| group.iter().map(|&gpu| topology.net_to_gpu(net, gpu).kind).min();
    let cut_off = |group: &Vec<usize>| {
        (0..topology.nets().len()).all(|net| distance(net, group) == Some(PathKind::Dis))
    };
    if networked && groups.iter().any(cut_off) {
        return Err(PlanError::NoPort);
    }
    let all_gpus = Vec::from_iter(0..topology.gpus().len());
    let all_nets = Vec::from_iter((0..topology.nets().len()).filter(|_| networked));
    let nearest: Vec<_> = all_nets.iter().map(|&net| distance(net, &all_gpus)).collect();
    let node = |mut gpus: Vec<usize>| {
        // A port belongs to the groups nearest to it.
        let own = all_nets.iter().copied().filter(|&net| distance(net, &gpus) == nearest[net]);
        let nets = Some(Vec::from_iter(own)).filter(|own| !own.is_empty());
        gpus.sort_by_key(|&gpu| topology.gpus()[gpu].device);
        gpus.dedup_by_key(|gpu| topology.gpus()[*gpu].device);
        let capacity = topology.links().iter().map(|link| link.bandwidth).collect();
        Node { gpus, nets: nets.unwrap_or_else(|| all_nets.clone()), capacity }
    };
    let mut nodes: Vec<Node> = groups.into_iter().map(node).collect();
    if nodes.len() > 1 {
        share_links(topology, &mut nodes);
    }
    Ok(nodes)
}

/// Gives each node an equal part of the links that several could load.
fn share_links(topology: &Topology, nodes: &mut [Node]) {
    let mut users = vec![0u32; topology.links().len()];
    for node in nodes.iter() {
        let problem = Problem::new(topology, node, Pattern::Ring);
        let legs = problem.inside_legs(Level::ANY).chain(problem.port_legs(Level::ANY));
        let links = legs.flat_map(|leg| &leg.charges).map(|&(link, _)| link);
        std::collections::BTreeSet::from_iter(links).into_iter().for_each(|link| users[link] += 1);
    }
    for node in nodes {
        let shares = node.capacity.iter_mut().zip(&users);
        shares.for_each(|(capacity, &users)| *capacity /= f64::from(users.max(1)));
    }
}

fn channels(
    topology: &Topology,
    node: &Node,
    pattern: Pattern,
    options: &Options,
    steps: u64,
) -> Option<Channels> {
    let problem = Problem::new(topology, node, pattern);
    // Each chain serves both halves of a double binary tree, as two channels.
    let copies = if pattern == Pattern::Tree && !node.nets.is_empty() { 2 } else { 1 };
    let packing = match (node.gpus.len(), node.nets.len()) {
        (1, 0) => Packing {
            tours: vec![Tour { order: vec![0], ports: None }],
            width: topology.gpu_to_gpu(0, 0).bandwidth,
        },
        _ => search(topology, node, &problem, options, MAX_CHANNELS / copies, steps)?,
    };

    let spare = |port: usize| {
        let entering =
            packing.tours.iter().filter(|tour| tour.ports.is_some_and(|ports| ports.0 == port));
        problem.connections[port].checked_div(entering.count() * copies).unwrap_or(usize::MAX)
    };
    let parts = (packing.width / (CHANNEL_BANDWIDTH * copies as f64) - TOLERANCE).ceil() as usize;
    let parts = parts.min(MAX_CHANNELS / (packing.tours.len() * copies));
    let parts = (0..problem.ports()).map(spare).fold(parts, usize::min).max(1);

    let channel = |tour: &Tour| {
        let sharers = |&stop: &usize| {
            let device = topology.gpus()[node.gpus[stop]].device;
            topology.gpus().iter().filter(move |gpu| gpu.device == device).map(|gpu| gpu.rank)
        };
        let mut order: Vec<u32> = tour.order.iter().flat_map(sharers).collect();
        if pattern == Pattern::Ring && tour.ports.is_none() {
            let lowest = (0..order.len()).min_by_key(|&at| order[at]).unwrap_or(0);
            order.rotate_left(lowest);
        }
        let dev = |port: usize| topology.nets()[node.nets[port]].port.dev;
        let ports = tour.ports.map(|(entry, exit)| Ports { entry: dev(entry), exit: dev(exit) });
        std::iter::repeat_n(NodeChannel { order, ports }, copies)
    };
    // Small calls use only the first channels, so unlike ones come first.
    let mut tours: Vec<(usize, &Tour)> = Vec::new();
    for tour in &packing.tours {
        let alike =
            |known: &Tour| known == tour || tour.ports.is_some() && known.ports == tour.ports;
        tours.push((tours.iter().filter(|(_, known)| alike(known)).count(), tour));
    }
    tours.sort_by_key(|&(repeat, tour)| (repeat, tour.ports));
    let once: Vec<NodeChannel> = tours.into_iter().flat_map(|(_, tour)| channel(tour)).collect();
    let list = std::iter::repeat_n(once, parts).flatten().collect();
    Some(Channels { list, width: packing.width / (parts * copies) as f64 })
}

/// Packs on the best paths first. A worse level is kept only if it gives more.
fn search(
    topology: &Topology,
    node: &Node,
    problem: &Problem,
    options: &Options,
    most_channels: usize,
    steps: u64,
) -> Option<Packing> {
    let ring = problem.pattern == Pattern::Ring;
    let (mut steps, gain) = if ring { (steps, 1.0 + TOLERANCE) } else { (steps / 6, 1.03) };
    let crossing = ring && options.cross_nic && problem.ports() > 1;
    let mut best: Option<(Packing, Level)> = None;
    for Candidate { level, widest, margin } in candidates(problem, crossing) {
        let cuts = cuts(topology, node, problem, level);
        let worth_it = best.as_ref().map_or(0.0, |(best, _)| best.bandwidth() * margin);
        for cross_nic in [false, true].into_iter().filter(|&cross_nic| crossing || !cross_nic) {
            let level = Level { cross_nic, ..level };
            let goal = Goal {
                beat: best.as_ref().map_or(0.0, |(best, _)| best.bandwidth() * gain).max(worth_it),
                gain,
                least_width: widest.width.min(CHANNEL_BANDWIDTH) / NARROWEST,
                most_channels,
                steps: steps / 2,
            };
            let mut packer = Packer::new(problem, level);
            best = packer.pack(&cuts, &goal).map(|packing| (packing, level)).or(best);
            steps -= packer.work.min(steps / 2);
        }
        if best.as_ref().is_none_or(|(best, _)| widest.width > best.bandwidth() * gain) {
            best = Some((widest, Level { cross_nic: crossing, ..level }));
        }
    }
    let (mut packing, level) = best?;
    Packer::new(problem, level).shorten(&mut packing);
    Some(packing)
}

/// A level worth searching.
struct Candidate {
    level: Level,
    widest: Packing,
    /// The factor by which it must pass the better levels.
    margin: f64,
}

/// Relays, host bridges and far ports cost more on hardware than their links' rates show, so they
/// are not used just to add a little. A level counts if it allows a wider channel than every better
/// one does, or if its ports are no farther than GPUs already are from each other. Relays and PCIe
/// switches also count if they add more than a quarter, or help to fill the ports. Sending through
/// another GPU's port (PXN) is as good as through one's own.
fn candidates(problem: &Problem, cross_nic: bool) -> Vec<Candidate> {
    let distinct = |kinds: &mut dyn Iterator<Item = PathKind>| {
        let kinds = std::collections::BTreeSet::from_iter(kinds);
        if kinds.is_empty() { vec![PathKind::Loc] } else { Vec::from_iter(kinds) }
    };
    let insides = distinct(&mut problem.inside_legs(Level::ANY).map(|leg| leg.kind));
    let betweens =
        distinct(&mut problem.port_legs(Level::ANY).map(|leg| leg.kind.max(PathKind::Pxn)));
    let mut candidates: Vec<Candidate> = Vec::new();
    for &between in &betweens {
        for &inside in &insides {
            let level = Level { inside, between, cross_nic };
            let Some(widest) = Packer::new(problem, level).widest() else { continue };
            let better = candidates.iter().filter(|known| known.level.inside <= inside);
            let to_pass = better.map(|known| known.widest.width).fold(0.0, f64::max);
            let known = |same: &dyn Fn(Level) -> bool| candidates.iter().any(|one| same(one.level));
            let (ring, near) = (problem.pattern == Pattern::Ring, inside <= PathKind::Pxb);
            let detour = if problem.ports() == 0 { 1.25 * (1.0 + TOLERANCE) } else { 1.0 };
            let margin = match () {
                () if widest.width > to_pass * (1.0 + TOLERANCE) => 1.0,
                () if ring && between <= inside && known(&|level| level.inside == inside) => 1.0,
                () if ring && near && known(&|level| level.between == between) => detour,
                () => continue,
            };
            candidates.push(Candidate { level, widest, margin });
        }
    }
    candidates
}
