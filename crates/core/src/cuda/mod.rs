//! The CUDA executor.

use crate::call::Call;
use crate::rank::Terms;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_graph::CostModel;
use std::sync::Arc;

/// A GPU that a rank is on.
pub(crate) enum Device {}

impl Device {
    /// GPU `ordinal`, or the calling thread's current one. `None` if there is no driver or device.
    pub(crate) fn open(_ordinal: Option<u32>, _settings: &Settings) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn ordinal(&self) -> u32 {
        match *self {}
    }

    /// What the other ranks need to know of it.
    pub(crate) fn card(&self) -> Vec<u8> {
        match *self {}
    }

    /// Memory for `ncclMemAlloc`.
    pub(crate) fn allocate(&self, _bytes: usize) -> Result<Allocation> {
        match *self {}
    }
}

/// GPU memory, freed on drop.
pub(crate) enum Allocation {}

impl Allocation {
    pub(crate) fn address(&self) -> usize {
        match *self {}
    }
}

/// A rank that is connecting its GPU. It may be polled from any thread.
pub(crate) enum Setup {}

impl Setup {
    pub(crate) fn new(device: &Device, _terms: &Terms, _settings: &Settings) -> Result<Self> {
        match *device {}
    }

    pub(crate) fn poll(&mut self) -> Result<Option<Engine>> {
        match *self {}
    }
}

/// A GPU rank's executor. It is dropped after [`Monitor::abort`], and then must not synchronise.
pub(crate) enum Engine {}

impl Engine {
    pub(crate) fn model(&self) -> &CostModel {
        match *self {}
    }

    pub(crate) fn monitor(&self) -> Arc<Monitor> {
        match *self {}
    }

    /// Whether all that was launched has ended.
    pub(crate) fn is_finished(&mut self) -> Result<bool> {
        match *self {}
    }
}

/// Reaches a rank's running kernels from any thread.
pub(crate) enum Monitor {}

impl Monitor {
    pub(crate) fn abort(&self) {
        match *self {}
    }

    /// A failure that a kernel or the proxy has found. Every call asks, so it is cheap.
    pub(crate) fn error(&self) -> Option<Error> {
        match *self {}
    }

    pub(crate) fn gpu_bytes(&self) -> u64 {
        match *self {}
    }
}

/// Puts one group's calls, for all its GPU ranks, on their streams.
///
/// # Safety
/// The calls' buffers stay valid until their streams have run them.
pub(crate) unsafe fn launch(_work: &mut [(&mut Engine, &[Call])]) -> Result<()> {
    Ok(())
}
