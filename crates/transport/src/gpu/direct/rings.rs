//! The slots at the ends of lanes.

use super::failure;
use crate::Result;
use crate::gpu::sizes::NET_SLOTS;
use crate::process::Descriptor;
use ferrule_base::info;
use ferrule_cuda::Buffer;
use ferrule_net::{Memory, MemoryKind, Properties, Region};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

/// [`NET_SLOTS`] slots, end to end.
#[derive(Clone)]
pub(in crate::gpu) struct Ring {
    /// Where kernels find it.
    address: u64,
    slot_bytes: usize,
    home: Home,
}

#[derive(Clone)]
enum Home {
    /// With the host's address for it.
    Host(usize),
    /// With its slab as a dma-buf, and the slab's address.
    Device(Option<(Arc<Descriptor>, u64)>),
}

impl Ring {
    pub(in crate::gpu) fn on_host(pointer: *mut u8, address: u64, slot_bytes: usize) -> Self {
        Self { address, slot_bytes, home: Home::Host(pointer.expose_provenance()) }
    }

    pub(super) fn is_on_device(&self) -> bool {
        matches!(self.home, Home::Device(_))
    }

    pub(super) fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// Where kernels find the slot of slice number `position`.
    pub(super) fn address(&self, position: u64) -> u64 {
        self.address + position % u64::from(NET_SLOTS) * self.slot_bytes as u64
    }

    fn pointer(&self, position: u64) -> *mut u8 {
        let offset = (self.address(position) - self.address) as usize;
        std::ptr::with_exposed_provenance_mut(match self.home {
            Home::Host(start) => start + offset,
            Home::Device(_) => self.address as usize + offset,
        })
    }

    /// The first `bytes` of that slot, for a plugin.
    pub(super) fn slot(&self, position: u64, bytes: usize, region: Region) -> ferrule_net::Buffer {
        ferrule_net::Buffer::new(self.pointer(position), bytes, region)
    }

    /// All of it, in the form that `device` registers best.
    pub(super) fn memory(&self, device: &Properties) -> Result<Memory> {
        let kind = match &self.home {
            Home::Host(_) => MemoryKind::Host,
            Home::Device(Some((file, start))) if device.dmabuf => {
                MemoryKind::DmaBuf { fd: file.as_fd().as_raw_fd(), offset: self.address - start }
            }
            Home::Device(_) if device.gpu_memory => MemoryKind::Gpu,
            Home::Device(_) => {
                return Err(failure(format_args!("{} cannot register GPU memory", device.name)));
            }
        };
        Ok(Memory { ptr: self.pointer(0), len: NET_SLOTS as usize * self.slot_bytes, kind })
    }
}

/// Rings in one GPU's memory that no lane has yet.
pub(in crate::gpu) struct Rings {
    next: Ring,
    left: usize,
}

impl Rings {
    /// Those in `range` of `slab`, which must outlive them.
    pub(in crate::gpu) fn new(
        slab: &Buffer,
        range: Range<usize>,
        slot_bytes: usize,
        dma_buf: bool,
    ) -> Self {
        let export = || slab.dma_buf().inspect_err(|why| info!(Net, "no dma-buf: {why}")).ok()?;
        let file = (dma_buf && !range.is_empty()).then(export).flatten();
        let home = Home::Device(file.map(|file| (Descriptor::adopt(file).into(), slab.address())));
        let next = Ring { address: slab.address() + range.start as u64, slot_bytes, home };
        Self { next, left: range.len() / (NET_SLOTS as usize * slot_bytes) }
    }

    pub(in crate::gpu) fn take(&mut self) -> Option<Ring> {
        self.left = self.left.checked_sub(1)?;
        let ring = self.next.clone();
        self.next.address += u64::from(NET_SLOTS) * ring.slot_bytes as u64;
        Some(ring)
    }
}
