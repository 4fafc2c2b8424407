//! The receiving half of a network link.

use super::RESUMES;
use super::frame::{COPIED, HEADER_BYTES, Header, KEPT, LENT, Mark, NO_SLICE, frame_bytes};
use super::pool::Pool;
use crate::{SLOTS, Slice};
use ferrule_base::Fingerprint;
use ferrule_net::{Buffer, Error, ErrorKind, Properties, Receiver, Request, Result};
use std::collections::VecDeque;

/// The buffer of the pool that a message is received into. `None` is the link's user's memory.
type Place = Option<usize>;

struct Arrived {
    header: Header,
    place: Place,
    /// The payload's address.
    data: usize,
}

pub(super) struct Incoming {
    /// `None` between connections.
    receiver: Option<Box<dyn Receiver>>,
    /// Why the receiver is of no more use.
    pub(super) fault: Option<Error>,
    pool: Pool,
    /// Receives to keep posted.
    depth: usize,
    posted: VecDeque<(Place, Buffer, Request)>,
    /// Where the user would like the next slice, if it is of this call and as long.
    wish: Option<(Fingerprint, Buffer)>,
    /// The header of a slice whose payload is the next message.
    announced: Option<Header>,
    arrived: VecDeque<Arrived>,
    released: u64,
    /// `released`, as the peer was last told it.
    reported: u64,
    /// A lent slice has been released since then.
    loan_returned: bool,
    /// Our slices that the peer has released.
    acknowledged: u64,
    /// Buffers that hold slices of ours, each until that many are acknowledged. They come from this
    /// half's pool, since those that it receives into are in the cache.
    kept: VecDeque<(usize, u64)>,
}

impl Incoming {
    pub(super) fn new(slot_bytes: usize) -> Self {
        Self {
            receiver: None,
            fault: None,
            pool: Pool::new(slot_bytes),
            depth: 0,
            posted: VecDeque::with_capacity(SLOTS as usize),
            wish: None,
            announced: None,
            arrived: VecDeque::with_capacity(SLOTS as usize),
            released: 0,
            reported: 0,
            loan_returned: false,
            acknowledged: 0,
            kept: VecDeque::with_capacity(SLOTS as usize),
        }
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Takes note of an acknowledgement. One in a message that is sent again may be stale.
    pub(super) fn hear(&mut self, acknowledged: u64) {
        self.acknowledged = self.acknowledged.max(acknowledged);
    }

    pub(super) fn released(&self) -> u64 {
        self.released
    }

    pub(super) fn mark(&self) -> Mark {
        Mark::new(self.released + self.arrived.len() as u64, self.announced.is_some())
    }

    pub(super) fn progress(&self) -> u64 {
        self.mark().progress(self.acknowledged)
    }

    pub(super) fn owes_loan(&self) -> bool {
        self.loan_returned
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
        let &Arrived { header, data, .. } = &self.arrived[0];
        Slice {
            data: std::ptr::with_exposed_provenance(data),
            bytes: header.bytes as usize,
            fingerprint: header.fingerprint,
        }
    }

    pub(super) fn release(&mut self) {
        let Arrived { header, place, .. } = self.arrived.pop_front().expect("a slice was taken");
        self.wish = None;
        self.released += 1;
        self.loan_returned |= header.kind == LENT;
        if self.arrived.front().is_none_or(|next| next.place != place) {
            self.recycle(place);
        }
    }

    /// Whether the oldest slice has a buffer of the pool to itself.
    pub(super) fn has_spare(&self) -> bool {
        self.arrived.front().is_some_and(|it| it.header.kind != COPIED && it.place.is_some())
    }

    /// Keeps that buffer out of the pool `until` so many of our slices are acknowledged.
    pub(super) fn keep_spare(&mut self, until: u64) -> *mut u8 {
        let index = self.arrived[0].place.take().expect("the slice has a buffer to itself");
        self.kept.push_back((index, until));
        self.pool.address(index, 0)
    }

    /// As [`Self::keep_spare`], with the buffer that was free last.
    pub(super) fn keep_any(&mut self, until: u64) -> crate::Result<*mut u8> {
        let index = self.take_buffer()?;
        self.kept.push_back((index, until));
        Ok(self.pool.address(index, 0))
    }

    fn take_buffer(&mut self) -> crate::Result<usize> {
        while let Some(&(index, until)) = self.kept.front()
            && until <= self.acknowledged
        {
            self.kept.pop_front();
            self.pool.put(index);
        }
        self.pool.take()
    }

    fn recycle(&mut self, place: Place) {
        place.into_iter().for_each(|index| self.pool.put(index));
    }

    /// See [`Link::wish`](crate::Link::wish). The back end pins nothing.
    pub(super) fn wish(&mut self, fingerprint: Fingerprint, to: Buffer) {
        self.wish = Some((fingerprint, to));
    }

    /// The user's memory, if the next message is just the slice that it is meant for.
    fn wished_for(&self) -> Option<Buffer> {
        let ((call, to), header) = (self.wish?, self.announced?);
        let is_next = self.arrived.is_empty() && self.posted.is_empty();
        (is_next && (header.fingerprint, header.bytes as usize) == (call, to.len)).then_some(to)
    }

    pub(super) fn is_working(&self) -> bool {
        self.receiver.is_some() && self.fault.is_none()
    }

    /// Takes in one message, and says whether there was one. It can acknowledge only what we have `sent`.
    pub(super) fn poll(&mut self, sent: u64) -> bool {
        self.is_working()
            && self.receive(sent).map_err(|fault| self.fault = Some(fault)) == Ok(true)
    }

    fn receive(&mut self, sent: u64) -> Result<bool> {
        self.post()?;
        let (Some(receiver), Some(&(place, buffer, request))) =
            (&mut self.receiver, self.posted.front())
        else {
            return Ok(false);
        };
        let Some(len) = receiver.test(request)? else { return Ok(false) };
        self.posted.pop_front();
        self.unpack(place, buffer.ptr, len.min(buffer.len), sent).ok_or_else(|| {
            Error::new(ErrorKind::Truncated, "the network delivered a damaged message")
        })?;
        if self.arrived.back().is_none_or(|last| last.place != place) {
            self.recycle(place);
        }
        if self.depth > 1 {
            self.fault = self.post().err();
        }
        Ok(true)
    }

    fn post(&mut self) -> Result<()> {
        while self.posted.len() < self.depth && self.receiver.is_some() {
            let wished_for = self.wished_for();
            let lacking = |why: crate::Error| Error::new(ErrorKind::System, why.to_string());
            let place = wished_for.is_none().then(|| self.take_buffer());
            let place = place.transpose().map_err(lacking)?;
            let receiver = self.receiver.as_mut().expect("it was there just now");
            let buffer = match place {
                Some(index) => {
                    self.pool.buffer(index, 0..self.pool.message_bytes(), &mut **receiver)
                }
                None => Ok(wished_for.expect("there is no other place")),
            };
            // SAFETY: the buffer is out of the pool, or given up by the user, until the request is done.
            match buffer.and_then(|buffer| Ok((buffer, unsafe { receiver.irecv(buffer) }?))) {
                Ok((buffer, Some(request))) => self.posted.push_back((place, buffer, request)),
                refusal => {
                    self.recycle(place);
                    return refusal.map(drop);
                }
            }
        }
        Ok(())
    }

    fn unpack(&mut self, place: Place, start: *mut u8, len: usize, sent: u64) -> Option<()> {
        let data = start.expose_provenance();
        if let Some(header) = self.announced.take_if(|header| header.bytes as usize <= len) {
            self.arrived.push_back(Arrived { header, place, data });
            return Some(());
        }
        let mut offset = 0;
        while offset + HEADER_BYTES <= len && self.announced.is_none() {
            // SAFETY: it is within the message, aligned, and any bits are a header.
            let header = unsafe { start.add(offset).cast::<Header>().read() };
            let waiting = self.arrived.len() as u64;
            let data = data + offset + HEADER_BYTES;
            offset += frame_bytes(if header.kind == COPIED { header.bytes as usize } else { 0 });
            let is_in_turn = header.number == self.released + waiting && waiting <= SLOTS;
            if RESUMES && !is_in_turn || offset > len || header.acknowledged > sent {
                return None;
            }
            self.hear(header.acknowledged);
            match header.kind {
                NO_SLICE => {}
                COPIED => self.arrived.push_back(Arrived { header, place, data }),
                LENT | KEPT => self.announced = Some(header),
                _ => return None,
            }
            if header.is_followed == 0 {
                return Some(());
            }
        }
        None
    }

    /// What has arrived stays; what is on its way is lost.
    pub(super) fn disconnect(&mut self) {
        if let Some(receiver) = self.receiver.take() {
            self.pool.close(receiver, |index| self.posted.iter().any(|it| it.0 == Some(index)));
        }
        self.posted.drain(..).filter_map(|it| it.0).for_each(|index| self.pool.put(index));
        self.fault = None;
    }

    pub(super) fn connect(&mut self, receiver: Box<dyn Receiver>, device: &Properties) {
        self.receiver = Some(receiver);
        // A NIC that writes by itself needs receives ahead of it, even for acknowledgements. Where
        // we copy from the kernel, one at a time keeps the data in the cache until it is reduced.
        self.depth =
            if device.registration_pins { device.max_requests.min(SLOTS as usize) } else { 1 };
        self.fault = self.post().err();
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.disconnect();
    }
}
