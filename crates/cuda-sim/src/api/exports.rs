//! Every symbol of the driver, with the CUDA version that gave it this signature.

use super::graph::HostNode;
use super::ipc::IpcHandle;
use super::module::ConfigurationWithAttributes;
use super::pointers::{In, Out};
use super::stream::HostFunction;
use super::vmm::{Grant, Properties};
use super::{context, copy, device, graph, ipc, memory, module, stream, vmm};
use crate::driver::{Call, Handle};
use crate::error::{Result, bail};
use crate::settings::Settings;
use std::ffi::c_char;

struct Export {
    symbol: &'static str,
    since: i32,
    /// The usual function, then any whose null stream is the thread's own.
    addresses: &'static [*const ()],
}

pub(super) fn result_code(symbol: &str, result: Result) -> u32 {
    let Err(error) = result else { return 0 };
    let error = error.within(symbol);
    error.print();
    error.code.0
}

macro_rules! export {
    ($symbol:ident, $name:ident, $per_thread:literal, $body:path,
     ($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> u32 {
            let call = Call::enter(stringify!($name), $per_thread);
            let result = call.and_then(|mut call| $body(&mut call, $($argument),*));
            result_code(stringify!($name), result)
        }
    };
}

macro_rules! exports {
    (
        before_init {
            $($early_since:literal $early:ident =>
                $early_body:path[$($argument:ident: $type:ty),*];)*
        }
        $($since:literal $symbol:ident $(/ $per_thread:ident)? => $body:path[$($arguments:tt)*];)*
    ) => {
        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $early($($argument: $type),*) -> u32 {
            result_code(stringify!($early), $early_body($($argument),*))
        })*
        $(exports!(@both $symbol $($per_thread)?, $body, ($($arguments)*));)*
        const EXPORTS: &[Export] = &[
            $(Export {
                symbol: stringify!($early),
                since: $early_since,
                addresses: &[$early as _],
            },)*
            $(Export {
                symbol: stringify!($symbol),
                since: $since,
                addresses: &[$symbol as _, $($per_thread as _)?],
            },)*
        ];
    };
    (@both $symbol:ident $($per_thread:ident)?, $body:path, $arguments:tt) => {
        export!($symbol, $symbol, false, $body, $arguments);
        $(export!($per_thread, $symbol, true, $body, $arguments);)?
    };
}

exports! {
    before_init {
        2000 cuInit => device::init[flags: u32];
        2020 cuDriverGetVersion => device::driver_version[version: Out<i32>];
        6000 cuGetErrorName => device::error_name[code: u32, name: Out<*const c_char>];
        6000 cuGetErrorString => device::error_text[code: u32, text: Out<*const c_char>];
        11030 cuGetProcAddress =>
            look_up_plainly[name: In<c_char>, address: Out<*const ()>, version: i32, flags: u64];
        12000 cuGetProcAddress_v2 =>
            look_up[name: In<c_char>, address: Out<*const ()>, version: i32, flags: u64,
                status: Out<u32>];
        0 ferruleSimCounter => device::counter[name: In<c_char>, value: Out<u64>];
    }

    2000 cuDeviceGetCount => device::count[count: Out<i32>];
    2000 cuDeviceGet => device::get[out: Out<i32>, ordinal: i32];
    2000 cuDeviceGetName => device::name[name: Out<u8>, capacity: i32, ordinal: i32];
    9020 cuDeviceGetUuid => device::uuid[uuid: Out<[u8; 16]>, ordinal: i32];
    11040 cuDeviceGetUuid_v2 => device::uuid[uuid: Out<[u8; 16]>, ordinal: i32];
    4010 cuDeviceGetPCIBusId => device::bus_id[text: Out<u8>, capacity: i32, ordinal: i32];
    4010 cuDeviceGetByPCIBusId => device::by_bus_id[out: Out<i32>, text: In<c_char>];
    3020 cuDeviceTotalMem_v2 => device::total_memory[bytes: Out<usize>, ordinal: i32];
    2000 cuDeviceGetAttribute => device::attribute[value: Out<i32>, attribute: u32, ordinal: i32];
    4000 cuDeviceCanAccessPeer => device::can_access_peer[can: Out<i32>, from: i32, to: i32];
    8000 cuDeviceGetP2PAttribute =>
        device::p2p_attribute[value: Out<i32>, attribute: u32, from: i32, to: i32];

    7000 cuDevicePrimaryCtxRetain => context::retain_primary[out: Out<Handle>, ordinal: i32];
    11000 cuDevicePrimaryCtxRelease_v2 => context::release_primary[ordinal: i32];
    11000 cuDevicePrimaryCtxReset_v2 => context::reset_primary[ordinal: i32];
    7000 cuDevicePrimaryCtxGetState =>
        context::primary_state[ordinal: i32, flags: Out<u32>, active: Out<i32>];
    3020 cuCtxCreate_v2 => context::create[out: Out<Handle>, flags: u32, ordinal: i32];
    4000 cuCtxDestroy_v2 => context::destroy[handle: Handle];
    4000 cuCtxGetCurrent => context::get_current[out: Out<Handle>];
    4000 cuCtxSetCurrent => context::set_current[handle: Handle];
    4000 cuCtxPushCurrent_v2 => context::push[handle: Handle];
    4000 cuCtxPopCurrent_v2 => context::pop[out: Out<Handle>];
    2000 cuCtxGetDevice => context::device[out: Out<i32>];
    2000 cuCtxSynchronize => context::synchronise[];
    5050 cuCtxGetStreamPriorityRange =>
        context::priority_range[least: Out<i32>, greatest: Out<i32>];
    4000 cuCtxEnablePeerAccess => context::enable_peer_access[peer: Handle, flags: u32];
    4000 cuCtxDisablePeerAccess => context::disable_peer_access[peer: Handle];

    2000 cuModuleLoadData => module::load[out: Out<Handle>, image: In<c_char>];
    2010 cuModuleLoadDataEx =>
        module::load_with_options[out: Out<Handle>, image: In<c_char>, count: u32, names: usize,
            values: usize];
    2000 cuModuleUnload => module::unload[handle: Handle];
    2000 cuModuleGetFunction =>
        module::function[out: Out<Handle>, handle: Handle, name: In<c_char>];
    3020 cuModuleGetGlobal_v2 =>
        module::variable[address: Out<u64>, bytes: Out<usize>, handle: Handle, name: In<c_char>];
    12040 cuFuncLoad => module::load_function[function: Handle];
    2020 cuFuncGetAttribute => module::attribute[value: Out<i32>, attribute: u32, function: Handle];
    9000 cuFuncSetAttribute => module::set_attribute[function: Handle, attribute: u32, value: i32];
    6050 cuOccupancyMaxActiveBlocksPerMultiprocessor =>
        module::occupancy[blocks: Out<i32>, function: Handle, threads: i32, shared_bytes: usize];
    4000 cuLaunchKernel / cuLaunchKernel_ptsz =>
        module::launch[function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32,
            block_y: u32, block_z: u32, shared_bytes: u32, on: Handle, arguments: In<In<u8>>,
            extra: In<In<u8>>];
    11060 cuLaunchKernelEx / cuLaunchKernelEx_ptsz =>
        module::launch_with_attributes[how: In<ConfigurationWithAttributes>, function: Handle,
            arguments: In<In<u8>>, extra: In<In<u8>>];

    3020 cuMemAlloc_v2 => memory::allocate[address: Out<u64>, bytes: usize];
    3020 cuMemFree_v2 => memory::free[address: u64];
    3020 cuMemGetInfo_v2 => memory::info[free: Out<usize>, total: Out<usize>];
    2020 cuMemHostAlloc => memory::allocate_host[address: Out<u64>, bytes: usize, flags: u32];
    3020 cuMemAllocHost_v2 => memory::allocate_host_plainly[address: Out<u64>, bytes: usize];
    2000 cuMemFreeHost => memory::free_host[address: u64];
    6050 cuMemHostRegister_v2 => memory::register[address: u64, bytes: u64, flags: u32];
    4000 cuMemHostUnregister => memory::unregister[address: u64];
    3020 cuMemHostGetDevicePointer_v2 =>
        memory::device_pointer[address: Out<u64>, host: u64, flags: u32];
    3020 cuMemGetAddressRange_v2 =>
        memory::address_range[start: Out<u64>, bytes: Out<u64>, address: u64];
    11070 cuMemGetHandleForAddressRange =>
        memory::dma_buf[descriptor: Out<i32>, start: u64, bytes: u64, kind: u32, flags: u64];
    4000 cuPointerGetAttribute => memory::attribute[value: Out<u8>, attribute: u32, address: u64];
    7000 cuPointerGetAttributes =>
        memory::attributes[count: u32, names: In<u32>, values: In<Out<u8>>, address: u64];

    4000 cuMemcpy / cuMemcpy_ptds => copy::any[to: u64, from: u64, bytes: usize];
    3020 cuMemcpyHtoD_v2 / cuMemcpyHtoD_v2_ptds => copy::upload[to: u64, from: u64, bytes: usize];
    3020 cuMemcpyDtoH_v2 / cuMemcpyDtoH_v2_ptds => copy::download[to: u64, from: u64, bytes: usize];
    3020 cuMemcpyDtoD_v2 / cuMemcpyDtoD_v2_ptds => copy::across[to: u64, from: u64, bytes: usize];
    4000 cuMemcpyAsync / cuMemcpyAsync_ptsz =>
        copy::any_async[to: u64, from: u64, bytes: usize, on: Handle];
    3020 cuMemcpyHtoDAsync_v2 / cuMemcpyHtoDAsync_v2_ptsz =>
        copy::upload_async[to: u64, from: u64, bytes: usize, on: Handle];
    3020 cuMemcpyDtoHAsync_v2 / cuMemcpyDtoHAsync_v2_ptsz =>
        copy::download_async[to: u64, from: u64, bytes: usize, on: Handle];
    3020 cuMemcpyDtoDAsync_v2 / cuMemcpyDtoDAsync_v2_ptsz =>
        copy::across_async[to: u64, from: u64, bytes: usize, on: Handle];
    3020 cuMemsetD8_v2 / cuMemsetD8_v2_ptds => copy::fill[to: u64, value: u8, count: usize];
    3020 cuMemsetD16_v2 / cuMemsetD16_v2_ptds => copy::fill[to: u64, value: u16, count: usize];
    3020 cuMemsetD32_v2 / cuMemsetD32_v2_ptds => copy::fill[to: u64, value: u32, count: usize];
    3020 cuMemsetD8Async / cuMemsetD8Async_ptsz =>
        copy::fill_async[to: u64, value: u8, count: usize, on: Handle];
    3020 cuMemsetD16Async / cuMemsetD16Async_ptsz =>
        copy::fill_async[to: u64, value: u16, count: usize, on: Handle];
    3020 cuMemsetD32Async / cuMemsetD32Async_ptsz =>
        copy::fill_async[to: u64, value: u32, count: usize, on: Handle];

    4010 cuIpcGetMemHandle => ipc::export[handle: Out<IpcHandle>, address: u64];
    11000 cuIpcOpenMemHandle_v2 => ipc::open[address: Out<u64>, handle: IpcHandle, flags: u32];
    4010 cuIpcCloseMemHandle => ipc::close[address: u64];

    10020 cuMemGetAllocationGranularity =>
        vmm::granularity[bytes: Out<u64>, of: In<Properties>, option: u32];
    10020 cuMemCreate =>
        vmm::create[out: Out<Handle>, bytes: u64, properties: In<Properties>, flags: u64];
    10020 cuMemRelease => vmm::release[handle: Handle];
    11000 cuMemRetainAllocationHandle => vmm::retain[out: Out<Handle>, address: u64];
    10020 cuMemExportToShareableHandle =>
        vmm::export[descriptor: Out<i32>, handle: Handle, kind: u32, flags: u64];
    10020 cuMemImportFromShareableHandle =>
        vmm::import[out: Out<Handle>, descriptor: usize, kind: u32];
    10020 cuMemAddressReserve =>
        vmm::reserve[address: Out<u64>, bytes: u64, align: u64, hint: u64, flags: u64];
    10020 cuMemAddressFree => vmm::free_addresses[address: u64, bytes: u64];
    10020 cuMemMap => vmm::map[address: u64, bytes: u64, offset: u64, handle: Handle, flags: u64];
    10020 cuMemUnmap => vmm::unmap[address: u64, bytes: u64];
    10020 cuMemSetAccess =>
        vmm::set_access[address: u64, bytes: u64, grants: In<Grant>, count: usize];

    2000 cuStreamCreate => stream::create[out: Out<Handle>, flags: u32];
    5050 cuStreamCreateWithPriority =>
        stream::create_with_priority[out: Out<Handle>, flags: u32, priority: i32];
    4000 cuStreamDestroy_v2 => stream::destroy[handle: Handle];
    9020 cuStreamGetCtx / cuStreamGetCtx_ptsz => stream::context[handle: Handle, out: Out<Handle>];
    5050 cuStreamGetFlags / cuStreamGetFlags_ptsz => stream::flags[handle: Handle, out: Out<u32>];
    5050 cuStreamGetPriority / cuStreamGetPriority_ptsz =>
        stream::priority[handle: Handle, out: Out<i32>];
    12000 cuStreamGetId / cuStreamGetId_ptsz => stream::id[handle: Handle, out: Out<u64>];
    2000 cuStreamSynchronize / cuStreamSynchronize_ptsz => stream::synchronise[handle: Handle];
    2000 cuStreamQuery / cuStreamQuery_ptsz => stream::query[handle: Handle];
    3020 cuStreamWaitEvent / cuStreamWaitEvent_ptsz =>
        stream::wait_for_event[handle: Handle, event: Handle, flags: u32];
    10000 cuLaunchHostFunc / cuLaunchHostFunc_ptsz =>
        stream::launch_host_function[on: Handle, function: HostFunction, argument: usize];
    2000 cuEventCreate => stream::create_event[out: Out<Handle>, flags: u32];
    4000 cuEventDestroy_v2 => stream::destroy_event[event: Handle];
    2000 cuEventRecord / cuEventRecord_ptsz => stream::record[event: Handle, on: Handle];
    11010 cuEventRecordWithFlags / cuEventRecordWithFlags_ptsz =>
        stream::record_with_flags[event: Handle, on: Handle, flags: u32];
    2000 cuEventSynchronize => stream::synchronise_event[event: Handle];
    2000 cuEventQuery => stream::query_event[event: Handle];
    2000 cuEventElapsedTime =>
        stream::elapsed_time[milliseconds: Out<f32>, start: Handle, end: Handle];
    12080 cuEventElapsedTime_v2 =>
        stream::elapsed_time[milliseconds: Out<f32>, start: Handle, end: Handle];

    10010 cuThreadExchangeStreamCaptureMode => graph::exchange_mode[mode: Out<u32>];
    10010 cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz =>
        graph::begin_capture[on: Handle, mode: u32];
    10000 cuStreamEndCapture / cuStreamEndCapture_ptsz =>
        graph::end_capture[on: Handle, out: Out<Handle>];
    10000 cuStreamIsCapturing / cuStreamIsCapturing_ptsz =>
        graph::is_capturing[on: Handle, status: Out<u32>];
    10010 cuStreamGetCaptureInfo / cuStreamGetCaptureInfo_ptsz =>
        graph::capture_id[on: Handle, status: Out<u32>, id: Out<u64>];
    11030 cuStreamGetCaptureInfo_v2 / cuStreamGetCaptureInfo_v2_ptsz =>
        graph::capture_info[on: Handle, status: Out<u32>, id: Out<u64>, out: Out<Handle>,
            nodes: Out<*const Handle>, count: Out<usize>];
    11030 cuStreamUpdateCaptureDependencies / cuStreamUpdateCaptureDependencies_ptsz =>
        graph::update_dependencies[on: Handle, nodes: In<Handle>, count: usize, flags: u32];
    10000 cuGraphCreate => graph::create[out: Out<Handle>, flags: u32];
    10000 cuGraphDestroy => graph::destroy[handle: Handle];
    10000 cuGraphAddHostNode =>
        graph::add_host_node[out: Out<Handle>, handle: Handle, after: In<Handle>, count: usize,
            host: In<HostNode>];
    10000 cuGraphGetNodes => graph::nodes[handle: Handle, nodes: Out<Handle>, count: Out<usize>];
    11040 cuGraphInstantiateWithFlags =>
        graph::instantiate[out: Out<Handle>, handle: Handle, flags: u64];
    11010 cuGraphUpload / cuGraphUpload_ptsz => graph::upload[executable: Handle, on: Handle];
    10000 cuGraphLaunch / cuGraphLaunch_ptsz => graph::launch[executable: Handle, on: Handle];
    10000 cuGraphExecDestroy => graph::destroy_executable[executable: Handle];
    11030 cuUserObjectCreate =>
        graph::create_object[out: Out<Handle>, argument: usize, destructor: HostFunction,
            count: u32, flags: u32];
    11030 cuUserObjectRetain => graph::retain_object[object: Handle, count: u32];
    11030 cuUserObjectRelease => graph::release_object[object: Handle, count: u32];
    11030 cuGraphRetainUserObject =>
        graph::give_object[handle: Handle, object: Handle, count: u32, flags: u32];
    11030 cuGraphReleaseUserObject =>
        graph::take_object[handle: Handle, object: Handle, count: u32];
}

/// Versions at which a call took a signature that is not simulated.
const SUPERSEDED: [(&str, i32); 6] = [
    ("cuCtxGetDevice", 13000),
    ("cuCtxSynchronize", 13000),
    ("cuCtxCreate", 11040),
    ("cuStreamGetCaptureInfo", 12030),
    ("cuStreamUpdateCaptureDependencies", 12030),
    ("cuStreamGetCtx", 12050),
];

pub(super) fn is_call(symbol: &str) -> bool {
    EXPORTS.iter().any(|export| export.symbol == symbol)
}

fn find(name: &str, version: i32, flags: u64) -> Result<*const ()> {
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    let driver = Settings::from_environment()?.driver_version;
    if version > driver || flags > PER_THREAD_DEFAULT_STREAM {
        bail!(INVALID_VALUE, "{name}: bad flags {flags:#x}, or CUDA {version} on driver {driver}");
    }
    let is_superseded = SUPERSEDED.iter().any(|&(call, since)| call == name && since <= version);
    let versions = EXPORTS.iter().filter(|export| export.symbol.split('_').next() == Some(name));
    let export =
        versions.filter(|export| export.since <= version).max_by_key(|export| export.since);
    match export.filter(|_| !is_superseded).map(|export| export.addresses) {
        Some([.., per_thread]) if flags == PER_THREAD_DEFAULT_STREAM => Ok(*per_thread),
        Some([usual, ..]) => Ok(*usual),
        _ => bail!(NOT_FOUND, "{name}, as of CUDA {version}, is not simulated"),
    }
}

fn look_up_plainly(name: In<c_char>, address: Out<*const ()>, version: i32, flags: u64) -> Result {
    address.set(std::ptr::null())?;
    address.set(find(name.text()?, version, flags)?)
}

fn look_up(
    name: In<c_char>,
    address: Out<*const ()>,
    version: i32,
    flags: u64,
    status: Out<u32>,
) -> Result {
    let result = look_up_plainly(name, address, version, flags);
    status.set_if_wanted(result.is_err().into());
    result
}
