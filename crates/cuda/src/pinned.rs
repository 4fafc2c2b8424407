//! Host memory that kernels can reach.

use crate::{Context, Result, sys};
use std::ptr::{self, NonNull};

/// Page-locked host memory, mapped into the device.
pub struct Pinned {
    context: Context,
    pointer: NonNull<u8>,
    address: u64,
    bytes: usize,
    /// Whether the driver allocated it, rather than only locked it.
    allocated: bool,
}

// SAFETY: only raw pointers to the memory are handed out.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Allocates `bytes` of zeros, aligned to a page.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let (mut pointer, bytes) = (ptr::null_mut(), bytes.max(1));
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is to a local.
        context.relaxed(|api| unsafe { api.cuMemHostAlloc(&mut pointer, bytes, flags) })?;
        // SAFETY: the driver has just given us these bytes.
        let pointer = unsafe {
            pointer.cast::<u8>().write_bytes(0, bytes);
            NonNull::new_unchecked(pointer.cast())
        };
        Self { context: *context, pointer, address: 0, bytes, allocated: true }.locate()
    }

    /// Locks memory that is already mapped.
    ///
    /// # Safety
    /// The range must stay mapped until the result is dropped.
    pub unsafe fn register(context: &Context, pointer: NonNull<u8>, bytes: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let start = pointer.as_ptr().cast();
        // SAFETY: our caller vouches for the range.
        context.relaxed(|api| unsafe { api.cuMemHostRegister_v2(start, bytes, flags) })?;
        Self { context: *context, pointer, address: 0, bytes, allocated: false }.locate()
    }

    fn locate(mut self) -> Result<Self> {
        let (address, start) = (&mut self.address, self.pointer.as_ptr().cast());
        let context = self.context;
        // SAFETY: the memory is locked and mapped.
        context.relaxed(|api| unsafe { api.cuMemHostGetDevicePointer_v2(address, start, 0) })?;
        Ok(self)
    }

    /// Where the host finds it.
    pub fn pointer(&self) -> NonNull<u8> {
        self.pointer
    }

    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = self.pointer.as_ptr().cast();
        // SAFETY: undoes the call that made it.
        self.context.release(|api| unsafe {
            if self.allocated { api.cuMemFreeHost(start) } else { api.cuMemHostUnregister(start) }
        });
    }
}
