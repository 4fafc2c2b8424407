//! What the cost model chooses, and that an executor can always run it.

use crate::{Random, methods};
use Algorithm::*;
use Collective::*;
use Protocol::*;
use ferrule_base::{Algorithm, Allowed, Channel, Collective, Protocol, Rank, Signature};
use ferrule_graph::{
    ChannelLimits, Choice, CostModel, Layout, Link, Machine, exists, geometry, schedule,
};

const LARGE: u64 = 128 << 20;

fn choose(machine: Machine, collective: Collective, bytes: u64) -> Choice {
    CostModel::new(machine).choose(&Signature::new(collective, bytes, Rank(0), None))
}

fn only(algorithm: Algorithm, protocol: Protocol) -> Allowed {
    Allowed { algorithms: [1 << algorithm as u8; _], protocols: [1 << protocol as u8; _] }
}

#[test]
fn two_host_ranks_go_from_one_shot_to_two_and_from_flags_to_whole_slices() {
    let way = |machine, bytes| {
        let Choice { algorithm, protocol, channels, slice_bytes, .. } =
            choose(machine, AllReduce, bytes);
        (algorithm, protocol, channels, slice_bytes)
    };
    let (shared, tcp) = (Machine::host(2, 1), Machine::host(2, 2));
    assert_eq!(way(shared, 8), (OneShot, LowLatency, 1, shared.slot_bytes[LowLatency as usize]));
    assert_eq!(way(shared, 2048), (OneShot, Simple, 1, 256 << 10));
    assert_eq!(
        way(Machine { l2_bytes: 256 << 10, ..shared }, LARGE),
        (TwoShot, Simple, 1, 128 << 10)
    );
    assert_eq!(way(Machine::host(8, 1), LARGE).3, 128 << 10);
    assert_eq!(way(tcp, 8), (OneShot, Simple, 1, 512 << 10));
}

#[test]
fn an_exchange_that_only_copies_takes_four_rounds_unless_its_slices_would_be_short() {
    let slice = |bytes| choose(Machine::host(2, 1), AllGather, bytes).slice_bytes;
    assert_eq!([128 << 10, 512 << 10, LARGE].map(slice), [64 << 10, 128 << 10, 256 << 10]);
}

#[test]
fn many_hosts_take_few_hops_for_little_data_and_a_ring_of_hosts_for_much() {
    let cluster = Machine::gpu(1024, 128);
    let algorithm = |machine, collective, bytes| choose(machine, collective, bytes).algorithm;
    assert_eq!(algorithm(cluster, AllReduce, 1024), Tree);
    assert_eq!(algorithm(cluster, AllReduce, 8 << 30), Hierarchical);
    assert_eq!(algorithm(cluster, AllGather, 64), Pat);
    assert_eq!(algorithm(cluster, AllGather, 1 << 20), Hierarchical);
    let gigabit =
        Machine { between: Link { bandwidth: 0.118, ..Link::TCP }, ..Machine::host(8, 4) };
    assert_eq!(algorithm(gigabit, AllReduce, LARGE), Hierarchical);
    assert_eq!(
        algorithm(Machine { all_pairs: false, ..Machine::gpu(8, 1) }, AllReduce, LARGE),
        Ring
    );
}

#[test]
fn a_large_all_reduce_is_priced_near_the_bound_of_its_links() {
    let machine = Machine::gpu(8, 1);
    let bound = LARGE as f32 * 2.0 * 7.0 / 8.0 / (machine.inside.bandwidth * 1000.0);
    let choice = choose(machine, AllReduce, LARGE);
    assert!((1.0..1.1).contains(&(choice.microseconds / bound)), "{choice:?} against {bound}");
    assert!(choice.channels >= 12 && choose(machine, AllReduce, 8).channels == 1);
}

#[test]
fn sharing_cores_costs_time() {
    let (roomy, crowded) =
        (Machine::host(8, 1), Machine { ranks_per_core: 4.0, ..Machine::host(8, 1) });
    for bytes in [8, LARGE] {
        let time = |machine| choose(machine, AllReduce, bytes).microseconds;
        assert!(time(crowded) > 3.0 * time(roomy));
    }
}

#[test]
fn estimates_grow_with_the_data_and_have_no_cliffs() {
    for machine in
        [Machine::host(2, 1), Machine::host(12, 3), Machine::gpu(8, 1), Machine::gpu(64, 8)]
    {
        for collective in Collective::ALL {
            for bytes in (3..32).map(|power| 1 << power) {
                let time = |bytes| choose(machine, collective, bytes).microseconds;
                let growth = time(2 * bytes) / time(bytes);
                assert!((0.99..2.2).contains(&growth), "{collective} {bytes} {growth} {machine:?}");
            }
        }
    }
}

#[test]
fn what_is_forced_is_used_where_it_exists_and_ignored_where_it_does_not() {
    let machine = Machine::gpu(8, 2);
    for protocol in Protocol::ALL {
        for (collective, algorithm) in methods() {
            let choice =
                choose(Machine { allowed: only(algorithm, protocol), ..machine }, collective, 4096);
            assert_eq!((choice.algorithm, choice.protocol), (algorithm, protocol));
        }
        let choice = choose(Machine { allowed: only(Tree, protocol), ..machine }, AllToAll, 4096);
        assert_eq!((choice.algorithm, choice.protocol), (OneShot, protocol));
    }
    let host = Machine { allowed: only(Tree, LowLatency128), ..Machine::host(4, 1) };
    let choice = choose(host, AllReduce, LARGE);
    assert_eq!((choice.algorithm, choice.protocol, choice.channels), (Tree, Simple, 2));
}

#[test]
fn a_call_can_bring_its_own_settings() {
    let model = CostModel::new(Machine::gpu(8, 1));
    let call = Signature::new(AllReduce, 8, Rank(0), None);
    let choice = model.choose_among(&call, &only(Ring, Simple), ChannelLimits { min: 5, max: 7 });
    assert_eq!((choice.algorithm, choice.protocol, choice.channels), (Ring, Simple, 5));
}

#[test]
fn every_choice_on_any_machine_can_be_run() {
    let mut random = Random(6);
    for _ in 0..5000 {
        let ranks = random.pick(&[1, 2, 3, 5, 8, 33, 500]);
        let mut machine =
            random.pick(&[Machine::host, Machine::gpu])(ranks, 1 + random.below(ranks));
        machine.slot_bytes = [0; 3].map(|_| random.pick(&[0, 8, 56, 3584, 1 << 19]));
        machine.slot_bytes[random.below(3) as usize] += 16;
        machine.channels = ChannelLimits { min: random.below(8), max: random.below(64) };
        machine.allowed.algorithms.fill(random.below(256) as u8);
        machine.allowed.protocols.fill(random.below(8) as u8);
        machine.deterministic = random.below(4) == 0;
        machine.max_sources =
            if machine.deterministic { ranks.max(4) } else { 4 + random.below(8) };
        machine.inside.bandwidth = random.pick(&[0.001, 25.0, f32::INFINITY]);

        let collective = random.pick(&Collective::ALL);
        let bytes = random.pick(&[0, 1, 1000, 1 << 20, 1 << 40]);
        let choice = choose(machine, collective, bytes);
        let case = format!("{collective} of {bytes}: {choice:?} on {machine:?}");
        assert!(exists(collective, choice.algorithm) && choice.microseconds.is_finite(), "{case}");
        assert!(choice.slice_bytes <= machine.slot_bytes[choice.protocol as usize], "{case}");
        assert!(choice.slice_bytes > 0 && choice.slice_bytes.is_multiple_of(16), "{case}");
        if collective == SendRecv {
            assert_eq!(choice.channels, 1);
            continue;
        }
        let most = machine.channels.max.clamp(1, Channel::LIMIT);
        assert!((machine.channels.min.clamp(1, most)..=most).contains(&choice.channels), "{case}");
        if machine.deterministic && collective.reduces() {
            assert!(matches!(choice.algorithm, OneShot | TwoShot), "{case}");
        }
        let (root, rank) = (Rank(0), Rank(random.below(2) * random.below(ranks)));
        let layout = Layout::new(&Vec::from_iter((0..ranks).map(|rank| rank % machine.hosts)));
        let steps = schedule(&layout, collective, choice.algorithm, root, Channel(0), rank);
        let width = steps.steps.iter().map(|step| step.sources.max(step.sinks)).max();
        assert!(width <= Some(machine.max_sources), "{case}");
        let cut =
            geometry(&Signature::new(collective, bytes, root, None), &steps, &choice, Channel(0));
        assert!(cut.chunk * u64::from(steps.max_span) <= choice.slice_bytes, "{case}");
    }
}
