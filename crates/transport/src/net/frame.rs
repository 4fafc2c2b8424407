//! What goes into a plugin's messages: one or more frames, each a header and then a payload padded
//! to a cache line. Small slices of one group share a message.

use ferrule_base::Fingerprint;
use serde::{Deserialize, Serialize};

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

/// Only an acknowledgement.
pub(super) const NO_SLICE: u32 = 1;
/// The slice follows the header.
pub(super) const COPIED: u32 = 2;
/// The slice is the whole of the next message, and its sender waits for the acknowledgement.
pub(super) const LENT: u32 = 3;
/// The slice is the whole of the next message, and its sender has a copy.
pub(super) const KEPT: u32 = 4;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Header {
    /// Slices sent before this frame.
    pub number: u64,
    /// Slices of the other direction that have been released.
    pub acknowledged: u64,
    pub fingerprint: Fingerprint,
    pub bytes: u32,
    pub kind: u32,
    /// 1 if another frame follows in this message. Some plugins do not report a message's length.
    pub is_followed: u64,
    /// Zero, so that no stray memory goes on the wire.
    pub padding: [u64; 2],
}

/// The length of a frame that carries `bytes`.
pub(super) fn frame_bytes(bytes: usize) -> usize {
    HEADER_BYTES + bytes.next_multiple_of(HEADER_BYTES)
}

/// How far a direction has got, in half slices: a header that goes ahead is the first half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Mark(u64);

impl Mark {
    pub(super) fn new(slices: u64, is_announced: bool) -> Self {
        Self(2 * slices + u64::from(is_announced))
    }

    /// The whole slices.
    pub(super) fn slices(self) -> u64 {
        self.0 / 2
    }

    /// A number that grows with every message, one that only acknowledges too.
    pub(super) fn progress(self, acknowledged: u64) -> u64 {
        self.0 + acknowledged
    }
}
