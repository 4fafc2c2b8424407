//! Whether to fill a connection's slots through the caches, or past them.
//!
//! Where data flows one way, each line of a slot was last read by the peer. Taking it back is quick
//! if the two cores share a cache. If they do not, it takes over twice as long as streaming to
//! memory and letting the peer read from there. Virtual machines hide which it is, and move their
//! cores about, so the sender times both ways as it goes. The receiver need not know.

use ferrule_kernels::host::{Pass, Reducer};
use std::time::Instant;

/// Shorter slices are not worth the fence that ends a stream.
pub(super) const LEAST_STREAMED: usize = 8 << 10;
/// One slice in this many is timed, and one in this many goes the way that seems slower.
const TIMED: u32 = 8;
const TRIED: u32 = 64;
/// Streaming must be this many times as fast, since it slows the receiver's reads.
const MARGIN: f32 = 1.4;
/// The most that one timing raises a cost by: an interrupt or a page fault may have spoilt it.
const RISE: f32 = 1.25;

#[derive(Default)]
pub(super) struct Stores {
    slices: u32,
    /// Seconds for a byte through the caches, and past them.
    costs: [Option<f32>; 2],
}

impl Stores {
    /// Runs `pass`, whose sink number `slot` is a slot that the peer read last.
    ///
    /// # Safety
    /// As [`Reducer::run`].
    pub(super) unsafe fn fill(&mut self, reducer: &Reducer, pass: &Pass, slot: usize) {
        let (streams, is_timed) = self.next();
        let start = is_timed.then(Instant::now);
        // SAFETY: the caller's promise.
        unsafe { reducer.run(&Pass { stream: streams.then_some(slot), ..*pass }) };
        if let Some(start) = start {
            self.learn(streams, start.elapsed().as_secs_f32() / pass.bytes as f32);
        }
    }

    /// Whether to stream the next slice, and whether to time it.
    fn next(&mut self) -> (bool, bool) {
        self.slices = self.slices.wrapping_add(1);
        let is_better =
            matches!(self.costs, [Some(cached), Some(streamed)] if MARGIN * streamed < cached);
        (is_better != self.slices.is_multiple_of(TRIED), self.slices.is_multiple_of(TIMED))
    }

    fn learn(&mut self, streamed: bool, cost: f32) {
        let known = &mut self.costs[usize::from(streamed)];
        *known = Some(known.map_or(cost, |known| cost.min(RISE * known)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,024 slices are streamed, if each takes the time that `cost` gives.
    fn streamed(stores: &mut Stores, mut cost: impl FnMut(bool) -> f32) -> usize {
        let slices = (0..1024).filter(|_| {
            let (streams, is_timed) = stores.next();
            if is_timed {
                stores.learn(streams, cost(streams));
            }
            streams
        });
        slices.count()
    }

    #[test]
    fn the_way_follows_the_cores_as_they_move_but_not_a_spoilt_timing() {
        let near = |streams| if streams { 1.8 } else { 1.0 };
        let far = |streams| if streams { 1.5 } else { 4.0 };
        let mut stores = Stores::default();
        for _ in 0..2 {
            assert!(streamed(&mut stores, near) < 100);
            assert!(streamed(&mut stores, far) > 900);
        }
        streamed(&mut stores, near);
        let mut timings = (1..).map(|count| if count % 5 == 0 { 1000.0 } else { 1.0 });
        let spoilt = |streams| near(streams) * timings.next().unwrap();
        assert_eq!(streamed(&mut stores, spoilt), 1024 / TRIED as usize);
    }
}
