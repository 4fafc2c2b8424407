//! All that the FIFO uses to share memory. The model in `tests/model` compiles the FIFO's source
//! again, beside a module of this name that is built on loom.

pub(super) use std::sync::atomic::{AtomicU32, AtomicU64};
pub(super) use std::thread::yield_now;

use std::cell::UnsafeCell;

pub(super) const SLOTS: u64 = 32;
pub(super) const BODIES: u64 = crate::SLOTS;

/// Plain memory that the two ends take turns at. Each access says which kind it is.
#[repr(transparent)]
pub(super) struct Plain<T>(UnsafeCell<T>);

impl<T> Plain<T> {
    #[inline(always)]
    pub(super) fn to_read(&self) -> *const T {
        self.0.get()
    }

    #[inline(always)]
    pub(super) fn to_write(&self) -> *mut T {
        self.0.get()
    }
}
