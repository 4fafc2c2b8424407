//! What lies behind someone else's device pointer.

use crate::memory::{export_allocated, export_mapped};
use crate::{Context, Export, Result, sys};

/// One allocation from `cuMemAlloc`, or one mapping from `cuMemMap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its first address.
    pub start: u64,
    /// Its length.
    pub bytes: usize,
    /// Whether it is from `cuMemAlloc`.
    pub is_legacy: bool,
    id: u64,
}

impl Context {
    /// The extent around `address`, unless that is on another device. An error if the driver does
    /// not know the address.
    pub fn extent(&self, address: u64) -> Result<Option<Extent>> {
        let attribute = |name| self.pointer_attribute(name, address);
        if attribute(sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)? != self.device().ordinal().into() {
            return Ok(None);
        }
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.relaxed(|api| unsafe {
            api.cuMemGetAddressRange_v2(&mut start, &mut bytes, address)
        })?;
        let is_legacy = attribute(sys::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)? != 0;
        let id = attribute(sys::CU_POINTER_ATTRIBUTE_BUFFER_ID)?;
        Ok(Some(Extent { start, bytes, is_legacy, id }))
    }

    /// An attribute of up to 8 bytes, on a little-endian machine.
    fn pointer_attribute(&self, name: i32, address: u64) -> Result<u64> {
        let mut value = 0;
        // SAFETY: the pointer is to a local that is long enough.
        self.call(|api| unsafe { api.cuPointerGetAttribute(&mut value, name, address) })?;
        Ok(value)
    }
}

impl Extent {
    /// The address just past it.
    pub fn end(&self) -> u64 {
        self.start + self.bytes as u64
    }

    /// Whether its addresses still lead to the same memory, rather than to none or to other.
    pub fn is_current(&self, context: &Context) -> bool {
        let id = context.pointer_attribute(sys::CU_POINTER_ATTRIBUTE_BUFFER_ID, self.start);
        id.is_ok_and(|id| id == self.id)
    }

    /// What another process maps it by. An error if its allocator did not provide for that.
    pub fn export(&self, context: &Context) -> Result<Export> {
        context.relaxed(|api| {
            if self.is_legacy {
                return export_allocated(api, self.start);
            }
            let mut memory = 0;
            // SAFETY: the pointer is to a local.
            unsafe { api.cuMemRetainAllocationHandle(&mut memory, self.start) }?;
            let export = export_mapped(api, memory);
            // SAFETY: it was retained above.
            unsafe { api.cuMemRelease(memory) }.and(export)
        })
    }
}
