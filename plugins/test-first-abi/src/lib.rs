//! A plugin as a vendor would have built it against version 1 of the ABI. It has its own copy of
//! the layouts and does not use `ferrule-net`, so a host that stops loading it has broken the ABI.
//!
//! It carries nothing. Each function answers with values that show what it was given.

mod v1;

use abi_stable::library::{CheckTypeLayout, LibHeader, RootModuleResult};
use abi_stable::prefix_type::PrefixTypeTrait;
use abi_stable::std_types::{RErr, ROk, ROption, RResult, RSlice, RSliceMut, RSome};

use v1::{Buffer, Error, Host, Memory, Module, ModuleRef, Object, Properties, Started};

#[unsafe(export_name = "ferruleNetPlugin_v1")]
// SAFETY: `construct` returns a `ModuleRef`.
static HEADER: LibHeader =
    unsafe { LibHeader::from_constructor::<ModuleRef>(construct, CheckTypeLayout::Yes) };

const NOTHING: Object = Object(std::ptr::null_mut());

extern "C" fn construct() -> RootModuleResult {
    abi_stable::library::__call_root_module_loader(|| {
        let module = Module {
            name: "First".into(),
            init,
            listen,
            connect,
            accept: finish,
            poll: finish,
            register,
            deregister,
            isend: post,
            irecv,
            iflush: post,
            test,
            close,
        };
        module.leak_into_prefix()
    })
}

unsafe extern "C" fn init(host: Host) -> RResult<Started, Error> {
    // SAFETY: the context is used up to its release.
    let name = unsafe {
        (host.log)(host.context, 1, "started".into());
        let name = (host.setting)(host.context, "FIRST_NAME".into());
        (host.release)(host.context);
        name
    };
    let device = |flags| Properties {
        name: name.clone().unwrap_or_default(),
        pci_path: b"/sys".to_vec().into(),
        guid: 1,
        port: 2,
        speed_mbps: 3,
        latency_us: 4.0,
        flags,
        max_requests: 5,
        max_group: 6,
        max_message: 7,
        max_connections: 8,
    };
    ROk(Started { net: NOTHING, devices: [1, 2, 4, 8, 16].map(device).into_iter().collect() })
}

extern "C" fn listen(_: Object, device: usize, handle: &mut [u8; 128]) -> RResult<Object, Error> {
    handle.fill(device as u8);
    ROk(NOTHING)
}

extern "C" fn connect(_: Object, _: usize, _: &[u8; 128]) -> RResult<Object, Error> {
    ROk(NOTHING)
}

extern "C" fn finish(_: Object) -> RResult<ROption<Object>, Error> {
    ROk(RSome(NOTHING))
}

extern "C" fn register(_: Object, memory: Memory) -> RResult<u64, Error> {
    ROk(memory.kind.into())
}

/// Fails with the region's number as the kind.
extern "C" fn deregister(_: Object, region: u64) -> RResult<(), Error> {
    RErr(Error { kind: region as u32, message: "as asked".into() })
}

extern "C" fn post(_: Object, buffer: &Buffer) -> RResult<ROption<u64>, Error> {
    ROk(RSome(buffer.len as u64))
}

extern "C" fn irecv(_: Object, buffers: RSlice<'_, Buffer>) -> RResult<ROption<u64>, Error> {
    ROk(RSome(buffers.iter().map(|buffer| buffer.len as u64).sum()))
}

extern "C" fn test(
    _: Object,
    request: u64,
    mut sizes: RSliceMut<'_, usize>,
) -> RResult<bool, Error> {
    sizes.fill(request as usize);
    ROk(true)
}

extern "C" fn close(_: Object) {}
