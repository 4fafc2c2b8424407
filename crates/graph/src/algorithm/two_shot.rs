//! Two-shot: each shard of the data goes straight to the rank that owns it, and from there straight
//! to each rank that needs it. An owner reduces in one step, in rank order.
//!
//! | collective | hops | sends |
//! |---|---|---|
//! | all-reduce | 2 | 2(n - 1) / n |
//! | reduce | 2 | 1; the root receives 2(n - 1) / n |
//! | broadcast | 2, or 1 between two ranks | 1 |

use super::Seat;
use super::builder::End::{Input, Output, Peer};
use super::builder::{Builder, Flags};
use super::one_shot::{receive_blocks, send_shards};
use ferrule_base::Rank;
use ferrule_base::step::Schedule;
use std::iter::once;

pub(super) fn all_reduce(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    send_shards(&mut direct, seat);
    let everyone = once(Output).chain(seat.targets().map(Peer));
    direct.step(seat.inputs(), everyone, [seat.rank.0]).pre().post().lend();
    receive_blocks(&mut direct, seat);
    direct.finish()
}

pub(super) fn reduce(seat: Seat) -> Schedule {
    let mut direct = Builder::new(seat.ranks());
    send_shards(&mut direct, seat);
    if seat.rank == seat.root {
        direct.step(seat.inputs(), [Output], [seat.rank.0]).pre().post();
        receive_blocks(&mut direct, seat);
    } else {
        direct.step(seat.inputs(), [Peer(seat.root)], [seat.rank.0]).pre().post();
    }
    direct.finish()
}

/// The root owns no shard, so that it sends each byte once.
pub(super) fn broadcast(seat: Seat) -> Schedule {
    let shard = |owner: Rank| owner.0 - u32::from(owner > seat.root);
    let mut direct = Builder::new(seat.ranks() - 1);
    if seat.rank == seat.root {
        for owner in seat.targets() {
            direct.step([Input], [Peer(owner)], [shard(owner)]).lend();
        }
        direct.step([Input], [Output], 0..seat.ranks() - 1);
    } else {
        let others = seat.targets().filter(|other| *other != seat.root).map(Peer);
        let pass_on =
            direct.step([Peer(seat.root)], once(Output).chain(others), [shard(seat.rank)]);
        pass_on.lend = seat.ranks() > 2;
        for owner in seat.origins().filter(|owner| *owner != seat.root) {
            direct.step([Peer(owner)], [Output], [shard(owner)]);
        }
    }
    direct.finish()
}
