//! Upper limits. Every channel passes through every GPU, so it crosses every cut that parts them.

use std::collections::VecDeque;

use ferrule_topo::{DeviceKind, Topology};

use super::problem::{Level, Node, Problem};

/// Links that each channel must use one of, with the total width that each has room for.
#[derive(Clone, PartialEq)]
pub(super) struct Cut(pub(super) Vec<(usize, f64)>);

impl Cut {
    pub(super) fn bandwidth(&self) -> f64 {
        self.0.iter().map(|&(_, room)| room).sum()
    }

    /// The most width that 1, 2, … `count` equal channels can have. A channel cannot be split over
    /// links, so each further one goes to the link where it leaves the widest share.
    pub(super) fn widths(&self, count: usize) -> Vec<f64> {
        let shares = |&(_, room): &(usize, f64)| (1..=count).map(move |parts| room / parts as f64);
        let mut widths: Vec<f64> = self.0.iter().flat_map(shares).collect();
        widths.sort_by(|a, b| b.total_cmp(a));
        widths.resize(count, 0.0);
        widths
    }
}

struct Edge {
    from: usize,
    to: usize,
    link: usize,
    room: f64,
}

/// The cut around each stop of a channel, and a narrowest one between the first stop and each
/// other, both ways. The narrowest of all cuts is among them.
pub(super) fn cuts(topology: &Topology, node: &Node, problem: &Problem, level: Level) -> Vec<Cut> {
    // Other nodes are one more stop, in place of the ports.
    let outside = topology.devices().len();
    let vertex = |device: ferrule_topo::DeviceId| match topology.device(device).kind {
        DeviceKind::Port => outside,
        _ => device.0,
    };
    let mut least_charge = vec![f64::INFINITY; problem.capacity.len()];
    for leg in problem.inside_legs(level).chain(problem.port_legs(level)) {
        for &(link, charge) in leg.charges.iter().filter(|(link, _)| leg.crossed.contains(link)) {
            least_charge[link] = least_charge[link].min(charge);
        }
    }
    let used =
        topology.links().iter().enumerate().filter(|&(link, _)| least_charge[link].is_finite());
    let edges: Vec<Edge> = used
        .map(|(link, ends)| {
            let room = problem.capacity[link] / least_charge[link];
            Edge { from: vertex(ends.from), to: vertex(ends.to), link, room }
        })
        .collect();
    let mut touching = vec![Vec::new(); outside + 1];
    for (index, edge) in edges.iter().enumerate() {
        touching[edge.from].push(index);
        touching[edge.to].push(index);
    }

    let gpus = node.gpus.iter().map(|&gpu| topology.gpus()[gpu].device.0);
    let stops: Vec<usize> =
        (!node.nets.is_empty()).then_some(outside).into_iter().chain(gpus).collect();
    let mut cuts = Vec::new();
    let mut add = |inside: &dyn Fn(usize) -> bool| {
        let leaving = edges.iter().filter(|edge| inside(edge.from) && !inside(edge.to));
        let cut = Cut(leaving.map(|edge| (edge.link, edge.room)).collect());
        if !cuts.contains(&cut) {
            cuts.push(cut);
        }
    };
    for &stop in stops.iter().filter(|_| stops.len() > 1) {
        add(&|vertex| vertex == stop);
        add(&|vertex| vertex != stop);
    }
    for &stop in &stops[1..] {
        for (source, sink) in [(stops[0], stop), (stop, stops[0])] {
            let side = source_side(&edges, &touching, source, sink);
            add(&|vertex| side[vertex]);
        }
    }
    cuts
}

/// Pushes the most flow along shortest paths; what the source can then still reach is its side.
fn source_side(edges: &[Edge], touching: &[Vec<usize>], source: usize, sink: usize) -> Vec<bool> {
    let mut flow = vec![0.0; edges.len()];
    loop {
        let mut reached = vec![false; touching.len()];
        // The edge and the vertex that each vertex was reached by, and the flow that can get there.
        let mut came = vec![(0, source, f64::INFINITY); touching.len()];
        let mut queue = VecDeque::from([source]);
        reached[source] = true;
        while let Some(here) = queue.pop_front().filter(|_| !reached[sink]) {
            for &index in &touching[here] {
                let edge = &edges[index];
                let (there, spare) = match edge.from == here {
                    true => (edge.to, edge.room - flow[index]),
                    false => (edge.from, flow[index]),
                };
                if spare > 1e-9 && !std::mem::replace(&mut reached[there], true) {
                    came[there] = (index, here, spare.min(came[here].2));
                    queue.push_back(there);
                }
            }
        }
        if !reached[sink] {
            return reached;
        }
        let (amount, mut here) = (came[sink].2, sink);
        while here != source {
            let (index, before, _) = came[here];
            flow[index] += if edges[index].to == here { amount } else { -amount };
            here = before;
        }
    }
}
