//! One connection's requests in flight: a ring, filled and served in order.

use ferrule_net::{Buffer, Error, ErrorKind, Region, Request, Result};

use crate::stripes::{Crew, Job};

pub(crate) const CAPACITY: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Slot {
    /// A receive's length shrinks to its message's once that is known.
    pub(crate) buffer: Buffer,
    /// Set if the payload travels on the extra sockets.
    pub(crate) job: Option<Job>,
    /// Bytes that are sent between the header and the payload.
    pub(crate) padding: u8,
    /// The request that holds this slot, until it has been reported done.
    request: Option<Request>,
}

pub(crate) struct Requests {
    slots: [Slot; CAPACITY],
    posted: u64,
    /// Requests before this one need nothing more of the main socket. Never above `posted`.
    served: u64,
    /// Why requests from `served` on never will be.
    failure: Option<Error>,
}

impl Requests {
    pub(crate) fn new() -> Self {
        let buffer = Buffer::new(std::ptr::null(), 0, Region::NONE);
        let slots = [Slot { buffer, job: None, padding: 0, request: None }; CAPACITY];
        Self { slots, posted: 0, served: 0, failure: None }
    }

    /// Takes a slot, if one is free.
    pub(crate) fn post(&mut self, buffer: Buffer) -> Result<Option<(Request, &mut Slot)>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let (request, slot) = (Request(self.posted), &mut self.slots[index(self.posted)]);
        if slot.request.is_some() {
            return Ok(None);
        }
        *slot = Slot { buffer, job: None, padding: 0, request: Some(request) };
        self.posted += 1;
        Ok(Some((request, slot)))
    }

    /// The requests yet to be served, oldest first.
    pub(crate) fn unserved(&self) -> impl Iterator<Item = &Slot> {
        let count = (self.posted - self.served) as usize;
        (0..count).map(|i| &self.slots[index(self.served + i as u64)])
    }

    /// The oldest request yet to be served.
    pub(crate) fn front(&mut self) -> Option<&mut Slot> {
        (self.served < self.posted).then(|| &mut self.slots[index(self.served)])
    }

    pub(crate) fn pop_front(&mut self) {
        self.served += 1;
    }

    /// Whether some request waits for the main socket, and that still works.
    pub(crate) fn has_unserved(&self) -> bool {
        self.awaits(Request(self.served))
    }

    /// Whether `request` waits for the main socket, and that still works.
    pub(crate) fn awaits(&self, request: Request) -> bool {
        (self.served..self.posted).contains(&request.0) && self.failure.is_none()
    }

    pub(crate) fn fail(&mut self, error: Error) {
        self.failure = Some(error);
    }

    /// The size of `request` if it is done, which frees its slot. What was done before a failure
    /// still succeeds.
    pub(crate) fn collect(&mut self, request: Request, crew: &Crew) -> Result<Option<usize>> {
        let slot = &mut self.slots[index(request.0)];
        if slot.request != Some(request) {
            let message = format!("request {} is not in flight on this connection", request.0);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if request.0 >= self.served {
            return self.failure.clone().map_or(Ok(None), Err);
        }
        if let Some(job) = slot.job
            && !crew.has_finished(job)?
        {
            return Ok(None);
        }
        slot.request = None;
        Ok(Some(slot.buffer.len))
    }
}

fn index(number: u64) -> usize {
    (number % CAPACITY as u64) as usize
}
