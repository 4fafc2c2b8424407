//! A rank's buffers, in host or GPU memory.

use anyhow::{Context as _, Result};
use ferrule::{Config, raw};
use ferrule_cuda::{Buffer, Context, Stream};
use std::alloc::{self, Layout};
use std::rc::Rc;

/// The most that one [`Memory::write`] or [`Memory::read`] moves.
pub(super) const PIECE_BYTES: usize = 2 << 20;

pub(super) struct Gpu {
    pub context: Context,
    pub stream: Stream,
    /// What `ncclMemAlloc` gives is only an address, so copies to and from the host stop here.
    staging: Buffer,
}

impl Gpu {
    pub(super) fn new(context: Context) -> Result<Self> {
        let (stream, staging) = (Stream::new(&context)?, Buffer::new(&context, PIECE_BYTES)?);
        Ok(Self { context, stream, staging })
    }
}

pub(super) struct Memory {
    start: *mut u8,
    bytes: usize,
    gpu: Option<Rc<Gpu>>,
    origin: Origin,
}

enum Origin {
    Heap(Layout),
    Device { _owner: Buffer },
    Library,
}

impl Memory {
    /// Ordinary memory, as a program's own would be.
    pub(super) fn new(bytes: usize, gpu: Option<Rc<Gpu>>) -> Result<Self> {
        let refused = || format!("cannot allocate {bytes} bytes");
        let (start, origin) = if let Some(gpu) = &gpu {
            let buffer = Buffer::new(&gpu.context, bytes).with_context(refused)?;
            (buffer.address() as *mut u8, Origin::Device { _owner: buffer })
        } else {
            let layout = Layout::from_size_align(bytes.max(1), 4096)?;
            // SAFETY: the layout is not empty.
            let start = std::ptr::NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
            (start.with_context(refused)?.as_ptr(), Origin::Heap(layout))
        };
        Ok(Self { start, bytes, gpu, origin })
    }

    /// Memory from `ncclMemAlloc`, on the device of `config` and `gpu`.
    pub(super) fn from_library(
        bytes: usize,
        config: &Config,
        gpu: Option<Rc<Gpu>>,
    ) -> Result<Self> {
        let start = raw::allocate(bytes.max(1), config)?;
        Ok(Self { start, bytes, gpu, origin: Origin::Library })
    }

    /// The address of `bytes` at `offset`, which must lie within.
    pub(super) fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.bytes, "a case is larger than the sweep's last size");
        self.start.wrapping_add(offset)
    }

    /// Copies `data` to `offset`. No call may be running.
    pub(super) fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let (to, bytes) = (self.at(offset, data.len()), data.len());
        if let Some(Gpu { context, stream, staging }) = self.gpu.as_deref() {
            staging.write(0, data, stream)?;
            // SAFETY: both ranges have been checked, and are in different allocations.
            unsafe { context.copy(to as u64, staging.address(), bytes, stream.handle()) }?;
        } else {
            // SAFETY: the range is ours, and no reference to it exists.
            unsafe { to.copy_from_nonoverlapping(data.as_ptr(), bytes) };
        }
        Ok(())
    }

    /// Fills `data` from `offset`. No call may be running.
    pub(super) fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let (from, bytes) = (self.at(offset, data.len()), data.len());
        if let Some(Gpu { context, stream, staging }) = self.gpu.as_deref() {
            assert!(bytes <= staging.bytes());
            // SAFETY: both ranges have been checked, and are in different allocations.
            unsafe { context.copy(staging.address(), from as u64, bytes, stream.handle()) }?;
            staging.read(0, data, stream)?;
        } else {
            // SAFETY: the range is ours and initialised, and no reference to it exists.
            unsafe { from.copy_to_nonoverlapping(data.as_mut_ptr(), bytes) };
        }
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: it was allocated with this layout, and its calls have ended.
            Origin::Heap(layout) => unsafe { alloc::dealloc(self.start, layout) },
            // SAFETY: its calls have ended.
            Origin::Library => drop(unsafe { raw::free(self.start) }),
            Origin::Device { .. } => {}
        }
    }
}
