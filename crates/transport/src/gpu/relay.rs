//! One connection of a proxy.
//!
//! To a kernel it is the far end of two FIFOs in pinned host memory. It copies slices between those
//! and a network [`Link`]. Of a slice whose data takes a [lane](super::direct), the link carries only
//! the fingerprint and the length.

use super::direct::{Inlet, Lane, Outlet, Ring};
use super::sizes::{CREDIT_BYTES, NET_SLOTS};
use super::{HostPool, Piece};
use crate::{Error, Link, Result};
use ferrule_base::{ErrorKind, Fingerprint, Protocol, Rank};
use ferrule_kernels::cuda::{Direction, FifoShape, Header};
use ferrule_kernels::host::copy_bytes;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

/// Marks a slice whose data takes the lane, in a bit of its fingerprint that no header has room for.
const BY_LANE: u64 = 1 << 63;

/// A credit, the address of the slots that a NIC reads, then a FIFO; with this end's count of slices.
pub(super) struct Fifo {
    memory: Piece,
    shape: FifoShape,
    position: u64,
}

impl Fifo {
    pub(super) fn new(shape: FifoShape, pool: &mut HostPool) -> Result<Self> {
        Ok(Self { memory: pool.take(CREDIT_BYTES + shape.bytes())?, shape, position: 0 })
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.address()
    }

    pub(super) fn slots(&self) -> Ring {
        let first = CREDIT_BYTES + self.shape.slot(0);
        let pointer = self.memory.pointer().as_ptr().wrapping_add(first);
        Ring::on_host(pointer, self.address() + first as u64, self.shape.slot_bytes as usize)
    }

    fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        // SAFETY: they lie in the piece, aligned, and kernels access them atomically too.
        unsafe { self.memory.pointer().add(offset).cast().as_ref() }
    }

    fn credit(&self) -> &AtomicU64 {
        &self.words::<2>(0)[0]
    }

    fn direct_slots(&self) -> &AtomicU64 {
        &self.words::<2>(0)[1]
    }

    fn header(&self) -> &[AtomicU64; 4] {
        self.words(CREDIT_BYTES + self.shape.header(self.position))
    }

    fn slot(&self) -> *mut u8 {
        // SAFETY: it lies in the piece.
        unsafe { self.memory.pointer().add(CREDIT_BYTES + self.shape.slot(self.position)).as_ptr() }
    }

    fn post(&mut self, header: Header) {
        header.post(self.header(), self.position);
        self.position += 1;
    }

    fn checked(&self, bytes: usize) -> Result<usize> {
        if bytes <= self.shape.slot_bytes as usize {
            return Ok(bytes);
        }
        Err(Error::new(
            ErrorKind::Internal,
            format_args!("a slice of {bytes} bytes overflows its slot"),
        ))
    }
}

/// Both directions of one connection.
pub(super) struct Relay {
    pub peer: Rank,
    link: Link,
    inlet: Option<Inlet>,
    outlet: Option<Outlet>,
    inbound: Fifo,
    outbound: Fifo,
    /// The header of the next inbound slice, while its data is still in the lane.
    announced: Option<Header>,
    /// The outbound slices that the link needs no more help with.
    settled: u64,
    /// Why each direction of the link, inbound first, is of no more use. A peer that has finished may
    /// leave, so that is a failure only once there is something to send. A kernel that waits to
    /// receive is the watchdog's case.
    broken: [Option<Error>; 2],
}

impl Relay {
    pub(super) fn new(peer: Rank, link: Link, inbound: Fifo, outbound: Fifo) -> Self {
        let (inlet, outlet, announced, broken) = Default::default();
        Self { peer, link, inlet, outlet, inbound, outbound, announced, settled: 0, broken }
    }

    pub(super) fn add_lane(&mut self, direction: Direction, lane: Lane) {
        match direction {
            Direction::Receive => self.inlet = Some(Inlet::new(lane)),
            Direction::Send => self.outlet = Some(Outlet::new(lane)),
        }
    }

    /// Says whether anything moved.
    pub(super) fn poll(&mut self, now: Instant) -> Result<bool> {
        let before = self.inbound.position + self.outbound.position;
        if let Some(inlet) = &mut self.inlet {
            let credit = self.inbound.credit().load(Ordering::Acquire);
            inlet.poll(credit, self.announced.is_some(), now)?;
        }
        if self.hand_over() && self.broken[0].is_none() {
            self.broken[0] = self.receive().err();
        }
        // A peer may take our last slice and leave before the plugin has told us that it went.
        if self.broken[1].is_none() {
            self.broken[1] = self.send().err();
        }
        let (fifo, mut delivered) = (&self.outbound, false);
        if let Some(outlet) = &mut self.outlet {
            delivered = outlet.poll(now)?;
            // Kernels poll this line, so it is written only when it changes.
            if fifo.direct_slots().load(Ordering::Relaxed) != outlet.slots() {
                fifo.direct_slots().store(outlet.slots(), Ordering::Release);
            }
        }
        let needed = self.outlet.as_ref().and_then(Outlet::oldest);
        let credit = self.settled.min(needed.unwrap_or(u64::MAX));
        if fifo.credit().load(Ordering::Relaxed) < credit {
            fifo.credit().store(credit, Ordering::Release);
        }

        let owes =
            self.settled < fifo.position || Header::poll(fifo.header(), fifo.position).is_some();
        let fatal = self.broken.iter().flatten().find(|why| why.kind() != ErrorKind::Remote);
        match fatal.or(self.broken[1].as_ref().filter(|_| owes)) {
            Some(error) => Err(error.clone()),
            None => Ok(delivered || self.inbound.position + fifo.position != before),
        }
    }

    fn send(&mut self) -> Result<()> {
        let fifo = &mut self.outbound;
        while let Some(header) = Header::poll(fifo.header(), fifo.position) {
            let Header { mut fingerprint, length, .. } = header;
            let (whole, length) = (fifo.checked(length as usize)?, length.to_le_bytes());
            let outlet = self.outlet.as_mut().filter(|outlet| outlet.takes(&header));
            let (data, bytes) = match outlet {
                Some(_) => (length.as_ptr(), length.len()),
                None => (fifo.slot().cast_const(), whole),
            };
            if !self.link.reserve(bytes)? {
                break;
            }
            if let Some(outlet) = outlet {
                outlet.push(fifo.position, whole);
                fingerprint.bytes |= BY_LANE;
            }
            // SAFETY: both hold `bytes`, and the kernel leaves its slot alone until credited.
            unsafe { copy_bytes(data, self.link.slot(bytes, Protocol::Simple), bytes) };
            self.link.publish(fingerprint, bytes, Protocol::Simple);
            fifo.position += 1;
        }
        // A kernel ends only once its last slice is credited: hold that back until it is on its way.
        let held = u64::from(!self.link.flush()?);
        self.settled = self.settled.max(fifo.position.saturating_sub(held));
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        while self.hand_over()
            && self.inbound.position - self.inbound.credit().load(Ordering::Acquire)
                < u64::from(NET_SLOTS)
            && self.link.has_slice(0, Protocol::Simple)?
        {
            let (slice, fifo) = (self.link.take()?, &mut self.inbound);
            let Fingerprint { bytes, call } = slice.fingerprint;
            let fingerprint = Fingerprint { bytes: bytes & !BY_LANE, call };
            if bytes & BY_LANE != 0 && slice.bytes == size_of::<u32>() {
                // SAFETY: the slice is that long.
                let length = u32::from_le_bytes(unsafe { slice.data.cast::<[u8; 4]>().read() });
                self.link.release()?;
                self.announced = Some(Header { fingerprint, length, place: 0 });
            } else {
                let length = fifo.checked(slice.bytes)?;
                // SAFETY: both hold `length`, and the kernel has given the slot back.
                unsafe { copy_bytes(slice.data, fifo.slot(), length) };
                self.link.release()?;
                fifo.post(Header { fingerprint, length: length as u32, place: 0 });
            }
        }
        Ok(())
    }

    /// Gives the kernel the slice that was announced, if its data has come. Says whether none is left.
    fn hand_over(&mut self) -> bool {
        if let (Some(header), Some(inlet)) = (self.announced, &mut self.inlet)
            && let Some(place) = inlet.take(self.inbound.position)
        {
            self.inbound.post(Header { place, ..header });
            self.announced = None;
        }
        self.announced.is_none()
    }
}
