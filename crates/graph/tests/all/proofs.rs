//! Every schedule passes the checker, at the cost that its file states.

use crate::{Random, methods, one_host, schedules};
use ferrule_base::{Algorithm, Collective, Rank};
use ferrule_graph::{Layout, Proof, check, receive_schedule, send_schedule};

fn prove(layout: &Layout, method: (Collective, Algorithm), root: u32, channel: u32) -> Proof {
    check(method.0, Rank(root), &schedules(layout, method, root, channel)).unwrap_or_else(|fault| {
        panic!("{method:?}, root {root}, channel {channel}: {fault}, in {layout:?}")
    })
}

/// Proves a schedule on one host, and holds it to its table of costs, counted in chunks.
fn prove_at_stated_cost(layout: &Layout, method: (Collective, Algorithm), root: u32) {
    use {Algorithm::*, Collective::*};
    let n = layout.ranks();
    let (depth, folds) = (n.ilog2(), n.next_power_of_two().ilog2());
    let Proof { hops, most_sent, most_received, in_rank_order } = prove(layout, method, root, 0);
    let cost = (hops, most_sent, most_received);
    let as_stated = match method {
        _ if n == 1 => cost == (0, 0, 0),
        (AllReduce, Ring) => cost == (2 * (n - 1), 2 * (n - 1), 2 * (n - 1)),
        (AllGather | ReduceScatter, Ring) => cost == (n - 1, n - 1, n - 1),
        (_, Ring) => cost == (n - 1, 1, 1),
        (AllReduce, Tree) => hops == 2 * depth && most_sent <= 3 && most_received <= 3,
        (Broadcast, Tree) => hops <= 2 * depth && most_sent <= 3 && most_received == 1,
        (_, Tree) => hops <= 2 * depth && most_sent == 1 && most_received <= 3,
        (_, Pat) => cost == (folds, n - 1, n - 1),
        (Broadcast | Scatter, OneShot) => cost == (1, n - 1, 1),
        (Reduce | Gather, OneShot) => cost == (1, 1, n - 1),
        (_, OneShot) => cost == (1, n - 1, n - 1),
        (Broadcast, TwoShot) => cost == (2.min(n - 1), n - 1, n - 1),
        (Reduce, TwoShot) => cost == (2, n, 2 * (n - 1)),
        (_, TwoShot) => cost == (2, 2 * (n - 1), 2 * (n - 1)),
        (_, Hierarchical | CollNetChain | CollNetDirect) => hops == 2 * (n - 1),
    };
    assert!(as_stated, "{method:?} on {n} ranks with root {root} costs {cost:?}");
    assert!(in_rank_order || !matches!(method.1, OneShot | TwoShot), "{method:?} on {n} ranks");
}

#[test]
fn every_algorithm_is_right_for_every_root_of_1_to_64_ranks() {
    for ranks in 1..=64 {
        let layout = one_host(ranks);
        for method in methods() {
            for root in 0..if method.0.is_rooted() { ranks } else { 1 } {
                prove_at_stated_cost(&layout, method, root);
            }
        }
    }
}

#[test]
fn every_algorithm_is_right_for_1024_ranks() {
    let layout = one_host(1024);
    methods().for_each(|method| prove_at_stated_cost(&layout, method, 777));
}

#[test]
fn every_algorithm_is_right_on_unequal_hosts_and_shuffled_rings() {
    let mut random = Random(1);
    for _ in 0..300 {
        let ranks = 1 + random.below(40);
        let layout = random.layout(ranks);
        for method in methods() {
            prove(&layout, method, random.below(ranks), random.below(6));
        }
    }
}

#[test]
fn a_tree_over_many_hosts_is_as_deep_as_stated() {
    let layout = Layout::new(&Vec::from_iter((0..1024).map(|rank| rank / 8)));
    for channel in 0..2 {
        let proof = prove(&layout, (Collective::AllReduce, Algorithm::Tree), 0, channel);
        assert_eq!(proof.hops, 2 * (7 + 7));
        assert!(!proof.in_rank_order);
    }
}

#[test]
fn a_send_meets_its_receive() {
    let pair = [receive_schedule(Rank(1)), send_schedule(Rank(0))];
    assert_eq!(check(Collective::SendRecv, Rank(1), &pair).map(|proof| proof.hops), Ok(1));
}
