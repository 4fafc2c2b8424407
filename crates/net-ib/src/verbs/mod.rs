//! libibverbs, with ownership. Nothing else touches `rdma_sys`, and only classic verbs are used.
//!
//! Each object keeps its adapter open. A forked child shares the adapter's descriptor, so there an
//! inherited object is forgotten rather than destroyed: that would destroy the parent's.

mod memory;
mod queues;

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::{self, MaybeUninit};
use std::ptr::NonNull;

use rdma_sys as sys;

pub(crate) use memory::{Access, Pinned, has_relaxed_ordering};
pub(crate) use queues::{Completion, CompletionQueue, Depths, Local, Path, QueuePair, Work};

/// An open adapter and its protection domain.
pub(crate) struct Context {
    raw: NonNull<sys::ibv_context>,
    domain: *mut sys::ibv_pd,
    process: u32,
}

// SAFETY: verbs are thread-safe.
unsafe impl Send for Context {}
// SAFETY: likewise.
unsafe impl Sync for Context {}

/// What may change about a port while it is open.
#[derive(Clone, Copy)]
pub(crate) struct PortState {
    pub(crate) is_active: bool,
    pub(crate) lid: u16,
    pub(crate) mtu_bytes: u32,
    pub(crate) max_message: usize,
    pub(crate) partition_keys: u16,
    pub(crate) needs_global_route: bool,
}

impl Context {
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        prepare_for_forks();
        let mut count = 0;
        // SAFETY: `count` is a place for the list's length.
        let list = made(unsafe { sys::ibv_get_device_list(&mut count) })?.as_ptr();
        // SAFETY: the list holds `count` devices, each with a name. One that is open outlives it.
        let opened = unsafe {
            let mut devices = (0..count as usize).map(|i| *list.add(i));
            let name_of = |device| CStr::from_ptr(sys::ibv_get_device_name(device)).to_bytes();
            let device = devices.find(|&device| name_of(device) == name.as_bytes());
            let opened = device.map(|device| made(sys::ibv_open_device(device)));
            sys::ibv_free_device_list(list);
            opened
        };
        let unknown = "libibverbs does not list it: is its driver installed (ibverbs-providers), \
                       and in a container, is /dev/infiniband passed in?";
        let raw = opened.unwrap_or_else(|| Err(io::Error::other(unknown)))?;
        let mut this = Self { raw, domain: std::ptr::null_mut(), process: std::process::id() };
        // SAFETY: the context is open, and so is its descriptor.
        unsafe {
            this.domain = made(sys::ibv_alloc_pd(raw.as_ptr()))?.as_ptr();
            if libc::fcntl(raw.as_ref().async_fd, libc::F_SETFL, libc::O_NONBLOCK) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(this)
    }

    /// Whether this was opened before a fork that made this process.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(crate) fn port(&self, number: u8) -> io::Result<PortState> {
        /// `IBV_QPF_GRH_REQUIRED`.
        const GRH_REQUIRED: u8 = 1;
        // SAFETY: all zeros is a valid set of attributes, and the call fills a prefix of it.
        let port = unsafe {
            let mut port: sys::ibv_port_attr = mem::zeroed();
            done(sys::ibv_query_port(self.raw.as_ptr(), number, (&raw mut port).cast()))?;
            port
        };
        Ok(PortState {
            is_active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            lid: port.lid,
            mtu_bytes: 128 << port.active_mtu.clamp(1, sys::ibv_mtu::IBV_MTU_4096),
            max_message: port.max_msg_sz as usize,
            partition_keys: port.pkey_tbl_len,
            needs_global_route: port.flags & GRH_REQUIRED != 0,
        })
    }

    /// The next event's `ibv_event_type`, and its port if it is about one. This does not wait.
    pub(crate) fn next_event(&self) -> Option<(u32, u8)> {
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: `event` is a place for one. Its type is read as the integer that it is, since a
        // newer kernel may give a value that the enum lacks.
        unsafe {
            (sys::ibv_get_async_event(self.raw.as_ptr(), event) == 0).then(|| {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                let port = (*event).element.port_num as u8;
                sys::ibv_ack_async_event(event);
                (kind, port)
            })
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: all that was made from them has gone, since it held this.
            unsafe {
                if !self.domain.is_null() {
                    sys::ibv_dealloc_pd(self.domain);
                }
                sys::ibv_close_device(self.raw.as_ptr());
            }
        }
    }
}

/// On older kernels a fork would leave the adapter writing to the child's copy of a pinned page,
/// unless such pages are kept out of the child.
fn prepare_for_forks() {
    const IBV_FORK_UNNEEDED: c_int = 2;
    // SAFETY: that is its signature, and neither call has conditions. `ibv_fork_init` fails if
    // another library has registered memory already, and then nothing can be done.
    unsafe {
        let status = optional::<unsafe extern "C" fn() -> c_int>(c"ibv_is_fork_initialized");
        if status.is_none_or(|status| status() != IBV_FORK_UNNEEDED) {
            sys::ibv_fork_init();
        }
    }
}

/// A function that older versions of libibverbs lack. Linking to it would keep us from loading there.
///
/// # Safety
/// `F` is a pointer to that function.
unsafe fn optional<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string. The default scope holds this library's own dependencies.
    let address = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })?;
    // SAFETY: the caller's promise.
    Some(unsafe { mem::transmute_copy::<NonNull<c_void>, F>(&address) })
}

/// The result of a verb that makes an object or sets `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The result of a verb that returns an error number. Some drivers return -1 and set `errno`.
fn done(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
