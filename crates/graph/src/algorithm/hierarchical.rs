//! Hierarchical: a chain inside each host, and a ring between the chains' heads. Only what other
//! hosts need crosses the network. Each channel has heads of its own, beside its own network port,
//! so the channels are the rails.
//!
//! ```text
//!   host 0    host 1    host 2
//!     0 ------> 5 ------> 3 ---> to 0       Sums flow up the chains and round the ring, and
//!     |         |         |                 results round the ring and down the chains.
//!     4         1         2
//!     |
//!     6
//! ```
//!
//! With `h` hosts, of which the fullest has `k` ranks:
//!
//! | collective | hops | a host sends |
//! |---|---|---|
//! | all-reduce | at most 2(h - 1) + 2(k - 1) | 2(h - 1) / h |
//! | all-gather, reduce-scatter | at most h - 1 + 2(k - 1) | n less the ranks of one host |
//!
//! All-gather and reduce-scatter pack the blocks of one host into a slice.

use super::Seat;
use super::builder::End::{self, Input, Output, Peer, Scratch};
use super::builder::{Builder, Flags};
use ferrule_base::Rank;
use ferrule_base::step::Schedule;

/// A rank's neighbours, and the hosts as it sees them.
struct Place<'a> {
    seat: Seat<'a>,
    hosts: u32,
    /// This rank, then those below it in its chain.
    tail: &'a [Rank],
    /// `None` for a head.
    above: Option<End>,
    below: Option<End>,
}

impl<'a> Place<'a> {
    fn new(seat: Seat<'a>) -> Self {
        let chain = seat.layout.chain(seat.channel, seat.layout.host_of(seat.rank));
        let (before, tail) = chain.split_at(seat.place_in(chain));
        let (above, below) = (before.last().copied().map(Peer), tail.get(1).copied().map(Peer));
        Self { seat, hosts: seat.layout.hosts(), tail, above, below }
    }

    /// The host `distance` places back along the ring; `distance` is at most the ring's length.
    fn behind(&self, distance: u32) -> u32 {
        (self.seat.layout.host_of(self.seat.rank) + self.hosts - distance) % self.hosts
    }

    /// The ranks of that host, its head first.
    fn chain_behind(&self, distance: u32) -> &'a [Rank] {
        self.seat.layout.chain(self.seat.channel, self.behind(distance))
    }

    fn blocks_behind(&self, distance: u32) -> impl Iterator<Item = u32> {
        self.chain_behind(distance).iter().map(|owner| owner.0)
    }

    /// The blocks of the ranks below this one, the nearest first.
    fn blocks_below(&self) -> impl Iterator<Item = u32> {
        self.tail[1..].iter().map(|owner| owner.0)
    }

    fn previous(&self) -> End {
        Peer(self.chain_behind(1)[0])
    }

    fn next(&self) -> End {
        Peer(self.chain_behind(self.hosts - 1)[0])
    }

    /// What a head adds up for the host `distance` back: the sum so far, and its own host's.
    fn addends(&self, distance: u32) -> impl Iterator<Item = End> {
        (distance > 1).then(|| self.previous()).into_iter().chain([Input]).chain(self.below)
    }

    /// Where a head puts the results of the host `distance` back.
    fn destinations(&self, distance: u32) -> impl Iterator<Item = End> {
        let onward = (distance + 1 < self.hosts).then(|| self.next());
        [Output].into_iter().chain(onward).chain(self.below)
    }

    fn and_below(&self, first: End) -> impl Iterator<Item = End> {
        [first].into_iter().chain(self.below)
    }
}

pub(super) fn all_reduce(seat: Seat) -> Schedule {
    let place = Place::new(seat);
    let hosts = place.hosts;
    let blocks = |distances: std::ops::Range<u32>| distances.map(|back| place.behind(back));
    let mut rail = Builder::new(hosts);
    if let Some(above) = place.above {
        let up = rail.step(place.and_below(Input), [above], blocks(1..hosts + 1)).pre();
        up.lend = place.below.is_none();
        rail.end_lane();
        rail.step([above], place.and_below(Output), blocks(0..hosts)).lend = place.below.is_some();
        return rail.finish();
    }
    if hosts > 1 {
        let first = rail.step(place.addends(1), [place.next()], blocks(1..2)).pre();
        first.lend = place.below.is_none();
    }
    if hosts > 2 {
        rail.step(place.addends(2), [place.next()], blocks(2..hosts)).pre();
    }
    rail.step(place.addends(hosts), place.destinations(0), blocks(0..1)).pre().post().lend();
    if hosts > 2 {
        rail.step([place.previous()], place.destinations(1), blocks(1..hosts - 1)).lend();
    }
    if hosts > 1 {
        let last = hosts - 1;
        rail.step([place.previous()], place.destinations(last), blocks(last..hosts)).lend();
    }
    rail.finish()
}

pub(super) fn reduce_scatter(seat: Seat) -> Schedule {
    let place = Place::new(seat);
    let (ranks, span) = (seat.ranks(), seat.layout.fullest_host());
    if let Some(above) = place.above {
        let mut rail = Builder::packing(ranks, span, 0);
        for back in 1..=place.hosts {
            rail.packed(place.and_below(Input), [above], place.blocks_behind(back)).pre();
        }
        rail.end_lane();
        rail.step([above], [Output], [seat.rank.0]);
        if let Some(below) = place.below {
            rail.step([above], [below], place.blocks_below());
        }
        return rail.finish();
    }
    // The host's finished blocks wait in scratch to be handed out, one to a slice.
    let scratch = place.below.map_or(0, |_| place.tail.len() as u32);
    let mut rail = Builder::packing(ranks, span, scratch);
    for back in 1..place.hosts {
        rail.packed(place.addends(back), [place.next()], place.blocks_behind(back)).pre();
    }
    let sum = place.below.map_or(Output, |_| Scratch(0));
    rail.packed(place.addends(place.hosts), [sum], place.blocks_behind(0)).pre().post();
    if let Some(below) = place.below {
        rail.step([Scratch(1)], [below], place.blocks_below());
        rail.step([Scratch(0)], [Output], [seat.rank.0]);
    }
    rail.finish()
}

pub(super) fn all_gather(seat: Seat) -> Schedule {
    let place = Place::new(seat);
    let mut rail = Builder::packing(seat.ranks(), seat.layout.fullest_host(), 0);
    let upward = place.above.unwrap_or(Output);
    rail.step([Input], [upward], [seat.rank.0]).lend = place.above.is_some();
    if let Some(below) = place.below {
        rail.step([below], [upward], place.blocks_below());
    }
    if let Some(above) = place.above {
        rail.end_lane();
        for back in 0..place.hosts {
            rail.packed([above], place.and_below(Output), place.blocks_behind(back));
        }
        return rail.finish();
    }
    rail.packed([Output], place.destinations(0).skip(1), place.blocks_behind(0));
    for back in 1..place.hosts {
        rail.packed([place.previous()], place.destinations(back), place.blocks_behind(back));
    }
    rail.finish()
}
