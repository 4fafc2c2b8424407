//! Memory regions.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::{self as sys, ibv_access_flags as flags};

use super::{Context, made, optional};

type Region = *mut sys::ibv_mr;
type RegisterAt = unsafe extern "C" fn(*mut sys::ibv_pd, *mut c_void, usize, u64, c_uint) -> Region;
type RegisterDmaBuf =
    unsafe extern "C" fn(*mut sys::ibv_pd, u64, usize, u64, c_int, c_int) -> Region;

/// What may be done to registered memory, beyond sending from it.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) write: bool,
    pub(crate) remote_read: bool,
    /// The adapter's writes may pass each other on PCIe. Completions still come after them.
    pub(crate) relaxed_ordering: bool,
}

impl Access {
    fn bits(self) -> c_uint {
        let when = |holds, wanted: flags| if holds { wanted.0 } else { 0 };
        when(self.write, flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_REMOTE_WRITE)
            | when(self.remote_read, flags::IBV_ACCESS_REMOTE_READ)
            | when(self.relaxed_ordering, flags::IBV_ACCESS_RELAXED_ORDERING)
    }
}

/// The only way to register with optional flags, which kernels that lack them pass over.
fn register_at() -> Option<RegisterAt> {
    // SAFETY: that is its signature.
    unsafe { optional(c"ibv_reg_mr_iova2") }
}

pub(crate) fn has_relaxed_ordering() -> bool {
    register_at().is_some()
}

/// Registered memory.
pub(crate) struct Pinned {
    raw: NonNull<sys::ibv_mr>,
    context: Arc<Context>,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for Pinned {}
// SAFETY: likewise.
unsafe impl Sync for Pinned {}

impl Context {
    /// Registers memory by its address. The kernel checks that it is mapped.
    pub(crate) fn pin(self: &Arc<Self>, range: Range<usize>, access: Access) -> io::Result<Pinned> {
        let (start, len) = (range.start as *mut c_void, range.len());
        // SAFETY: the domain is ours.
        self.adopt(unsafe {
            match register_at().filter(|_| access.relaxed_ordering) {
                Some(register) => register(self.domain, start, len, start as u64, access.bits()),
                None => sys::ibv_reg_mr(self.domain, start, len, access.bits() as c_int),
            }
        })
    }

    /// Registers the part of a dma-buf from `offset`, to be known by the addresses in `range`.
    pub(crate) fn pin_dmabuf(
        self: &Arc<Self>,
        (fd, offset): (RawFd, u64),
        range: Range<usize>,
        access: Access,
    ) -> io::Result<Pinned> {
        // SAFETY: that is its signature.
        let register = unsafe { optional::<RegisterDmaBuf>(c"ibv_reg_dmabuf_mr") };
        let register = register.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
        let (address, access) = (range.start as u64, access.bits() as c_int);
        // SAFETY: the domain is ours.
        self.adopt(unsafe { register(self.domain, offset, range.len(), address, fd, access) })
    }

    /// Whether library, kernel and driver all take dma-bufs: then they object to the descriptor,
    /// and not to the call.
    pub(crate) fn takes_dmabuf(self: &Arc<Self>) -> bool {
        let access = Access { write: false, remote_read: false, relaxed_ordering: false };
        let refusal = self.pin_dmabuf((-1, 0), 0..0, access).err().and_then(|e| e.raw_os_error());
        !matches!(
            refusal,
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS | libc::ENOTTY)
        )
    }

    fn adopt(self: &Arc<Self>, region: Region) -> io::Result<Pinned> {
        let raw = made(region)?;
        // SAFETY: it has just been made.
        let &sys::ibv_mr { lkey: local_key, rkey: remote_key, .. } = unsafe { raw.as_ref() };
        Ok(Pinned { raw, context: self.clone(), local_key, remote_key })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) };
        }
    }
}
