//! CUDA graphs: noticing a caller's capture, and making our own for tests and benchmarks.

use crate::sys::{self, Handle};
use crate::{Context, Result, Stream, StreamHandle};
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

/// A capture in progress.
#[derive(Clone, Copy)]
pub struct Capture {
    context: Context,
    id: u64,
    graph: Handle,
}

impl Capture {
    /// The capture that `stream` is part of, if any.
    #[inline]
    pub fn of(context: &Context, stream: StreamHandle) -> Result<Option<Self>> {
        let (mut status, mut id, mut graph) = (0, 0, 0);
        let (nodes, count) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, or null where that is allowed.
        context.call(|api| unsafe {
            api.cuStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, nodes, count)
        })?;
        let capture = Self { context: *context, id, graph };
        Ok((status != sys::CU_STREAM_CAPTURE_STATUS_NONE).then_some(capture))
    }

    /// A number that no other capture in this process has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Makes `follower`'s next work depend on just what `leader`'s does, which must come after all
    /// that `follower` has had. An event would leave the old edges too, and the driver replays a
    /// plain chain of kernels faster than a graph with branches.
    pub fn follow(&self, follower: StreamHandle, leader: StreamHandle) -> Result<()> {
        let (mut status, mut nodes, mut count) = (0, ptr::null(), 0);
        let (id, graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals or null, and the nodes last until `leader` is next used.
        self.context.call(|api| unsafe {
            api.cuStreamGetCaptureInfo_v2(
                leader.0,
                &mut status,
                id,
                graph,
                &mut nodes,
                &mut count,
            )?;
            let flags = sys::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
            api.cuStreamUpdateCaptureDependencies(follower.0, nodes, count, flags)
        })
    }

    /// Holds a clone of `token` until the graph, and every executable made from it, is gone. The
    /// clone is dropped on a thread that must not call CUDA, hence a token and not a resource.
    pub fn keep(&self, token: &Arc<()>) -> Result<()> {
        unsafe extern "C" fn release(token: *mut c_void) {
            // SAFETY: this is the pointer made below, and the driver calls us once.
            drop(unsafe { Arc::from_raw(token.cast::<()>().cast_const()) });
        }
        let token = Arc::into_raw(token.clone()).cast_mut().cast();
        let (mut object, flags) = (0, sys::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
        // SAFETY: the pointer is to a local, and the graph takes over the object's one reference.
        self.context.relaxed(|api| unsafe {
            api.cuUserObjectCreate(&mut object, token, release, 1, flags)?;
            api.cuGraphRetainUserObject(self.graph, object, 1, sys::CU_GRAPH_USER_OBJECT_MOVE)
        })
    }
}

/// Captured work that can be replayed.
pub struct Graph {
    context: Context,
    executable: Handle,
}

impl Graph {
    /// Starts to capture what is queued on `stream`, in CUDA's strictest mode.
    pub fn begin(stream: &Stream) -> Result<()> {
        let (handle, mode) = (stream.handle().0, sys::CU_STREAM_CAPTURE_MODE_GLOBAL);
        // SAFETY: the handle is a stream.
        stream.context.call(|api| unsafe { api.cuStreamBeginCapture_v2(handle, mode) })
    }

    /// Ends the capture that this thread began on `stream`.
    pub fn end(stream: &Stream) -> Result<Self> {
        let (mut graph, mut executable) = (0, 0);
        let (context, handle) = (stream.context, stream.handle().0);
        // SAFETY: the pointer is to a local.
        context.call(|api| unsafe { api.cuStreamEndCapture(handle, &mut graph) })?;
        // Relaxed, since another thread may still be capturing.
        // SAFETY: the pointer is to a local, and an executable outlives its graph.
        context.relaxed(|api| unsafe {
            api.cuGraphInstantiateWithFlags(&mut executable, graph, 0)
                .and(api.cuGraphDestroy(graph))
        })?;
        Ok(Self { context, executable })
    }

    /// Queues a replay.
    ///
    /// # Safety
    /// All that the captured work uses must still be valid, until the replay is done.
    pub unsafe fn launch(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: our caller vouches for the work.
        self.context.call(|api| unsafe { api.cuGraphLaunch(self.executable, stream.0) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is an executable graph, and not used again.
        self.context.release(|api| unsafe { api.cuGraphExecDestroy(self.executable) });
    }
}
