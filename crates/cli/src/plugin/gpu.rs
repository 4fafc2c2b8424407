//! GPU memory for the checks.

use anyhow::{Context as _, ensure};
use ferrule_cuda::{Buffer, Context, Driver, Stream};
use ferrule_net::conformance::{Allocator, Block};
use ferrule_net::{Error, ErrorKind, Memory, MemoryKind, Result};
use std::borrow::Cow;
use std::fmt;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

pub(super) struct Gpu {
    context: Context,
    as_dma_buf: bool,
}

impl Gpu {
    pub(super) fn open(ordinal: u32, as_dma_buf: bool) -> anyhow::Result<Self> {
        let path = ferrule::raw::load_settings()?.cuda_driver;
        let driver = Driver::load(path.as_deref().map(Path::new))?
            .context("this --memory needs a GPU, but there is no NVIDIA driver or device")?;
        let count = driver.device_count()?;
        ensure!(ordinal < count, "--gpu {ordinal} does not exist: there are {count}");
        let context = driver.device(ordinal)?.primary_context()?;
        context.make_current()?;
        let gpu = Self { context, as_dma_buf };
        gpu.allocate(&[0]).with_context(|| format!("cannot use the memory of {gpu:?}"))?;
        Ok(gpu)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.context.device().ordinal())
    }
}

impl Allocator for Gpu {
    fn allocate(&self, bytes: &[u8]) -> Result<Box<dyn Block>> {
        // Plugins may call CUDA themselves, and expect the thread to have a context.
        self.context.make_current().map_err(refused)?;
        // A dma-buf holds whole pages.
        let allocate = if self.as_dma_buf { Buffer::mappable } else { Buffer::new };
        let buffer = allocate(&self.context, bytes.len()).map_err(refused)?;
        let none = || Error::new(ErrorKind::InvalidUsage, "its driver makes no dma-buf");
        let file = self.as_dma_buf.then(|| buffer.dma_buf().map_err(refused)?.ok_or_else(none));
        let stream = Stream::new(&self.context).map_err(refused)?;
        buffer.write(0, bytes, &stream).map_err(refused)?;
        Ok(Box::new(GpuBlock { file: file.transpose()?, len: bytes.len(), buffer, stream }))
    }
}

struct GpuBlock {
    file: Option<OwnedFd>,
    len: usize,
    buffer: Buffer,
    stream: Stream,
}

impl Block for GpuBlock {
    fn memory(&mut self) -> Memory {
        let ptr = self.buffer.address() as *mut u8;
        let exported = |file: &OwnedFd| MemoryKind::DmaBuf { fd: file.as_raw_fd(), offset: 0 };
        Memory { ptr, len: self.len, kind: self.file.as_ref().map_or(MemoryKind::Gpu, exported) }
    }

    fn fill(&mut self, byte: u8) -> Result<()> {
        let filled = self.buffer.fill(0, self.len, byte, &self.stream);
        filled.and_then(|()| self.stream.synchronize()).map_err(refused)
    }

    fn read(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len];
        self.buffer.read(0, &mut bytes, &self.stream).map_err(refused)?;
        Ok(bytes.into())
    }
}

fn refused(error: ferrule_cuda::Error) -> Error {
    Error::new(ErrorKind::System, error.to_string())
}
