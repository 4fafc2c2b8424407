//! CollNet: each host sums its own ranks' inputs at a head, and the network sums the hosts'. To a
//! head the network is one more peer, [`Rank::COLLNET`], which answers each slice with the
//! reduction of what all heads sent. Each channel has heads of its own.
//!
//! With `k` ranks on the fullest host, and rounds that overlap:
//!
//! | all-reduce | inside a host | hops | a host sends |
//! |---|---|---|---|
//! | chain | from each rank to the one above it | 2 + 2(k - 1) | 1 |
//! | direct | from each rank to the head | at most 4 | 1 |

use super::Seat;
use super::builder::End::{Input, Output, Peer};
use super::builder::{Builder, Flags};
use ferrule_base::Rank;
use ferrule_base::step::Schedule;
use std::iter::once;

pub(super) fn chain(seat: Seat) -> Schedule {
    let chain = seat.layout.collnet_chain(seat.channel, seat.layout.host_of(seat.rank));
    let place = seat.place_in(chain);
    let below = &chain[place + 1..chain.len().min(place + 2)];
    up_and_down(chain[..place].last().copied(), below)
}

pub(super) fn direct(seat: Seat) -> Schedule {
    let chain = seat.layout.collnet_chain(seat.channel, seat.layout.host_of(seat.rank));
    match seat.place_in(chain) {
        0 => up_and_down(None, &chain[1..]),
        _ => up_and_down(Some(chain[0]), &[]),
    }
}

/// `above` is `None` for a head. The network knows no post-step, so the head applies it.
fn up_and_down(above: Option<Rank>, below: &[Rank]) -> Schedule {
    let and_below = |first| once(first).chain(below.iter().copied().map(Peer));
    let parent = Peer(above.unwrap_or(Rank::COLLNET));
    let mut net = Builder::new(1);
    net.step(and_below(Input), [parent], [0]).pre().lend = below.is_empty();
    net.end_lane();
    let down = net.step([parent], and_below(Output), [0]);
    (down.post, down.lend) = (above.is_none(), !below.is_empty());
    net.finish()
}
