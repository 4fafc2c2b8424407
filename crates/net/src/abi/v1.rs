//! Version 1 of the ABI. It is frozen: the loader compares every name, type and order here with
//! the plugin's. What the ABI gains goes into a new module under a new symbol.

// abi_stable's derive writes public items and undocumented unsafe blocks of its own.
#![allow(non_camel_case_types, unreachable_pub, clippy::undocumented_unsafe_blocks)]

use abi_stable::library::RootModule;
use abi_stable::sabi_types::VersionStrings;
use abi_stable::std_types::{ROption, RResult, RSlice, RSliceMut, RStr, RString, RVec};
use abi_stable::{StableAbi, declare_root_module_statics};

/// Something owned by one side, which the other only hands back.
#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Object(pub *mut ());

/// `kind` is a number, so that a kind added later is still valid here.
#[repr(C)]
#[derive(StableAbi)]
pub struct Error {
    pub kind: u32,
    pub message: RString,
}

/// The plugin owns this, and calls `release` when it has no more use for it.
#[repr(C)]
#[derive(StableAbi)]
pub struct Host {
    pub context: Object,
    pub log: unsafe extern "C" fn(Object, u32, RStr<'_>),
    pub setting: unsafe extern "C" fn(Object, RStr<'_>) -> ROption<RString>,
    pub release: unsafe extern "C" fn(Object),
}

/// Unknown `flags` are ignored, and an empty `pci_path` is none.
#[repr(C)]
#[derive(StableAbi)]
pub struct Properties {
    pub name: RString,
    pub pci_path: RVec<u8>,
    pub guid: u64,
    pub port: u32,
    pub speed_mbps: u32,
    pub latency_us: f32,
    pub flags: u32,
    pub max_requests: usize,
    pub max_group: usize,
    pub max_message: usize,
    pub max_connections: usize,
}

pub const GPU_MEMORY: u32 = 1;
pub const DMABUF: u32 = 2;
pub const REGISTRATION_PINS: u32 = 4;
pub const REGISTRATION_IS_GLOBAL: u32 = 8;
pub const FORCE_FLUSH: u32 = 16;

#[repr(C)]
#[derive(StableAbi)]
pub struct Started {
    pub net: Object,
    pub devices: RVec<Properties>,
}

/// `kind` is 0 for host memory, 1 for GPU memory and 2 for a dma-buf.
#[repr(C)]
#[derive(StableAbi)]
pub struct Memory {
    pub ptr: *mut u8,
    pub len: usize,
    pub kind: u32,
    pub fd: i32,
    pub offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, StableAbi)]
pub struct Buffer {
    pub ptr: *mut u8,
    pub len: usize,
    pub region: u64,
    pub tag: i32,
}

/// The most buffers in a grouped receive.
pub const MAX_GROUP: usize = 8;

/// Each function is the method of the same name; its first argument is `self`.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = ModuleRef)))]
pub struct Module {
    pub name: RStr<'static>,
    pub init: unsafe extern "C" fn(Host) -> RResult<Started, Error>,
    pub listen: unsafe extern "C" fn(Object, usize, &mut [u8; 128]) -> RResult<Object, Error>,
    pub connect: unsafe extern "C" fn(Object, usize, &[u8; 128]) -> RResult<Object, Error>,
    pub accept: unsafe extern "C" fn(Object) -> RResult<ROption<Object>, Error>,
    pub poll: unsafe extern "C" fn(Object) -> RResult<ROption<Object>, Error>,
    pub register: unsafe extern "C" fn(Object, Memory) -> RResult<u64, Error>,
    pub deregister: unsafe extern "C" fn(Object, u64) -> RResult<(), Error>,
    pub isend: unsafe extern "C" fn(Object, &Buffer) -> RResult<ROption<u64>, Error>,
    pub irecv: unsafe extern "C" fn(Object, RSlice<'_, Buffer>) -> RResult<ROption<u64>, Error>,
    pub iflush: unsafe extern "C" fn(Object, &Buffer) -> RResult<ROption<u64>, Error>,
    pub test: unsafe extern "C" fn(Object, u64, RSliceMut<'_, usize>) -> RResult<bool, Error>,
    /// Drops any object that the functions above gave out.
    #[sabi(last_prefix_field)]
    pub close: unsafe extern "C" fn(Object),
}

impl RootModule for ModuleRef {
    declare_root_module_statics! {ModuleRef}
    const BASE_NAME: &'static str = "ferrule_net";
    const NAME: &'static str = "ferrule_net";
    const VERSION_STRINGS: VersionStrings = VersionStrings::new("1.0.0");
}
