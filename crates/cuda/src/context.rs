//! Contexts, and the rule that a call leaves the thread's own as it was.

use crate::sys::{self, Api, Handle};
use crate::{Device, Result, unless};
use std::cell::Cell;

thread_local! {
    /// The context of this thread's innermost [`Context::enter`], or 0.
    static ENTERED: Cell<Handle> = const { Cell::new(0) };
}

/// Puts the outer value of [`ENTERED`] back.
struct Entered(Handle);

impl Drop for Entered {
    fn drop(&mut self) {
        ENTERED.set(self.0);
    }
}

/// A context on one device.
#[derive(Clone, Copy)]
pub struct Context {
    device: Device,
    handle: Handle,
    /// The process that may use it.
    process: u32,
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        (self.handle, self.process) == (other.handle, other.process)
    }
}

impl Eq for Context {}

impl Context {
    pub(crate) fn new(device: Device, handle: Handle) -> Self {
        Self { device, handle, process: std::process::id() }
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Makes it the calling thread's context for good, as `cudaSetDevice` does.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the handle is a context.
        unsafe { self.api().cuCtxSetCurrent(self.handle) }
    }

    /// Runs `work`, which must not [make another current](Self::make_current), with this context
    /// current. Every method does so itself; doing it once around several saves their driver calls.
    #[inline]
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = Entered(ENTERED.replace(self.handle));
        if outer.0 == self.handle {
            return work();
        }
        let (api, mut current) = (self.api(), 0);
        // SAFETY: the pointer is to a local.
        unsafe { api.cuCtxGetCurrent(&mut current) }?;
        if current == self.handle {
            return work();
        }
        // SAFETY: the handle is a context.
        unsafe { api.cuCtxPushCurrent_v2(self.handle) }?;
        let result = work();
        // SAFETY: pops what was pushed; the pointer is to a local.
        let popped = unsafe { api.cuCtxPopCurrent_v2(&mut current) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Free and total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call(|api| unsafe { api.cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok((free, total))
    }

    /// Lets kernels here reach all that `peer` has from `cuMemAlloc`.
    pub fn enable_access(&self, peer: &Self) -> Result<()> {
        if self.device.handle == peer.device.handle {
            return Ok(());
        }
        // SAFETY: the handle is a context.
        let result = self.relaxed(|api| unsafe { api.cuCtxEnablePeerAccess(peer.handle, 0) });
        unless(sys::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, result).map(drop)
    }

    fn api(&self) -> &'static Api {
        self.device.driver.api
    }

    #[inline]
    pub(crate) fn call<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.enter(|| work(self.api()))
    }

    /// As [`Self::call`], for calls that a graph capture on any thread would otherwise forbid.
    pub(crate) fn relaxed<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.call(|api| {
            let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is to a local.
            unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
            let result = work(api);
            // SAFETY: as above.
            let restored = unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) };
            result.and_then(|value| restored.map(|()| value))
        })
    }

    /// Gives something back in a `Drop`. A forked child must leave the driver alone, and a failure
    /// means that the context is already lost, with all that it held.
    pub(crate) fn release(&self, work: impl FnOnce(&Api) -> Result<()>) {
        if self.process == std::process::id() {
            let _ = self.relaxed(work);
        }
    }
}
