//! The shapes of rings and trees.

use crate::{Random, one_host};
use ferrule_base::{Channel, Rank};
use ferrule_graph::{Layout, TreeNode};

fn ranks<const N: usize>(numbers: [u32; N]) -> Vec<Rank> {
    numbers.map(Rank).to_vec()
}

#[test]
fn the_default_ring_keeps_each_host_together() {
    let layout = Layout::new(&[9, 4, 9, 4, 9]);
    assert_eq!(layout.ring(Channel(3)), ranks([1, 3, 0, 2, 4]));
    assert_eq!(layout.ring_neighbours(Channel(0), Rank(1)), (Rank(4), Rank(3)));
    assert_eq!((layout.ranks(), layout.hosts()), (5, 2));
}

#[test]
fn channels_take_the_planned_rings_in_turn_and_chains_follow_them() {
    let rings = vec![ranks([0, 1, 2, 3, 4]), ranks([0, 4, 3, 2, 1])];
    let layout = Layout::with_rings(&[0, 0, 0, 1, 1], rings.clone());
    assert_eq!([layout.ring(Channel(2)), layout.ring(Channel(3))], [&rings[0], &rings[1]]);
    // The second ring enters the first host at rank 2, although it is written from rank 0.
    let node = |rank| layout.tree(Channel(1), Rank(rank));
    assert_eq!(node(2), TreeNode { parent: None, children: ranks([1, 4]) });
    assert_eq!(node(0), TreeNode { parent: Some(Rank(1)), children: ranks([]) });
}

#[test]
fn no_rank_of_one_host_has_children_in_both_trees() {
    for count in 1..=130 {
        let layout = one_host(count);
        for rank in (0..count).map(Rank) {
            let [even, odd] = [0, 1].map(|tree| layout.tree(Channel(tree), rank).children.len());
            assert!(even * odd == 0 && even + odd <= 2, "rank {rank} of {count}");
        }
    }
}

#[test]
fn another_root_uses_the_same_edges() {
    let mut random = Random(5);
    for _ in 0..200 {
        let count = 1 + random.below(30);
        let (layout, root) = (random.layout(count), Rank(random.below(count)));
        for rank in (0..count).map(Rank) {
            let rooted = layout.tree_from(Channel(1), root, rank);
            assert_eq!(rooted.parent.is_none(), rank == root);
            let [before, after] = [layout.tree(Channel(1), rank), rooted].map(|mut node| {
                node.children.extend(node.parent);
                node.children.sort();
                node.children
            });
            assert!(before == after && after.len() <= 4);
        }
    }
}

#[test]
#[should_panic(expected = "each of the 3 ranks once")]
fn a_ring_that_misses_a_rank_is_refused() {
    Layout::with_rings(&[0; 3], vec![ranks([0, 1, 1])]);
}
