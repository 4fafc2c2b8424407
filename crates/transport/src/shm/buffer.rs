//! Buffers for users that other processes can map, and so read in place.

use super::LEAST_LOAN;
use crate::process::{Descriptor, PerProcess, forks, lock};
use crate::{Mapping, Result};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Resource, getrlimit};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

static BUFFERS: PerProcess<Mutex<BTreeMap<usize, (Extent, Descriptor)>>> = PerProcess::new();
/// Raised whenever a buffer comes or goes, so that links can keep a copy of the list.
static EDITION: AtomicU64 = AtomicU64::new(0);

/// Where a buffer lies in this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    /// Never 0, and never used again.
    pub number: u64,
    pub start: usize,
    pub len: usize,
}

/// Zeroed, page-aligned host memory that ranks on the same host read without a copy.
#[derive(Debug)]
pub struct SharedBuffer {
    memory: Mapping,
    /// [`forks`], when it was made.
    forks: u32,
}

impl SharedBuffer {
    /// Allocates `len` bytes, at least 1. Sharing them takes a file descriptor, so memory that is
    /// too small to lend is private, as is any once buffers hold a quarter of the descriptors.
    pub fn new(len: usize) -> Result<Self> {
        // The kernel grants a memfd of any size, but judges a private mapping as it does malloc's.
        let (private, forks) = (Mapping::private_inheritable(len)?, forks());
        let mut buffers = lock(BUFFERS.get());
        let room = getrlimit(Resource::Nofile)
            .current
            .is_none_or(|limit| (buffers.len() as u64) < limit / 4);
        let shared = (room && len >= LEAST_LOAN).then(|| Mapping::create_inheritable(len));
        let Some(Ok((memory, file))) = shared else { return Ok(Self { memory: private, forks }) };
        let start = memory.as_ptr() as usize;
        file.unshare_at_fork(start, len);
        let number = EDITION.fetch_add(1, Ordering::Release) + 1;
        buffers.insert(start, (Extent { number, start, len }, file));
        Ok(Self { memory, forks })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        let Some((extent, file)) = lock(BUFFERS.get()).remove(&(self.as_ptr() as usize)) else {
            return;
        };
        EDITION.fetch_add(1, Ordering::Release);
        // Peers unmap it only when they next hear from us, but the pages can go now, unless a
        // child has them too.
        if self.forks == forks() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&file, flags, 0, extent.len.next_multiple_of(4096) as u64);
        }
    }
}

#[inline]
pub(super) fn edition() -> u64 {
    EDITION.load(Ordering::Acquire)
}

/// All buffers, by address.
pub(super) fn extents() -> Vec<Extent> {
    lock(BUFFERS.get()).values().map(|&(extent, _)| extent).collect()
}

/// A descriptor of a buffer, to give to a peer.
pub(super) fn file(extent: Extent) -> Option<Descriptor> {
    lock(BUFFERS.get()).get(&extent.start)?.1.duplicate().ok()
}
