//! A rank's collectives, in a form that another rank can compare with its own.
//!
//! A call with a root may end on every rank although they disagree on it, and is compared only
//! later. So such calls have a ring of their own, out of which no other traffic pushes them, and each
//! carries a digest of those before it.

use super::Entry;
use super::ring::Ring;
use crate::method::Method;
use ferrule_base::{Fingerprint, Signature};
use serde::{Deserialize, Serialize};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// One of a rank's collectives.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Claim {
    /// The collectives before it. One in a CUDA graph counts once, at its capture.
    pub position: u64,
    /// A digest of the positions, up to this one, that were captured. NCCL has all ranks capture
    /// alike; where they do not, positions say nothing of the order in which calls run.
    pub captures: u64,
    stamped: [u64; 2],
    /// For a call with a root, a digest of all such calls before it.
    pub history: Option<u64>,
}

impl Claim {
    /// For a collective of a rank that has captured none.
    pub(super) fn new(entry: &Entry) -> Self {
        let stamped = words(&entry.signature, entry.number, entry.method);
        Self { position: entry.number, captures: 0, stamped, history: None }
    }

    /// The call, stamped with its method.
    pub(crate) fn call(&self) -> Fingerprint {
        Fingerprint { bytes: self.stamped[0], call: self.stamped[1] }
    }
}

/// Only the holder of the rank's lock writes to it.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Ledger {
    captured: AtomicU64,
    captures: AtomicU64,
    history: AtomicU64,
    rooted: Ring<5>,
}

impl Ledger {
    /// Notes a collective that comes after `launched` others, and after those that were captured.
    #[inline(always)]
    pub(super) fn write(&self, signature: &Signature, method: Method, launched: u64) {
        if signature.collective.is_rooted() {
            let (position, history) = (launched + self.captured(), self.history.load(Relaxed));
            let [bytes, call] = words(signature, position, method);
            self.rooted.write([position, self.captures.load(Relaxed), bytes, call, history]);
            self.history.store(mix(mix(history, bytes), call), Relaxed);
        }
    }

    /// As [`Self::write`], for a collective that goes into a graph.
    pub(super) fn write_captured(&self, signature: &Signature, method: Method, launched: u64) {
        let position = launched + self.captured();
        self.captures.store(mix(self.captures.load(Relaxed), position + 1), Relaxed);
        self.write(signature, method, launched);
        self.captured.fetch_add(1, Relaxed);
    }

    /// The collectives that have gone into graphs.
    #[inline(always)]
    pub(super) fn captured(&self) -> u64 {
        self.captured.load(Relaxed)
    }

    pub(super) fn rooted_calls(&self) -> u64 {
        self.rooted.written()
    }

    /// The latest calls with a root, oldest first.
    pub(super) fn read(&self) -> Vec<Claim> {
        let claim = |[position, captures, bytes, call, history]: [u64; 5]| Claim {
            position,
            captures,
            stamped: [bytes, call],
            history: Some(history),
        };
        self.rooted.read().into_iter().map(claim).collect()
    }
}

#[inline(always)]
fn words(signature: &Signature, position: u64, method: Method) -> [u64; 2] {
    let Fingerprint { bytes, call } = method.stamp(Fingerprint::new(signature, position));
    [bytes, call]
}

/// One to one in each argument, so that a single difference never cancels out.
#[inline(always)]
fn mix(digest: u64, word: u64) -> u64 {
    (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}
