//! Device memory, and sharing it with other devices and processes.

use crate::sys::{self, Access, AllocationProperties, Api, IpcHandle, Location};
use crate::{Context, Error, Result, Stream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// Device memory, freed or unmapped on drop.
pub struct Buffer {
    context: Context,
    address: u64,
    bytes: usize,
    origin: Origin,
}

enum Origin {
    Allocated,
    Opened,
    /// Memory from `cuMemCreate`, which lives until the last process unmaps it.
    Mapped(u64),
    /// Another's such memory, of which this many bytes are mapped.
    Imported(usize),
}

/// What another process needs to map a [`Buffer`].
pub enum Export {
    /// A descriptor of [`Buffer::mappable`] memory.
    Descriptor(OwnedFd),
    /// A legacy IPC handle, which the process that made it cannot open.
    Legacy([u8; 64]),
}

impl Buffer {
    /// Allocates at least `bytes`, uninitialised, with `cuMemAlloc`.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: the pointer is to a local.
        context.relaxed(|api| unsafe { api.cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(Self { context: *context, address, bytes, origin: Origin::Allocated })
    }

    /// Allocates at least `bytes`, uninitialised, as memory that is shared by descriptor.
    pub fn mappable(context: &Context, bytes: usize) -> Result<Self> {
        let rdma = sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        let properties = AllocationProperties {
            kind: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: location(context),
            win32: 0,
            compression: 0,
            gpu_direct_rdma: (context.device().attribute(rdma)? != 0).into(),
            reserved: [0; 6],
        };
        context.relaxed(|api| {
            let (mut unit, mut memory) = (0, 0);
            let minimum = sys::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            // SAFETY: the pointers are to locals.
            unsafe { api.cuMemGetAllocationGranularity(&mut unit, &properties, minimum) }?;
            // The driver refuses a length that cannot be rounded up.
            let bytes = bytes.max(1).checked_next_multiple_of(unit).unwrap_or(bytes);
            // SAFETY: as above.
            unsafe { api.cuMemCreate(&mut memory, bytes, &properties, 0) }?;
            Self::map(context, memory, bytes)
        })
    }

    /// Maps another process's buffer, whose [`Self::bytes`] is `bytes`.
    pub fn import(context: &Context, export: &Export, bytes: usize) -> Result<Self> {
        match export {
            Export::Descriptor(file) => Self::import_parts(context, &[(file.as_fd(), bytes)]),
            Export::Legacy(handle) => context.relaxed(|api| {
                let (mut address, flags) = (0, sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: the pointer is to a local, and the driver checks the handle.
                unsafe { api.cuIpcOpenMemHandle_v2(&mut address, IpcHandle(*handle), flags) }?;
                Ok(Self { context: *context, address, bytes, origin: Origin::Opened })
            }),
        }
    }

    /// Maps the memory behind some descriptors, each with its length, end to end.
    pub fn import_parts(context: &Context, parts: &[(BorrowedFd<'_>, usize)]) -> Result<Self> {
        let (mut address, bytes) = (0, parts.iter().map(|(_, bytes)| bytes).sum());
        context.relaxed(|api| {
            // SAFETY: the pointer is to a local.
            unsafe { api.cuMemAddressReserve(&mut address, bytes, 0, 0, 0) }?;
            let (origin, mut mapped) = (Origin::Imported(0), 0);
            let mut buffer = Self { context: *context, address, bytes, origin };
            for &(file, bytes) in parts {
                let (mut memory, kind) = (0, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
                let number = file.as_raw_fd() as usize as *mut _;
                // SAFETY: this kind of handle is the descriptor's number, passed as a pointer. The
                // range is reserved, and its mapping keeps the memory alive.
                unsafe {
                    api.cuMemImportFromShareableHandle(&mut memory, number, kind)?;
                    let outcome = api.cuMemMap(address + mapped as u64, bytes, 0, memory, 0);
                    api.cuMemRelease(memory).and(outcome)?;
                }
                mapped += bytes;
                buffer.origin = Origin::Imported(mapped);
            }
            buffer.grant(context).map(|()| buffer)
        })
    }

    /// Takes over `memory`, even on failure.
    fn map(context: &Context, memory: u64, bytes: usize) -> Result<Self> {
        let origin = Origin::Mapped(memory);
        let mut buffer = Self { context: *context, address: 0, bytes, origin };
        context.call(|api| {
            // SAFETY: the pointer is to a local.
            unsafe { api.cuMemAddressReserve(&mut buffer.address, bytes, 0, 0, 0) }?;
            // SAFETY: the range was just reserved.
            unsafe { api.cuMemMap(buffer.address, bytes, 0, memory, 0) }
        })?;
        buffer.grant(context).map(|()| buffer)
    }

    /// What another process passes to [`Self::import`].
    pub fn export(&self) -> Result<Export> {
        self.context.relaxed(|api| match self.origin {
            Origin::Mapped(memory) => export_mapped(api, memory),
            _ => export_allocated(api, self.address),
        })
    }

    /// Whether it is shared by descriptor, and so lives until the last process unmaps it.
    pub fn is_mappable(&self) -> bool {
        matches!(self.origin, Origin::Mapped(_) | Origin::Imported(_))
    }

    /// All of it as a dma-buf, for a NIC to register, if the driver makes those.
    pub fn dma_buf(&self) -> Result<Option<OwnedFd>> {
        if self.context.device().attribute(sys::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? == 0 {
            return Ok(None);
        }
        let (mut number, kind) = (-1, sys::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: the range is ours, and the driver opens the descriptor for us.
        self.context.relaxed(|api| unsafe {
            api.cuMemGetHandleForAddressRange(&mut number, self.address, self.bytes, kind, 0)?;
            Ok(Some(OwnedFd::from_raw_fd(number)))
        })
    }

    /// Lets kernels of `user`, a context of this process, use [`Self::address`].
    pub fn grant(&self, user: &Context) -> Result<()> {
        if !self.is_mappable() {
            return user.enable_access(&self.context);
        }
        let flags = sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = Access { location: location(user), flags };
        // SAFETY: the range is our mapping.
        user.relaxed(|api| unsafe { api.cuMemSetAccess(self.address, self.bytes, &access, 1) })
    }

    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The context that it was made or mapped in.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Copies `data` to `offset` after what `stream` holds, and waits for that.
    pub fn write(&self, offset: usize, data: &[u8], stream: &Stream) -> Result<()> {
        let (to, from) = (self.range(offset, data.len())?, data.as_ptr().cast());
        // SAFETY: both ranges are valid until the stream is idle.
        self.context.relaxed(|api| unsafe {
            api.cuMemcpyHtoDAsync_v2(to, from, data.len(), stream.handle().0)?;
            api.cuStreamSynchronize(stream.handle().0)
        })
    }

    /// Fills `data` from `offset` after what `stream` holds, and waits for that.
    pub fn read(&self, offset: usize, data: &mut [u8], stream: &Stream) -> Result<()> {
        let (from, to) = (self.range(offset, data.len())?, data.as_mut_ptr().cast());
        // SAFETY: both ranges are valid until the stream is idle.
        self.context.relaxed(|api| unsafe {
            api.cuMemcpyDtoHAsync_v2(to, from, data.len(), stream.handle().0)?;
            api.cuStreamSynchronize(stream.handle().0)
        })
    }

    /// Queues the setting of `bytes` at `offset` to `value`.
    pub fn fill(&self, offset: usize, bytes: usize, value: u8, stream: &Stream) -> Result<()> {
        let to = self.range(offset, bytes)?;
        // SAFETY: the range is ours, and the driver keeps it for work that is queued.
        self.context.call(|api| unsafe { api.cuMemsetD8Async(to, value, bytes, stream.handle().0) })
    }

    /// Queues a copy of the first `bytes` of `source` to the start of this buffer.
    pub fn copy_from(&self, source: &Self, bytes: usize, stream: &Stream) -> Result<()> {
        let (to, from) = (self.range(0, bytes)?, source.range(0, bytes)?);
        // SAFETY: the ranges are ours, and the driver keeps them for work that is queued.
        unsafe { self.context.copy(to, from, bytes, stream.handle()) }
    }

    fn range(&self, offset: usize, length: usize) -> Result<u64> {
        match offset.checked_add(length) {
            Some(end) if end <= self.bytes => Ok(self.address + offset as u64),
            _ => Err(Error::OutOfRange { offset, length, size: self.bytes }),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: each call undoes one that made this buffer.
        self.context.release(|api| unsafe {
            match self.origin {
                Origin::Allocated => api.cuMemFree_v2(self.address),
                Origin::Opened => api.cuIpcCloseMemHandle(self.address),
                Origin::Mapped(memory) if self.address == 0 => api.cuMemRelease(memory),
                Origin::Mapped(memory) => (api.cuMemUnmap(self.address, self.bytes))
                    .and(api.cuMemAddressFree(self.address, self.bytes))
                    .and(api.cuMemRelease(memory)),
                Origin::Imported(0) => api.cuMemAddressFree(self.address, self.bytes),
                Origin::Imported(mapped) => (api.cuMemUnmap(self.address, mapped))
                    .and(api.cuMemAddressFree(self.address, self.bytes)),
            }
        });
    }
}

/// A descriptor of memory from `cuMemCreate`.
pub(crate) fn export_mapped(api: &Api, memory: u64) -> Result<Export> {
    let (mut number, kind) = (-1, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    // SAFETY: this kind of handle is an `int`.
    unsafe { api.cuMemExportToShareableHandle((&raw mut number).cast(), memory, kind, 0) }?;
    // SAFETY: the driver opened the descriptor for us.
    Ok(Export::Descriptor(unsafe { OwnedFd::from_raw_fd(number) }))
}

/// A legacy handle of memory from `cuMemAlloc`.
pub(crate) fn export_allocated(api: &Api, address: u64) -> Result<Export> {
    let mut handle = IpcHandle([0; 64]);
    // SAFETY: the pointer is to a local.
    unsafe { api.cuIpcGetMemHandle(&mut handle, address) }?;
    Ok(Export::Legacy(handle.0))
}

fn location(context: &Context) -> Location {
    Location { kind: sys::CU_MEM_LOCATION_TYPE_DEVICE, id: context.device().handle }
}
