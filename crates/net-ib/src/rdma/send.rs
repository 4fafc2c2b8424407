//! The sending end: matching sends with the receiver's offers, and writing into them.

use ferrule_net::{Buffer, Connection, Error, ErrorKind, Memory, Region, Request, Result, Sender};

use super::link::Link;
use super::memory::{invalid, locate};
use crate::message::{MAX_GROUP, MAX_MESSAGES, MAX_REQUESTS, Notice};
use crate::verbs::{Completion, Depths, Local, Work};

#[derive(Clone, Copy)]
enum Send {
    Free,
    Posted(usize),
    Done(usize),
}

pub(super) struct Sending {
    link: Link,
    /// Offers that have come, and those whose every target has been taken.
    offered: usize,
    used: usize,
    /// For each offer in the ring, a bit for each target that is still open.
    open: [u8; MAX_REQUESTS],
    /// Sends so far. A send's number is its request, and its place here and among the pairs.
    posted: usize,
    sends: [Send; MAX_MESSAGES],
}

impl Sending {
    /// The depths of the queue pair at `index` of `pairs`. A message is at most two writes.
    pub(super) fn depths(index: usize, pairs: usize) -> Depths {
        let receives = if index == 0 { MAX_REQUESTS } else { 0 };
        Depths { sends: 2 * MAX_MESSAGES.div_ceil(pairs), receives }
    }

    pub(super) fn new(link: Link) -> Self {
        let sends = [Send::Free; MAX_MESSAGES];
        Self { link, offered: 0, used: 0, open: [0; MAX_REQUESTS], posted: 0, sends }
    }

    fn poll(&mut self) {
        self.link.poll(|completion| match completion {
            Completion::Arrived { immediate: targets, .. } => {
                let unused = MAX_GROUP as u32 - targets.clamp(1, MAX_GROUP as u32);
                self.open[self.offered % MAX_REQUESTS] = u8::MAX >> unused;
                self.offered += 1;
            }
            Completion::Done(number) => {
                let send = &mut self.sends[number as usize % MAX_MESSAGES];
                if let Send::Posted(bytes) = *send {
                    *send = Send::Done(bytes);
                }
            }
            Completion::Failed { .. } => {}
        });
    }

    /// The open target with this tag in the oldest offer, if a send can be posted.
    fn find(&self, tag: i32) -> Option<usize> {
        let slot = self.used % MAX_REQUESTS;
        let has_room = matches!(self.sends[self.posted % MAX_MESSAGES], Send::Free);
        let mut open = (0..MAX_GROUP).filter(|i| has_room && self.open[slot] & (1 << i) != 0);
        open.find(|&index| self.link.control.target(slot, index).tag == tag)
    }

    /// A receiver may close as soon as it has a message, before its adapter's acknowledgement has
    /// reached ours. Its farewell then stands in. Over several pairs, only a full count tells which.
    fn was_delivered(&self, number: u64) -> bool {
        let Link { delivered, ref queues, .. } = self.link;
        number < delivered && (queues.pairs.len() == 1 || delivered == self.posted as u64)
    }
}

impl Connection for Sending {
    unsafe fn register(&mut self, memory: Memory) -> Result<Region> {
        self.link.regions.register(&self.link.device, memory, true)
    }

    fn deregister(&mut self, region: Region) -> Result<()> {
        self.link.regions.deregister(region)
    }

    fn test(&mut self, Request(number): Request) -> Result<Option<usize>> {
        let place = number as usize % MAX_MESSAGES;
        if let Send::Posted(_) = self.sends[place] {
            self.poll();
        }
        let bytes = match self.sends[place] {
            Send::Free => return Err(invalid("the request is not in flight")),
            Send::Done(bytes) => bytes,
            Send::Posted(bytes) => match self.link.check() {
                Err(_) if self.was_delivered(number) => bytes,
                outcome => return outcome.map(|()| None),
            },
        };
        self.sends[place] = Send::Free;
        Ok(Some(bytes))
    }
}

impl Sender for Sending {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        let (bytes, most) = (buffer.len, self.link.device.properties.max_message);
        if bytes > most {
            let port = &self.link.device.port;
            return Err(invalid(format!("{port} sends at most {most} bytes at once, not {bytes}")));
        }
        // SAFETY: the caller's promise.
        let (local, _) = unsafe { locate(&buffer) }?;
        let found = self.find(buffer.tag).or_else(|| {
            self.poll();
            self.find(buffer.tag)
        });
        self.link.check()?;
        let Some(index) = found else { return Ok(None) };

        let slot = self.used % MAX_REQUESTS;
        let target = self.link.control.target(slot, index);
        if bytes as u64 > target.room {
            let why = format!("a message of {bytes} bytes met a receive of {}", target.room);
            return Err(self.link.fail(Error::new(ErrorKind::Truncated, why)));
        }
        let adaptive_routing = self.link.device.settings.adaptive_routing == Some(true);
        let notice = Notice::new(slot, index, bytes, adaptive_routing);
        let write = |from: usize, to: usize| {
            let part = Local { address: local.address + from as u64, bytes: to - from, ..local };
            Work::write(part, (target.address + from as u64, target.key))
        };
        let tail = write(notice.body, bytes).with_immediate(notice.encode());
        let (pairs, number) = (&self.link.queues.pairs, self.posted as u64);
        let pair = &pairs[self.posted % pairs.len()];
        // SAFETY: the caller lends the buffer until the request is done or we are dropped.
        let outcome = unsafe {
            match notice.body {
                0 => pair.post(number, [tail]),
                body => pair.post(number, [write(0, body), tail]),
            }
        };
        self.link.posted(outcome)?;

        self.open[slot] &= !(1 << index);
        self.used += usize::from(self.open[slot] == 0);
        self.sends[self.posted % MAX_MESSAGES] = Send::Posted(bytes);
        self.posted += 1;
        Ok(Some(Request(number)))
    }
}
