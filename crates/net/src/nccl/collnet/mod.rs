//! `ncclCollNet_vN_t`. As with the network's table, one struct serves all versions, and an entry
//! whose signature changed is a union.

pub(crate) mod export;
pub(crate) mod import;

use std::ffi::{c_char, c_int};
use std::mem::{MaybeUninit, offset_of};

use super::table::{Code, Listen, Logger, Out, Ptr, RegMr, entry};

#[repr(C)]
union Init {
    v6: entry!(Option<Logger>),
    v11: entry!(Out, u64, Option<Logger>),
}

#[repr(C)]
union AllReduce {
    v6: entry!(Ptr, Ptr, Ptr, c_int, c_int, c_int, Ptr, Ptr, Out),
    v9: entry!(Ptr, Ptr, Ptr, usize, c_int, c_int, Ptr, Ptr, Out),
}

/// A CollNet's table. From v8 it has two `GATHERS` in its middle, and before that none.
#[repr(C)]
pub struct Table<const GATHERS: usize = 2> {
    name: *const c_char,
    init: Init,
    devices: entry!(*mut c_int),
    get_properties: entry!(c_int, Ptr),
    listen: Listen,
    connect: entry!(*mut Ptr, c_int, c_int, Ptr, Out),
    reduce_support: entry!(c_int, c_int, *mut c_int),
    reg_mr: RegMr,
    reg_mr_dmabuf: entry!(Ptr, Ptr, usize, c_int, u64, c_int, Out),
    dereg_mr: entry!(Ptr, Ptr),
    iallreduce: AllReduce,
    /// `iallgather` and `ireducescatter`, which we neither call nor offer.
    gathers: [entry!(); GATHERS],
    iflush: entry!(Ptr, Ptr, c_int, Ptr, Out),
    test: entry!(Ptr, *mut c_int, *mut c_int),
    close_coll: entry!(Ptr),
    close_listen: entry!(Ptr),
    // From v9.
    make_v_device: entry!(*mut c_int, Ptr),
    // From v11.
    finalize: entry!(Ptr),
}

// SAFETY: it holds only functions and a constant string.
unsafe impl<const GATHERS: usize> Sync for Table<GATHERS> {}

impl Table {
    /// Copies a plugin's table; entries that its version lacks are null.
    ///
    /// # Safety
    /// `table` points to a table of that version.
    unsafe fn read(table: *const u8, version: u32) -> Self {
        let (head, tail) = (offset_of!(Self, gathers), offset_of!(Self, iflush));
        let end = match version {
            ..=8 => offset_of!(Self, make_v_device),
            9..=10 => offset_of!(Self, finalize),
            _ => size_of::<Self>(),
        };
        let mut copy = MaybeUninit::<Self>::zeroed();
        let bytes = copy.as_mut_ptr().cast::<u8>();
        // SAFETY: both parts lie within both tables, and every entry may be null.
        unsafe {
            bytes.copy_from(table, head);
            bytes.add(tail).copy_from(table.add(if version < 8 { head } else { tail }), end - tail);
            copy.assume_init()
        }
    }
}
