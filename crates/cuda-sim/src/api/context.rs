//! Contexts, each thread's stack of them, and peer access.

use super::pointers::Out;
use crate::driver::{Call, Context, Handle};
use crate::error::{Code, Result, bail, ensure};
use crate::memory::Accessor;

pub(super) fn retain_primary(call: &mut Call, context: Out<Handle>, device: i32) -> Result {
    let index = call.device(device)?.context;
    context.set(Context::handle(index))?;
    call.contexts[index].references += 1;
    Ok(())
}

pub(super) fn release_primary(call: &mut Call, device: i32) -> Result {
    let index = call.device(device)?.context;
    let references = &mut call.contexts[index].references;
    ensure!(*references > 0, INVALID_CONTEXT, "the primary context is not retained");
    *references -= 1;
    if *references == 0 {
        call.reset(index);
    }
    Ok(())
}

pub(super) fn reset_primary(call: &mut Call, device: i32) -> Result {
    call.device(device).map(|primary| call.reset(primary.context))
}

pub(super) fn primary_state(
    call: &mut Call,
    device: i32,
    flags: Out<u32>,
    active: Out<i32>,
) -> Result {
    active.set((call.contexts[call.device(device)?.context].references > 0).into())?;
    flags.set(0)
}

pub(super) fn create(call: &mut Call, context: Out<Handle>, _flags: u32, device: i32) -> Result {
    let accessor = Accessor { context: call.contexts.len(), ..call.device(device)? };
    context.set(Context::handle(accessor.context))?;
    call.contexts.push(Context::new(accessor, 1));
    call.thread().contexts.push(accessor.context);
    Ok(())
}

pub(super) fn destroy(call: &mut Call, context: Handle) -> Result {
    let index = call.context(context)?;
    let is_created = index >= call.devices && call.contexts[index].references > 0;
    ensure!(is_created, INVALID_CONTEXT, "the context is primary, or destroyed already");
    call.contexts[index].references = 0;
    call.reset(index);
    call.thread().contexts.pop_if(|current| *current == index);
    Ok(())
}

pub(super) fn get_current(call: &mut Call, context: Out<Handle>) -> Result {
    context.set(call.thread().contexts.last().map_or(0, |&index| Context::handle(index)))
}

pub(super) fn set_current(call: &mut Call, context: Handle) -> Result {
    let index = (context != 0).then(|| call.context(context)).transpose()?;
    call.thread().contexts.pop();
    call.thread().contexts.extend(index);
    Ok(())
}

pub(super) fn push(call: &mut Call, context: Handle) -> Result {
    call.context(context).map(|index| call.thread().contexts.push(index))
}

pub(super) fn pop(call: &mut Call, context: Out<Handle>) -> Result {
    let Some(index) = call.thread().contexts.pop() else {
        bail!(INVALID_CONTEXT, "this thread has no current context");
    };
    context.set_if_wanted(Context::handle(index));
    Ok(())
}

pub(super) fn device(call: &mut Call, device: Out<i32>) -> Result {
    let index = *call.thread().contexts.last().ok_or(Code::INVALID_CONTEXT.quietly())?;
    device.set(call.contexts[index].accessor.device as i32)
}

pub(super) fn synchronise(call: &mut Call) -> Result {
    let context = call.current()?.context;
    let is_capturing = call.spoil_captures(|stream| stream.context == context);
    ensure!(!is_capturing, STREAM_CAPTURE_UNSUPPORTED, "illegal during capture");
    call.wait_for_context(context)
}

pub(super) fn priority_range(call: &mut Call, least: Out<i32>, greatest: Out<i32>) -> Result {
    least.set_if_wanted(0);
    greatest.set_if_wanted(super::stream::GREATEST_PRIORITY);
    call.current().map(drop)
}

pub(super) fn enable_peer_access(call: &mut Call, peer: Handle, flags: u32) -> Result {
    ensure!(flags == 0, INVALID_VALUE, "the flags must be 0");
    let (from, to) = (call.current()?, call.usable(call.context(peer)?)?);
    let is_possible = call.machine.can_access_peer(from.gpu, to.gpu);
    ensure!(
        is_possible,
        PEER_ACCESS_UNSUPPORTED,
        "device {} cannot reach device {}",
        from.device,
        to.device
    );
    let is_new = call.system.memory.peers.insert((from.context, to.context));
    if is_new { Ok(()) } else { Err(Code::PEER_ACCESS_ALREADY_ENABLED.quietly()) }
}

pub(super) fn disable_peer_access(call: &mut Call, peer: Handle) -> Result {
    let pair = (call.current()?.context, call.context(peer)?);
    ensure!(
        call.system.memory.peers.remove(&pair),
        PEER_ACCESS_NOT_ENABLED,
        "it was never enabled"
    );
    Ok(())
}
