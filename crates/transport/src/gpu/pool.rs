//! Memory that lasts as long as a communicator.
//!
//! Growing may wait for running kernels, so each pool starts large enough for all but huge jobs.

use ferrule_cuda::{Buffer, Context, Pinned, Result, Stream};
use std::ptr::NonNull;
use std::sync::Arc;

/// Keeps what different blocks or processors write out of each other's cache lines.
const ALIGNMENT: usize = 128;
const SLAB: usize = 512 << 10;

/// Zeroed device memory that only this rank's kernels touch.
pub struct DevicePool {
    slabs: Vec<Buffer>,
    used: usize,
    stream: Stream,
    context: Context,
}

impl DevicePool {
    pub(super) fn new(context: &Context) -> Result<Self> {
        Ok(Self { slabs: Vec::new(), used: 0, stream: Stream::new(context)?, context: *context })
    }

    /// Makes room for `bytes` more than programs and counters usually need.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.grow(bytes + SLAB)
    }

    /// The address of `bytes` of zeros.
    pub fn take(&mut self, bytes: usize) -> Result<u64> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if self.slabs.last().is_none_or(|slab| self.used + bytes > slab.bytes()) {
            self.grow(bytes.max(4 * SLAB))?;
        }
        self.used += bytes;
        Ok(self.slabs[self.slabs.len() - 1].address() + (self.used - bytes) as u64)
    }

    /// All that it holds.
    pub fn bytes(&self) -> usize {
        self.slabs.iter().map(Buffer::bytes).sum()
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        let slab = Buffer::new(&self.context, bytes)?;
        slab.fill(0, bytes, 0, &self.stream)?;
        self.stream.synchronize()?;
        self.slabs.push(slab);
        self.used = 0;
        Ok(())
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
