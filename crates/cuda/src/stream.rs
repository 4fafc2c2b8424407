//! Streams and events.

use crate::sys::{self, Handle};
use crate::{Context, Result, unless};
use std::time::Duration;

/// Anyone's `CUstream`, the default streams included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StreamHandle(pub(crate) Handle);

impl StreamHandle {
    /// # Safety
    /// `raw` must be a `CUstream` that outlives every use of the result.
    pub unsafe fn from_raw(raw: usize) -> Self {
        Self(raw)
    }

    /// The `CUstream`.
    pub fn raw(self) -> usize {
        self.0
    }
}

/// A stream of our own, which never waits for the default stream.
pub struct Stream {
    pub(crate) context: Context,
    handle: Handle,
}

impl Stream {
    /// Creates one.
    pub fn new(context: &Context) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        context.relaxed(|api| unsafe {
            api.cuStreamCreate(&mut handle, sys::CU_STREAM_NON_BLOCKING)
        })?;
        Ok(Self { context: *context, handle })
    }

    /// Its handle, good while it lives.
    pub fn handle(&self) -> StreamHandle {
        StreamHandle(self.handle)
    }

    /// Waits for all that it holds.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is a stream.
        self.context.relaxed(|api| unsafe { api.cuStreamSynchronize(self.handle) })
    }

    /// Whether all that it held is done.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is a stream.
        let result = self.context.relaxed(|api| unsafe { api.cuStreamQuery(self.handle) });
        unless(sys::CUDA_ERROR_NOT_READY, result)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is a stream, and not used again.
        self.context.release(|api| unsafe { api.cuStreamDestroy_v2(self.handle) });
    }
}

impl Context {
    /// Records someone else's event.
    ///
    /// # Safety
    /// `event` must be a `CUevent`.
    pub unsafe fn record(&self, event: usize, on: StreamHandle) -> Result<()> {
        // SAFETY: our caller vouches for the event.
        self.call(|api| unsafe { api.cuEventRecordWithFlags(event, on.0, 0) })
    }

    /// Queues a copy between device addresses.
    ///
    /// # Safety
    /// Both ranges must be valid, and not overlap, until the copy is done.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize, on: StreamHandle) -> Result<()> {
        // SAFETY: our caller vouches for the ranges.
        self.call(|api| unsafe { api.cuMemcpyDtoDAsync_v2(to, from, bytes, on.0) })
    }
}

/// A point in a stream.
pub struct Event {
    context: Context,
    handle: Handle,
}

impl Event {
    /// An event for ordering only, which is the cheaper kind.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_flags(context, sys::CU_EVENT_DISABLE_TIMING)
    }

    /// An event for [`Self::since`].
    pub fn timed(context: &Context) -> Result<Self> {
        Self::with_flags(context, 0)
    }

    fn with_flags(context: &Context, flags: u32) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        context.relaxed(|api| unsafe { api.cuEventCreate(&mut handle, flags) })?;
        Ok(Self { context: *context, handle })
    }

    /// Moves the event to the present end of `stream`.
    pub fn record(&self, stream: StreamHandle) -> Result<()> {
        self.record_with(stream, 0)
    }

    /// On a stream that is being captured: each replay records the event here.
    pub fn record_on_replay(&self, stream: StreamHandle) -> Result<()> {
        self.record_with(stream, sys::CU_EVENT_RECORD_EXTERNAL)
    }

    /// Makes what is later queued on `stream` wait for the event as it was last recorded.
    pub fn hold(&self, stream: StreamHandle) -> Result<()> {
        self.hold_with(stream, 0)
    }

    /// On a stream that is being captured: each replay waits here for the event.
    pub fn hold_on_replay(&self, stream: StreamHandle) -> Result<()> {
        self.hold_with(stream, sys::CU_EVENT_WAIT_EXTERNAL)
    }

    fn record_with(&self, stream: StreamHandle, flags: u32) -> Result<()> {
        // SAFETY: the handles are an event and a stream.
        self.context.call(|api| unsafe { api.cuEventRecordWithFlags(self.handle, stream.0, flags) })
    }

    fn hold_with(&self, stream: StreamHandle, flags: u32) -> Result<()> {
        // SAFETY: the handles are a stream and an event.
        self.context.call(|api| unsafe { api.cuStreamWaitEvent(stream.0, self.handle, flags) })
    }

    /// Whether its stream has got there. True of an event that was never recorded.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the handle is an event.
        let result = self.context.relaxed(|api| unsafe { api.cuEventQuery(self.handle) });
        unless(sys::CUDA_ERROR_NOT_READY, result)
    }

    /// The time from `start` to this event. Both must be timed, and reached.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the handles are events, and the pointer is to a local.
        self.context.relaxed(|api| unsafe {
            api.cuEventElapsedTime(&mut milliseconds, start.handle, self.handle)
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is an event, and not used again.
        self.context.release(|api| unsafe { api.cuEventDestroy_v2(self.handle) });
    }
}
