//! The things that handles stand for.

use super::CaptureMode;
use crate::error::{Code, Error, Result};
use crate::memory::{Accessor, Physical};
use crate::ptx::Program;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What callers take for a pointer. None is ever reused, so a stale one is always noticed.
pub(crate) type Handle = u64;

pub(super) fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0x5100_0000_0000_0000);
    NEXT.fetch_add(16, Relaxed)
}

pub(crate) struct Table<T> {
    noun: &'static str,
    items: FxHashMap<Handle, T>,
}

fn unknown(noun: &str, handle: Handle) -> Error {
    Code::INVALID_HANDLE.because(format_args!("{handle:#x} is not a live {noun}"))
}

impl<T> Table<T> {
    pub(super) fn new(noun: &'static str) -> Self {
        Table { noun, items: FxHashMap::default() }
    }

    pub(crate) fn insert(&mut self, item: T) -> Handle {
        let handle = new_handle();
        self.items.insert(handle, item);
        handle
    }

    pub(crate) fn get(&self, handle: Handle) -> Result<&T> {
        self.items.get(&handle).ok_or_else(|| unknown(self.noun, handle))
    }

    pub(crate) fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.items.get_mut(&handle).ok_or_else(|| unknown(self.noun, handle))
    }

    pub(crate) fn remove(&mut self, handle: Handle) -> Result<T> {
        self.items.remove(&handle).ok_or_else(|| unknown(self.noun, handle))
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.items.retain(|_, item| keep(item));
    }

    pub(crate) fn find(&self, test: impl Fn(&T) -> bool) -> Option<Handle> {
        self.items.iter().find(|(_, item)| test(item)).map(|(&handle, _)| handle)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.values_mut()
    }
}

pub(crate) struct Context {
    pub accessor: Accessor,
    /// At zero it is destroyed, or for a primary context not yet retained.
    pub references: usize,
    pub fault: Option<Code>,
    /// The latest task of each hardware queue.
    pub(super) queues: [Option<super::TaskId>; 32],
}

impl Context {
    const FIRST_HANDLE: Handle = 0x5000_0000_0000_0000;

    pub(crate) fn new(accessor: Accessor, references: usize) -> Context {
        Context { accessor, references, fault: None, queues: [None; 32] }
    }

    pub(crate) fn handle(index: usize) -> Handle {
        Context::FIRST_HANDLE + index as Handle
    }

    pub(crate) fn index(handle: Handle) -> usize {
        handle.wrapping_sub(Context::FIRST_HANDLE) as usize
    }
}

#[derive(Default)]
pub(crate) struct Thread {
    pub contexts: Vec<usize>,
    pub capture_mode: CaptureMode,
    /// It is the thread on which host functions run.
    pub runs_callbacks: bool,
}

pub(crate) struct Module {
    pub context: usize,
    pub program: Arc<Program>,
    /// Name, address and size.
    pub variables: Vec<(String, u64, usize)>,
}

pub(crate) struct Function {
    pub context: usize,
    pub module: Handle,
    pub kernel: usize,
    pub max_dynamic_shared_bytes: usize,
}

/// From `cuMemCreate`, or imported.
pub(crate) struct Allocation {
    pub memory: Arc<Physical>,
    pub exportable: bool,
}
