//! Ring: each rank receives from the one before it and sends to the one after. It moves the least
//! data possible over the fewest links, and takes the most hops.
//!
//! | collective | hops | sends |
//! |---|---|---|
//! | all-reduce | 2(n - 1) | 2(n - 1) / n |
//! | all-gather, reduce-scatter | n - 1 | n - 1 |
//! | broadcast, reduce | n - 1, and rounds overlap | 1 |

use super::Seat;
use super::builder::End::{Input, Output, Peer};
use super::builder::{Builder, Flags};
use ferrule_base::step::Schedule;

pub(super) fn all_reduce(seat: Seat) -> Schedule {
    let (previous, next) = (Peer(seat.behind(1)), Peer(seat.ahead(1)));
    let mut ring = Builder::new(seat.ranks());
    reduce_others(&mut ring, seat);
    ring.step([previous, Input], [Output, next], [seat.rank.0]).pre().post().lend();
    gather_others(&mut ring, seat);
    ring.finish()
}

pub(super) fn reduce_scatter(seat: Seat) -> Schedule {
    let mut ring = Builder::new(seat.ranks());
    reduce_others(&mut ring, seat);
    ring.step([Peer(seat.behind(1)), Input], [Output], [seat.rank.0]).pre().post();
    ring.finish()
}

pub(super) fn all_gather(seat: Seat) -> Schedule {
    let mut ring = Builder::new(seat.ranks());
    ring.step([Input], [Output, Peer(seat.ahead(1))], [seat.rank.0]).lend();
    gather_others(&mut ring, seat);
    ring.finish()
}

/// Adds our input to each other rank's block as it passes on the way to its owner.
fn reduce_others(ring: &mut Builder, seat: Seat) {
    let (previous, next) = (Peer(seat.behind(1)), Peer(seat.ahead(1)));
    ring.step([Input], [next], [seat.behind(1).0]).pre().lend();
    if seat.ranks() > 2 {
        ring.step([previous, Input], [next], seat.origins().skip(1).map(|owner| owner.0)).pre();
    }
}

/// Keeps each other rank's block as it passes on the way from its owner.
fn gather_others(ring: &mut Builder, seat: Seat) {
    let (previous, next) = (Peer(seat.behind(1)), Peer(seat.ahead(1)));
    if seat.ranks() > 2 {
        let passing = seat.origins().take(seat.ranks() as usize - 2);
        ring.step([previous], [Output, next], passing.map(|owner| owner.0)).lend();
    }
    ring.step([previous], [Output], [seat.ahead(1).0]);
}

pub(super) fn broadcast(seat: Seat) -> Schedule {
    let source = if seat.rank == seat.root { Input } else { Peer(seat.behind(1)) };
    let mut chain = Builder::new(1);
    if seat.ahead(1) == seat.root {
        chain.step([source], [Output], [0]);
    } else {
        chain.step([source], [Output, Peer(seat.ahead(1))], [0]).lend();
    }
    chain.finish()
}

pub(super) fn reduce(seat: Seat) -> Schedule {
    let (previous, next) = (Peer(seat.behind(1)), Peer(seat.ahead(1)));
    let mut chain = Builder::new(1);
    if seat.rank == seat.root {
        chain.step([previous, Input], [Output], [0]).pre().post();
    } else if seat.behind(1) == seat.root {
        chain.step([Input], [next], [0]).pre().lend();
    } else {
        chain.step([previous, Input], [next], [0]).pre();
    }
    chain.finish()
}
