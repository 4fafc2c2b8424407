//! A C plugin's send or receive comm as a [`Sender`] or [`Receiver`].

use std::array;
use std::ffi::c_int;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::import::{Device, call};
use super::table::{MAX_GROUP, MAX_REQUESTS, PTR_CUDA, PTR_HOST, Ptr};
use crate::{
    Buffer, Connection, Error, ErrorKind, Memory, MemoryKind, Receiver, Region, Request, Result,
    Sender,
};

pub(super) struct Comm {
    device: Device,
    comm: Ptr,
    sends: bool,
    /// Indexed by [`Request`]. There is room for a flush beside each receive.
    slots: [Option<InFlight>; 2 * MAX_REQUESTS],
    /// Sends or receives in flight. Some plugins fail rather than refuse when they have too many.
    transfers: usize,
    /// A C plugin does not end these when the comm closes, and the memory would stay pinned.
    regions: Vec<Region>,
}

// SAFETY: a comm may move between threads.
unsafe impl Send for Comm {}

#[derive(Clone, Copy)]
struct InFlight {
    request: Ptr,
    /// The sizes posted. They stand if the plugin's `test` writes none, as FastSocket's does not.
    sizes: [c_int; MAX_GROUP],
    is_transfer: bool,
}

fn mhandle(region: Region) -> Ptr {
    with_exposed_provenance_mut(region.0 as usize)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// One field of each buffer, as the C array that a call takes.
fn column<T: Default>(buffers: &[Buffer], field: impl Fn(&Buffer) -> T) -> [T; MAX_GROUP] {
    array::from_fn(|i| buffers.get(i).map(&field).unwrap_or_default())
}

impl Comm {
    /// Takes over a send comm, unless it is null.
    pub(super) fn sender(device: &Device, comm: Ptr) -> Option<Self> {
        Self::new(device, comm, true)
    }

    /// Takes over a receive comm, unless it is null.
    pub(super) fn receiver(device: &Device, comm: Ptr) -> Option<Self> {
        // Its `test` fails as soon as any receive finds that the sender has closed, even while an
        // older one's data is still being read. NCCL posts no receive that may stay unmatched; we do.
        let max_requests =
            if device.library.name == "FastSocket" { 1 } else { device.max_requests };
        Self::new(&Device { max_requests, ..device.clone() }, comm, false)
    }

    fn new(device: &Device, comm: Ptr, sends: bool) -> Option<Self> {
        let (slots, regions) = ([None; 2 * MAX_REQUESTS], Vec::new());
        (!comm.is_null()).then(|| Self {
            device: device.clone(),
            comm,
            sends,
            slots,
            transfers: 0,
            regions,
        })
    }

    /// Calls `start` if there is room, and keeps the request that it gives, if any.
    fn post(
        &mut self,
        sizes: [c_int; MAX_GROUP],
        is_transfer: bool,
        start: impl FnOnce(&Self, &mut Ptr) -> Result<()>,
    ) -> Result<Option<Request>> {
        if is_transfer && self.transfers == self.device.max_requests {
            return Ok(None);
        }
        let index = self.slots.iter().position(Option::is_none);
        let index = index.ok_or_else(|| invalid("too many flushes are in flight".into()))?;
        // Newer plugins read this as flags, and some leave it alone to mean "not now".
        let mut request = null_mut();
        start(self, &mut request)?;
        if request.is_null() {
            return Ok(None);
        }
        self.slots[index] = Some(InFlight { request, sizes, is_transfer });
        self.transfers += usize::from(is_transfer);
        Ok(Some(Request(index as u64)))
    }

    /// A receive may offer more room than any message needs, or than an `int` holds.
    fn sizes(&self, buffers: &[Buffer]) -> [c_int; MAX_GROUP] {
        column(buffers, |buffer| buffer.len.min(self.device.max_message) as c_int)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        for region in std::mem::take(&mut self.regions) {
            let _ = self.deregister(region);
        }
        let library = &*self.device.library;
        if library.may_close() {
            // SAFETY: this is the comm's last use.
            let _ = unsafe {
                if self.sends {
                    call!(library, "closeSend", close_send(self.comm))
                } else {
                    call!(library, "closeRecv", close_recv(self.comm))
                }
            };
        }
    }
}

impl Connection for Comm {
    unsafe fn register(&mut self, Memory { ptr, len, kind }: Memory) -> Result<Region> {
        let (library, comm, data) = (&*self.device.library, self.comm, ptr.cast());
        let place = if kind == MemoryKind::Host { PTR_HOST } else { PTR_CUDA };
        let mut handle = null_mut();
        let out = &raw mut handle;
        // SAFETY: each version gets its own signature, and the caller vouches for the memory.
        unsafe {
            match (kind, library.version) {
                (MemoryKind::DmaBuf { fd, offset }, _) => {
                    call!(
                        library,
                        "regMrDmaBuf",
                        reg_mr_dmabuf(comm, data, len, place, offset, fd, out)
                    )
                }
                (_, 8..) => call!(library, "regMr", reg_mr.v8(comm, data, len, place, out)),
                (_, version) => {
                    let len = len.try_into().map_err(|_| {
                        invalid(format!(
                            "a v{version} plugin registers under 2 GiB, not {len} bytes"
                        ))
                    })?;
                    call!(library, "regMr", reg_mr.v6(comm, data, len, place, out))
                }
            }
        }?;
        let region = Region(handle.expose_provenance() as u64);
        self.regions.push(region);
        Ok(region)
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        // A plugin that caches registrations gives the same handle for several.
        if let Some(place) = self.regions.iter().rposition(|known| *known == region) {
            self.regions.swap_remove(place);
        }
        let library = &*self.device.library;
        if !library.may_close() {
            return Ok(());
        }
        // SAFETY: the region is a handle that this comm gave out.
        unsafe { call!(library, "deregMr", dereg_mr(self.comm, mhandle(region))) }
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        let mut size = [0];
        Ok(self.test_group(request, &mut size)?.then_some(size[0]))
    }
}

impl Sender for Comm {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        let (Buffer { len, tag, .. }, limit) = (buffer, self.device.max_message);
        if len > limit {
            return Err(invalid(format!("a message of {len} bytes is above the plugin's {limit}")));
        }
        let (data, region) = (buffer.ptr.cast(), mhandle(buffer.region));
        self.post(self.sizes(&[buffer]), true, |this, out| {
            let (library, comm) = (&*this.device.library, this.comm);
            // SAFETY: each version gets its own signature, and the caller vouches for the buffer.
            unsafe {
                match library.version {
                    ..=8 => {
                        call!(library, "isend", isend.v6(comm, data, len as _, tag, region, out))
                    }
                    9 => call!(library, "isend", isend.v9(comm, data, len, tag, region, out)),
                    _ => call!(
                        library,
                        "isend",
                        isend.v10(comm, data, len, tag, region, null_mut(), out)
                    ),
                }
            }
        })
    }
}

impl Receiver for Comm {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.irecv_group(&[buffer]) }
    }

    unsafe fn irecv_group(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        let (count, limit) = (buffers.len(), self.device.max_group);
        if !(1..=limit).contains(&count) {
            return Err(invalid(format!("a receive takes 1 to {limit} buffers, not {count}")));
        }
        let mut narrow = self.sizes(buffers);
        let mut wide = narrow.map(|size| size as usize);
        let mut data = column(buffers, |buffer| buffer.ptr.cast());
        let mut tags = column(buffers, |buffer| buffer.tag);
        let mut regions = column(buffers, |buffer| mhandle(buffer.region));
        let mut events = [null_mut(); MAX_GROUP];
        self.post(narrow, true, |this, out| {
            let (library, comm, n) = (&*this.device.library, this.comm, count as c_int);
            let (data, tags, regions) =
                (data.as_mut_ptr(), tags.as_mut_ptr(), regions.as_mut_ptr());
            let (narrow, wide, events) =
                (narrow.as_mut_ptr(), wide.as_mut_ptr(), events.as_mut_ptr());
            // SAFETY: each version gets its own signature, and the caller vouches for the buffers.
            unsafe {
                match library.version {
                    ..=8 => {
                        call!(library, "irecv", irecv.v6(comm, n, data, narrow, tags, regions, out))
                    }
                    9 => call!(library, "irecv", irecv.v9(comm, n, data, wide, tags, regions, out)),
                    _ => call!(
                        library,
                        "irecv",
                        irecv.v10(comm, n, data, wide, tags, regions, events, out)
                    ),
                }
            }
        })
    }

    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        if self.device.library.table.iflush.is_none() {
            return Ok(None);
        }
        let (mut data, mut region) = (buffer.ptr.cast(), mhandle(buffer.region));
        let mut sizes = self.sizes(&[buffer]);
        self.post(sizes, false, |this, out| {
            let (library, size) = (&*this.device.library, sizes.as_mut_ptr());
            // SAFETY: the caller vouches for the buffer.
            unsafe {
                call!(library, "iflush", iflush(this.comm, 1, &mut data, size, &mut region, out))
            }
        })
    }

    fn test_group(&mut self, request: Request, sizes: &mut [usize]) -> Result<bool> {
        let Some(&Some(mut flight)) = self.slots.get(request.0 as usize) else {
            return Err(invalid(format!(
                "request {} is not in flight on this connection",
                request.0
            )));
        };
        let (library, mut done) = (&*self.device.library, 0);
        // SAFETY: the request is in flight, and there is a size for each of its buffers.
        unsafe {
            call!(library, "test", test(flight.request, &mut done, flight.sizes.as_mut_ptr()))
        }?;
        if done != 0 {
            self.slots[request.0 as usize] = None;
            self.transfers -= usize::from(flight.is_transfer);
            sizes.iter_mut().zip(flight.sizes).for_each(|(to, size)| *to = size.max(0) as usize);
        }
        Ok(done != 0)
    }
}
