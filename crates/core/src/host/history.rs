//! A rank's latest collectives, which number the next one.

use ferrule_base::{Collective, Fingerprint, Signature};

const KEPT: usize = 256;

pub(super) struct History {
    calls: [Fingerprint; KEPT],
    started: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { calls: [Fingerprint::default(); KEPT], started: 0 }
    }
}

impl History {
    /// Notes that a collective starts, and gives its sequence number.
    #[inline]
    pub(super) fn record(&mut self, signature: &Signature) -> u64 {
        let sequence = self.started;
        self.calls[sequence as usize % KEPT] = Fingerprint::new(signature, sequence);
        self.started += 1;
        sequence
    }

    /// Our collective with the same number as another rank's, if it has started and is still kept.
    pub(super) fn counterpart(&self, theirs: Fingerprint) -> Option<Fingerprint> {
        let is_collective = theirs.signature()?.collective != Collective::SendRecv;
        let ours = self.calls[theirs.sequence() as usize % KEPT];
        // No call is empty, so an empty place has never been written.
        (is_collective && ours.bytes > 0 && ours.sequence() == theirs.sequence()).then_some(ours)
    }
}
