//! Virtual memory management: addresses, memory and access, each obtained separately.

use super::pointers::{In, Out};
use crate::driver::{Allocation, Call, Handle};
use crate::error::{Code, Result, bail, ensure};
use crate::memory::{Accessor, GRANULE, Kind, Physical, Region};
use std::os::fd::IntoRawFd;

const POSIX_FILE_DESCRIPTOR: u32 = 1;

/// `CUmemLocation`
#[repr(C)]
pub(super) struct Location {
    kind: u32,
    id: i32,
}

/// The start of `CUmemAllocationProp`
#[repr(C)]
pub(super) struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32: usize,
    compression: u8,
    rdma: u8,
}

/// `CUmemAccessDesc`
#[repr(C)]
pub(super) struct Grant {
    location: Location,
    flags: u32,
}

fn device(call: &Call, location: &Location) -> Result<Accessor> {
    ensure!(call.settings.vmm, NOT_SUPPORTED, "FERRULE_SIM_VMM is 0");
    ensure!(location.kind == 1, INVALID_VALUE, "the location is not CU_MEM_LOCATION_TYPE_DEVICE");
    call.device(location.id)
}

fn check_granules(bytes: u64) -> Result {
    let is_whole = bytes > 0 && bytes.is_multiple_of(GRANULE);
    ensure!(
        is_whole,
        INVALID_VALUE,
        "{bytes:#x} is not a multiple of the granularity, {GRANULE:#x}"
    );
    Ok(())
}

pub(super) fn granularity(
    call: &mut Call,
    bytes: Out<u64>,
    of: In<Properties>,
    option: u32,
) -> Result {
    ensure!(option < 2, INVALID_VALUE, "there is no granularity option {option}");
    device(call, &of.get()?.location).and_then(|_| bytes.set(GRANULE))
}

pub(super) fn create(
    call: &mut Call,
    handle: Out<Handle>,
    bytes: u64,
    properties: In<Properties>,
    flags: u64,
) -> Result {
    let Properties { kind, handle_types, location, rdma, .. } = properties.get()?;
    let gpu = device(call, &location)?.gpu;
    ensure!(kind == 1 && flags == 0, INVALID_VALUE, "the type must be PINNED, and the flags 0");
    ensure!(
        handle_types <= POSIX_FILE_DESCRIPTOR,
        NOT_SUPPORTED,
        "only descriptors can be exported"
    );
    check_granules(bytes)?;
    call.forbid_during_capture()?;
    let memory = Physical::new(gpu, bytes as usize, rdma != 0, &call.usage[gpu])?;
    handle.set(call.allocations.insert(Allocation { memory, exportable: handle_types != 0 }))
}

pub(super) fn release(call: &mut Call, handle: Handle) -> Result {
    call.allocations.remove(handle).map(drop)
}

pub(super) fn retain(call: &mut Call, handle: Out<Handle>, address: u64) -> Result {
    let kind = call.system.memory.find(address).map(|region| &region.kind);
    let Some(&Kind::Mapped { ref memory, exportable, .. }) = kind else {
        return Err(Code::INVALID_VALUE.quietly());
    };
    let allocation = Allocation { memory: memory.clone(), exportable };
    handle.set(call.allocations.insert(allocation))
}

pub(super) fn export(
    call: &mut Call,
    descriptor: Out<i32>,
    handle: Handle,
    kind: u32,
    flags: u64,
) -> Result {
    let Allocation { memory, exportable } = call.allocations.get(handle)?;
    let is_allowed = *exportable && kind == POSIX_FILE_DESCRIPTOR && flags == 0;
    ensure!(is_allowed, INVALID_VALUE, "handle type {kind} was not asked for in cuMemCreate");
    descriptor.set(-1)?;
    descriptor.set(memory.file.try_clone()?.into_raw_fd())
}

pub(super) fn import(call: &mut Call, handle: Out<Handle>, descriptor: usize, kind: u32) -> Result {
    ensure!(call.settings.vmm, NOT_SUPPORTED, "FERRULE_SIM_VMM is 0");
    ensure!(kind == POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED, "only descriptors can be imported");
    let memory = Physical::import("self", descriptor as i32)?;
    handle.set(call.allocations.insert(Allocation { memory, exportable: false }))
}

pub(super) fn reserve(
    call: &mut Call,
    address: Out<u64>,
    bytes: u64,
    align: u64,
    _hint: u64,
    flags: u64,
) -> Result {
    check_granules(bytes)?;
    let is_sound = flags == 0 && align.count_ones() <= 1;
    ensure!(is_sound, INVALID_VALUE, "bad alignment {align:#x} or flags {flags:#x}");
    let start = call.system.memory.reserve(bytes, align)?;
    call.system.memory.reservations.insert(start, bytes);
    address.set(start)
}

pub(super) fn free_addresses(call: &mut Call, start: u64, bytes: u64) -> Result {
    let memory = &mut call.system.memory;
    let is_reserved = memory.reservations.get(&start) == Some(&bytes);
    ensure!(is_reserved, INVALID_VALUE, "the {bytes} bytes at {start:#x} are not one reservation");
    if let Some(region) = memory.overlapping(start, bytes) {
        bail!(INVALID_VALUE, "{region} are still mapped");
    }
    memory.reservations.remove(&start);
    Ok(())
}

pub(super) fn map(
    call: &mut Call,
    start: u64,
    bytes: u64,
    offset: u64,
    handle: Handle,
    flags: u64,
) -> Result {
    check_granules(start).and_then(|()| check_granules(bytes))?;
    let &Allocation { ref memory, exportable } = call.allocations.get(handle)?;
    let is_whole = offset == 0 && flags == 0 && bytes == memory.mapping.bytes as u64;
    ensure!(
        is_whole,
        NOT_SUPPORTED,
        "an allocation is mapped whole: {} bytes",
        memory.mapping.bytes
    );
    let kind = Kind::Mapped { memory: memory.clone(), exportable, readers: 0, writers: 0 };
    let space = &mut call.system.memory;
    let reservation = space.reservations.range(..=start).next_back();
    let is_reserved = reservation.is_some_and(|(from, size)| start - from + bytes <= *size);
    ensure!(is_reserved, INVALID_VALUE, "the {bytes} bytes at {start:#x} are not reserved");
    if let Some(region) = space.overlapping(start, bytes) {
        bail!(INVALID_VALUE, "the range overlaps {region}");
    }
    space.regions.insert(start, Region { start, bytes, kind, owner: None });
    Ok(())
}

/// Checks that a range is made of whole mappings, and waits for any current context.
fn whole_mappings(call: &mut Call, start: u64, bytes: u64) -> Result<std::ops::Range<u64>> {
    if let Some(&context) = call.thread().contexts.last() {
        call.synchronise_implicitly(context)?;
    }
    let range = start..start.saturating_add(bytes);
    let mut regions = call.system.memory.regions.range(range.clone()).map(|(_, region)| region);
    let end = regions.try_fold(start, |end, region| {
        (region.start == end && matches!(region.kind, Kind::Mapped { .. })).then(|| region.end())
    });
    let is_whole = bytes > 0 && end == Some(range.end);
    ensure!(is_whole, INVALID_VALUE, "the {bytes} bytes at {start:#x} are not whole mappings");
    Ok(range)
}

pub(super) fn unmap(call: &mut Call, start: u64, bytes: u64) -> Result {
    whole_mappings(call, start, bytes)
        .map(|range| call.unmap(|region| range.contains(&region.start)))
}

pub(super) fn set_access(
    call: &mut Call,
    start: u64,
    bytes: u64,
    grants: In<Grant>,
    count: usize,
) -> Result {
    let range = whole_mappings(call, start, bytes)?;
    let driver = &mut **call;
    for Grant { location, flags } in grants.all(count)? {
        ensure!(
            location.kind == 1 && matches!(flags, 0 | 1 | 3),
            INVALID_VALUE,
            "bad location or flags"
        );
        let Accessor { device, gpu, .. } = driver.device(location.id)?;
        for (_, region) in driver.system.memory.regions.range_mut(range.clone()) {
            if let Kind::Mapped { memory, readers, writers, .. } = &mut region.kind {
                let reaches = memory.gpu == gpu || driver.machine.can_access_peer(gpu, memory.gpu);
                ensure!(reaches, INVALID_DEVICE, "device {device} cannot reach the memory");
                *readers = (*readers & !(1 << device)) | u64::from(flags & 1) << device;
                *writers = (*writers & !(1 << device)) | u64::from(flags >> 1) << device;
            }
        }
    }
    Ok(())
}
