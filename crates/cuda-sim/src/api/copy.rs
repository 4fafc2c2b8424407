//! Copies and memsets. Each returns as early as the documentation allows.

use crate::driver::{Call, End, Handle, Work};
use crate::error::{Result, ensure};

/// What a call's name says of an address.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Host,
    Device,
    Either,
}

fn end(call: &Call, address: u64, bytes: usize, side: Side) -> Result<End> {
    let memory = &call.system.memory;
    let is_device = memory.is_device_address(address);
    ensure!(address != 0, INVALID_VALUE, "an address is null");
    ensure!(side != Side::Host || !is_device, INVALID_VALUE, "{address:#x} is not a host address");
    if side == Side::Device || is_device || memory.find(address).is_some() {
        memory.pieces(address, bytes).map(|_| End::Known(address))
    } else {
        Ok(End::Pageable(address as usize))
    }
}

/// Without a stream, it is one of the calls that are said to be synchronous.
fn copy(
    call: &mut Call,
    to: (u64, Side),
    from: (u64, Side),
    bytes: usize,
    stream: Option<Handle>,
) -> Result {
    let context = call.current()?.context;
    let is_synchronous = stream.is_none();
    let stream = call.stream(stream.unwrap_or(0))?;
    if bytes == 0 {
        return Ok(());
    }
    let on_host = |address| !call.system.memory.is_device_address(address);
    let mut waits = is_synchronous && (on_host(to.0) || on_host(from.0));
    let (to, mut from) = (end(call, to.0, bytes, to.1)?, end(call, from.0, bytes, from.1)?);
    if is_synchronous {
        call.forbid_during_capture()?;
    }
    // A graph reads and writes pageable memory when it is launched.
    let is_captured = call.streams.get(stream)?.capture.is_some();
    if let (End::Known(_), End::Pageable(address), false) = (&to, &from, is_captured) {
        // SAFETY: the caller says that it holds this many bytes.
        let contents = unsafe { std::slice::from_raw_parts(*address as *const u8, bytes) };
        from = End::Staged(contents.into());
        // The stream is waited for, but the copy itself is not.
        for task in if waits { call.predecessors(stream)? } else { Vec::new() } {
            call.wait(context, Some(task))?;
        }
        waits = false;
    }
    waits |= matches!(to, End::Pageable(_));
    let task = call.enqueue(stream, Work::Copy { to, from, bytes })?;
    call.wait(context, task.filter(|_| waits))
}

macro_rules! copies {
    ($($name:ident, $name_async:ident: $from:ident to $to:ident;)*) => {$(
        pub(super) fn $name(call: &mut Call, to: u64, from: u64, bytes: usize) -> Result {
            copy(call, (to, Side::$to), (from, Side::$from), bytes, None)
        }

        pub(super) fn $name_async(
            call: &mut Call,
            to: u64,
            from: u64,
            bytes: usize,
            stream: Handle,
        ) -> Result {
            copy(call, (to, Side::$to), (from, Side::$from), bytes, Some(stream))
        }
    )*};
}

copies! {
    any, any_async: Either to Either;
    upload, upload_async: Host to Device;
    download, download_async: Device to Host;
    across, across_async: Device to Device;
}

pub(super) fn fill<T>(call: &mut Call, to: u64, value: T, count: usize) -> Result
where
    T: bytemuck::NoUninit,
{
    call.current_when_idle()?;
    fill_async(call, to, value, count, 0)
}

pub(super) fn fill_async<T>(
    call: &mut Call,
    to: u64,
    value: T,
    count: usize,
    stream: Handle,
) -> Result
where
    T: bytemuck::NoUninit,
{
    call.current()?;
    let (stream, bytes) = (call.stream(stream)?, count.saturating_mul(size_of::<T>()));
    ensure!(to.is_multiple_of(size_of::<T>() as u64), INVALID_VALUE, "{to:#x} is misaligned");
    call.system.memory.pieces(to, bytes)?;
    let pattern = bytemuck::bytes_of(&value).to_vec();
    call.enqueue(stream, Work::Fill { to, pattern, bytes }).map(drop)
}
