//! Allocating device memory, pinning the host's, and asking what an address is.

use super::pointers::{In, Out};
use crate::driver::{Call, Context};
use crate::error::{Code, Result, bail, ensure};
use crate::memory::{Kind, Mapping, Physical, Region};
use std::os::fd::IntoRawFd;

const PORTABLE: u32 = 1;

pub(super) fn allocate(call: &mut Call, address: Out<u64>, bytes: usize) -> Result {
    ensure!(bytes > 0, INVALID_VALUE, "the size is 0");
    address.set(0)?;
    let owner = call.current_when_idle()?;
    let memory = Physical::new(owner.gpu, bytes, true, &call.usage[owner.gpu])?;
    address.set(call.system.memory.place(bytes, Kind::Allocated(memory), owner)?)
}

/// Unmaps the region that starts at an address, if it is of the right kind.
pub(super) fn release(
    call: &mut Call,
    address: u64,
    origin: &str,
    is_right: fn(&Kind) -> bool,
) -> Result {
    call.current()?;
    let region = call.system.memory.regions.get(&address).filter(|region| is_right(&region.kind));
    let Some(owner) = region.and_then(|region| region.owner) else {
        bail!(INVALID_VALUE, "{address:#x} is not from {origin}, or was released already");
    };
    call.synchronise_implicitly(owner.context)?;
    if let Some(Region { kind: Kind::Allocated(memory), .. }) = call.system.memory.find(address) {
        let is_open = memory.is_open_elsewhere();
        ensure!(
            !is_open,
            ILLEGAL_STATE,
            "another process still has {address:#x} open by its IPC handle"
        );
    }
    call.unmap(|region| region.start == address);
    Ok(())
}

pub(super) fn free(call: &mut Call, address: u64) -> Result {
    match address {
        0 => call.current().map(drop),
        _ => release(call, address, "cuMemAlloc", |kind| matches!(kind, Kind::Allocated(_))),
    }
}

pub(super) fn info(call: &mut Call, free: Out<usize>, total: Out<usize>) -> Result {
    let gpu = call.current()?.gpu;
    free.set_if_wanted(call.usage[gpu].free());
    total.set_if_wanted(call.usage[gpu].capacity);
    Ok(())
}

pub(super) fn allocate_host(
    call: &mut Call,
    address: Out<u64>,
    bytes: usize,
    flags: u32,
) -> Result {
    ensure!(bytes > 0 && flags < 8, INVALID_VALUE, "bad size {bytes} or flags {flags:#x}");
    let (owner, mapping) = (Some(call.current_when_idle()?), Mapping::host(bytes)?);
    let start = mapping.address as u64;
    address.set(start)?;
    let region = Region { start, bytes: bytes as u64, kind: Kind::Pinned(mapping), owner };
    call.system.memory.regions.insert(start, region);
    Ok(())
}

pub(super) fn allocate_host_plainly(call: &mut Call, address: Out<u64>, bytes: usize) -> Result {
    allocate_host(call, address, bytes, 0)
}

pub(super) fn free_host(call: &mut Call, address: u64) -> Result {
    match address {
        0 => Ok(()),
        _ => release(call, address, "cuMemHostAlloc", |kind| matches!(kind, Kind::Pinned(_))),
    }
}

pub(super) fn register(call: &mut Call, start: u64, bytes: u64, flags: u32) -> Result {
    ensure!(bytes > 0 && flags < 4, INVALID_VALUE, "bad size {bytes} or flags {flags:#x}");
    let owner = Some(call.current_when_idle()?);
    // SAFETY: neither call touches memory; an asynchronous `msync` only checks the range.
    let is_mapped = unsafe {
        let slack = start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        libc::msync((start - slack) as *mut _, bytes.saturating_add(slack) as usize, libc::MS_ASYNC)
            == 0
    };
    let memory = &mut call.system.memory;
    let is_host = is_mapped && !memory.is_device_address(start);
    ensure!(is_host, INVALID_VALUE, "the {bytes} bytes at {start:#x} are not host memory");
    if let Some(region) = memory.overlapping(start, bytes) {
        bail!(HOST_MEMORY_ALREADY_REGISTERED, "the range overlaps {region}");
    }
    let kind = Kind::Registered { portable: flags & PORTABLE != 0 };
    memory.regions.insert(start, Region { start, bytes, kind, owner });
    Ok(())
}

pub(super) fn unregister(call: &mut Call, address: u64) -> Result {
    let is_known = call.system.memory.regions.contains_key(&address);
    ensure!(is_known, HOST_MEMORY_NOT_REGISTERED, "{address:#x} is not registered");
    release(call, address, "cuMemHostRegister", |kind| matches!(kind, Kind::Registered { .. }))
}

pub(super) fn device_pointer(call: &mut Call, address: Out<u64>, host: u64, flags: u32) -> Result {
    call.current()?;
    let is_pinned = call.system.memory.find(host).is_some_and(|region| region.physical().is_none());
    ensure!(
        is_pinned && flags == 0,
        INVALID_VALUE,
        "{host:#x} is not pinned, or the flags are not 0"
    );
    address.set(host)
}

pub(super) fn address_range(
    call: &mut Call,
    start: Out<u64>,
    bytes: Out<u64>,
    address: u64,
) -> Result {
    call.current()?;
    let region = call.system.memory.find(address).ok_or(Code::NOT_FOUND.quietly())?;
    start.set_if_wanted(region.start);
    bytes.set_if_wanted(region.bytes);
    Ok(())
}

/// `cuMemGetHandleForAddressRange`, for a range that starts where its allocation does.
pub(super) fn dma_buf(
    call: &mut Call,
    descriptor: Out<i32>,
    start: u64,
    bytes: u64,
    kind: u32,
    flags: u64,
) -> Result {
    call.current()?;
    let is_sound = kind == 1 && flags == 0 && (start | bytes).is_multiple_of(4096);
    ensure!(is_sound, INVALID_VALUE, "bad type or flags, or the range is not whole pages");
    let region = call.system.memory.regions.get(&start).filter(|region| bytes <= region.bytes);
    let Some(memory) = region.and_then(Region::for_nics) else {
        bail!(NOT_SUPPORTED, "{start:#x} is not the start of memory that a NIC can reach");
    };
    descriptor.set(-1)?;
    descriptor.set(memory.file.try_clone()?.into_raw_fd())
}

pub(super) fn attribute(call: &mut Call, value: Out<u8>, attribute: u32, address: u64) -> Result {
    call.system.memory.find(address).ok_or(Code::INVALID_VALUE.quietly())?;
    write_attribute(call, &value, attribute, address)
}

/// Unlike [`attribute`], it answers with null values for an address that it does not know.
pub(super) fn attributes(
    call: &mut Call,
    count: u32,
    names: In<u32>,
    values: In<Out<u8>>,
    address: u64,
) -> Result {
    (0..count as usize)
        .try_for_each(|i| write_attribute(call, &values.at(i)?, names.at(i)?, address))
}

fn write_attribute(call: &Call, out: &Out<u8>, attribute: u32, address: u64) -> Result {
    let region = call.system.memory.find(address);
    let (wide, narrow) = (out.cast::<u64>(), out.cast::<i32>());
    let of = |f: &dyn Fn(&Region) -> u64| region.map_or(0, f);
    let is = |f: fn(&Kind) -> bool| region.is_some_and(|region| f(&region.kind));
    let reservation = region.and_then(|region| match region.kind {
        Kind::Mapped { .. } => call.system.memory.reservations.range(..=address).next_back(),
        _ => Some((&region.start, &region.bytes)),
    });
    match attribute {
        // CONTEXT, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER
        1 => wide.set(of(&|region| region.owner.map_or(0, |owner| Context::handle(owner.context)))),
        2 => narrow.set(of(&|region| if region.physical().is_some() { 2 } else { 1 }) as i32),
        3 => wide.set(of(&|_| address)),
        4 => wide.set(of(&|region| if region.physical().is_some() { 0 } else { address })),
        // BUFFER_ID, MAPPING_BASE_ADDR, MAPPING_SIZE
        7 => wide
            .set(of(&|region| region.start ^ region.physical().map_or(0, |memory| memory.inode))),
        19 => wide.set(of(&|region| region.start)),
        18 => wide.set(of(&|region| region.bytes)),
        // SYNC_MEMOPS, IS_MANAGED; IS_GPU_DIRECT_RDMA_CAPABLE
        6 | 8 => narrow.set(0),
        15 => narrow.set(region.and_then(Region::for_nics).is_some().into()),
        // DEVICE_ORDINAL
        9 => narrow.set(region.and_then(|region| ordinal(call, region)).map_or(-2, |n| n as i32)),
        // IS_LEGACY_CUDA_IPC_CAPABLE, RANGE_START_ADDR, RANGE_SIZE, MAPPED, ALLOWED_HANDLE_TYPES
        10 => narrow.set(is(|kind| matches!(kind, Kind::Allocated(_))).into()),
        11 => wide.set(reservation.map_or(0, |(&start, _)| start)),
        12 => wide.set(reservation.map_or(0, |(_, &bytes)| bytes)),
        13 => narrow.set(region.is_some().into()),
        14 => wide.set(is(|kind| matches!(kind, Kind::Mapped { exportable: true, .. })).into()),
        _ => bail!(NOT_SUPPORTED, "pointer attribute {attribute} is not simulated"),
    }
}

fn ordinal(call: &Call, region: &Region) -> Option<usize> {
    let holder = |gpu| call.contexts.iter().position(|context| context.accessor.gpu == gpu);
    region
        .physical()
        .and_then(|memory| holder(memory.gpu))
        .or(region.owner.map(|owner| owner.device))
}
