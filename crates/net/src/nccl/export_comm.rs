//! A Rust back end as a C plugin: the entries that take a comm or a request.
//!
//! Every entry trusts the host to keep NCCL's rules for its pointers.

use std::ffi::c_int;
use std::fmt::Display;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::{array, slice};

use super::export::{answer, lock, release};
use super::table::{Code, MAX_GROUP, MAX_REQUESTS, Out, PTR_HOST, Ptr};
use crate::{
    Buffer, Connection, Error, ErrorKind, Memory, MemoryKind, Receiver, Region, Request, Result,
    Sender,
};

/// Each of a receiver's requests may stand for a group of sends.
const SLOTS: usize = MAX_REQUESTS * MAX_GROUP;

pub(super) enum End {
    Sender(Box<dyn Sender>),
    Receiver(Box<dyn Receiver>),
}

/// What a C comm points to.
struct Comm {
    /// NCCL registers memory on one thread while another moves data.
    state: Mutex<State>,
    /// `test` is given no comm, so a C request points to one of these.
    tickets: [Ticket; SLOTS],
}

struct Ticket {
    comm: *const Comm,
    slot: usize,
}

struct State {
    end: End,
    slots: [Option<InFlight>; SLOTS],
}

/// A receive or send is one request, with `buffers` sizes. A flush is one for each of its buffers.
#[derive(Clone, Copy)]
struct InFlight {
    request: Request,
    buffers: u8,
    /// The slot of the next part of the same flush.
    next: Option<u8>,
}

impl End {
    pub(super) fn give(self) -> Ptr {
        let state = Mutex::new(State { end: self, slots: [None; SLOTS] });
        let tickets = array::from_fn(|slot| Ticket { comm: std::ptr::null(), slot });
        let comm = Box::into_raw(Box::new(Comm { state, tickets }));
        // SAFETY: nobody else has the new comm yet.
        unsafe { &mut (*comm).tickets }.iter_mut().for_each(|ticket| ticket.comm = comm);
        comm.cast()
    }

    fn connection(&mut self) -> &mut dyn Connection {
        match self {
            Self::Sender(sender) => &mut **sender,
            Self::Receiver(receiver) => &mut **receiver,
        }
    }

    fn receiver(&mut self) -> Result<&mut dyn Receiver> {
        match self {
            Self::Sender(_) => Err(invalid("a send comm cannot receive")),
            Self::Receiver(receiver) => Ok(&mut **receiver),
        }
    }
}

impl State {
    /// Calls `start` if a slot is free, and gives that slot if it made a request.
    fn post(
        &mut self,
        buffers: usize,
        next: Option<u8>,
        start: impl FnOnce(&mut End) -> Result<Option<Request>>,
    ) -> Result<Option<u8>> {
        let Some(slot) = self.slots.iter().position(Option::is_none) else { return Ok(None) };
        let request = start(&mut self.end)?;
        self.slots[slot] =
            request.map(|request| InFlight { request, buffers: buffers as u8, next });
        Ok(request.map(|_| slot as u8))
    }

    /// How many of `sizes` were filled in, once the request in `slot` is done.
    fn test(&mut self, slot: usize, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        loop {
            let flight = self.slots[slot].ok_or_else(|| invalid("the request is not in flight"))?;
            let done = match flight.buffers.into() {
                ..=1 => self.end.connection().test(flight.request)?.map(|n| sizes[0] = n).is_some(),
                count => self.end.receiver()?.test_group(flight.request, &mut sizes[..count])?,
            };
            if !done {
                return Ok(None);
            }
            self.slots[slot] = flight.next.and_then(|next| self.slots[usize::from(next)].take());
            if self.slots[slot].is_none() {
                return Ok(Some(flight.buffers.into()));
            }
        }
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// `int` or `size_t`, according to the version.
pub(super) trait Size: Copy + Display + TryInto<usize> {
    fn bytes(self) -> Result<usize> {
        self.try_into().map_err(|_| invalid(format!("{self} is not a size")))
    }
}

impl Size for c_int {}
impl Size for usize {}

fn buffer(data: Ptr, size: impl Size, tag: c_int, mhandle: Ptr) -> Result<Buffer> {
    Ok(Buffer { ptr: data.cast(), len: size.bytes()?, region: Region(mhandle as u64), tag })
}

fn group_size(count: c_int) -> Result<usize> {
    let valid = usize::try_from(count).ok().filter(|count| (1..=MAX_GROUP).contains(count));
    valid.ok_or_else(|| invalid(format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}")))
}

/// # Safety
/// `comm` came from [`End::give`] and is still open.
unsafe fn open<'a>(comm: Ptr) -> &'a Comm {
    // SAFETY: the caller's promise.
    unsafe { &*comm.cast() }
}

/// Runs `start`, and puts the ticket of the slot that it gives, or null, in `out`.
///
/// # Safety
/// As [`open`], and `out` is a place for the result.
unsafe fn post(comm: Ptr, out: Out, start: impl FnOnce(&mut State) -> Result<Option<u8>>) -> Code {
    // SAFETY: the caller's promise.
    let (comm, out) = unsafe { (open(comm), &mut *out) };
    *out = null_mut();
    answer(|| {
        if let Some(slot) = start(&mut lock(&comm.state))? {
            *out = (&raw const comm.tickets[usize::from(slot)]).cast_mut().cast();
        }
        Ok(())
    })
}

/// # Safety
/// As [`post`], and the memory stays mapped while it is registered.
unsafe fn register(comm: Ptr, data: Ptr, size: impl Size, kind: MemoryKind, out: Out) -> Code {
    answer(|| {
        let memory = Memory { ptr: data.cast(), len: size.bytes()?, kind };
        // SAFETY: the caller's promise.
        unsafe {
            let region = lock(&open(comm).state).end.connection().register(memory)?;
            *out = without_provenance_mut(region.0 as usize);
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: Ptr,
    data: Ptr,
    size: S,
    place: c_int,
    out: Out,
) -> Code {
    let kind = if place == PTR_HOST { MemoryKind::Host } else { MemoryKind::Gpu };
    // SAFETY: NCCL's rules.
    unsafe { register(comm, data, size, kind, out) }
}

pub(super) unsafe extern "C" fn reg_mr_dmabuf(
    comm: Ptr,
    data: Ptr,
    size: usize,
    _: c_int,
    offset: u64,
    fd: c_int,
    out: Out,
) -> Code {
    // SAFETY: NCCL's rules.
    unsafe { register(comm, data, size, MemoryKind::DmaBuf { fd, offset }, out) }
}

pub(super) unsafe extern "C" fn dereg_mr(comm: Ptr, mhandle: Ptr) -> Code {
    // SAFETY: NCCL's rules.
    let comm = unsafe { open(comm) };
    answer(|| lock(&comm.state).end.connection().deregister(Region(mhandle as u64)))
}

pub(super) unsafe extern "C" fn isend<S: Size>(
    comm: Ptr,
    data: Ptr,
    size: S,
    tag: c_int,
    mhandle: Ptr,
    out: Out,
) -> Code {
    let start = |end: &mut End| match end {
        // SAFETY: NCCL's rules lend the buffer until the request is done.
        End::Sender(sender) => unsafe { sender.isend(buffer(data, size, tag, mhandle)?) },
        End::Receiver(_) => Err(invalid("a receive comm cannot send")),
    };
    // SAFETY: NCCL's rules.
    unsafe { post(comm, out, |state| state.post(1, None, start)) }
}

pub(super) unsafe extern "C" fn isend_v10(
    comm: Ptr,
    data: Ptr,
    size: usize,
    tag: c_int,
    mhandle: Ptr,
    _: Ptr,
    out: Out,
) -> Code {
    // SAFETY: the same arguments.
    unsafe { isend(comm, data, size, tag, mhandle, out) }
}

pub(super) unsafe extern "C" fn irecv<S: Size>(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut S,
    tags: *mut c_int,
    mhandles: *mut Ptr,
    out: Out,
) -> Code {
    let start = |state: &mut State| {
        let mut buffers = [Buffer::new(null_mut(), 0, Region::NONE); MAX_GROUP];
        let buffers = &mut buffers[..group_size(count)?];
        for (i, each) in buffers.iter_mut().enumerate() {
            // SAFETY: each array has `count` entries.
            *each = unsafe { buffer(*data.add(i), *sizes.add(i), *tags.add(i), *mhandles.add(i)) }?;
        }
        state.post(buffers.len(), None, |end| match *buffers {
            // SAFETY: NCCL's rules lend the buffer until the request is done.
            [buffer] => unsafe { end.receiver()?.irecv(buffer) },
            // SAFETY: likewise.
            _ => unsafe { end.receiver()?.irecv_group(buffers) },
        })
    };
    // SAFETY: NCCL's rules.
    unsafe { post(comm, out, start) }
}

pub(super) unsafe extern "C" fn irecv_v10(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut usize,
    tags: *mut c_int,
    mhandles: *mut Ptr,
    _: *mut Ptr,
    out: Out,
) -> Code {
    // SAFETY: the same arguments.
    unsafe { irecv(comm, count, data, sizes, tags, mhandles, out) }
}

pub(super) unsafe extern "C" fn iflush(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut c_int,
    mhandles: *mut Ptr,
    out: Out,
) -> Code {
    let start = |state: &mut State| {
        let count = group_size(count)?;
        // No request would mean "nothing to wait for", so this cannot be put off.
        if state.slots.iter().filter(|slot| slot.is_none()).count() < count {
            return Err(invalid("too many flushes are in flight"));
        }
        let mut chain = None;
        for i in 0..count {
            // SAFETY: each array has `count` entries.
            let buffer = unsafe { buffer(*data.add(i), *sizes.add(i), 0, *mhandles.add(i)) }?;
            if buffer.len > 0 {
                // SAFETY: by NCCL's rules the buffer is registered.
                let flush = |end: &mut End| unsafe { end.receiver()?.iflush(buffer) };
                chain = state.post(0, chain, flush)?.or(chain);
            }
        }
        Ok(chain)
    };
    // SAFETY: NCCL's rules.
    unsafe { post(comm, out, start) }
}

pub(super) unsafe extern "C" fn test(request: Ptr, done: *mut c_int, sizes: *mut c_int) -> Code {
    // SAFETY: a request is a ticket of an open comm, and `done` is a place for the result.
    let (ticket, done) = unsafe { (&*request.cast::<Ticket>(), &mut *done) };
    // SAFETY: likewise.
    let comm = unsafe { &*ticket.comm };
    *done = 0;
    answer(|| {
        let mut bytes = [0; MAX_GROUP];
        let Some(count) = lock(&comm.state).test(ticket.slot, &mut bytes)? else { return Ok(()) };
        *done = 1;
        if !sizes.is_null() {
            // SAFETY: there is a size for each of the request's buffers.
            let sizes = unsafe { slice::from_raw_parts_mut(sizes, count) };
            sizes
                .iter_mut()
                .zip(bytes)
                .for_each(|(to, n)| *to = n.try_into().unwrap_or(c_int::MAX));
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn close(comm: Ptr) -> Code {
    // SAFETY: the host gives what `End::give` made.
    unsafe { release::<Comm>(comm) }
}
