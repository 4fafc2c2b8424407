//! Slice bodies that belong to whichever rank last received a slice in them.
//!
//! Writing to memory that the peer read last must first pull each line out of the peer's cache,
//! which costs more than the peer's read did. A body that we have just read is in our own cache.
//! So where data flows both ways, as in an exchange or a reduction that answers its sender, a body
//! goes back and forth and each line moves once a slice instead of twice. Where it flows one way,
//! the spares gather at the receiver, and the sender uses its FIFO's own bodies.

use ferrule_kernels::host::{Intent, prefetch};

/// One for each end to start with.
pub(super) const SPARES: usize = 2;
/// Up to this length, a slice is fetched for writing, which spares the answer a trip to the peer's
/// cache. In longer ones those trips overlap anyway.
const LONGEST_CLAIMED: usize = 4 << 10;

pub(super) struct Spares {
    start: *mut u8,
    slot_bytes: usize,
    /// The numbers of the `count` that we own, the last received on top.
    owned: [u8; SPARES],
    count: usize,
}

// SAFETY: ownership passes with a slice's stamp, whatever the thread.
unsafe impl Send for Spares {}

impl Spares {
    /// The bodies at `start`, of which this end owns the one numbered `first`.
    pub(super) fn new(start: *mut u8, slot_bytes: usize, first: u8) -> Self {
        Self { start, slot_bytes, owned: [first; SPARES], count: 1 }
    }

    #[inline]
    pub(super) fn has_any(&self) -> bool {
        self.count > 0
    }

    /// The body that [`Self::give`] would give.
    #[inline]
    pub(super) fn next(&self) -> *mut u8 {
        self.body(self.owned[self.count - 1])
    }

    /// Gives a body up to the peer. There is one.
    #[inline]
    pub(super) fn give(&mut self) -> u8 {
        self.count -= 1;
        self.owned[self.count]
    }

    /// Takes a body from the peer, with a slice of `bytes` in it.
    #[inline]
    pub(super) fn gain(&mut self, number: u8, bytes: usize) -> *mut u8 {
        self.owned[self.count] = number;
        self.count += 1;
        if bytes <= LONGEST_CLAIMED {
            prefetch(self.body(number), bytes, Intent::Write);
        }
        self.body(number)
    }

    #[inline]
    fn body(&self, number: u8) -> *mut u8 {
        self.start.wrapping_add(usize::from(number) % SPARES * self.slot_bytes)
    }
}
