//! One-shot: data goes straight to each rank that needs it. Whoever reduces does so in one step,
//! in rank order.
//!
//! | collective | hops | sends |
//! |---|---|---|
//! | all-reduce, all-gather, reduce-scatter, all-to-all | 1 | n - 1 |
//! | broadcast, scatter | 1 | n - 1, from the root |
//! | reduce, gather | 1 | 1; the root receives n - 1 |
//!
//! A rank sends before it copies its own share, so that its peers can start meanwhile.

use super::Seat;
use super::builder::End::{Input, Output, Peer};
use super::builder::{Builder, Flags};
use ferrule_base::step::Schedule;

pub(super) fn all_reduce(seat: Seat) -> Schedule {
    let mut direct = Builder::new(1);
    // Not lent: in place, our result replaces our input whether or not the others have read it.
    direct.step([Input], seat.targets().map(Peer), [0]).pre();
    direct.step(seat.inputs(), [Output], [0]).pre().post();
    direct.finish()
}

pub(super) fn reduce_scatter(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    send_shards(&mut direct, seat);
    direct.step(seat.inputs(), [Output], [seat.rank.0]).pre().post();
    direct.finish()
}

pub(super) fn all_gather(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    direct.step([Input], seat.targets().map(Peer), [seat.rank.0]).lend();
    direct.step([Input], [Output], [seat.rank.0]);
    receive_blocks(&mut direct, seat);
    direct.finish()
}

pub(super) fn all_to_all(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    send_blocks(&mut direct, seat);
    direct.step([Input], [Output], [seat.rank.0]);
    receive_blocks(&mut direct, seat);
    direct.finish()
}

pub(super) fn broadcast(seat: Seat) -> Schedule {
    let mut direct = Builder::new(1);
    if seat.rank == seat.root {
        direct.step([Input], seat.targets().map(Peer), [0]).lend();
        direct.step([Input], [Output], [0]);
    } else {
        direct.step([Peer(seat.root)], [Output], [0]);
    }
    direct.finish()
}

pub(super) fn reduce(seat: Seat) -> Schedule {
    let mut direct = Builder::new(1);
    if seat.rank == seat.root {
        direct.step(seat.inputs(), [Output], [0]).pre().post();
    } else {
        direct.step([Input], [Peer(seat.root)], [0]).pre().lend();
    }
    direct.finish()
}

pub(super) fn gather(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    if seat.rank == seat.root {
        direct.step([Input], [Output], [seat.rank.0]);
        receive_blocks(&mut direct, seat);
    } else {
        direct.step([Input], [Peer(seat.root)], [seat.rank.0]).lend();
    }
    direct.finish()
}

pub(super) fn scatter(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    if seat.rank == seat.root {
        send_blocks(&mut direct, seat);
        direct.step([Input], [Output], [seat.rank.0]);
    } else {
        direct.step([Peer(seat.root)], [Output], [seat.rank.0]);
    }
    direct.finish()
}

/// Sends each other rank its block of our input.
fn send_blocks(direct: &mut Builder, seat: Seat) {
    for owner in seat.targets() {
        direct.step([Input], [Peer(owner)], [owner.0]).lend();
    }
}

/// Sends each other rank its block of our input, to be reduced.
pub(super) fn send_shards(direct: &mut Builder, seat: Seat) {
    for owner in seat.targets() {
        direct.step([Input], [Peer(owner)], [owner.0]).pre().lend();
    }
}

/// Receives each other rank's block of our output.
pub(super) fn receive_blocks(direct: &mut Builder, seat: Seat) {
    for owner in seat.origins() {
        direct.step([Peer(owner)], [Output], [owner.0]);
    }
}
