//! PAT: all-gather and reduce-scatter that move as little as a ring in a logarithmic number of
//! hops, for any number of ranks, by packing many blocks into a slice.
//!
//! A rank counts blocks by how far ahead of it their owners are in the ring. Reduce-scatter folds
//! the `n` blocks in half again and again: a rank sends the far half of those it still has to the
//! rank for which they are the near half. All-gather unfolds them the same way. With five ranks:
//!
//! ```text
//!   has 0 1 2 3 4    sends 3 4 to the rank 3 ahead, and adds what it receives to 0 1
//!   has 0 1 2        sends 2   to the rank 2 ahead, and adds what it receives to 0
//!   has 0 1          sends 1   to the rank 1 ahead, and adds what it receives to 0
//! ```
//!
//! | collective | hops | sends |
//! |---|---|---|
//! | all-gather, reduce-scatter | at most log2(n), rounded up | n - 1 |

use super::Seat;
use super::builder::End::{Input, Output, Peer, Scratch};
use super::builder::{Builder, Flags};
use ferrule_base::step::Schedule;
use std::ops::Range;

/// Of the blocks `0..live`, those from `kept` on pair off with the first `moved`.
struct Fold {
    live: u32,
    kept: u32,
    moved: u32,
}

fn folds(ranks: u32) -> impl DoubleEndedIterator<Item = Fold> {
    (0..ranks.next_power_of_two().ilog2()).map(move |fold| {
        let live = ranks.div_ceil(1 << fold);
        Fold { live, kept: live.div_ceil(2), moved: live / 2 }
    })
}

fn blocks(seat: Seat, distances: Range<u32>) -> impl Iterator<Item = u32> {
    distances.map(move |distance| seat.ahead(distance).0)
}

pub(super) fn reduce_scatter(seat: Seat) -> Schedule {
    let ranks = seat.ranks();
    // Scratch holds the sums so far, each at its block's distance.
    let scratch = if ranks > 2 { ranks.div_ceil(2) } else { 0 };
    let mut pat = Builder::packing(ranks, ranks / 2, scratch);
    for Fold { live, kept, moved } in folds(ranks) {
        let (first, last) = (live == ranks, kept == 1);
        let held = |distance| if first { Input } else { Scratch(distance) };
        let send = pat.packed([held(kept)], [Peer(seat.ahead(kept))], blocks(seat, kept..live));
        (send.pre, send.lend) = (first, first && moved == 1);
        if first && moved < kept {
            pat.packed([Input], [Scratch(moved)], blocks(seat, moved..kept)).pre();
        }
        let sum = if last { Output } else { Scratch(0) };
        let add = pat.packed([Peer(seat.behind(kept)), held(0)], [sum], blocks(seat, 0..moved));
        (add.pre, add.post) = (first, last);
    }
    pat.finish()
}

pub(super) fn all_gather(seat: Seat) -> Schedule {
    let mut pat = Builder::packing(seat.ranks(), seat.ranks() / 2, 0);
    for Fold { live, kept, moved } in folds(seat.ranks()).rev() {
        let (to, near) = (Peer(seat.behind(kept)), blocks(seat, 0..moved));
        if kept == 1 {
            pat.packed([Input], [Output, to], near).lend();
        } else {
            pat.packed([Output], [to], near).lend = moved == 1;
        }
        pat.packed([Peer(seat.ahead(kept))], [Output], blocks(seat, kept..live));
    }
    pat.finish()
}
