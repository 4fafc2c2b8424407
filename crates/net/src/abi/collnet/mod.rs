//! The CollNet traits as an `abi_stable` module. Version 1 is frozen, as the network's is.

// abi_stable's derive writes public items and undocumented unsafe blocks of its own.
#![allow(non_camel_case_types, unreachable_pub, clippy::undocumented_unsafe_blocks)]

#[warn(clippy::undocumented_unsafe_blocks)]
pub(crate) mod host;
#[warn(clippy::undocumented_unsafe_blocks)]
pub(crate) mod plugin;

use abi_stable::library::RootModule;
use abi_stable::sabi_types::VersionStrings;
use abi_stable::std_types::{ROption, RResult, RSlice, RStr};
use abi_stable::{StableAbi, declare_root_module_statics};

use super::v1::{Buffer, Error, Host, Memory, Object, Started};

/// Each function is the method of the same name; its first argument is `self`. A reduction is
/// NCCL's numbers for its type and its operator.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = CollModuleRef)))]
pub struct CollModule {
    pub name: RStr<'static>,
    pub init: unsafe extern "C" fn(Host) -> RResult<Started, Error>,
    pub supports: unsafe extern "C" fn(Object, i32, i32) -> bool,
    pub listen: unsafe extern "C" fn(Object, usize, &mut [u8; 128]) -> RResult<Object, Error>,
    /// The applicant becomes the group; either way it is still to be closed.
    pub join: unsafe extern "C" fn(Object, RSlice<'_, [u8; 128]>, usize) -> RResult<(), Error>,
    pub speed_mbps: unsafe extern "C" fn(Object) -> ROption<u32>,
    pub register: unsafe extern "C" fn(Object, Memory) -> RResult<u64, Error>,
    pub deregister: unsafe extern "C" fn(Object, u64) -> RResult<(), Error>,
    pub iallreduce:
        unsafe extern "C" fn(Object, Buffer, Buffer, i32, i32) -> RResult<ROption<u64>, Error>,
    pub test: unsafe extern "C" fn(Object, u64) -> RResult<ROption<usize>, Error>,
    /// Drops any object that the functions above gave out.
    #[sabi(last_prefix_field)]
    pub close: unsafe extern "C" fn(Object),
}

impl RootModule for CollModuleRef {
    declare_root_module_statics! {CollModuleRef}
    const BASE_NAME: &'static str = "ferrule_collnet";
    const NAME: &'static str = "ferrule_collnet";
    const VERSION_STRINGS: VersionStrings = VersionStrings::new("1.0.0");
}
