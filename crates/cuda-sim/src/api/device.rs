//! Initialisation, error names, and devices.

use super::pointers::{In, Out};
use crate::driver::{self, Call};
use crate::error::{self, Code, Result, bail, ensure};
use crate::memory::Accessor;
use crate::settings::Settings;
use ferrule_topo::NvPeer;
use std::ffi::c_char;

pub(super) fn init(flags: u32) -> Result {
    ensure!(flags == 0, INVALID_VALUE, "the flags must be 0");
    if !driver::is_forked() {
        driver::initialise()?;
    }
    Call::enter("cuInit", false).map(drop)
}

pub(super) fn driver_version(version: Out<i32>) -> Result {
    version.set(Settings::from_environment()?.driver_version)
}

pub(super) fn error_name(code: u32, name: Out<*const c_char>) -> Result {
    name.set(error::describe(code).map_or(std::ptr::null(), |(name, _)| name.as_ptr()))?;
    error::describe(code).map(drop).ok_or(Code::INVALID_VALUE.quietly())
}

pub(super) fn error_text(code: u32, text: Out<*const c_char>) -> Result {
    text.set(error::describe(code).map_or(std::ptr::null(), |(_, text)| text.as_ptr()))?;
    error::describe(code).map(drop).ok_or(Code::INVALID_VALUE.quietly())
}

pub(super) fn counter(name: In<c_char>, value: Out<u64>) -> Result {
    let counters = driver::with_driver(|driver| driver.system.counters.all());
    let (counters, name) = (counters.ok_or(Code::NOT_INITIALIZED.quietly())?, name.text()?);
    match counters.iter().find(|(known, _)| known == name) {
        Some(&(_, count)) => value.set(count),
        None if name.strip_prefix("calls.").is_some_and(super::exports::is_call) => value.set(0),
        None => bail!(NOT_FOUND, "there is no counter {name}"),
    }
}

pub(super) fn count(call: &mut Call, count: Out<i32>) -> Result {
    count.set(call.devices as i32)
}

pub(super) fn get(call: &mut Call, device: Out<i32>, ordinal: i32) -> Result {
    device.set(call.device(ordinal)?.device as i32)
}

pub(super) fn name(call: &mut Call, name: Out<u8>, capacity: i32, device: i32) -> Result {
    name.set_text(capacity, &call.gpu(call.device(device)?).name())
}

pub(super) fn uuid(call: &mut Call, uuid: Out<[u8; 16]>, device: i32) -> Result {
    uuid.set(call.gpu(call.device(device)?).uuid())
}

pub(super) fn bus_id(call: &mut Call, text: Out<u8>, capacity: i32, device: i32) -> Result {
    text.set_text(capacity, &call.gpu(call.device(device)?).bus_id.to_string())
}

pub(super) fn by_bus_id(call: &mut Call, device: Out<i32>, text: In<c_char>) -> Result {
    let text = text.text()?;
    let fields = text.strip_suffix(".0").unwrap_or(text).rsplit(':');
    let fields: Vec<_> = fields.map(|field| u32::from_str_radix(field, 16).ok()).collect();
    let found = call.contexts[..call.devices].iter().position(|primary| {
        let id = call.gpu(primary.accessor).bus_id;
        let wanted = [id.device, id.bus, id.domain].map(Some);
        fields == wanted || (id.domain == 0 && fields == wanted[..2])
    });
    device.set(found.ok_or(Code::INVALID_DEVICE.quietly())? as i32)
}

pub(super) fn total_memory(call: &mut Call, bytes: Out<usize>, device: i32) -> Result {
    bytes.set(call.usage[call.device(device)?.gpu].capacity)
}

pub(super) fn attribute(call: &mut Call, value: Out<i32>, attribute: u32, device: i32) -> Result {
    value.set(attribute_value(call, attribute, call.device(device)?)?)
}

pub(super) fn attribute_value(call: &Call, attribute: u32, device: Accessor) -> Result<i32> {
    let gpu = call.gpu(device);
    Ok(match attribute {
        // MAX_THREADS_PER_BLOCK, then MAX_BLOCK_DIM and MAX_GRID_DIM by axis
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX,
        6 | 7 => 65535,
        8 => 48 << 10,        // MAX_SHARED_MEMORY_PER_BLOCK
        9 | 12 | 82 => 65536, // TOTAL_CONSTANT_MEMORY, MAX_REGISTERS_PER_*
        10 => 32,             // WARP_SIZE
        13 | 36 => 1_000_000, // CLOCK_RATE, MEMORY_CLOCK_RATE
        16 => call.multiprocessors(device) as i32,
        33 => gpu.bus_id.bus as i32,
        34 => gpu.bus_id.device as i32,
        50 => gpu.bus_id.domain as i32,
        37 => 5120,     // GLOBAL_MEMORY_BUS_WIDTH
        38 => 50 << 20, // L2_CACHE_SIZE
        39 => 2048,     // MAX_THREADS_PER_MULTIPROCESSOR
        75 => gpu.sm as i32 / 10,
        76 => gpu.sm as i32 % 10,
        81 | 97 => gpu.shared_bytes() as i32,
        // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        // GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        102 | 103 | 110 => call.settings.vmm.into(),
        // GPU_DIRECT_RDMA_SUPPORTED, DMA_BUF_SUPPORTED
        116 | 124 => gpu.links.gdr.into(),
        // MULTICAST_SUPPORTED, though its calls are absent
        132 => (gpu.sm >= 90 && gpu.nvlinks().any(|peer| peer == NvPeer::Switch)).into(),
        // GPU_OVERLAP, CAN_MAP_HOST_MEMORY, CONCURRENT_KERNELS, ASYNC_ENGINE_COUNT,
        // UNIFIED_ADDRESSING, STREAM_PRIORITIES_SUPPORTED, CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
        // HOST_REGISTER_SUPPORTED, MAX_BLOCKS_PER_MULTIPROCESSOR
        15 | 19 | 31 | 40 | 41 | 78 | 91 | 99 | 106 => 1,
        // Every other feature is absent.
        11..=143 => 0,
        _ => bail!(INVALID_VALUE, "there is no device attribute {attribute}"),
    })
}

pub(super) fn can_access_peer(call: &mut Call, can: Out<i32>, device: i32, peer: i32) -> Result {
    can.set(call.machine.can_access_peer(call.device(device)?.gpu, call.device(peer)?.gpu).into())
}

pub(super) fn p2p_attribute(
    call: &mut Call,
    value: Out<i32>,
    attribute: u32,
    from: i32,
    to: i32,
) -> Result {
    ensure!(from != to, INVALID_DEVICE, "a device is not its own peer");
    match attribute {
        // PERFORMANCE_RANK, CUDA_ARRAY_ACCESS_SUPPORTED
        1 | 4 => call.device(from).and(call.device(to)).and_then(|_| value.set(0)),
        // ACCESS_SUPPORTED, NATIVE_ATOMIC_SUPPORTED
        2 | 3 => can_access_peer(call, value, from, to),
        _ => bail!(INVALID_VALUE, "there is no P2P attribute {attribute}"),
    }
}
