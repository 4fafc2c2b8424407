//! The algorithms, one to a file, each as a function from a rank's place to its schedule.
//!
//! Each file opens with its costs for `n` ranks: *hops*, the longest chain of slices that wait for
//! one another in a round, and what the busiest rank *sends*, in units of the call's `count`.

mod builder;
mod collnet;
mod hierarchical;
mod one_shot;
mod pat;
mod ring;
mod tree;
mod two_shot;

use crate::Layout;
use builder::Builder;
use builder::End::{Input, Output, Peer};
use ferrule_base::step::Schedule;
use ferrule_base::{Algorithm, Channel, Collective, Rank};

/// Whose schedule is wanted, among at least two ranks.
#[derive(Clone, Copy)]
struct Seat<'a> {
    layout: &'a Layout,
    channel: Channel,
    root: Rank,
    rank: Rank,
}

impl Seat<'_> {
    fn ranks(&self) -> u32 {
        self.layout.ranks()
    }

    /// This rank's index in `chain`, which holds it.
    fn place_in(&self, chain: &[Rank]) -> usize {
        chain.iter().position(|rank| *rank == self.rank).expect("a rank is in its host's chain")
    }

    /// The rank `distance` places further along the ring.
    fn ahead(&self, distance: u32) -> Rank {
        self.layout.along_ring(self.channel, self.rank, distance)
    }

    /// The rank `distance` places back along the ring; `distance` is at most the ring's length.
    fn behind(&self, distance: u32) -> Rank {
        self.ahead(self.ranks() - distance)
    }

    /// The other ranks in the order to send to them. Each rank starts with a different one.
    fn targets(&self) -> impl Iterator<Item = Rank> {
        (1..self.ranks()).map(|distance| self.ahead(distance))
    }

    /// The other ranks in the order that their slices come, if they follow [`Self::targets`].
    fn origins(&self) -> impl Iterator<Item = Rank> {
        (1..self.ranks()).map(|distance| self.behind(distance))
    }

    /// Every rank's input in rank order: our own, and the others' as they sent it.
    fn inputs(&self) -> impl Iterator<Item = builder::End> {
        (0..self.ranks()).map(Rank).map(|rank| if rank == self.rank { Input } else { Peer(rank) })
    }
}

fn find(collective: Collective, algorithm: Algorithm) -> Option<fn(Seat) -> Schedule> {
    use {Algorithm::*, Collective::*};
    Some(match (algorithm, collective) {
        (Ring, AllReduce) => ring::all_reduce,
        (Ring, AllGather) => ring::all_gather,
        (Ring, ReduceScatter) => ring::reduce_scatter,
        (Ring, Broadcast) => ring::broadcast,
        (Ring, Reduce) => ring::reduce,
        (Tree, AllReduce) => tree::all_reduce,
        (Tree, Broadcast) => tree::broadcast,
        (Tree, Reduce) => tree::reduce,
        (Pat, AllGather) => pat::all_gather,
        (Pat, ReduceScatter) => pat::reduce_scatter,
        (OneShot, AllReduce) => one_shot::all_reduce,
        (OneShot, AllGather) => one_shot::all_gather,
        (OneShot, ReduceScatter) => one_shot::reduce_scatter,
        (OneShot, Broadcast) => one_shot::broadcast,
        (OneShot, Reduce) => one_shot::reduce,
        (OneShot, AllToAll) => one_shot::all_to_all,
        (OneShot, Gather) => one_shot::gather,
        (OneShot, Scatter) => one_shot::scatter,
        (TwoShot, AllReduce) => two_shot::all_reduce,
        (TwoShot, Broadcast) => two_shot::broadcast,
        (TwoShot, Reduce) => two_shot::reduce,
        (Hierarchical, AllReduce) => hierarchical::all_reduce,
        (Hierarchical, AllGather) => hierarchical::all_gather,
        (Hierarchical, ReduceScatter) => hierarchical::reduce_scatter,
        (CollNetChain, AllReduce) => collnet::chain,
        (CollNetDirect, AllReduce) => collnet::direct,
        _ => return None,
    })
}

/// Whether `algorithm` can carry out `collective`. A send with its receive counts as one-shot.
pub fn exists(collective: Collective, algorithm: Algorithm) -> bool {
    (collective, algorithm) == (Collective::SendRecv, Algorithm::OneShot)
        || find(collective, algorithm).is_some()
}

/// What `rank` does on `channel`. Collectives without a root ignore `root`.
///
/// # Panics
///
/// If the algorithm does not [exist](exists), or `rank` or `root` is not in `layout`. Sends and
/// receives have functions of their own.
pub fn schedule(
    layout: &Layout,
    collective: Collective,
    algorithm: Algorithm,
    root: Rank,
    channel: Channel,
    rank: Rank,
) -> Schedule {
    let Some(build) = find(collective, algorithm) else {
        panic!("there is no {algorithm} schedule for {collective}");
    };
    let root = if collective.is_rooted() { root } else { Rank(0) };
    let ranks = layout.ranks();
    assert!(rank.0 < ranks && root.0 < ranks, "rank {rank} or root {root} is not among {ranks}");
    if ranks > 1 {
        return build(Seat { layout, channel, root, rank });
    }
    let mut lone = Builder::new(1);
    let step = lone.step([Input], [Output], [0]);
    (step.pre, step.post) = (collective.reduces(), collective.reduces());
    lone.finish()
}

/// A send to another rank.
pub fn send_schedule(peer: Rank) -> Schedule {
    let mut send = Builder::new(1);
    send.step([Input], [Peer(peer)], [0]).lend = true;
    send.finish()
}

/// A receive from another rank.
pub fn receive_schedule(peer: Rank) -> Schedule {
    let mut receive = Builder::new(1);
    receive.step([Peer(peer)], [Output], [0]);
    receive.finish()
}

/// A rank's send to itself, together with its receive.
pub fn copy_schedule() -> Schedule {
    let mut copy = Builder::new(1);
    copy.step([Input], [Output], [0]);
    copy.finish()
}
