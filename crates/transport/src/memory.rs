//! Mapped memory. Shared memory is a memfd: no `/dev/shm` quota, and nothing left by a crash.

use crate::process::{Descriptor, Generation};
use crate::{Error, Result};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ptr::{self, NonNull};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// An error unless `bytes` of address space are free, and some more. A failed heap allocation aborts
/// the process, so what can fail politely must do so while there is still room to report it.
pub(crate) fn check_headroom(bytes: usize) -> rustix::io::Result<()> {
    let (len, access) = (bytes + (2 << 20), ProtFlags::empty());
    // SAFETY: the kernel picks an unused address, which is given straight back.
    unsafe { mm::munmap(mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?, len) }
}

/// Page-aligned memory, zero at first, that takes up room only as it is touched.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    generation: Generation,
}

// SAFETY: a mapping is an address range; all access goes through raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Memory of this process's own.
    pub fn private(len: usize) -> Result<Self> {
        Self::private_inheritable(len).map(Self::not_inherited)
    }

    /// As [`Self::private`], but a forked child has a copy.
    pub(crate) fn private_inheritable(len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let mapped =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Self::new(mapped, len)
    }

    /// New shared memory, and the descriptor by which other processes map it.
    pub fn create(len: usize) -> Result<(Self, Descriptor)> {
        Self::create_inheritable(len).map(|(mapping, file)| (mapping.not_inherited(), file))
    }

    /// The first `len` bytes of the shared memory behind `file`.
    pub fn open(file: &Descriptor, len: usize) -> Result<Self> {
        // Touching a page past the file's end would be a SIGBUS.
        let size =
            fstat(file).map_err(|cause| Error::system("examine shared memory", cause))?.st_size;
        if (size as u64) < len as u64 {
            let cause = std::io::Error::other(format!("it has only {size}"));
            return Err(Error::system(format_args!("map {len} bytes of shared memory"), cause));
        }
        Ok(Self::shared(file, len)?.not_inherited())
    }

    /// As [`Self::create`], but a forked child has it too.
    pub(crate) fn create_inheritable(len: usize) -> Result<(Self, Descriptor)> {
        let failed =
            |cause| Error::system(format_args!("create {len} bytes of shared memory"), cause);
        let file =
            Descriptor::open(|| memfd_create("ferrule", MemfdFlags::CLOEXEC)).map_err(failed)?;
        ftruncate(&file, len as u64).map_err(failed)?;
        Ok((Self::shared(&file, len)?, file))
    }

    fn shared(file: &Descriptor, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        Self::new(
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) },
            len,
        )
    }

    fn new(mapped: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let failed = |cause| Error::system(format_args!("map {len} bytes"), cause);
        let start = mapped.map_err(failed)?;
        let start = NonNull::new(start.cast()).expect("the kernel never picks address 0");
        let mapping = Self { start, len, generation: Generation::current() };
        check_headroom(0).map_err(failed).map(|()| mapping)
    }

    fn not_inherited(self) -> Self {
        // SAFETY: it changes nothing in this process. If it fails, a child only holds more memory.
        let _ = unsafe { mm::madvise(self.as_ptr().cast(), self.len, Advice::LinuxDontFork) };
        self
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a child, something else may be mapped here by now.
        if !self.is_inherited() {
            // SAFETY: it is ours, and whoever used its pointer has also kept it alive.
            let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
        }
    }
}
