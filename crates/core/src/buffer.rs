//! Host memory that peers read in place.

use crate::{Element, Error, Result};
use ferrule_transport::SharedBuffer;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A slice in memory that other processes on the host can map, as `ncclMemAlloc` gives. Large
/// collectives on it skip a copy.
#[derive(Debug)]
pub struct Buffer<T> {
    memory: SharedBuffer,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` elements whose bits are zero.
    pub fn zeroed(len: usize) -> Result<Self> {
        let too_long = || Error::argument(format_args!("a buffer of {len} elements is too long"));
        let bytes = std::alloc::Layout::array::<T>(len).map_err(|_| too_long())?.size();
        Ok(Self { memory: SharedBuffer::new(bytes.max(1))?, len, element: PhantomData })
    }
}

impl<T: Element> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is aligned and ours, peers only read it, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().cast(), self.len) }
    }
}
