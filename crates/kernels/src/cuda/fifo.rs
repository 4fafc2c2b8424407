//! A FIFO as `cuda/fifo.cuh` lays it out, for those who allocate one or stand in for its far end.

use super::layout::HEADER_AREA;
use ferrule_base::{Fingerprint, Protocol};
use std::sync::atomic::{AtomicU64, Ordering};

/// The sizes of a FIFO: the slots' headers, the slots of Simple and LL128, then those of LL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FifoShape {
    /// 2, 4 or 8.
    pub slots: u32,
    /// A multiple of 512.
    pub slot_bytes: u32,
    /// A multiple of 512; 0 in a FIFO that never carries LL.
    pub ll_slot_bytes: u32,
}

impl FifoShape {
    /// The FIFO's length, a multiple of 256.
    pub fn bytes(self) -> usize {
        self.slot(0) + self.slots as usize * (self.slot_bytes + self.ll_slot_bytes) as usize
    }

    /// The data that a slot holds under `protocol`.
    pub fn payload(self, protocol: Protocol) -> u64 {
        u64::from(match protocol {
            Protocol::LowLatency => self.ll_slot_bytes / 2,
            Protocol::LowLatency128 => self.slot_bytes / 8 * 7,
            Protocol::Simple => self.slot_bytes,
        })
    }

    /// The offset of the header of slice number `position`.
    pub fn header(self, position: u64) -> usize {
        (position % u64::from(self.slots)) as usize * size_of::<[u64; 4]>()
    }

    /// The offset of the data of slice number `position`, under Simple.
    pub fn slot(self, position: u64) -> usize {
        HEADER_AREA as usize
            + (position % u64::from(self.slots)) as usize * self.slot_bytes as usize
    }
}

/// The header of a Simple slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The sender's call.
    pub fingerprint: Fingerprint,
    /// Bytes of data.
    pub length: u32,
    /// The device address of the data, or 0 if it lies in its slot.
    pub place: u64,
}

impl Header {
    /// The header of slice number `position`, once the slice is complete.
    pub fn poll(words: &[AtomicU64; 4], position: u64) -> Option<Self> {
        let words = words.each_ref().map(|word| word.load(Ordering::Acquire));
        let [bytes, call, place, last] = words;
        let fingerprint = Fingerprint { bytes: bytes >> 8, call: call >> 8 | last >> 8 << 56 };
        let header = Self { fingerprint, length: (last >> 32) as u32, place: place >> 8 };
        words.iter().all(|word| *word as u8 == (position + 1) as u8).then_some(header)
    }

    /// Hands slice number `position`, whose data is written, to a kernel.
    pub fn post(self, words: &[AtomicU64; 4], position: u64) {
        let Fingerprint { bytes, call } = self.fingerprint;
        let last = u64::from(self.length) << 24 | (Protocol::Simple as u64) << 8 | call >> 56;
        for (word, value) in words.iter().zip([bytes, call, self.place, last]) {
            word.store(value << 8 | u64::from((position + 1) as u8), Ordering::Release);
        }
    }
}
