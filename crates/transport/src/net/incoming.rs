//! The receiving half of a network link.

use super::frame::{COPIED, HEADER_BYTES, Header, LENT, NO_SLICE, frame_bytes};
use super::net_error;
use super::pool::Pool;
use crate::{Error, Result, SLOTS, Slice};
use ferrule_base::ErrorKind;
use ferrule_net::{Properties, Receiver, Request};
use std::collections::VecDeque;

struct Arrived {
    header: Header,
    /// Where the payload lies in the pool.
    buffer: usize,
    offset: usize,
}

pub(super) struct Incoming {
    /// Before `pool`, so that it is closed before the buffers go.
    receiver: Box<dyn Receiver>,
    pool: Pool,
    /// Receives to keep posted.
    depth: usize,
    posted: VecDeque<(usize, Request)>,
    /// The header of a lent slice, whose payload is the next message.
    announced: Option<Header>,
    arrived: VecDeque<Arrived>,
    released: u64,
    /// `released`, as the peer was last told it.
    reported: u64,
    /// A lent slice has been released since then.
    loan_returned: bool,
    /// Our slices that the peer has released.
    acknowledged: u64,
}

impl Incoming {
    pub(super) fn new(receiver: Box<dyn Receiver>, device: &Properties, slot_bytes: usize) -> Self {
        // A NIC that writes by itself needs receives ahead of it. Where we copy from the kernel,
        // one at a time keeps the data in the cache until it is reduced.
        let depth =
            if device.registration_pins { device.max_requests.min(SLOTS as usize) } else { 1 };
        Self {
            receiver,
            pool: Pool::new(slot_bytes),
            depth,
            posted: VecDeque::with_capacity(depth),
            announced: None,
            arrived: VecDeque::with_capacity(SLOTS as usize),
            released: 0,
            reported: 0,
            loan_returned: false,
            acknowledged: 0,
        }
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Whether the peer may be waiting for an acknowledgement that has found nothing to ride on.
    pub(super) fn owes_acknowledgement(&self) -> bool {
        self.loan_returned || self.released - self.reported >= SLOTS / 2
    }

    /// The acknowledgement to put in a frame that is going out.
    pub(super) fn acknowledge(&mut self) -> u64 {
        (self.reported, self.loan_returned) = (self.released, false);
        self.released
    }

    pub(super) fn has_slice(&self) -> bool {
        !self.arrived.is_empty()
    }

    pub(super) fn slice(&self) -> Slice {
        let &Arrived { header, buffer, offset } = &self.arrived[0];
        Slice {
            data: self.pool.address(buffer, offset),
            bytes: header.bytes as usize,
            fingerprint: header.fingerprint,
        }
    }

    pub(super) fn release(&mut self) {
        let Arrived { header, buffer, .. } = self.arrived.pop_front().expect("a slice was taken");
        self.released += 1;
        self.loan_returned |= header.kind == LENT;
        if self.arrived.front().is_none_or(|next| next.buffer != buffer) {
            self.pool.put(buffer);
        }
    }

    /// Takes in one message, and says whether there was one.
    pub(super) fn poll(&mut self) -> Result<bool> {
        while self.posted.len() < self.depth {
            let index = self.pool.take(&mut *self.receiver)?;
            // SAFETY: the buffer is out of the pool, and left alone, until the request is done.
            let request =
                unsafe { self.receiver.irecv(self.pool.buffer(index, self.pool.message_bytes())) };
            match request.map_err(net_error)? {
                Some(request) => self.posted.push_back((index, request)),
                None => {
                    self.pool.put(index);
                    break;
                }
            }
        }
        let Some(&(buffer, request)) = self.posted.front() else { return Ok(false) };
        let Some(len) = self.receiver.test(request).map_err(net_error)? else { return Ok(false) };
        self.posted.pop_front();
        self.unpack(buffer, len.min(self.pool.message_bytes())).ok_or_else(|| {
            Error::new(ErrorKind::System, "the network delivered a message damaged or out of order")
        })?;
        if self.arrived.back().is_none_or(|last| last.buffer != buffer) {
            self.pool.put(buffer);
        }
        Ok(true)
    }

    fn unpack(&mut self, buffer: usize, len: usize) -> Option<()> {
        if let Some(header) = self.announced.take() {
            self.arrived.push_back(Arrived { header, buffer, offset: 0 });
            return (header.bytes as usize <= len).then_some(());
        }
        let mut offset = 0;
        while offset + HEADER_BYTES <= len && self.announced.is_none() {
            // SAFETY: it is within the message, aligned, and any bits are a header.
            let header = unsafe { self.pool.address(buffer, offset).cast::<Header>().read() };
            let waiting = self.arrived.len() as u64;
            if header.number != self.released + waiting || waiting > SLOTS {
                return None;
            }
            self.acknowledged = header.acknowledged;
            match header.kind {
                NO_SLICE => {}
                COPIED => self.arrived.push_back(Arrived {
                    header,
                    buffer,
                    offset: offset + HEADER_BYTES,
                }),
                LENT => self.announced = Some(header),
                _ => return None,
            }
            offset += frame_bytes(if header.kind == COPIED { header.bytes as usize } else { 0 });
            if header.is_followed == 0 {
                return (offset <= len).then_some(());
            }
        }
        None
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.pool.deregister(&mut *self.receiver);
    }
}
