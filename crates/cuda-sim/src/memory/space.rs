//! The unified address space of a process: what lies at each address, and who may touch it.

use super::{Cell, Mapping, Physical, guard};
use crate::error::{Code, Error, Result, bail, ensure};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

/// The unit of virtual memory management, and the least gap between two allocations.
pub(crate) const GRANULE: u64 = 2 << 20;
const ARENA_BYTES: usize = 1 << 40;

/// On whose behalf memory is touched.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Accessor {
    pub context: usize,
    /// The ordinal in this process, and the place in the machine.
    pub device: usize,
    pub gpu: usize,
}

pub(crate) enum Kind {
    /// From `cuMemAlloc`.
    Allocated(Arc<Physical>),
    /// A variable of a module.
    Variable(Arc<Physical>),
    /// From `cuIpcOpenMemHandle`, this many times.
    Opened(Arc<Physical>, usize),
    /// From `cuMemMap`, with a bit for each device that may read and that may write.
    Mapped { memory: Arc<Physical>, exportable: bool, readers: u64, writers: u64 },
    /// From `cuMemHostAlloc`.
    Pinned(Mapping),
    /// From `cuMemHostRegister`.
    Registered { portable: bool },
}

pub(crate) struct Region {
    pub start: u64,
    pub bytes: u64,
    pub kind: Kind,
    /// The context that made it. Mapped memory has none.
    pub owner: Option<Accessor>,
}

impl Region {
    /// The device memory behind it, unless it is the host's.
    pub(crate) fn physical(&self) -> Option<&Arc<Physical>> {
        match &self.kind {
            Kind::Allocated(memory)
            | Kind::Variable(memory)
            | Kind::Opened(memory, _)
            | Kind::Mapped { memory, .. } => Some(memory),
            Kind::Pinned(_) | Kind::Registered { .. } => None,
        }
    }

    /// The device memory behind it, if a NIC can register that.
    pub(crate) fn for_nics(&self) -> Option<&Arc<Physical>> {
        self.physical().filter(|memory| memory.rdma && !matches!(self.kind, Kind::Opened(..)))
    }

    pub(crate) fn end(&self) -> u64 {
        self.start + self.bytes
    }

    fn host(&self) -> *mut u8 {
        match (&self.kind, self.physical()) {
            (_, Some(memory)) => memory.mapping.address as *mut u8,
            (Kind::Pinned(mapping), _) => mapping.address as *mut u8,
            _ => self.start as *mut u8,
        }
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = match self.kind {
            Kind::Allocated(_) => "cuMemAlloc",
            Kind::Variable(_) => "a module",
            Kind::Opened(..) => "cuIpcOpenMemHandle",
            Kind::Mapped { .. } => "cuMemMap",
            Kind::Pinned(_) => "cuMemHostAlloc",
            Kind::Registered { .. } => "cuMemHostRegister",
        };
        write!(f, "the {} bytes at {:#x} from {origin}", self.bytes, self.start)
    }
}

/// Where memory is, as seen from a kernel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Device,
    Peer,
    Host,
    /// Shared, local or parameter memory.
    Private,
}

/// A range of addresses that a kernel may touch, and where the host keeps it.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: u64,
    pub bytes: u64,
    pub host: *mut u8,
    /// Not zero where each thread has its own copy.
    pub lane_stride: usize,
    pub place: Place,
}

impl Span {
    /// # Safety
    /// `address` is aligned to `bytes` and inside the span, whose memory is still mapped.
    #[inline(always)]
    pub(crate) unsafe fn cell(&self, address: u64, lane: usize, bytes: usize) -> Cell {
        let offset = (address - self.start) as usize + lane * self.lane_stride;
        // SAFETY: as the caller promised; `host` is aligned as `start` is.
        unsafe { Cell::new(self.host.add(offset), bytes) }
    }
}

pub(crate) struct AddressSpace {
    /// Device addresses are taken from here and never reused, so a stale one always faults.
    arena: Mapping,
    next: u64,
    pub regions: BTreeMap<u64, Region>,
    /// The sizes of the ranges from `cuMemAddressReserve`.
    pub reservations: BTreeMap<u64, u64>,
    /// (from, to) for each `cuCtxEnablePeerAccess`.
    pub peers: FxHashSet<(usize, usize)>,
}

impl AddressSpace {
    pub(crate) fn new() -> Result<AddressSpace> {
        let arena = Mapping::forbidden(ARENA_BYTES)?;
        let next = arena.address as u64;
        guard::install(next..next + ARENA_BYTES as u64);
        let (regions, reservations, peers) = Default::default();
        Ok(AddressSpace { arena, next, regions, reservations, peers })
    }

    pub(crate) fn is_device_address(&self, address: u64) -> bool {
        address.wrapping_sub(self.arena.address as u64) < ARENA_BYTES as u64
    }

    pub(crate) fn reserve(&mut self, bytes: u64, align: u64) -> Result<u64> {
        let start = (self.next + GRANULE).next_multiple_of(align.max(GRANULE));
        let fits = start.checked_add(bytes).is_some_and(|end| self.is_device_address(end));
        ensure!(fits, OUT_OF_MEMORY, "no {bytes} bytes of address space are left");
        self.next = start + bytes;
        Ok(start)
    }

    /// Gives device memory an address.
    pub(crate) fn place(&mut self, bytes: usize, kind: Kind, owner: Accessor) -> Result<u64> {
        let start = self.reserve(bytes as u64, GRANULE)?;
        self.regions.insert(start, Region { start, bytes: bytes as u64, kind, owner: Some(owner) });
        Ok(start)
    }

    /// The last region that starts at or below an address.
    fn below(&self, address: u64) -> Option<&Region> {
        self.regions.range(..=address).next_back().map(|(_, region)| region)
    }

    pub(crate) fn find(&self, address: u64) -> Option<&Region> {
        self.overlapping(address, 1)
    }

    pub(crate) fn overlapping(&self, start: u64, bytes: u64) -> Option<&Region> {
        self.below(start.saturating_add(bytes - 1)).filter(|region| region.end() > start)
    }

    /// Checks a kernel's access.
    pub(crate) fn span(
        &self,
        by: Accessor,
        address: u64,
        bytes: u64,
        writes: bool,
    ) -> Result<Span> {
        let region = self.below(address).filter(|region| address + bytes <= region.end());
        let region = region.ok_or_else(|| self.explain(Code::ILLEGAL_ADDRESS, address))?;
        match (&region.kind, region.owner) {
            (&Kind::Mapped { readers, writers, .. }, _) => {
                let allowed = if writes { writers } else { readers } >> by.device & 1 == 1;
                ensure!(allowed, ILLEGAL_ADDRESS, "cuMemSetAccess never allowed this on {region}");
            }
            (Kind::Pinned(_) | Kind::Registered { portable: true }, _) | (_, None) => {}
            (_, Some(owner)) if owner == by => {}
            (Kind::Registered { .. }, _) => {
                bail!(ILLEGAL_ADDRESS, "{region} are not portable, and belong to another context");
            }
            (_, Some(owner)) => ensure!(
                self.peers.contains(&(by.context, owner.context)),
                ILLEGAL_ADDRESS,
                "peer access to device {} was never enabled, for {region}",
                owner.device
            ),
        }
        let place = match region.physical() {
            Some(memory) if memory.gpu == by.gpu => Place::Device,
            Some(_) => Place::Peer,
            None => Place::Host,
        };
        Ok(Span {
            start: region.start,
            bytes: region.bytes,
            host: region.host(),
            lane_stride: 0,
            place,
        })
    }

    /// Checks a copy's access, which needs no peer access and may run over adjoining mappings.
    pub(crate) fn pieces(&self, mut address: u64, bytes: usize) -> Result<Vec<(*mut u8, usize)>> {
        let (end, mut pieces) = (address.saturating_add(bytes as u64), Vec::new());
        while address < end {
            let region = self.find(address);
            let region = region.ok_or_else(|| self.explain(Code::INVALID_VALUE, address))?;
            let is_closed = matches!(region.kind, Kind::Mapped { readers: 0, .. });
            ensure!(!is_closed, INVALID_VALUE, "cuMemSetAccess was never called on {region}");
            let length = region.end().min(end) - address;
            let host = region.host().wrapping_add((address - region.start) as usize);
            pieces.push((host, length as usize));
            address += length;
        }
        Ok(pieces)
    }

    #[cold]
    fn explain(&self, code: Code, address: u64) -> Error {
        let near = if self.is_device_address(address) { GRANULE / 2 } else { 4096 };
        let before = self.below(address).filter(|region| address < region.end() + near);
        let after = self.below(address.saturating_add(near)).filter(|r| r.start > address);
        code.because(match (before, after) {
            (Some(region), _) => format!("overrun of {region}"),
            (_, Some(region)) => format!("underrun of {region}"),
            _ if self.is_device_address(address) => {
                "device memory that is freed or unmapped".into()
            }
            _ => "neither device memory of this process nor pinned host memory".into(),
        })
    }
}
