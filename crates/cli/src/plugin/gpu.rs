//! GPU memory for the checks.

use anyhow::{Context as _, ensure};
use ferrule_cuda::{Buffer, Context, Driver, Stream};
use ferrule_net::conformance::{Allocator, Block};
use ferrule_net::{Error, ErrorKind, Memory, MemoryKind, Result};
use std::borrow::Cow;
use std::fmt;
use std::path::Path;

pub(super) struct Gpu(Context);

impl Gpu {
    pub(super) fn open(ordinal: u32) -> anyhow::Result<Self> {
        let path = ferrule::raw::load_settings()?.cuda_driver;
        let driver = Driver::load(path.as_deref().map(Path::new))?
            .context("--memory gpu needs a GPU, but there is no NVIDIA driver or device")?;
        let count = driver.device_count()?;
        ensure!(ordinal < count, "--gpu {ordinal} does not exist: there are {count}");
        let context = driver.device(ordinal)?.primary_context()?;
        context.make_current()?;
        Ok(Self(context))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.0.device().ordinal())
    }
}

impl Allocator for Gpu {
    fn allocate(&self, bytes: &[u8]) -> Result<Box<dyn Block>> {
        // Plugins may call CUDA themselves, and expect the thread to have a context.
        self.0.make_current().map_err(refused)?;
        let buffer = Buffer::new(&self.0, bytes.len()).map_err(refused)?;
        let stream = Stream::new(&self.0).map_err(refused)?;
        buffer.write(0, bytes, &stream).map_err(refused)?;
        Ok(Box::new(GpuBlock { buffer, stream }))
    }
}

struct GpuBlock {
    buffer: Buffer,
    stream: Stream,
}

impl Block for GpuBlock {
    fn memory(&mut self) -> Memory {
        let ptr = self.buffer.address() as *mut u8;
        Memory { ptr, len: self.buffer.bytes(), kind: MemoryKind::Gpu }
    }

    fn fill(&mut self, byte: u8) -> Result<()> {
        let filled = self.buffer.fill(0, self.buffer.bytes(), byte, &self.stream);
        filled.and_then(|()| self.stream.synchronize()).map_err(refused)
    }

    fn read(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.buffer.bytes()];
        self.buffer.read(0, &mut bytes, &self.stream).map_err(refused)?;
        Ok(bytes.into())
    }
}

fn refused(error: ferrule_cuda::Error) -> Error {
    Error::new(ErrorKind::System, error.to_string())
}
