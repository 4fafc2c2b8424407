//! The sending half of a network link.

use super::frame::{COPIED, HEADER_BYTES, Header, LENT, NO_SLICE, frame_bytes};
use super::net_error;
use super::pool::Pool;
use crate::{Error, Result};
use ferrule_base::Fingerprint;
use ferrule_net::{Buffer, Properties, Region, Request, Sender};
use std::collections::VecDeque;

/// A message of this size goes at once: there is nothing more to gain by adding to it.
const FULL_MESSAGE: usize = 16 << 10;

struct Message {
    buffer: Buffer,
    /// Its place in the pool, unless it is the user's memory.
    pooled: Option<usize>,
    /// Slices sent up to its end. It is kept until they are acknowledged.
    slices: u64,
    request: Option<Request>,
}

pub(super) struct Outgoing {
    /// Before `pool`, so that it is closed before the buffers go.
    sender: Box<dyn Sender>,
    pool: Pool,
    max_requests: usize,
    /// The pooled buffer that frames are being added to, and its length so far.
    gathering: Option<(usize, usize)>,
    /// Where its last frame starts.
    last_frame: usize,
    /// Oldest first: `done` that the plugin has finished, then those posted up to `posted`, then
    /// those waiting.
    messages: VecDeque<Message>,
    done: usize,
    posted: usize,
    sent: u64,
    /// Slices in the messages that are done.
    delivered: u64,
    /// `sent`, just after the last loan.
    lent: u64,
    /// It matters only once a slice cannot go: a peer that has finished needs no acknowledgement.
    broken: Option<Error>,
}

impl Outgoing {
    pub(super) fn new(sender: Box<dyn Sender>, device: &Properties, slot_bytes: usize) -> Self {
        Self {
            sender,
            pool: Pool::new(slot_bytes),
            max_requests: device.max_requests,
            gathering: None,
            last_frame: 0,
            messages: VecDeque::with_capacity(32),
            done: 0,
            posted: 0,
            sent: 0,
            delivered: 0,
            lent: 0,
            broken: None,
        }
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn lent(&self) -> u64 {
        self.lent
    }

    pub(super) fn is_gathering(&self) -> bool {
        self.gathering.is_some_and(|(_, len)| len > 0)
    }

    /// Makes room for a frame that carries `bytes`, reusing what is `acknowledged`.
    pub(super) fn make_room(&mut self, bytes: usize, acknowledged: u64) -> Result<()> {
        let (needed, capacity) = (frame_bytes(bytes), self.pool.message_bytes());
        assert!(needed <= capacity, "a slice of {bytes} bytes does not fit its slot");
        if self.gathering.is_some_and(|(_, len)| len + needed > capacity) {
            self.seal();
        }
        if self.gathering.is_none() {
            while self.done > 0 && self.messages[0].slices <= acknowledged {
                let oldest = self.messages.pop_front().and_then(|message| message.pooled);
                oldest.into_iter().for_each(|index| self.pool.put(index));
                (self.done, self.posted) = (self.done - 1, self.posted - 1);
            }
            self.gathering = Some((self.pool.take(&mut *self.sender)?, 0));
        }
        Ok(())
    }

    pub(super) fn slot(&self) -> *mut u8 {
        let (index, len) = self.gathering.expect("room was made");
        self.pool.address(index, len + HEADER_BYTES)
    }

    pub(super) fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, acknowledged: u64) {
        let len = self.add_frame(COPIED, fingerprint, bytes, acknowledged);
        self.sent += 1;
        if len >= FULL_MESSAGE {
            self.seal();
            self.pump();
        }
    }

    pub(super) fn lend(
        &mut self,
        fingerprint: Fingerprint,
        data: *const u8,
        bytes: usize,
        acknowledged: u64,
    ) {
        self.add_frame(LENT, fingerprint, bytes, acknowledged);
        self.seal();
        self.sent += 1;
        self.lent = self.sent;
        self.queue(Buffer::new(data, bytes, Region::NONE), None);
        self.pump();
    }

    pub(super) fn acknowledge(&mut self, acknowledged: u64) {
        self.add_frame(NO_SLICE, Fingerprint::default(), 0, acknowledged);
    }

    /// Sends all that is held back, and says whether the plugin is done with it.
    pub(super) fn flush(&mut self) -> Result<bool> {
        self.seal();
        self.pump();
        match &self.broken {
            Some(error) if self.delivered < self.sent => Err(error.clone()),
            Some(_) => Ok(true),
            None => Ok(self.done == self.messages.len()),
        }
    }

    /// Writes a header in the room that was made, and gives the message's new length.
    fn add_frame(
        &mut self,
        kind: u32,
        fingerprint: Fingerprint,
        bytes: usize,
        acknowledged: u64,
    ) -> usize {
        let (index, len) = self.gathering.as_mut().expect("room was made");
        let header = Header {
            number: self.sent,
            acknowledged,
            fingerprint,
            bytes: bytes as u32,
            kind,
            is_followed: 0,
            padding: [0; 2],
        };
        if *len > 0 {
            // SAFETY: it is the header of the frame before, in a message that is still ours.
            unsafe {
                (*self.pool.address(*index, self.last_frame).cast::<Header>()).is_followed = 1
            };
        }
        self.last_frame = *len;
        // SAFETY: there is room, and frames start on multiples of the header's alignment.
        unsafe { self.pool.address(*index, *len).cast::<Header>().write(header) };
        *len += frame_bytes(if kind == COPIED { bytes } else { 0 });
        *len
    }

    fn seal(&mut self) {
        if let Some((index, len)) = self.gathering.take_if(|(_, len)| *len > 0) {
            self.queue(self.pool.buffer(index, len), Some(index));
        }
    }

    fn queue(&mut self, buffer: Buffer, pooled: Option<usize>) {
        self.messages.push_back(Message { buffer, pooled, slices: self.sent, request: None });
    }

    fn pump(&mut self) {
        if self.broken.is_none() {
            self.broken = self.post_and_test().err().map(net_error);
        }
    }

    fn post_and_test(&mut self) -> ferrule_net::Result<()> {
        loop {
            while self.posted < self.messages.len() && self.posted - self.done < self.max_requests {
                let message = &mut self.messages[self.posted];
                // SAFETY: pooled buffers are left alone until done, and lenders promise the same.
                message.request = unsafe { self.sender.isend(message.buffer)? };
                if message.request.is_none() {
                    break;
                }
                self.posted += 1;
            }
            let Some(&Message { request: Some(request), slices, .. }) =
                self.messages.get(self.done)
            else {
                return Ok(());
            };
            if self.sender.test(request)?.is_none() {
                return Ok(());
            }
            self.done += 1;
            self.delivered = slices;
        }
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        let finished = self.messages.drain(..self.done).filter_map(|message| message.pooled);
        finished
            .chain(self.gathering.map(|(index, _)| index))
            .for_each(|index| self.pool.put(index));
        self.pool.deregister(&mut *self.sender);
    }
}
