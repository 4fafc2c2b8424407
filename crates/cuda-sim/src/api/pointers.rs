//! The pointers that C callers pass.
//!
//! Only an `unsafe` export can receive one, and its caller promises that it is null or valid.

use crate::error::{Code, Result, ensure};
use std::ffi::{CStr, c_char};

#[repr(transparent)]
pub(super) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(super) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub(super) fn set(&self, value: T) -> Result {
        ensure!(!self.is_null(), INVALID_VALUE, "a pointer for a result is null");
        self.set_if_wanted(value);
        Ok(())
    }

    pub(super) fn set_if_wanted(&self, value: T) {
        if !self.is_null() {
            // SAFETY: it is not null, so it is valid.
            unsafe { self.0.write_unaligned(value) };
        }
    }

    /// For a value that goes both ways.
    pub(super) fn given(&self) -> In<T> {
        In(self.0.cast_const())
    }

    /// For an array: the caller has said that it is long enough.
    pub(super) fn set_all(&self, values: impl IntoIterator<Item = T>) -> Result {
        let at = |index| if self.is_null() { self.0 } else { self.0.wrapping_add(index) };
        values.into_iter().enumerate().try_for_each(|(index, value)| Out(at(index)).set(value))
    }

    /// For a `void *` whose type another argument gives.
    pub(super) fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of a C string as fits.
    pub(super) fn set_text(&self, capacity: i32, text: &str) -> Result {
        ensure!(capacity > 0, INVALID_VALUE, "there is no room for text in {capacity} bytes");
        self.set_all(text.bytes().take(capacity as usize - 1).chain([0]))
    }
}

#[repr(transparent)]
pub(super) struct In<T>(*const T);

impl<T> In<T> {
    pub(super) const NULL: Self = In(std::ptr::null());

    /// # Safety
    /// A C caller gave this address, as a pointer that stays valid.
    pub(super) unsafe fn at_address(address: usize) -> Self {
        In(address as *const T)
    }

    pub(super) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub(super) fn get(&self) -> Result<T> {
        self.at(0)
    }

    /// For an array: the caller has said that it is long enough.
    pub(super) fn at(&self, index: usize) -> Result<T> {
        ensure!(!self.is_null(), INVALID_VALUE, "a pointer to an argument is null");
        // SAFETY: it is not null, so it is valid; all that is read this way is plain C data.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub(super) fn all(&self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.at(index)).collect()
    }

    /// For a `void *` whose type another argument gives.
    pub(super) fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }

    pub(super) fn address(&self) -> usize {
        self.0 as usize
    }
}

impl In<c_char> {
    pub(super) fn text(&self) -> Result<&str> {
        self.get()?;
        // SAFETY: it is not null, so it is a C string.
        let text = unsafe { CStr::from_ptr(self.0) }.to_str();
        text.map_err(|error| Code::INVALID_VALUE.because(error))
    }
}
