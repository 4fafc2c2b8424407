//! Memory that lasts as long as a communicator.
//!
//! Growing may wait for running kernels, so each pool starts large enough for all but huge jobs.

use super::slabs::Block;
use crate::Result;
use ferrule_cuda::{Context, Pinned, Stream};
use std::ptr::NonNull;
use std::sync::Arc;

/// Keeps what different blocks or processors write out of each other's cache lines.
const ALIGNMENT: usize = 128;
const SLAB: usize = 512 << 10;

/// A rank's share of its GPU's pool, handed out as zeros.
pub struct DevicePool {
    blocks: Vec<Arc<Block>>,
    /// Of the last block.
    used: usize,
    mappable: bool,
    stream: Stream,
    context: Context,
}

impl DevicePool {
    pub(super) fn new(context: &Context, mappable: bool) -> Result<Self> {
        let stream = Stream::new(context)?;
        Ok(Self { blocks: Vec::new(), used: 0, mappable, stream, context: *context })
    }

    /// Takes a block whose first `shared` bytes are the caller's to offer to peers and NICs. After
    /// them come `own` bytes more than programs and counters usually need.
    pub(super) fn reserve(&mut self, shared: usize, own: usize) -> Result<Arc<Block>> {
        let block = self.grow(shared + own + SLAB)?;
        self.used = shared.next_multiple_of(ALIGNMENT);
        Ok(block)
    }

    /// The address of `bytes` of zeros, for this rank's kernels alone.
    pub fn take(&mut self, bytes: usize) -> Result<u64> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if self.blocks.last().is_none_or(|block| self.used + bytes > block.range.len()) {
            self.grow(bytes.max(SLAB))?;
        }
        self.used += bytes;
        Ok(self.blocks[self.blocks.len() - 1].address() + (self.used - bytes) as u64)
    }

    /// All that it holds.
    pub fn bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.range.len()).sum()
    }

    fn grow(&mut self, bytes: usize) -> Result<Arc<Block>> {
        let block = Arc::new(Block::new(&self.context, bytes, self.mappable, &self.stream)?);
        self.blocks.push(block.clone());
        self.used = 0;
        Ok(block)
    }
}

/// Zeroed host memory that kernels can reach.
pub struct HostPool {
    slabs: Vec<Arc<Pinned>>,
    used: usize,
    context: Context,
}

/// A part of a [`HostPool`], aligned to 128 bytes.
#[derive(Clone)]
pub struct Piece {
    slab: Arc<Pinned>,
    offset: usize,
}

impl HostPool {
    /// A pool that holds `reserve` bytes more than programs and work lists usually need.
    pub(super) fn new(context: &Context, reserve: usize) -> Result<Self> {
        let slab = Arc::new(Pinned::new(context, reserve + 2 * SLAB)?);
        Ok(Self { slabs: vec![slab], used: 0, context: *context })
    }

    /// `bytes` of zeros.
    pub fn take(&mut self, bytes: usize) -> Result<Piece> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if self.used + bytes > self.slabs[self.slabs.len() - 1].bytes() {
            self.slabs.push(Arc::new(Pinned::new(&self.context, bytes.max(16 * SLAB))?));
            self.used = 0;
        }
        self.used += bytes;
        Ok(Piece { slab: self.slabs[self.slabs.len() - 1].clone(), offset: self.used - bytes })
    }
}

impl Piece {
    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.slab.address() + self.offset as u64
    }

    /// Where the host finds it.
    pub fn pointer(&self) -> NonNull<u8> {
        // SAFETY: the piece lies in its slab.
        unsafe { self.slab.pointer().add(self.offset) }
    }
}
