//! Comparing like with like.
//!
//! Two cores may share a cache or not, which changes a call's time up to threefold, and a hypervisor
//! moves them every few seconds. So the timing loop passes a cache line between ranks 0 and 1 on
//! either side of each batch, and batches are sorted by how long that took.

/// A round trip is far from this many times a quick one.
const FAR: f64 = 2.2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placement {
    Near,
    Far,
}

impl Placement {
    pub(super) const ALL: [Self; 2] = [Self::Near, Self::Far];
}

/// Some calls that were timed together. All in microseconds.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) call: f64,
    /// Before and after; 0 where they were not measured.
    pub(super) round_trips: [f64; 2],
}

impl Batch {
    pub(super) fn unplaced(call: f64) -> Self {
        Self { call, round_trips: [0.0; 2] }
    }

    /// Reads a line of the timing loop's.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut numbers = line.strip_prefix("batch ")?.split(' ').map(|word| word.parse().ok());
        let mut next = || numbers.next().flatten();
        Some(Self { call: next()?, round_trips: [next()?, next()?] })
    }

    /// `None` if the cores moved meanwhile.
    pub(super) fn placement(&self, quick_trip: f64) -> Option<Placement> {
        match self.round_trips.map(|trip| trip > FAR * quick_trip) {
            [false, false] => Some(Placement::Near),
            [true, true] => Some(Placement::Far),
            _ => None,
        }
    }
}
