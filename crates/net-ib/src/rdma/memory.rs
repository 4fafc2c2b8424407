//! Registered memory: the host's buffers, and each end's control block.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::io;
use std::mem::{ManuallyDrop, offset_of};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use ferrule_net::{Buffer, Error, ErrorKind, Memory, MemoryKind, Region, Result};

use super::device::Device;
use crate::cache::Claim;
use crate::message::{MAX_REQUESTS, Offer, Target};
use crate::verbs::{Access, Local, Pinned};
use crate::words;

pub(super) struct Registration {
    pinned: Pinned,
    is_gpu: bool,
    is_writable: bool,
}

/// The registrations made through one end. A [`Region`] is the address of its claim, so any end on
/// the adapter can use it, with no look-up.
#[derive(Default)]
pub(super) struct Regions(HashMap<Region, Arc<Claim<Registration>>>);

impl Regions {
    /// Memory that cannot be written is taken only if `for_sending`.
    pub(super) fn register(
        &mut self,
        device: &Device,
        memory: Memory,
        for_sending: bool,
    ) -> Result<Region> {
        if memory.len == 0 {
            return Ok(Region::NONE);
        }
        let (context, start) = (&device.adapter.context, memory.ptr as usize);
        let (range, dmabuf) = match memory.kind {
            MemoryKind::Host => (whole_pages(start, memory.len), None),
            MemoryKind::Gpu if device.has_peer_memory => (whole_pages(start, memory.len), None),
            MemoryKind::DmaBuf { fd, offset } if device.properties.dmabuf => {
                (start..start.saturating_add(memory.len), Some((fd, offset)))
            }
            _ => {
                let remedy = "load nvidia-peermem, or use a dma-buf where the driver takes them";
                let message = format!("{} cannot register this GPU memory: {remedy}", device.port);
                return Err(invalid(message));
            }
        };
        let is_gpu = memory.kind != MemoryKind::Host;
        let pin = |write| {
            let relaxed_ordering = device.settings.relaxed_ordering == Some(true);
            // A flush reads.
            let access = Access { write, remote_read: is_gpu, relaxed_ordering };
            let pinned = match dmabuf {
                Some(dmabuf) => context.pin_dmabuf(dmabuf, range.clone(), access),
                None => context.pin(range.clone(), access),
            };
            pinned.map(|pinned| Registration { pinned, is_gpu, is_writable: write })
        };
        let suits = |it: &Registration| it.is_gpu == is_gpu && (it.is_writable || for_sending);
        let claim = device.adapter.registrations.claim(range.clone(), suits, || match pin(true) {
            Err(error) if for_sending && error.raw_os_error() == Some(libc::EFAULT) => pin(false),
            outcome => outcome,
        });
        let claim = Arc::new(claim.map_err(|error| {
            let kind = if is_gpu { "GPU" } else { "host" };
            pinning(device, &format!("registering {} bytes of {kind} memory", memory.len), &error)
        })?);
        let region = Region(Arc::as_ptr(&claim).expose_provenance() as u64);
        self.0.insert(region, claim);
        Ok(region)
    }

    pub(super) fn deregister(&mut self, region: Region) -> Result<()> {
        if region == Region::NONE || self.0.remove(&region).is_some() {
            return Ok(());
        }
        Err(invalid("the region was not registered through this connection"))
    }
}

/// A buffer as its own adapter knows it, and the key for peers.
///
/// # Safety
/// Its region is [`Region::NONE`] or is still registered.
#[inline]
pub(super) unsafe fn locate(buffer: &Buffer) -> Result<(Local, u32)> {
    let (start, bytes) = (buffer.ptr as usize, buffer.len);
    if bytes == 0 {
        return Ok((Local { address: 0, bytes, key: 0 }, 0));
    }
    let claim = std::ptr::with_exposed_provenance::<Claim<Registration>>(buffer.region.0 as usize);
    // SAFETY: the caller's promise.
    match unsafe { claim.as_ref() } {
        Some(Claim { range, registration, .. })
            if range.contains(&start) && bytes <= range.end - start =>
        {
            let Pinned { local_key, remote_key, .. } = registration.pinned;
            Ok((Local { address: start as u64, bytes, key: local_key }, remote_key))
        }
        _ => Err(invalid(format!("a buffer of {bytes} bytes is not within a registered region"))),
    }
}

#[repr(C)]
struct Block {
    /// The sender's ring is written from the receiver's.
    offers: [Offer; MAX_REQUESTS],
    /// The source and target of writes that prove a route, and the target of flushes.
    scratch: [u8; 4096],
}

/// The memory of our own that an end's peer writes to. It has its pages to itself.
pub(super) struct Control {
    block: NonNull<Block>,
    pinned: ManuallyDrop<Pinned>,
    layout: Layout,
}

// SAFETY: it owns the block.
unsafe impl Send for Control {}

impl Control {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let layout = Layout::new::<Block>().align_to(page_size()).expect("it is small");
        let layout = layout.pad_to_align();
        // SAFETY: the layout is not empty, and all zeros is a `Block`.
        let Some(block) = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }) else {
            alloc::handle_alloc_error(layout)
        };
        let start = block.as_ptr().expose_provenance();
        let access = Access { write: true, remote_read: false, relaxed_ordering: false };
        match device.adapter.context.pin(start..start + layout.size(), access) {
            Ok(pinned) => {
                Ok(Self { block: block.cast(), pinned: ManuallyDrop::new(pinned), layout })
            }
            Err(error) => {
                // SAFETY: it was allocated so, and nothing has it.
                unsafe { alloc::dealloc(block.as_ptr(), layout) };
                Err(pinning(device, "registering a connection's control block", &error))
            }
        }
    }

    /// The address and key by which the peer knows it.
    pub(super) fn remote(&self) -> (u64, u32) {
        (self.block.as_ptr() as u64, self.pinned.remote_key)
    }

    /// A part of this block, and the same part of the one at `peer`.
    fn part(&self, offset: usize, bytes: usize, peer: (u64, u32)) -> (Local, (u64, u32)) {
        let address = self.block.as_ptr() as u64 + offset as u64;
        (Local { address, bytes, key: self.pinned.local_key }, (peer.0 + offset as u64, peer.1))
    }

    pub(super) fn scratch(&self, bytes: usize, peer: (u64, u32)) -> (Local, (u64, u32)) {
        self.part(offset_of!(Block, scratch), bytes.min(4096), peer)
    }

    /// Puts an offer in the ring, and gives where it lies here and is to go at `peer`.
    #[inline]
    pub(super) fn stage(
        &mut self,
        slot: usize,
        targets: &[Target],
        peer: (u64, u32),
    ) -> (Local, (u64, u32)) {
        // SAFETY: nothing else writes a receiver's ring.
        let offer = unsafe { &mut (*self.block.as_ptr()).offers[slot] };
        offer[..targets.len()].copy_from_slice(targets);
        self.part(offset_of!(Block, offers) + slot * size_of::<Offer>(), size_of_val(targets), peer)
    }

    /// A target of an offer whose completion has been seen.
    #[inline]
    pub(super) fn target(&self, slot: usize, index: usize) -> Target {
        // SAFETY: the peer leaves the slot alone until all its targets have been filled.
        unsafe { (&raw const (*self.block.as_ptr()).offers[slot][index]).read_volatile() }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // SAFETY: neither is used again, and the adapter lets go before the memory does.
        unsafe {
            ManuallyDrop::drop(&mut self.pinned);
            alloc::dealloc(self.block.as_ptr().cast(), self.layout);
        }
    }
}

fn page_size() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Pages are what is pinned, so neighbours within them may as well share a registration.
fn whole_pages(start: usize, len: usize) -> Range<usize> {
    let page = page_size();
    let end = start.saturating_add(len).checked_next_multiple_of(page);
    start / page * page..end.unwrap_or(usize::MAX)
}

fn memlock_limit() -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is a place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit
}

/// Lifts the soft limit to the hard one: launchers often pass on a login node's low value.
pub(super) fn lift_memlock_limit() {
    let most = memlock_limit().rlim_max;
    // SAFETY: it only reads the limit.
    unsafe {
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: most, rlim_max: most })
    };
}

/// The error of a verb that pins memory, as those that make queues do too.
pub(super) fn pinning(device: &Device, doing: &str, error: &io::Error) -> Error {
    let limit = Some(memlock_limit().rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY);
    words::pinning(&format!("{doing} on {}", device.port), error, limit)
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
