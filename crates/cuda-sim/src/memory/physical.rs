//! The pages behind an allocation.

use super::GARBAGE;
use crate::error::{Code, Result, ensure};
use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

/// A memfd's name tells an importer which GPU the memory is on, and whether NICs can reach it.
const NAME: &str = "cuda-sim-gpu-";
const RDMA: &str = "-rdma";

pub(crate) struct Mapping {
    pub address: usize,
    pub bytes: usize,
}

impl Mapping {
    fn new(bytes: usize, protection: c_int, flags: c_int, descriptor: c_int) -> Result<Mapping> {
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, descriptor, 0) };
        let mapped = address != libc::MAP_FAILED;
        ensure!(mapped, OUT_OF_MEMORY, "cannot map {bytes} bytes: {}", io::Error::last_os_error());
        Ok(Mapping { address: address as usize, bytes })
    }

    /// Addresses that fault when touched.
    pub(super) fn forbidden(bytes: usize) -> Result<Mapping> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        Mapping::new(bytes, libc::PROT_NONE, flags, -1)
    }

    pub(crate) fn host(bytes: usize) -> Result<Mapping> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        Mapping::new(bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1).map(Mapping::soiled)
    }

    fn shared(file: &File, bytes: usize) -> Result<Mapping> {
        Mapping::new(bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn soiled(self) -> Mapping {
        // SAFETY: the mapping is writable, and no one else has seen it yet.
        unsafe { ptr::write_bytes(self.address as *mut u8, GARBAGE, self.bytes) };
        self
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: regions keep their mapping alive, and nothing reaches it but through them.
        unsafe { libc::munmap(self.address as *mut _, self.bytes) };
    }
}

/// How much of a GPU's memory this process has taken.
pub(crate) struct Usage {
    pub capacity: usize,
    used: AtomicUsize,
}

impl Usage {
    pub(crate) fn new(capacity: usize) -> Arc<Usage> {
        Arc::new(Usage { capacity, used: AtomicUsize::new(0) })
    }

    pub(crate) fn free(&self) -> usize {
        self.capacity - self.used.load(Relaxed)
    }
}

pub(crate) struct Physical {
    pub file: File,
    pub mapping: Mapping,
    /// The GPU's place in the machine, which all processes agree on.
    pub gpu: usize,
    /// The same in all processes.
    pub inode: u64,
    pub rdma: bool,
    /// Imported memory is charged to its exporter.
    charged_to: Option<Arc<Usage>>,
}

impl Physical {
    pub(crate) fn new(
        gpu: usize,
        bytes: usize,
        rdma: bool,
        usage: &Arc<Usage>,
    ) -> Result<Arc<Physical>> {
        let free = usage.free();
        ensure!(bytes <= free, OUT_OF_MEMORY, "{bytes} bytes wanted, {free} free");
        let name = CString::new(format!("{NAME}{gpu}{}", if rdma { RDMA } else { "" }))
            .unwrap_or_default();
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(descriptor >= 0, OUT_OF_MEMORY, "memfd_create: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new, and ours.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(bytes as u64)?;
        let mapping = Mapping::shared(&file, bytes)?.soiled();
        usage.used.fetch_add(bytes, Relaxed);
        let inode = file.metadata()?.ino();
        Ok(Arc::new(Physical { file, mapping, gpu, inode, rdma, charged_to: Some(usage.clone()) }))
    }

    /// Maps the memory behind a descriptor of `process`, which may be `self`.
    pub(crate) fn import(process: &str, descriptor: c_int) -> Result<Arc<Physical>> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let gpu = fs::read_link(&path).ok().and_then(|name| {
            let name = name.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
            let name = name.trim_end_matches(" (deleted)");
            Some((name.trim_end_matches(RDMA).parse().ok()?, name.ends_with(RDMA)))
        });
        let absent = || Code::INVALID_VALUE.because(format_args!("{path} is not device memory"));
        let (gpu, rdma) = gpu.ok_or_else(absent)?;
        let file = File::options().read(true).write(true).open(&path)?;
        let mapping = Mapping::shared(&file, file.metadata()?.len() as usize)?;
        let inode = file.metadata()?.ino();
        Ok(Arc::new(Physical { file, mapping, gpu, inode, rdma, charged_to: None }))
    }

    /// Lets the exporter see that this process has imported it, until it is dropped.
    pub(crate) fn mark_open(&self) -> Result {
        Ok(self.file.lock_shared()?)
    }

    pub(crate) fn is_open_elsewhere(&self) -> bool {
        self.file.try_lock().map(|()| self.file.unlock()).is_err()
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if let Some(usage) = &self.charged_to {
            usage.used.fetch_sub(self.mapping.bytes, Relaxed);
        }
    }
}
