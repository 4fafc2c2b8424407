//! Streams, events and host functions.

use super::pointers::Out;
use crate::driver::{
    Call, Callback, Context, Event, EventState, Handle, Step, Stream, TaskId, Work,
};
use crate::error::{Code, Result, bail, ensure};
use std::ffi::c_void;

pub(super) const GREATEST_PRIORITY: i32 = -5;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
/// Of recording and waiting: during capture, the event stays outside the graph.
const EXTERNAL: u32 = 1;

pub(super) type HostFunction = Option<unsafe extern "C" fn(*mut c_void)>;

pub(super) fn callback(function: HostFunction, argument: usize) -> Result<Callback> {
    let Some(function) = function else { bail!(INVALID_VALUE, "the function is null") };
    Ok(Callback(function, argument))
}

pub(super) fn create(call: &mut Call, stream: Out<Handle>, flags: u32) -> Result {
    create_with_priority(call, stream, flags, 0)
}

pub(super) fn create_with_priority(
    call: &mut Call,
    stream: Out<Handle>,
    flags: u32,
    priority: i32,
) -> Result {
    ensure!(flags <= NON_BLOCKING, INVALID_VALUE, "bad flags {flags:#x}");
    let new =
        Stream::new(call.current()?.context, flags == 0, priority.clamp(GREATEST_PRIORITY, 0));
    stream.set(call.streams.insert(new))
}

/// Its work goes on.
pub(super) fn destroy(call: &mut Call, handle: Handle) -> Result {
    let is_origin = call.captures.values().any(|capture| capture.origin == handle);
    ensure!(!is_origin, STREAM_CAPTURE_UNSUPPORTED, "the stream's capture has not ended");
    call.streams.remove(handle).map(drop)
}

fn resolved(call: &mut Call, stream: Handle) -> Result<&Stream> {
    call.stream(stream).and_then(|stream| call.streams.get(stream))
}

pub(super) fn context(call: &mut Call, stream: Handle, context: Out<Handle>) -> Result {
    context.set(Context::handle(resolved(call, stream)?.context))
}

pub(super) fn flags(call: &mut Call, stream: Handle, flags: Out<u32>) -> Result {
    flags.set((!resolved(call, stream)?.blocking).into())
}

pub(super) fn priority(call: &mut Call, stream: Handle, priority: Out<i32>) -> Result {
    priority.set(resolved(call, stream)?.priority)
}

pub(super) fn id(call: &mut Call, stream: Handle, id: Out<u64>) -> Result {
    id.set(call.stream(stream)?)
}

/// The stream's context, and the tasks that must finish for it to be idle.
fn outstanding(call: &mut Call, stream: Handle) -> Result<(usize, Vec<TaskId>)> {
    let handle = call.stream(stream)?;
    let stream = call.streams.get(handle)?;
    let (context, is_legacy, last) = (stream.context, stream.is_legacy(), stream.last);
    if let Some((graph, _)) = stream.capture {
        call.capture(graph)?.invalid = true;
        bail!(STREAM_CAPTURE_UNSUPPORTED, "illegal during capture of the stream");
    }
    call.forbid_during_capture()?;
    Ok((context, if is_legacy { call.predecessors(handle)? } else { last.into_iter().collect() }))
}

pub(super) fn synchronise(call: &mut Call, stream: Handle) -> Result {
    let (context, tasks) = outstanding(call, stream)?;
    tasks.into_iter().try_for_each(|task| call.wait(context, Some(task)))
}

pub(super) fn query(call: &mut Call, stream: Handle) -> Result {
    let (_, tasks) = outstanding(call, stream)?;
    tasks.into_iter().try_for_each(|task| readiness(call, Some(task)))
}

fn readiness(call: &Call, task: Option<TaskId>) -> Result {
    if call.is_pending(task) { Err(Code::NOT_READY.quietly()) } else { Ok(()) }
}

pub(super) fn launch_host_function(
    call: &mut Call,
    stream: Handle,
    function: HostFunction,
    argument: usize,
) -> Result {
    let stream = call.stream(stream)?;
    call.enqueue(stream, Work::Host(callback(function, argument)?)).map(drop)
}

pub(super) fn wait_for_event(call: &mut Call, stream: Handle, event: Handle, flags: u32) -> Result {
    let stream = call.stream(stream)?;
    call.events.get(event)?;
    match flags {
        0 => call.wait_for_event(stream, event),
        EXTERNAL => call.capture_step(stream, Step::WaitForEvent(event)),
        _ => bail!(INVALID_VALUE, "bad flags {flags:#x}"),
    }
}

pub(super) fn create_event(call: &mut Call, event: Out<Handle>, flags: u32) -> Result {
    ensure!(flags < 4, NOT_SUPPORTED, "event flags {flags:#x} are not simulated");
    let (context, timed) = (call.current()?.context, flags & DISABLE_TIMING == 0);
    event.set(call.events.insert(Event { context, timed, state: EventState::Unrecorded }))
}

pub(super) fn destroy_event(call: &mut Call, event: Handle) -> Result {
    call.events.remove(event).map(drop)
}

pub(super) fn record(call: &mut Call, event: Handle, stream: Handle) -> Result {
    record_with_flags(call, event, stream, 0)
}

pub(super) fn record_with_flags(
    call: &mut Call,
    event: Handle,
    stream: Handle,
    flags: u32,
) -> Result {
    let stream = call.stream(stream)?;
    call.events.get(event)?;
    match flags {
        0 => call.record_event(event, stream),
        EXTERNAL => call.capture_step(stream, Step::RecordEvent(event)),
        _ => bail!(INVALID_VALUE, "bad flags {flags:#x}"),
    }
}

fn event_task(call: &mut Call, event: Handle) -> Result<(usize, Option<TaskId>)> {
    let context = call.usable(call.events.get(event)?.context)?.context;
    let task = call.recorded_task(event)?;
    call.forbid_during_capture().map(|()| (context, task))
}

pub(super) fn synchronise_event(call: &mut Call, event: Handle) -> Result {
    event_task(call, event).and_then(|(context, task)| call.wait(context, task))
}

pub(super) fn query_event(call: &mut Call, event: Handle) -> Result {
    event_task(call, event).and_then(|(_, task)| readiness(call, task))
}

pub(super) fn elapsed_time(
    call: &mut Call,
    milliseconds: Out<f32>,
    start: Handle,
    end: Handle,
) -> Result {
    let time = |event| {
        let event = call.events.get(event)?;
        call.usable(event.context)?;
        match &event.state {
            EventState::Recorded(_, time) if event.timed => {
                time.get().copied().ok_or(Code::NOT_READY.quietly())
            }
            _ => bail!(INVALID_HANDLE, "an event is unrecorded, or has timing disabled"),
        }
    };
    let (start, end) = (time(start)?, time(end)?);
    milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}
