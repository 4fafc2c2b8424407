//! Running a kernel: blocks, their warps, and the warps' way to memory.

mod block;
mod bus;
mod warp;
mod weak;

pub(crate) use block::{Block, Turn};
pub(crate) use bus::{Access, Bus};
pub(crate) use weak::Weak;

use crate::counters::Counters;
use crate::memory::{Accessor, AddressSpace};
use crate::ptx::{Kernel, Program};
use std::fmt;
use std::sync::Arc;

/// What all the kernels of a process share.
pub(crate) struct System {
    pub memory: AddressSpace,
    pub weak: Option<Weak>,
    pub counters: Counters,
    /// Stores to another GPU vanish, as they do behind a misconfigured IOMMU.
    pub broken_p2p: bool,
}

impl System {
    /// Lands every buffered store, so that memory can be unmapped.
    pub(crate) fn settle(&mut self, blocks: &mut dyn Iterator<Item = &mut Block>) {
        if let Some(weak) = &mut self.weak {
            blocks.for_each(|block| block.retire(weak));
            weak.settle();
        }
    }
}

/// The extent of a grid or a block.
#[derive(Clone, Copy)]
pub(crate) struct Dimensions(pub [u32; 3]);

impl Dimensions {
    pub(crate) fn volume(self) -> usize {
        self.0.iter().fold(1, |volume, &extent| volume.saturating_mul(extent as usize))
    }

    pub(crate) fn position(self, index: usize) -> [u32; 3] {
        let [x, y, _] = self.0.map(|extent| extent as usize);
        [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
    }
}

/// A kernel with its configuration and arguments.
pub(crate) struct Launch {
    pub program: Arc<Program>,
    pub kernel: usize,
    pub accessor: Accessor,
    pub grid: Dimensions,
    pub block: Dimensions,
    pub dynamic_shared_bytes: usize,
    /// In words, for their alignment.
    pub arguments: Vec<u64>,
}

impl Launch {
    pub(crate) fn kernel(&self) -> &Kernel {
        &self.program.kernels[self.kernel]
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel {} on device {}", self.kernel().name, self.accessor.device)
    }
}
