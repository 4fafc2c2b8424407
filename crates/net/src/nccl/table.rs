//! `ncclNet_vN_t`. Versions keep their entries' order and only append, so one struct serves all;
//! an entry whose signature changed is a union, with a field for each version that changed it.

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::mem::{MaybeUninit, offset_of};

use crate::ErrorKind;

/// `ncclResult_t`.
pub(super) type Code = c_int;
/// A context, comm, handle, request or buffer: `void *`.
pub(super) type Ptr = *mut c_void;
/// Where a call puts one of those: `void **`.
pub(super) type Out = *mut Ptr;

pub(super) type Logger =
    unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
pub(super) type Profiler = unsafe extern "C" fn(Out, c_int, Ptr, i64, Ptr) -> Code;

pub(super) const SUCCESS: Code = 0;

pub(super) const PTR_HOST: c_int = 1;
pub(super) const PTR_CUDA: c_int = 2;
pub(super) const PTR_DMABUF: c_int = 4;

pub(super) const LOG_WARN: c_int = 2;
pub(super) const LOG_INFO: c_int = 3;
pub(super) const LOG_ABORT: c_int = 4;
pub(super) const LOG_TRACE: c_int = 5;

/// The most buffers in one receive.
pub(super) const MAX_GROUP: usize = 8;
/// The most requests on one comm, from v7 on.
pub(super) const MAX_REQUESTS: usize = 32;
/// `test` reports sizes as `int`; like NCCL, we stop at a power of two.
pub(super) const MAX_MESSAGE: usize = 1 << 30;

/// `ncclNetCommConfig_vN_t`.
#[repr(C)]
pub(super) struct Config {
    pub(super) traffic_class: c_int,
}

/// An entry, which may be null.
macro_rules! entry {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn($($argument),*) -> Code> };
}
pub(super) use entry;

#[repr(C)]
pub(super) union Init {
    pub(super) v6: entry!(Option<Logger>),
    pub(super) v10: entry!(Option<Logger>, Option<Profiler>),
    pub(super) v11: entry!(Out, u64, *mut Config, Option<Logger>, Option<Profiler>),
}

#[repr(C)]
pub(super) union Listen {
    pub(super) v6: entry!(c_int, Ptr, Out),
    pub(super) v11: entry!(Ptr, c_int, Ptr, Out),
}

#[repr(C)]
pub(super) union Connect {
    pub(super) v6: entry!(c_int, Ptr, Out),
    pub(super) v7: entry!(c_int, Ptr, Out, Out),
    pub(super) v10: entry!(c_int, *mut Config, Ptr, Out, Out),
    pub(super) v11: entry!(Ptr, c_int, Ptr, Out, Out),
}

#[repr(C)]
pub(super) union Accept {
    pub(super) v6: entry!(Ptr, Out),
    pub(super) v7: entry!(Ptr, Out, Out),
}

#[repr(C)]
pub(super) union RegMr {
    pub(super) v6: entry!(Ptr, Ptr, c_int, c_int, Out),
    pub(super) v8: entry!(Ptr, Ptr, usize, c_int, Out),
}

#[repr(C)]
pub(super) union Isend {
    pub(super) v6: entry!(Ptr, Ptr, c_int, c_int, Ptr, Out),
    pub(super) v9: entry!(Ptr, Ptr, usize, c_int, Ptr, Out),
    pub(super) v10: entry!(Ptr, Ptr, usize, c_int, Ptr, Ptr, Out),
}

#[repr(C)]
pub(super) union Irecv {
    pub(super) v6: entry!(Ptr, c_int, *mut Ptr, *mut c_int, *mut c_int, *mut Ptr, Out),
    pub(super) v9: entry!(Ptr, c_int, *mut Ptr, *mut usize, *mut c_int, *mut Ptr, Out),
    pub(super) v10: entry!(Ptr, c_int, *mut Ptr, *mut usize, *mut c_int, *mut Ptr, *mut Ptr, Out),
}

/// A plugin's table, as long as the newest version's.
#[repr(C)]
pub struct Table {
    pub(super) name: *const c_char,
    pub(super) init: Init,
    pub(super) devices: entry!(*mut c_int),
    pub(super) get_properties: entry!(c_int, Ptr),
    pub(super) listen: Listen,
    pub(super) connect: Connect,
    pub(super) accept: Accept,
    pub(super) reg_mr: RegMr,
    pub(super) reg_mr_dmabuf: entry!(Ptr, Ptr, usize, c_int, u64, c_int, Out),
    pub(super) dereg_mr: entry!(Ptr, Ptr),
    pub(super) isend: Isend,
    pub(super) irecv: Irecv,
    pub(super) iflush: entry!(Ptr, c_int, *mut Ptr, *mut c_int, *mut Ptr, Out),
    pub(super) test: entry!(Ptr, *mut c_int, *mut c_int),
    pub(super) close_send: entry!(Ptr),
    pub(super) close_recv: entry!(Ptr),
    pub(super) close_listen: entry!(Ptr),
    // From v7.
    pub(super) get_device_mr: entry!(Ptr, Ptr, Out),
    pub(super) irecv_consumed: entry!(Ptr, c_int, Ptr),
    // From v9.
    pub(super) make_v_device: entry!(*mut c_int, Ptr),
    // From v11.
    pub(super) finalize: entry!(Ptr),
    pub(super) set_net_attr: entry!(Ptr, Ptr),
}

// SAFETY: it holds only functions and a constant string.
unsafe impl Send for Table {}
// SAFETY: likewise.
unsafe impl Sync for Table {}

impl Table {
    /// Copies a plugin's table; entries that its version lacks are null.
    ///
    /// # Safety
    /// `table` points to a table of that version.
    pub(super) unsafe fn read(table: *const Self, version: u32) -> Self {
        let size = match version {
            ..=6 => offset_of!(Self, get_device_mr),
            7..=8 => offset_of!(Self, make_v_device),
            9..=10 => offset_of!(Self, finalize),
            _ => size_of::<Self>(),
        };
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: both tables have `size` bytes, and every entry may be null.
        unsafe {
            copy.as_mut_ptr().cast::<u8>().copy_from(table.cast(), size);
            copy.assume_init()
        }
    }
}

/// The kind and the name of a result other than success.
pub(super) fn describe(code: Code) -> (ErrorKind, &'static str) {
    match code {
        1 => (ErrorKind::System, "ncclUnhandledCudaError"),
        2 => (ErrorKind::System, "ncclSystemError"),
        3 => (ErrorKind::Internal, "ncclInternalError"),
        4 => (ErrorKind::InvalidArgument, "ncclInvalidArgument"),
        5 => (ErrorKind::InvalidUsage, "ncclInvalidUsage"),
        6 => (ErrorKind::Closed, "ncclRemoteError"),
        8 => (ErrorKind::Closed, "ncclTimeout"),
        _ => (ErrorKind::Internal, "an unexpected result"),
    }
}

pub(super) fn code_for(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::System => 2,
        ErrorKind::Internal => 3,
        ErrorKind::InvalidArgument => 4,
        ErrorKind::InvalidUsage | ErrorKind::Truncated => 5,
        ErrorKind::Closed => 6,
    }
}
