//! How a collective is carried out, in bits of its slices' fingerprints that no buffer's length
//! reaches. Ranks whose configs or tuners differ may cut the data into slices of one length but
//! another meaning, and would take each other's for right.

use crate::call::{Call, Route};
use ferrule_base::Fingerprint;
use ferrule_graph::Choice;

const SHIFT: u32 = 48;

#[derive(Clone, Copy)]
pub(super) struct Stamp(u64);

impl Stamp {
    pub(super) fn new(call: &Call, choice: &Choice) -> Self {
        let Choice { algorithm, protocol, channels, .. } = *choice;
        let bits = (algorithm as u64) << 8 | (protocol as u64) << 6 | u64::from(channels);
        Self(if call.route == Route::Collective { bits << SHIFT } else { 0 })
    }

    /// What the slices of `call` carry.
    #[inline(always)]
    pub(super) fn on(self, call: Fingerprint) -> Fingerprint {
        Fingerprint { bytes: call.bytes | self.0, ..call }
    }

    /// The call that a slice belongs to.
    pub(super) fn strip(stamped: Fingerprint) -> Fingerprint {
        Fingerprint { bytes: stamped.bytes % (1 << SHIFT), ..stamped }
    }
}
