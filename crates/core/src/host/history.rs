//! A rank's latest collectives, which number the next one.

use crate::call::Call;
use crate::raw::Tuning;
use ferrule_base::{Collective, Fingerprint};

const KEPT: usize = 256;

pub(super) struct History {
    calls: [(Fingerprint, Tuning); KEPT],
    started: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { calls: [Default::default(); KEPT], started: 0 }
    }
}

impl History {
    /// Notes that a collective starts, and gives its sequence number.
    #[inline]
    pub(super) fn record(&mut self, call: &Call) -> u64 {
        let sequence = self.started;
        self.calls[sequence as usize % KEPT] =
            (Fingerprint::new(&call.signature, sequence), call.tuning);
        self.started += 1;
        sequence
    }

    /// Our collective with the same number as another rank's, if it has started and is still kept.
    pub(super) fn counterpart(&self, theirs: Fingerprint) -> Option<(Fingerprint, Tuning)> {
        let is_collective = theirs.signature()?.collective != Collective::SendRecv;
        let (ours, tuning) = self.calls[theirs.sequence() as usize % KEPT];
        // No call is empty, so an empty place has never been written.
        (is_collective && ours.bytes > 0 && ours.sequence() == theirs.sequence())
            .then_some((ours, tuning))
    }
}
