//! The algorithms that tell hosts apart: what they send between them, and when they are chosen.

use crate::{Random, schedules};
use Algorithm::*;
use Collective::*;
use ferrule_base::step::{Operand, Place, Schedule};
use ferrule_base::{Algorithm, Channel, Collective, DataType, OpKind, Rank, Signature};
use ferrule_graph::{Choice, CollNet, CostModel, FaultKind, Layout, Link, Machine, check};

/// The chunks that `host` sends to other hosts, or to a CollNet, in a round.
fn leaving(layout: &Layout, all: &[Schedule], host: u32) -> u32 {
    let is_far = |peer: Rank| peer == Rank::COLLNET || layout.host_of(peer) != host;
    let mut chunks = 0;
    for schedule in layout.chain(Channel(0), host).iter().map(|rank| &all[rank.index()]) {
        for step in &schedule.steps {
            let sinks =
                schedule.operands_of(step).1.iter().filter(|sink| sink.place == Place::Peer);
            let far = sinks.filter(|sink| is_far(schedule.peers[sink.index as usize])).count();
            chunks += far as u32 * step.span * step.repeat;
        }
    }
    chunks
}

#[test]
fn unequal_hosts_in_any_order_send_one_another_only_what_is_stated() {
    let mut random = Random(7);
    for _ in 0..300 {
        let ranks = 2 + random.below(40);
        let (layout, channel) = (random.layout(ranks), random.below(6));
        let (hosts, depth) = (layout.hosts(), layout.fullest_host() - 1);
        let size = |host: u32| layout.chain(Channel(0), host % hosts).len() as u32;
        let host = random.below(hosts);
        for (method, most_hops, sent) in [
            ((AllReduce, Hierarchical), 2 * (hosts - 1 + depth), 2 * (hosts - 1)),
            ((ReduceScatter, Hierarchical), hosts - 1 + 2 * depth, ranks - size(host)),
            ((AllGather, Hierarchical), hosts - 1 + 2 * depth, ranks - size(host + 1)),
            ((AllReduce, CollNetChain), 2 + 2 * depth, 1),
            ((AllReduce, CollNetDirect), 4, 1),
        ] {
            let all = schedules(&layout, method, 0, channel);
            let case = format!("{method:?} on channel {channel} of {layout:?}");
            let proof = check(method.0, Rank(0), &all).unwrap_or_else(|f| panic!("{f}: {case}"));
            assert!(proof.hops <= most_hops, "{proof:?}: {case}");
            assert_eq!(leaving(&layout, &all, host), sent, "{case}");
        }
    }
}

#[test]
fn the_checker_sees_through_a_collnet() {
    let layout = Layout::new(&[0, 1, 0, 1, 2]);
    let fault = |damage: fn(&mut [Schedule])| {
        let mut all = schedules(&layout, (AllReduce, CollNetChain), 0, 0);
        damage(&mut all);
        check(AllReduce, Rank(0), &all).unwrap_err().kind
    };
    assert_eq!(fault(|all| all[1].steps[1].post = false), FaultKind::Post { block: 0 });
    assert_eq!(fault(|all| all[4].steps[0].pre = false), FaultKind::Pre { block: 0 });
    let absent = fault(|all| (all[4].lanes, all[4].steps, all[4].peers) = Default::default());
    assert_eq!(absent, FaultKind::WrongInputs { block: 0 });
    let mute = fault(|all| all[4].operands[1] = Operand { index: 0, place: Place::Output });
    assert!(matches!(mute, FaultKind::Deadlock { .. }), "{mute}");
}

#[test]
fn ranks_take_turns_to_head_their_hosts() {
    let layout = Layout::taking_turns(&[5, 9, 5, 9, 5, 2], 3);
    let heads = |channel| [0, 1, 2].map(|host| layout.chain(Channel(channel), host)[0].0);
    assert_eq!([0, 1, 2, 3].map(heads), [[5, 0, 1], [5, 2, 3], [5, 4, 1], [5, 0, 1]]);
}

#[test]
fn a_collnet_is_chosen_only_for_what_it_does_and_where_it_is_faster() {
    let choose = |bandwidth, data, op| {
        let mut operators = [0; DataType::ALL.len()];
        operators[DataType::Float32 as usize] = 1 << OpKind::Sum as u8;
        let machine = Machine {
            between: Link { bandwidth: 0.118, ..Link::TCP },
            collnet: Some(CollNet {
                channels: 2,
                period: 1,
                bandwidth,
                operators,
                is_server: true,
                slot_bytes: 1 << 18,
            }),
            ..Machine::host(8, 4)
        };
        let call = Signature::new(AllReduce, 64 << 20, Rank(0), Some((data, op)));
        CostModel::new(machine).choose(&call)
    };
    for op in [OpKind::Sum, OpKind::Avg, OpKind::PreMulSum] {
        let choice = choose(0.118, DataType::Float32, op);
        assert!(choice.algorithm.is_collnet() && choice.channels <= 2, "{choice:?}");
    }
    assert_eq!(choose(0.118, DataType::Float32, OpKind::Max).algorithm, Hierarchical);
    assert_eq!(choose(0.118, DataType::Int32, OpKind::Sum).algorithm, Hierarchical);
    assert_eq!(choose(0.059, DataType::Float32, OpKind::Sum).algorithm, Hierarchical);
}

#[test]
fn a_large_call_of_host_ranks_uses_every_port() {
    for ports in [2, 3, 4] {
        let between = Link { bandwidth: 0.118 * ports as f32, ..Link::TCP };
        let machine =
            Machine { between, ring_period: ports, tree_period: ports, ..Machine::host(8, 4) };
        for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, AllToAll] {
            let call = Signature::new(collective, 16 << 20, Rank(0), None);
            let choice = CostModel::new(machine).choose(&call);
            assert_eq!(choice.channels % ports, 0, "{collective}: {choice:?}");
        }
    }
}

/// The machine of `cargo xtask cluster`.
fn gigabit_cluster() -> Machine {
    let between = Link { bandwidth: 0.119, ..Link::ETHERNET };
    Machine { between, ranks_per_core: 4.0, ..Machine::host(8, 4) }
}

fn sum(machine: Machine, bytes: u64) -> Choice {
    let call = Signature::new(AllReduce, bytes, Rank(0), Some((DataType::Float32, OpKind::Sum)));
    CostModel::new(machine).choose(&call)
}

#[test]
fn a_gigabit_cluster_goes_from_the_tree_to_the_ring_of_hosts() {
    let choose = |bytes| sum(gigabit_cluster(), bytes);
    let chosen = [8, 4 << 10, 16 << 10, 32 << 10, 16 << 20].map(|bytes| choose(bytes).algorithm);
    assert_eq!(chosen, [Tree, Tree, Tree, Hierarchical, Hierarchical]);
    let bound = (16 << 20) as f32 * 1.5 / 119.0;
    assert!((1.0..1.05).contains(&(choose(16 << 20).microseconds / bound)));
}

#[test]
fn aggregators_are_chosen_where_they_were_measured_to_win() {
    let is_chosen = |is_server, bytes| {
        let operators = [u8::MAX; _];
        let net = CollNet {
            channels: 2,
            period: 1,
            bandwidth: 0.119,
            operators,
            is_server,
            slot_bytes: 1 << 18,
        };
        sum(Machine { collnet: Some(net), ..gigabit_cluster() }, bytes).algorithm.is_collnet()
    };
    let sizes = [4 << 10, 16 << 10, 64 << 10, 256 << 10];
    assert_eq!(sizes.map(|bytes| is_chosen(true, bytes)), [false, true, false, true]);
    assert_eq!(sizes.map(|bytes| is_chosen(false, bytes)), [true; 4]);
}

#[test]
fn a_ring_of_ranks_pays_the_network_only_for_its_hops_between_hosts() {
    let time = |algorithm: Algorithm| {
        let mut machine = gigabit_cluster();
        machine.allowed.algorithms.fill(1 << algorithm as u8);
        sum(machine, 8).microseconds
    };
    assert!((1.0..1.75).contains(&(time(Ring) / time(Hierarchical))));
}
