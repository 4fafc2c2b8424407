//! Joining hosts into jobs.

use ferrule_base::{Algorithm, Channel, Collective, Rank, Signature};
use ferrule_graph::{
    CostModel, check,
    plan::{HostPlan, Job, Pattern, Ports, join},
};
use ferrule_topo::{Machine, PathKind};

use super::{planned, split_host};
use crate::schedules;

/// Joins the hosts with their ranks dealt out in turn, and proves the job's schedules.
fn joined(hosts: &[&HostPlan]) -> Job {
    let size = |host: &HostPlan| {
        host.nodes.iter().map(|node| node.rings.list[0].order.len()).sum::<usize>()
    };
    let (mut ranks, mut next) = (vec![Vec::new(); hosts.len()], 0..);
    for turn in 0..8 {
        let takers = ranks.iter_mut().zip(hosts).filter(|(_, host)| turn < size(host));
        takers.for_each(|(ranks, _)| ranks.extend(next.next().map(Rank)));
    }
    let job =
        join(&Vec::from_iter(hosts.iter().copied().zip(ranks.iter().map(Vec::as_slice)))).unwrap();
    for (algorithm, channel) in [(Algorithm::Ring, 0), (Algorithm::Tree, 0), (Algorithm::Tree, 1)] {
        let schedules = schedules(&job.layout(), (Collective::AllReduce, algorithm), 0, channel);
        check(Collective::AllReduce, Rank(0), &schedules).unwrap();
    }
    job
}

#[test]
fn a_lone_hosts_trees_keep_to_its_nvlinks() {
    let (topology, host) = planned(&Machine::dgx1(), 1);
    let layout = joined(&[&host]).layout();
    for (channel, rank) in (0..8).flat_map(|channel| (0..8).map(move |rank| (channel, rank))) {
        for child in layout.tree(Channel(channel), Rank(rank)).children {
            assert_eq!(topology.gpu_to_gpu(rank as usize, child.index()).kind, PathKind::Nvl);
        }
    }
}

#[test]
fn equal_hosts_keep_their_bandwidth_and_each_ring_visits_a_node_once() {
    let host = planned(&Machine::dgx1(), 3).1;
    let job = joined(&[&host; 3]);
    assert_eq!((job.rings.bandwidth(), job.machine().between.bandwidth), (48.0, 48.0));
    for ring in &job.rings.orders {
        assert_eq!(ring.chunk_by(|a, b| job.nodes[a.index()] == job.nodes[b.index()]).count(), 3);
    }
}

#[test]
fn unequal_hosts_get_what_the_weakest_allows() {
    let (mut small, large) = (Machine::dgx_a100(), planned(&Machine::dgx_a100(), 2).1);
    small.keep_gpus(&[0, 1, 2]).unwrap();
    (3..8).for_each(|dev| small.fail_port(dev).unwrap());
    let small = planned(&small, 2).1;
    let job = joined(&[&large, &small, &large]);
    assert_eq!((job.nodes.len(), job.rings.bandwidth()), (19, small.nodes[0].rings.bandwidth()));
    assert_eq!(job.trees.orders.len() % 2, 0);
}

#[test]
fn a_split_host_is_two_nodes() {
    let job = joined(&[&planned(&split_host(), 1).1]);
    assert_eq!((job.nodes.clone(), job.layout().hosts()), (vec![0, 0, 0, 0, 1, 1, 1, 1], 2));
    assert_eq!(job.ports(Pattern::Ring, Channel(0), Rank(6)), Some(Ports { entry: 1, exit: 1 }));
}

#[test]
fn rings_that_change_port_stay_on_a_rail_between_nodes() {
    let mut host = planned(&Machine::dgx1(), 4).1;
    for ring in &mut host.nodes[0].rings.list {
        ring.ports = ring.ports.map(|ports| Ports { exit: ports.entry ^ 1, ..ports });
    }
    for ports in joined(&[&host; 4]).rings.ports {
        (0..4).for_each(|node| {
            assert_eq!(ports[node].unwrap().exit, ports[(node + 1) % 4].unwrap().entry)
        });
    }
}

#[test]
fn plans_survive_the_wire_and_damaged_ones_are_refused() {
    let host = planned(&split_host(), 2).1;
    let (bytes, ranks) = (host.to_bytes(), Vec::from_iter((0..8).map(Rank)));
    assert_eq!(HostPlan::from_bytes(&bytes).unwrap(), host);
    for at in 0..bytes.len() {
        assert!(HostPlan::from_bytes(&bytes[..at]).is_err());
        let mut damaged = bytes.clone();
        damaged[at] ^= 3;
        // Whatever gets through must be safe to lay out.
        if let Ok(job) = HostPlan::from_bytes(&damaged).and_then(|host| join(&[(&host, &ranks)])) {
            assert_eq!(job.layout().ranks(), 8);
        }
    }
    assert!(join(&[(&host, &ranks), (&host, &ranks)]).is_err());
    assert!(join(&[(&host, &ranks[..7])]).is_err());
}

#[test]
fn large_calls_take_whole_turns_of_the_planned_rings() {
    let mut machine = Machine::dgx1();
    machine.fail_nvlink(2, 3).unwrap();
    let model = CostModel::new(joined(&[&planned(&machine, 1).1]).machine());
    for bytes in [32 << 20, 1 << 30] {
        let choice = model.choose(&Signature::new(Collective::AllGather, bytes, Rank(0), None));
        assert_eq!((choice.algorithm, choice.channels % 5), (Algorithm::Ring, 0), "{choice:?}");
    }
}
