//! What the search finds on one host.

use std::sync::Arc;

use ferrule_graph::plan::{Options, Pattern, PlanCache, PlanError, bound, plan, validate};
use ferrule_topo::{
    BusId, Cpu, CpuModel, Gpu, LinkKind, Machine, NvPeer, PathKind, Pci, PcieLink, Port, Rules,
    Topology,
};

use super::{edited, planned, rings, split_host, total};
use crate::Random;

#[test]
fn healthy_machines_fill_their_narrowest_cut() {
    let cases = [
        (Machine::dgx1(), 120.0, 48.0),
        (Machine::dgx_a100(), 240.0, 192.0),
        (Machine::dgx_h100(), 370.8, 384.0),
        (Machine::pcie_host(), 22.0, 24.0),
    ];
    for (machine, alone, networked) in cases {
        assert_eq!(
            (total(&machine, 1), total(&machine, 4)),
            (alone, networked),
            "{:?}",
            machine.name
        );
    }
}

#[test]
fn the_bound_names_the_links_that_set_it() {
    let (topology, _) = planned(&Machine::pcie_host(), 1);
    let bound = bound(&topology, &Options::default()).unwrap();
    let kinds: Vec<LinkKind> = bound.links.iter().map(|&link| topology.link(link).kind).collect();
    assert_eq!((bound.bandwidth, kinds), (22.0, vec![LinkKind::Interconnect]));
}

#[test]
fn rings_cross_between_sockets_twice_even_where_more_would_fit() {
    let slow_ports = edited(&Machine::pcie_host(), "speed=\"100000\"", "speed=\"10000\"");
    for hosts in [1, 4] {
        let (topology, host) = planned(&slow_ports, hosts);
        for ring in &host.nodes[0].rings.list {
            let links =
                ring.hops(&topology, Pattern::Ring).into_iter().flat_map(|hop| hop.path.links);
            assert_eq!(
                links.filter(|&id| topology.link(id).kind == LinkKind::Interconnect).count(),
                2
            );
        }
    }
}

#[test]
fn the_order_of_ranks_and_of_elements_changes_nothing() {
    let mut machine = Machine::dgx1();
    machine.fail_nvlink(2, 3).unwrap();
    let by_address = |machine: &Machine| {
        let (topology, host) = planned(machine, 1);
        let mut rings: Vec<Vec<BusId>> = Vec::new();
        for ring in &host.nodes[0].rings.list {
            let mut order: Vec<BusId> =
                ring.order.iter().map(|&rank| topology.gpus()[rank as usize].bus_id).collect();
            let lowest = (0..8).min_by_key(|&at| order[at]).unwrap();
            order.rotate_left(lowest);
            rings.push(order);
        }
        rings
    };
    let (expected, networked) = (by_address(&machine), planned(&machine, 4).1);
    let mut random = Random(4);
    for _ in 0..10 {
        let mut other = machine.clone();
        shuffle(&mut random, &mut other.cpus);
        for cpu in &mut other.cpus {
            shuffle(&mut random, &mut cpu.devices);
            for switch in &mut cpu.devices {
                shuffle(&mut random, &mut switch.children);
                let gpus = switch.children.iter_mut().flat_map(|card| &mut card.gpus);
                gpus.for_each(|gpu| shuffle(&mut random, &mut gpu.nvlinks));
            }
        }
        assert_eq!(planned(&other, 4).1, networked);
        let mut addresses: Vec<BusId> = other.gpus().map(|(_, pci, _)| pci.bus_id).collect();
        shuffle(&mut random, &mut addresses);
        other.assign_ranks(&addresses);
        assert_eq!(by_address(&other), expected);
    }
}

fn shuffle<T>(random: &mut Random, items: &mut [T]) {
    (1..items.len()).for_each(|last| items.swap(last, random.below(last as u32 + 1) as usize));
}

#[test]
fn gpus_with_no_ring_of_nvlinks_fall_to_relays_and_then_to_pcie() {
    let worst = |ranks: &[u32]| {
        let mut machine = Machine::dgx1();
        machine.keep_gpus(ranks).unwrap();
        let (topology, host) = planned(&edited(&machine, "speed=\"100000\"", "speed=\"1000\""), 1);
        (
            host.nodes[0].rings.worst_kinds(&topology, Pattern::Ring).0,
            host.nodes[0].rings.bandwidth(),
        )
    };
    assert_eq!(worst(&[0, 1, 2]), (PathKind::Nvl, 40.0));
    assert_eq!(worst(&[0, 1, 4]), (PathKind::Nvb, 20.0));
    assert_eq!(worst(&[0, 1, 6]), (PathKind::Sys, 6.0));
}

#[test]
fn rings_change_port_only_where_that_gains_and_is_allowed() {
    let crossings = |machine: &Machine| {
        rings(machine, 4)
            .list
            .iter()
            .filter(|ring| ring.ports.is_some_and(|p| p.entry != p.exit))
            .count()
    };
    assert_eq!(crossings(&Machine::dgx_a100()), 0);

    // With one port by each GPU and no NVLink, coming back to the same port crosses a CPU.
    let link = PcieLink::new(4, 16);
    let at = |bus| BusId::new(0, bus, 0, 0);
    let side = |index: u8| {
        let (gpu, port) =
            (Gpu::new(index.into(), 80), Port::new(index.into(), "ib", 180_000).with_gdr());
        let switch = Pci::switch(at(16 * index + 1), link);
        switch
            .with(Pci::gpu(at(16 * index + 2), link, gpu.with_nvlinks(NvPeer::Switch, 12)))
            .with(Pci::nic(at(16 * index + 3), link, port))
    };
    let machine = (0..2).fold(Machine::default(), |machine, index| {
        machine.with(Cpu::new(index.into(), CpuModel::intel(85)).with(side(index)))
    });
    let mut rules = Rules::default();
    rules.pxn = false;
    let (topology, mut options) = (Topology::new(&machine, &rules), Options::for_hosts(2));
    assert_eq!(plan(&topology, &options).unwrap().nodes[0].rings.bandwidth(), 45.0);
    options.cross_nic = false;
    assert_eq!(plan(&topology, &options).unwrap().nodes[0].rings.bandwidth(), 20.0);
}

#[test]
fn a_failed_port_and_a_narrowed_link_cost_their_share() {
    let mut machine = Machine::dgx_a100();
    machine.fail_port(3).unwrap();
    assert_eq!(total(&machine, 2), 168.0);
    let card = machine.devices().find(|(_, pci)| !pci.ports.is_empty()).unwrap().1.bus_id;
    machine.narrow_pcie(card, 8).unwrap();
    assert_eq!(total(&machine, 2), 156.0);
}

#[test]
fn a_port_listed_twice_is_not_counted_twice() {
    let twins = edited(&Machine::dgx1(), "port=\"0\"", "port=\"1\" guid=\"0x7\"");
    assert_eq!(total(&twins, 2), 12.5);
}

#[test]
fn a_host_whose_network_beats_its_own_links_is_planned_as_two_nodes() {
    let (_, host) = planned(&split_host(), 1);
    let summary = |node: &ferrule_graph::plan::NodePlan| {
        let mut ranks = node.rings.list[0].order.clone();
        ranks.sort_unstable();
        (ranks, node.rings.list[0].ports.unwrap().entry, node.rings.bandwidth())
    };
    let nodes: Vec<_> = host.nodes.iter().map(summary).collect();
    assert_eq!(nodes, [(vec![0, 1, 2, 3], 0, 12.5), (vec![4, 5, 6, 7], 1, 12.5)]);
}

#[test]
fn collnet_chains_use_only_ports_that_reduce() {
    assert!(planned(&Machine::dgx_a100(), 4).1.nodes[0].collnet.list.is_empty());
    let machine = edited(&Machine::dgx_a100(), "name=\"mlx5_5\"", "name=\"mlx5_5\" coll=\"1\"");
    let chains = planned(&machine, 4).1.nodes.swap_remove(0).collnet;
    assert_eq!(chains.bandwidth(), 24.0);
    assert!(chains.list.iter().all(|chain| chain.ports.unwrap().entry == 5));
}

#[test]
fn ranks_that_share_a_gpu_stand_together() {
    let mut machine = Machine::dgx1();
    let address: Vec<BusId> = machine.gpus().map(|(_, pci, _)| pci.bus_id).collect();
    machine.assign_ranks(&[address[0], address[3], address[0], address[3]]);
    let rings = rings(&machine, 1);
    assert_eq!((&rings.list[0].order[..], rings.bandwidth()), (&[0, 2, 1, 3][..], 40.0));
    machine.assign_ranks(&[address[0]; 3]);
    assert_eq!(super::rings(&machine, 1).list[0].order, [0, 1, 2]);
}

#[test]
fn large_hosts_are_planned_by_local_search() {
    let host = |count: u32, wire: &dyn Fn(u32) -> Gpu| {
        let card = |dev| Pci::gpu(BusId::new(0, dev as u8, 0, 0), PcieLink::new(3, 16), wire(dev));
        Machine::default().with((0..count).map(card).fold(Cpu::new(0, CpuModel::amd()), Cpu::with))
    };
    let switched = host(72, &|dev| Gpu::new(dev, 100).with_nvlinks(NvPeer::Switch, 18));
    assert_eq!(total(&switched, 1), 721.8);
    // A 4 by 4 torus is two rings, each usable both ways.
    let torus = host(16, &|dev| {
        let (row, column) = (dev / 4, dev % 4);
        let peers = [(row + 1, column), (row + 3, column), (row, column + 1), (row, column + 3)];
        let peer = |(row, column): (u32, u32)| {
            NvPeer::Gpu(BusId::new(0, (row % 4 * 4 + column % 4) as u8, 0, 0))
        };
        peers.into_iter().fold(Gpu::new(dev, 70), |gpu, at| gpu.with_nvlinks(peer(at), 1))
    });
    assert_eq!(total(&torus, 1), 80.0);
}

#[test]
fn every_damaged_machine_gets_a_valid_plan() {
    let mut random = Random(11);
    for _ in 0..60 {
        let mut machine = Machine::built_in(random.pick(Machine::BUILT_IN)).unwrap();
        for _ in 0..random.below(12) {
            let (a, b) = (random.below(8), random.below(8));
            let card = random.pick(&Vec::from_iter(machine.devices().map(|(_, pci)| pci.bus_id)));
            // A fault that names nothing is refused, and leaves the machine as it was.
            _ = match random.below(5) {
                0 => machine.fail_port(a.max(1)),
                1 => machine.narrow_pcie(card, 1 << random.below(4)),
                2 => machine.fail_switch_link(a),
                _ => machine.fail_nvlink(a, b),
            };
        }
        let ranks = Vec::from_iter((0..8).filter(|&rank| rank == 0 || random.below(4) > 0));
        machine.keep_gpus(&ranks).unwrap();
        let mut rules = Rules::default();
        (rules.pxn, rules.nvb) = (random.below(2) == 0, random.below(2) == 0);
        rules.p2p_level = random.pick(&[None, None, Some(PathKind::Loc), Some(PathKind::Sys)]);
        let (topology, options) =
            (Topology::new(&machine, &rules), Options::for_hosts(random.pick(&[1, 2])));
        validate(&topology, &plan(&topology, &options).unwrap()).unwrap();
    }
}

#[test]
fn what_cannot_be_planned_says_why() {
    let topology = |machine: &Machine| Topology::new(machine, &Rules::default());
    assert!(matches!(
        plan(&topology(&Machine::default()), &Options::default()),
        Err(PlanError::NoGpu)
    ));
    let mut machine = Machine::pcie_host();
    (0..2).for_each(|dev| machine.fail_port(dev).unwrap());
    assert!(matches!(plan(&topology(&machine), &Options::for_hosts(2)), Err(PlanError::NoPort)));
}

#[test]
fn the_cache_tells_topologies_gpu_sets_and_options_apart() {
    let mut cache = PlanCache::new();
    let mut get = |machine: &Machine, hosts| {
        cache.plan(&Topology::new(machine, &Rules::default()), &Options::for_hosts(hosts)).unwrap()
    };
    let (whole, mut half) = (Machine::dgx1(), Machine::dgx1());
    half.keep_gpus(&[0, 1, 2, 3]).unwrap();
    let first = get(&whole, 1);
    assert_ne!(first, get(&half, 1));
    assert_ne!(first, get(&whole, 2));
    assert!(Arc::ptr_eq(&first, &get(&whole, 1)));
}
