//! Version 1 of the ABI as it was released. Never edit this file.

// abi_stable's derive writes public items and undocumented unsafe blocks of its own.
#![allow(dead_code, non_camel_case_types, unreachable_pub, clippy::undocumented_unsafe_blocks)]

use abi_stable::library::RootModule;
use abi_stable::sabi_types::VersionStrings;
use abi_stable::std_types::{ROption, RResult, RSlice, RSliceMut, RStr, RString, RVec};
use abi_stable::{StableAbi, declare_root_module_statics};

#[repr(transparent)]
#[derive(Clone, Copy, StableAbi)]
pub struct Object(pub *mut ());

#[repr(C)]
#[derive(StableAbi)]
pub struct Error {
    pub kind: u32,
    pub message: RString,
}

#[repr(C)]
#[derive(StableAbi)]
pub struct Host {
    pub context: Object,
    pub log: unsafe extern "C" fn(Object, u32, RStr<'_>),
    pub setting: unsafe extern "C" fn(Object, RStr<'_>) -> ROption<RString>,
    pub release: unsafe extern "C" fn(Object),
}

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

#[repr(C)]
#[derive(StableAbi)]
pub struct Started {
    pub net: Object,
    pub devices: RVec<Properties>,
}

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
    #[sabi(last_prefix_field)]
    pub close: unsafe extern "C" fn(Object),
}

impl RootModule for ModuleRef {
    declare_root_module_statics! {ModuleRef}
    const BASE_NAME: &'static str = "ferrule_net";
    const NAME: &'static str = "ferrule_net";
    const VERSION_STRINGS: VersionStrings = VersionStrings::new("1.0.0");
}
