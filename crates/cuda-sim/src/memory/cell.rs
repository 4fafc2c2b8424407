//! The one way in which kernels touch the host's memory.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// 1, 2, 4 or 8 aligned bytes, which other threads and processes may be using.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    host: *mut u8,
    bytes: usize,
}

macro_rules! as_atomic {
    ($cell:ident, |$atomic:ident| $body:expr) => {
        as_atomic!($cell, $atomic, $body,
            1 => AtomicU8, 2 => AtomicU16, 4 => AtomicU32, _ => AtomicU64)
    };
    ($cell:ident, $atomic:ident, $body:expr, $($bytes:pat => $type:ty),*) => {
        match $cell.bytes {
            $($bytes => {
                // SAFETY: whoever made the cell promised that it is mapped and aligned.
                let $atomic = unsafe { <$type>::from_ptr($cell.host.cast()) };
                $body
            })*
        }
    };
}

#[allow(clippy::useless_conversion, reason = "one body serves every width")]
impl Cell {
    /// # Safety
    /// `host` is aligned to `bytes`, and mapped for as long as the cell is used.
    #[inline(always)]
    pub(crate) unsafe fn new(host: *mut u8, bytes: usize) -> Cell {
        Cell { host, bytes }
    }

    pub(crate) fn address(self) -> usize {
        self.host as usize
    }

    pub(crate) fn bytes(self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub(crate) fn load(self) -> u64 {
        as_atomic!(self, |atomic| atomic.load(Acquire).into())
    }

    #[inline(always)]
    pub(crate) fn store(self, value: u64) {
        as_atomic!(self, |atomic| atomic.store(value as _, Release))
    }

    /// Gives the old value.
    pub(crate) fn update(self, f: impl Fn(u64) -> u64) -> u64 {
        as_atomic!(self, |atomic| {
            let result = atomic.fetch_update(AcqRel, Acquire, |old| Some(f(old.into()) as _));
            result.unwrap_or_else(|old| old).into()
        })
    }
}
