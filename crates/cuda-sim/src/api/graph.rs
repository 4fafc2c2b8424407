//! Capture, graphs and user objects.

use super::pointers::{In, Out};
use super::stream::{HostFunction, callback};
use crate::driver::{Call, CaptureMode, Executable, Graph, Handle, Node, Step, UserObject, Work};
use crate::error::{Code, Result, bail, ensure};
use std::sync::Arc;

fn capture_mode(mode: u32) -> Result<CaptureMode> {
    let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
    let unknown = || Code::INVALID_VALUE.because(format_args!("there is no capture mode {mode}"));
    modes.get(mode as usize).copied().ok_or_else(unknown)
}

pub(super) fn exchange_mode(call: &mut Call, mode: Out<u32>) -> Result {
    mode.set(std::mem::replace(&mut call.thread().capture_mode, capture_mode(mode.given().get()?)?)
        as u32)
}

pub(super) fn begin_capture(call: &mut Call, stream: Handle, mode: u32) -> Result {
    call.stream(stream).and_then(|stream| call.begin_capture(stream, capture_mode(mode)?))
}

pub(super) fn end_capture(call: &mut Call, stream: Handle, graph: Out<Handle>) -> Result {
    graph.set(0)?;
    graph.set(call.stream(stream).and_then(|stream| call.end_capture(stream))?)
}

/// Writes the status, and gives the resolved stream and its graph if the capture is sound.
fn active_capture(
    call: &mut Call,
    stream: Handle,
    status: &Out<u32>,
) -> Result<Option<(Handle, Handle)>> {
    let handle = call.stream(stream)?;
    let stream = call.streams.get(handle)?;
    let mut blocking = call.streams.values().filter(|s| s.context == stream.context && s.blocking);
    let clashes = stream.is_legacy() && blocking.any(|stream| stream.capture.is_some());
    drop(blocking);
    ensure!(!clashes, STREAM_CAPTURE_IMPLICIT, "the legacy stream is queried during capture");
    match stream.capture {
        None => status.set(0).map(|()| None),
        Some((graph, _)) if call.captures.get(&graph).is_none_or(|capture| capture.invalid) => {
            status.set(2).map(|()| None)
        }
        Some((graph, _)) => status.set(1).map(|()| Some((handle, graph))),
    }
}

pub(super) fn is_capturing(call: &mut Call, stream: Handle, status: Out<u32>) -> Result {
    active_capture(call, stream, &status).map(drop)
}

pub(super) fn capture_id(
    call: &mut Call,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
) -> Result {
    active_capture(call, stream, &status)?.inspect(|&(_, graph)| id.set_if_wanted(graph));
    Ok(())
}

pub(super) fn capture_info(
    call: &mut Call,
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    nodes: Out<*const Handle>,
    count: Out<usize>,
) -> Result {
    if let Some((stream, _)) = active_capture(call, stream, &status)?
        && let Some((handle, frontier)) = &call.streams.get(stream)?.capture
    {
        id.set_if_wanted(*handle);
        graph.set_if_wanted(*handle);
        nodes.set_if_wanted(frontier.as_ptr());
        count.set_if_wanted(frontier.len());
    }
    Ok(())
}

pub(super) fn update_dependencies(
    call: &mut Call,
    stream: Handle,
    nodes: In<Handle>,
    count: usize,
    flags: u32,
) -> Result {
    const SET: u32 = 1;
    ensure!(flags <= SET, INVALID_VALUE, "bad flags {flags:#x}");
    let (stream, nodes, driver) = (call.stream(stream)?, nodes.all(count)?, &mut **call);
    let Some((graph, frontier)) = &mut driver.streams.get_mut(stream)?.capture else {
        bail!(ILLEGAL_STATE, "the stream is not being captured");
    };
    driver.graphs.get(*graph)?.check_nodes(&nodes)?;
    frontier.retain(|node| flags != SET && !nodes.contains(node));
    frontier.extend(nodes);
    Ok(())
}

pub(super) fn create(call: &mut Call, graph: Out<Handle>, flags: u32) -> Result {
    ensure!(flags == 0, INVALID_VALUE, "the flags must be 0");
    graph.set(call.graphs.insert(Graph::default()))
}

fn check_finished(call: &Call, graph: Handle) -> Result {
    ensure!(
        !call.captures.contains_key(&graph),
        ILLEGAL_STATE,
        "the graph is still being captured"
    );
    Ok(())
}

pub(super) fn destroy(call: &mut Call, graph: Handle) -> Result {
    check_finished(call, graph).and_then(|()| call.graphs.remove(graph)).map(drop)
}

/// `CUDA_HOST_NODE_PARAMS`
#[repr(C)]
pub(super) struct HostNode(HostFunction, usize);

pub(super) fn add_host_node(
    call: &mut Call,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    host: In<HostNode>,
) -> Result {
    let (context, HostNode(function, argument)) = (call.current()?.context, host.get()?);
    let step = Step::Work(Work::Host(callback(function, argument)?));
    node.set(call.graphs.get_mut(graph)?.add(Node { context, step, after: after.all(count)? })?)
}

pub(super) fn nodes(
    call: &mut Call,
    graph: Handle,
    nodes: Out<Handle>,
    count: Out<usize>,
) -> Result {
    let all = call.graphs.get(graph)?.nodes.keys().copied();
    if nodes.is_null() {
        return count.set(all.len());
    }
    nodes.set_all(all.clone().chain(std::iter::repeat(0)).take(count.given().get()?))?;
    count.set(all.len().min(count.given().get()?))
}

pub(super) fn instantiate(
    call: &mut Call,
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> Result {
    call.forbid_during_capture()?;
    check_finished(call, graph)?;
    let graph = call.graphs.get(graph)?.clone();
    executable.set(call.executables.insert(Executable { graph, last_launch: None }))
}

pub(super) fn upload(call: &mut Call, executable: Handle, stream: Handle) -> Result {
    call.stream(stream).and_then(|_| call.executables.get(executable)).map(drop)
}

pub(super) fn launch(call: &mut Call, executable: Handle, stream: Handle) -> Result {
    call.stream(stream).and_then(|stream| call.launch_graph(executable, stream))
}

pub(super) fn destroy_executable(call: &mut Call, executable: Handle) -> Result {
    call.executables.remove(executable).map(drop)
}

pub(super) fn create_object(
    call: &mut Call,
    object: Out<Handle>,
    argument: usize,
    destructor: HostFunction,
    references: u32,
    flags: u32,
) -> Result {
    ensure!(flags == 1, INVALID_VALUE, "the flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    check_references(references, i32::MAX as u32)?;
    object.set(0)?;
    let new = UserObject {
        destructor: callback(destructor, argument)?,
        callbacks: call.callbacks.clone(),
    };
    object.set(call.user_objects.insert((Arc::new(new), references)))
}

fn check_references(count: u32, most: u32) -> Result {
    ensure!(
        (1..=most).contains(&count),
        INVALID_VALUE,
        "{count} references, where {most} is the most"
    );
    Ok(())
}

pub(super) fn retain_object(call: &mut Call, object: Handle, count: u32) -> Result {
    let (_, held) = call.user_objects.get_mut(object)?;
    check_references(count, i32::MAX as u32 - *held).map(|()| *held += count)
}

pub(super) fn release_object(call: &mut Call, object: Handle, count: u32) -> Result {
    let (_, held) = call.user_objects.get_mut(object)?;
    check_references(count, *held).map(|()| *held -= count)?;
    call.user_objects.retain(|&(_, held)| held > 0);
    Ok(())
}

pub(super) fn give_object(
    call: &mut Call,
    graph: Handle,
    handle: Handle,
    count: u32,
    flags: u32,
) -> Result {
    const MOVE: u32 = 1;
    ensure!(flags <= MOVE, INVALID_VALUE, "bad flags {flags:#x}");
    let (object, held) = call.user_objects.get(handle)?.clone();
    check_references(count, if flags == MOVE { held } else { i32::MAX as u32 })?;
    let (_, given) = call.graphs.get_mut(graph)?.objects.entry(handle).or_insert((object, 0));
    *given = given.saturating_add(count);
    if flags == MOVE { release_object(call, handle, count) } else { Ok(()) }
}

pub(super) fn take_object(call: &mut Call, graph: Handle, object: Handle, count: u32) -> Result {
    let objects = &mut call.graphs.get_mut(graph)?.objects;
    let Some((_, held)) = objects.get_mut(&object) else {
        bail!(INVALID_VALUE, "the graph does not hold the object");
    };
    check_references(count, *held).map(|()| *held -= count)?;
    objects.retain(|_, &mut (_, held)| held > 0);
    Ok(())
}
