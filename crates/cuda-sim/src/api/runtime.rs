//! The stand-in `libcudart.so.13`, for programs that nvcc built with `-cudart shared`.
//!
//! Most calls are the driver's, once the thread has a context. The two share their result codes.

use super::exports::result_code;
use super::module::Configuration;
use super::pointers::{In, Out};
use super::stream::HostFunction;
use super::{context, copy, device, graph, memory, module, stream};
use crate::driver::{self, Call, Context, Handle};
use crate::error::{self, Code, Result, bail, ensure};
use parking_lot::Mutex;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_char;

/// What nvcc's code registers before `main`, and what has been loaded of it.
struct Registry {
    /// The fat binary and the name of each kernel and variable, by its address on the host.
    symbols: BTreeMap<usize, (usize, String)>,
    /// By fat binary and context.
    modules: BTreeMap<(usize, usize), Handle>,
    /// The devices whose primary context the runtime holds.
    retained: Vec<i32>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    symbols: BTreeMap::new(),
    modules: BTreeMap::new(),
    retained: Vec::new(),
});

thread_local! {
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    /// What stood between `<<<` and `>>>`.
    static PUSHED: Cell<Option<(Dim3, Dim3, usize, Handle)>> = const { Cell::new(None) };
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Dim3([u32; 3]);

fn run(name: &'static str, body: impl FnOnce(&mut Call) -> Result) -> u32 {
    let started = if driver::is_forked() { Ok(()) } else { driver::initialise() };
    let call = started.and_then(|()| Call::enter(name, false));
    let code = result_code(name, call.and_then(|mut call| body(&mut call)));
    if code != 0 && code != Code::NOT_READY.0 {
        LAST_ERROR.set(code);
    }
    code
}

fn ensure_context(call: &mut Call) -> Result {
    if call.thread().contexts.is_empty() { set_device(call, 0) } else { Ok(()) }
}

fn set_device(call: &mut Call, ordinal: i32) -> Result {
    retain(call, ordinal).and_then(|index| context::set_current(call, Context::handle(index)))
}

fn retain(call: &mut Call, ordinal: i32) -> Result<usize> {
    let (context, retained) = (call.device(ordinal)?.context, &mut REGISTRY.lock().retained);
    if !retained.contains(&ordinal) {
        retained.push(ordinal);
        call.contexts[context].references += 1;
    }
    Ok(context)
}

fn get_device(call: &mut Call, ordinal: Out<i32>) -> Result {
    if call.thread().contexts.is_empty() { ordinal.set(0) } else { context::device(call, ordinal) }
}

fn reset(call: &mut Call) -> Result {
    let index = call.thread().contexts.last().copied().unwrap_or(0);
    context::reset_primary(call, call.contexts[index].accessor.device as i32)
}

fn enable_peer_access(call: &mut Call, peer: i32, flags: u32) -> Result {
    retain(call, peer)
        .and_then(|peer| context::enable_peer_access(call, Context::handle(peer), flags))
}

/// Fills CUDA 13's `cudaDeviceProp`, leaving at zero what no kernel here can depend on.
fn properties(call: &mut Call, out: Out<[u8; 1008]>, ordinal: i32) -> Result {
    /// The offset of each field, with the attribute that it holds.
    #[rustfmt::skip]
    const FIELDS: [(usize, u32); 22] = [
        (296, 8), (304, 12), (308, 10), (320, 1), (324, 2), (328, 3), (332, 4), (336, 5), (340, 6),
        (344, 7), (352, 9), (360, 75), (364, 76), (384, 16), (392, 19), (560, 31), (568, 33),
        (572, 34), (576, 50), (588, 41), (604, 39), (672, 97),
    ];
    let (device, mut bytes) = (call.device(ordinal)?, [0; 1008]);
    let mut put =
        |offset: usize, field: &[u8]| bytes[offset..][..field.len()].copy_from_slice(field);
    put(0, call.gpu(device).name().as_bytes());
    put(256, &call.gpu(device).uuid());
    put(288, &call.usage[device.gpu].capacity.to_le_bytes());
    for (offset, attribute) in FIELDS {
        put(offset, &device::attribute_value(call, attribute, device)?.to_le_bytes());
    }
    out.set(bytes)
}

fn allocate(call: &mut Call, address: Out<u64>, bytes: usize) -> Result {
    if bytes == 0 { address.set(0) } else { memory::allocate(call, address, bytes) }
}

fn check_direction(call: &Call, to: u64, from: u64, bytes: usize, kind: u32) -> Result {
    const DEFAULT: u32 = 4;
    // Pinned memory passes for either.
    let fits = |address, on_device: bool| match call.system.memory.is_device_address(address) {
        true => on_device,
        false => !on_device || call.system.memory.find(address).is_some(),
    };
    let is_right = kind < DEFAULT && fits(to, kind & 1 != 0) && fits(from, kind & 2 != 0);
    ensure!(
        is_right || kind == DEFAULT || bytes == 0,
        INVALID_VALUE,
        "kind {kind} does not fit the addresses"
    );
    Ok(())
}

fn copy(call: &mut Call, to: u64, from: u64, bytes: usize, kind: u32) -> Result {
    check_direction(call, to, from, bytes, kind).and_then(|()| copy::any(call, to, from, bytes))
}

fn copy_async(call: &mut Call, to: u64, from: u64, bytes: usize, kind: u32, on: Handle) -> Result {
    check_direction(call, to, from, bytes, kind)
        .and_then(|()| copy::any_async(call, to, from, bytes, on))
}

fn fill(call: &mut Call, to: u64, value: i32, bytes: usize) -> Result {
    copy::fill(call, to, value as u8, bytes)
}

fn fill_async(call: &mut Call, to: u64, value: i32, bytes: usize, on: Handle) -> Result {
    copy::fill_async(call, to, value as u8, bytes, on)
}

fn create_stream(call: &mut Call, out: Out<Handle>) -> Result {
    stream::create(call, out, 0)
}

fn create_event(call: &mut Call, out: Out<Handle>) -> Result {
    stream::create_event(call, out, 0)
}

/// The module that holds a registered symbol, loaded on first use, and the symbol's name in it.
fn locate(call: &mut Call, symbol: usize) -> Result<(Handle, String)> {
    let Some((binary, name)) = REGISTRY.lock().symbols.get(&symbol).cloned() else {
        bail!(NOT_FOUND, "{symbol:#x} is not a kernel or a variable that nvcc registered");
    };
    let key = (binary, call.current()?.context);
    let known = REGISTRY.lock().modules.get(&key).copied();
    if let Some(module) = known.filter(|&module| call.modules.get(module).is_ok()) {
        return Ok((module, name));
    }
    // SAFETY: nvcc's code registered this address as that of a fat binary.
    let image = unsafe { In::at_address(binary) };
    let module = call.relaxed(|call| module::load_image(call, &image))?;
    // Another thread may have loaded it while this one waited for the device.
    let modules = &mut REGISTRY.lock().modules;
    modules.retain(|_, module| call.modules.get(*module).is_ok());
    Ok((*modules.entry(key).or_insert(module), name))
}

fn symbol_address(call: &mut Call, address: Out<u64>, symbol: usize) -> Result {
    let (module, name) = locate(call, symbol)?;
    address.set(module::find_variable(call, module, &name)?.0)
}

fn launch(
    call: &mut Call,
    kernel: usize,
    grid: Dim3,
    block: Dim3,
    arguments: In<In<u8>>,
    shared_bytes: usize,
    stream: Handle,
) -> Result {
    let (module, name) = locate(call, kernel)?;
    let function = module::find_function(call, module, &name)?;
    let shared_bytes = shared_bytes.try_into().unwrap_or(u32::MAX);
    let configuration = Configuration { grid: grid.0, block: block.0, shared_bytes, stream };
    module::start(call, &configuration, function, &arguments, &In::NULL)
}

fn version(_: &mut Call, out: Out<i32>) -> Result {
    out.set(13000)
}

fn driver_version(call: &mut Call, out: Out<i32>) -> Result {
    out.set(call.settings.driver_version)
}

macro_rules! exports {
    ($prepare:expr; $($symbol:ident => $body:path[$($argument:ident: $type:ty),*];)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($argument: $type),*) -> u32 {
            let body = |call: &mut Call| $prepare(call).and_then(|()| $body(call, $($argument),*));
            run(stringify!($symbol), body)
        }
    )*};
}

exports! {
    |_: &mut Call| Ok(());
    cudaRuntimeGetVersion => version[out: Out<i32>];
    cudaDriverGetVersion => driver_version[out: Out<i32>];
    cudaGetDeviceCount => device::count[out: Out<i32>];
    cudaGetDevice => get_device[out: Out<i32>];
    cudaSetDevice => set_device[ordinal: i32];
    cudaDeviceReset => reset[];
    cudaGetDeviceProperties => properties[out: Out<[u8; 1008]>, ordinal: i32];
    cudaDeviceGetAttribute => device::attribute[out: Out<i32>, attribute: u32, ordinal: i32];
    cudaDeviceGetPCIBusId => device::bus_id[out: Out<u8>, capacity: i32, ordinal: i32];
    cudaDeviceCanAccessPeer => device::can_access_peer[out: Out<i32>, from: i32, to: i32];
    cudaThreadExchangeStreamCaptureMode => graph::exchange_mode[mode: Out<u32>];
}

exports! {
    ensure_context;
    cudaDeviceSynchronize => context::synchronise[];
    cudaDeviceEnablePeerAccess => enable_peer_access[peer: i32, flags: u32];
    cudaMalloc => allocate[out: Out<u64>, bytes: usize];
    cudaFree => memory::free[address: u64];
    cudaMemGetInfo => memory::info[free: Out<usize>, total: Out<usize>];
    cudaMallocHost => memory::allocate_host_plainly[out: Out<u64>, bytes: usize];
    cudaHostAlloc => memory::allocate_host[out: Out<u64>, bytes: usize, flags: u32];
    cudaFreeHost => memory::free_host[address: u64];
    cudaHostRegister => memory::register[address: u64, bytes: u64, flags: u32];
    cudaHostUnregister => memory::unregister[address: u64];
    cudaHostGetDevicePointer => memory::device_pointer[out: Out<u64>, host: u64, flags: u32];
    cudaGetSymbolAddress => symbol_address[out: Out<u64>, symbol: usize];
    cudaMemcpy => copy[to: u64, from: u64, bytes: usize, kind: u32];
    cudaMemcpyAsync => copy_async[to: u64, from: u64, bytes: usize, kind: u32, on: Handle];
    cudaMemset => fill[to: u64, value: i32, bytes: usize];
    cudaMemsetAsync => fill_async[to: u64, value: i32, bytes: usize, on: Handle];
    cudaLaunchKernel =>
        launch[kernel: usize, grid: Dim3, block: Dim3, arguments: In<In<u8>>, shared_bytes: usize,
            on: Handle];
    __cudaLaunchKernel =>
        launch[kernel: usize, grid: Dim3, block: Dim3, arguments: In<In<u8>>, shared_bytes: usize,
            on: Handle];
    cudaLaunchHostFunc =>
        stream::launch_host_function[on: Handle, function: HostFunction, argument: usize];
    cudaStreamCreate => create_stream[out: Out<Handle>];
    cudaStreamCreateWithFlags => stream::create[out: Out<Handle>, flags: u32];
    cudaStreamCreateWithPriority =>
        stream::create_with_priority[out: Out<Handle>, flags: u32, priority: i32];
    cudaStreamDestroy => stream::destroy[handle: Handle];
    cudaStreamSynchronize => stream::synchronise[handle: Handle];
    cudaStreamQuery => stream::query[handle: Handle];
    cudaStreamWaitEvent => stream::wait_for_event[handle: Handle, event: Handle, flags: u32];
    cudaEventCreate => create_event[out: Out<Handle>];
    cudaEventCreateWithFlags => stream::create_event[out: Out<Handle>, flags: u32];
    cudaEventDestroy => stream::destroy_event[event: Handle];
    cudaEventRecord => stream::record[event: Handle, on: Handle];
    cudaEventRecordWithFlags => stream::record_with_flags[event: Handle, on: Handle, flags: u32];
    cudaEventSynchronize => stream::synchronise_event[event: Handle];
    cudaEventQuery => stream::query_event[event: Handle];
    cudaEventElapsedTime => stream::elapsed_time[out: Out<f32>, start: Handle, end: Handle];
    cudaStreamBeginCapture => graph::begin_capture[on: Handle, mode: u32];
    cudaStreamEndCapture => graph::end_capture[on: Handle, out: Out<Handle>];
    cudaStreamIsCapturing => graph::is_capturing[on: Handle, status: Out<u32>];
    cudaGraphInstantiate => graph::instantiate[out: Out<Handle>, handle: Handle, flags: u64];
    cudaGraphInstantiateWithFlags =>
        graph::instantiate[out: Out<Handle>, handle: Handle, flags: u64];
    cudaGraphLaunch => graph::launch[executable: Handle, on: Handle];
    cudaGraphDestroy => graph::destroy[handle: Handle];
    cudaGraphExecDestroy => graph::destroy_executable[executable: Handle];
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> u32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> u32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const c_char {
    error::describe(code).map_or(c"unrecognized error code", |(_, text)| text).as_ptr()
}

/// `__fatBinC_Wrapper_t`. Its address serves as the handle of what it wraps.
#[repr(C)]
struct Wrapper {
    magic_and_version: [u32; 2],
    binary: usize,
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: In<Wrapper>) -> usize {
    wrapper.address()
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd() {}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaUnregisterFatBinary(wrapper: In<Wrapper>) {
    if let (false, Ok(Wrapper { binary, .. })) = (driver::is_forked(), wrapper.get()) {
        let mut registry = REGISTRY.lock();
        registry.symbols.retain(|_, (known, _)| *known != binary);
        registry.modules.retain(|&(known, _), _| known != binary);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterFunction(
    wrapper: In<Wrapper>,
    host: usize,
    _: usize,
    name: In<c_char>,
) {
    if let (Ok(Wrapper { binary, .. }), Ok(name)) = (wrapper.get(), name.text()) {
        REGISTRY.lock().symbols.insert(host, (binary, name.to_owned()));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterVar(
    wrapper: In<Wrapper>,
    host: usize,
    _: usize,
    name: In<c_char>,
) {
    // SAFETY: the arguments mean the same to both.
    unsafe { __cudaRegisterFunction(wrapper, host, 0, name) }
}

/// Only managed variables call it, and registering one has failed before that.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule() -> c_char {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaGetKernel(kernel: Out<usize>, host: usize) -> u32 {
    result_code("__cudaGetKernel", kernel.set(host))
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(
    grid: Dim3,
    block: Dim3,
    bytes: usize,
    on: Handle,
) -> u32 {
    let nested = PUSHED.replace(Some((grid, block, bytes, on)));
    let error = || Code::NOT_SUPPORTED.because("a launch among the arguments of another");
    result_code("<<<>>>", nested.map_or(Ok(()), |_| Err(error())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaPopCallConfiguration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    bytes: Out<usize>,
    on: Out<Handle>,
) -> u32 {
    let pushed = PUSHED.take().ok_or_else(|| Code::INVALID_VALUE.because("no configuration"));
    let set = |(a, b, c, d)| grid.set(a).and(block.set(b)).and(bytes.set(c)).and(on.set(d));
    result_code("<<<>>>", pushed.and_then(set))
}
