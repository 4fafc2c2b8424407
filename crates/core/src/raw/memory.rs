//! `ncclMemAlloc` and `ncclMemFree`.

use crate::rank::open_gpu;
use crate::{Config, Error, Result, cuda};
use ferrule_base::Rank;
use ferrule_transport::SharedBuffer;
use ferrule_transport::process::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// Not reset at fork: a child may go on using, and may free, what its parent allocated.
static ALLOCATIONS: Mutex<BTreeMap<usize, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

/// Memory on `config`'s device that peers can read in place. Null for 0 bytes.
pub fn allocate(bytes: usize, config: &Config) -> Result<*mut u8> {
    if bytes == 0 {
        return Ok(std::ptr::null_mut());
    }
    let settings = config.settings()?;
    let (address, owner): (usize, Box<dyn Send>) =
        match open_gpu(config.device, Rank(0), &settings)? {
            Some(gpu) => {
                let allocation: cuda::Allocation = gpu.allocate(bytes, &settings)?;
                (allocation.address(), Box::new(allocation))
            }
            None => {
                let buffer = SharedBuffer::new(bytes)?;
                (buffer.as_ptr().expose_provenance(), Box::new(buffer))
            }
        };
    lock(&ALLOCATIONS).insert(address, owner);
    Ok(std::ptr::with_exposed_provenance_mut(address))
}

/// Frees what [`allocate`] gave.
///
/// # Safety
/// Nothing uses the memory any more.
pub unsafe fn free(pointer: *mut u8) -> Result<()> {
    let owner = lock(&ALLOCATIONS).remove(&pointer.addr());
    match owner {
        None if !pointer.is_null() => Err(Error::argument(format_args!(
            "ptr {pointer:p} did not come from ncclMemAlloc, or was freed already"
        ))),
        _ => Ok(()),
    }
}
