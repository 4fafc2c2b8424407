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
        // SAFETY: the pointers are to locals, and an executable outlives its graph.
        stream.context.call(|api| unsafe {
            api.cuStreamEndCapture(stream.handle().0, &mut graph)?;
            api.cuGraphInstantiateWithFlags(&mut executable, graph, 0)
                .and(api.cuGraphDestroy(graph))
        })?;
        Ok(Self { context: stream.context, executable })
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
