//! Tree: sums flow up a channel's tree and results flow down it, while later rounds follow behind.
//!
//! A tree's depth `d` is at most `log2(hosts)` plus the ranks of a host less one; on one host it is
//! at most `log2(n)`. An even and an odd channel each carry half of the data, and no host forwards
//! for other hosts in both. On one host, over such a pair:
//!
//! | collective | hops, and rounds overlap | sends |
//! |---|---|---|
//! | all-reduce | 2d | at most 2 |
//! | broadcast | at most 2d | at most 2, and about 1 far from the root |
//! | reduce | at most 2d | 1 |

use super::Seat;
use super::builder::End::{self, Input, Output, Peer};
use super::builder::{Builder, Flags};
use crate::TreeNode;
use ferrule_base::step::Schedule;
use std::iter::once;

pub(super) fn all_reduce(seat: Seat) -> Schedule {
    let node = seat.layout.tree(seat.channel, seat.rank);
    let mut tree = Builder::new(1);
    if node.parent.is_none() {
        tree.step(and_children(Input, &node), and_children(Output, &node), [0]).pre().post().lend();
    } else {
        // In one lane, a round could not start up the tree before the last had come down it.
        up(&mut tree, &node);
        tree.end_lane();
        down(&mut tree, &node);
    }
    tree.finish()
}

pub(super) fn reduce(seat: Seat) -> Schedule {
    let mut tree = Builder::new(1);
    up(&mut tree, &seat.layout.tree_from(seat.channel, seat.root, seat.rank));
    tree.finish()
}

pub(super) fn broadcast(seat: Seat) -> Schedule {
    let mut tree = Builder::new(1);
    down(&mut tree, &seat.layout.tree_from(seat.channel, seat.root, seat.rank));
    tree.finish()
}

fn up(tree: &mut Builder, node: &TreeNode) {
    let step = tree.step(and_children(Input, node), [node.parent.map_or(Output, Peer)], [0]).pre();
    step.post = node.parent.is_none();
    step.lend = node.children.is_empty();
}

fn down(tree: &mut Builder, node: &TreeNode) {
    let step = tree.step([node.parent.map_or(Input, Peer)], and_children(Output, node), [0]);
    step.lend = !node.children.is_empty();
}

fn and_children(first: End, node: &TreeNode) -> impl Iterator<Item = End> {
    once(first).chain(node.children.iter().copied().map(Peer))
}
