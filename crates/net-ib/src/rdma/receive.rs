//! The receiving end: offering buffers, noting what lands in them, and flushing.

use ferrule_net::{Buffer, Connection, Memory, Receiver, Region, Request, Result};

use super::link::Link;
use super::memory::{invalid, locate};
use crate::message::{MAX_GROUP, MAX_MESSAGES, MAX_REQUESTS, Notice, Offer};
use crate::verbs::{Completion, Depths, Work};

/// A flush's request, and its work's id, is its number with this bit.
const FLUSH: u64 = 1 << 63;
pub(super) const MAX_FLUSHES: usize = MAX_MESSAGES;
/// An offer's acknowledgement may come after the message that answers it, so this is more than
/// there are receives.
const MAX_OFFERS_IN_FLIGHT: usize = 2 * MAX_REQUESTS;

#[derive(Clone, Copy, Default)]
struct Receive {
    /// 0 while the slot is free.
    buffers: usize,
    landed: usize,
    sizes: [usize; MAX_GROUP],
}

pub(super) struct Receiving {
    link: Link,
    /// Receives so far. A receive's number is its request, and its place in the ring.
    posted: usize,
    receives: [Receive; MAX_REQUESTS],
    offers_in_flight: usize,
    messages: u64,
    flushes_posted: u64,
    flushes_done: u64,
}

impl Receiving {
    /// The depths of the queue pair at `index` of `pairs`. Each sends once, to prove its route.
    pub(super) fn depths(index: usize, pairs: usize) -> Depths {
        let sends = if index == 0 { MAX_OFFERS_IN_FLIGHT } else { 1 };
        Depths { sends, receives: MAX_MESSAGES.div_ceil(pairs) }
    }

    pub(super) fn new(link: Link) -> Self {
        Self {
            link,
            posted: 0,
            receives: Default::default(),
            offers_in_flight: 0,
            messages: 0,
            flushes_posted: 0,
            flushes_done: 0,
        }
    }

    fn poll(&mut self) {
        self.link.poll(|completion| match completion {
            Completion::Arrived { immediate, bytes, .. } => {
                let Notice { slot, target, body } = Notice::decode(immediate);
                self.receives[slot].sizes[target] = body + bytes;
                self.receives[slot].landed += 1;
                self.messages += 1;
            }
            Completion::Done(FLUSH..) => self.flushes_done += 1,
            Completion::Done(_) => self.offers_in_flight -= 1,
            Completion::Failed { .. } => {}
        });
    }

    /// Whether `holds`, after a poll if it takes one. Only if not does a failure matter.
    #[inline]
    fn reaches(&mut self, holds: impl Fn(&Self) -> bool) -> Result<bool> {
        if !holds(self) {
            self.poll();
        }
        if holds(self) { Ok(true) } else { self.link.check().map(|()| false) }
    }
}

impl Connection for Receiving {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        self.link.regions.register(&self.link.device, memory, false)
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        self.link.regions.deregister(region)
    }

    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        let mut size = [0];
        Ok(self.test_group(request, &mut size)?.then_some(size[0]))
    }
}

impl Receiver for Receiving {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.irecv_group(&[buffer]) }
    }

    unsafe fn irecv_group(&mut self, buffers: &[Buffer]) -> Result<Option<Request>> {
        let count = buffers.len();
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(invalid(format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}")));
        }
        let mut offer = Offer::default();
        for (target, buffer) in offer.iter_mut().zip(buffers) {
            // SAFETY: the caller's promise.
            let (local, key) = unsafe { locate(buffer) }?;
            (target.address, target.room) = (local.address, local.bytes as u64);
            (target.key, target.tag) = (key, buffer.tag);
        }
        let slot = self.posted % MAX_REQUESTS;
        if self.link.check().is_err() {
            // The older receives may yet be delivered, and the first that cannot be will fail.
            let is_idle = self.receives.iter().all(|receive| receive.buffers == 0);
            return if is_idle { self.link.check().map(|()| None) } else { Ok(None) };
        }
        let has_room = |this: &Self| this.offers_in_flight < MAX_OFFERS_IN_FLIGHT;
        if self.receives[slot].buffers > 0 || self.reaches(has_room) != Ok(true) {
            return Ok(None);
        }
        let (local, remote) = self.link.control.stage(slot, &offer[..count], self.link.peer);
        let work = Work::write(local, remote).with_immediate(count as u32).inlined();
        // SAFETY: the slot is left alone until the peer has answered, and so has the offer.
        let outcome = unsafe { self.link.queues.pairs[0].post(0, [work]) };
        self.link.posted(outcome)?;

        self.receives[slot] = Receive { buffers: count, ..Receive::default() };
        self.offers_in_flight += 1;
        self.posted += 1;
        Ok(Some(Request(self.posted as u64 - 1)))
    }

    fn test_group(&mut self, Request(number): Request, sizes: &mut [usize]) -> Result<bool> {
        if number >= FLUSH {
            return self.reaches(|this| this.flushes_done > number - FLUSH);
        }
        let slot = number as usize % MAX_REQUESTS;
        let buffers = self.receives[slot].buffers;
        if buffers == 0 {
            return Err(invalid("the request is not in flight"));
        }
        let is_done = self.reaches(|this| this.receives[slot].landed >= buffers)?;
        if is_done {
            let receive = std::mem::take(&mut self.receives[slot]);
            sizes.iter_mut().zip(receive.sizes).for_each(|(size, landed)| *size = landed);
        }
        Ok(is_done)
    }

    /// A completion goes to host memory, and may pass the data on its way to the GPU. A read through
    /// the same adapter cannot.
    unsafe fn iflush(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        // SAFETY: the caller's promise.
        let (data, key) = unsafe { locate(&buffer) }?;
        if data.bytes == 0 || self.link.queues.loopback.is_none() {
            return Ok(None);
        }
        if !self.reaches(|this| this.flushes_posted - this.flushes_done < MAX_FLUSHES as u64)? {
            return Err(invalid("too many flushes are in flight"));
        }
        let Some(loopback) = &self.link.queues.loopback else { return Ok(None) };
        let (scratch, _) = self.link.control.scratch(1, self.link.peer);
        let number = FLUSH + self.flushes_posted;
        // SAFETY: the scratch is ours, and nothing reads it.
        let outcome = unsafe { loopback.post(number, [Work::read(scratch, (data.address, key))]) };
        self.link.posted(outcome)?;
        self.flushes_posted += 1;
        Ok(Some(Request(number)))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.link.say_farewell(self.messages);
    }
}
