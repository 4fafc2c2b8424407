//! The sending half of a network link.

use super::frame::{COPIED, HEADER_BYTES, Header, KEPT, LENT, Mark, NO_SLICE, frame_bytes};
use super::pool::Pool;
use super::sigpipe::without_sigpipe;
use crate::Result;
use ferrule_base::Fingerprint;
use ferrule_net::{Buffer, Properties, Region, Request, Sender};
use std::collections::VecDeque;
use std::ops::Range;

/// A message of this size goes at once: there is nothing more to gain by adding to it.
const FULL_MESSAGE: usize = 16 << 10;

enum Body {
    /// A part of a buffer of the pool. The next message may be another part of it.
    Pooled(usize, Range<usize>),
    /// The user's memory, or some that the other half keeps for us.
    Lent(Buffer),
}

struct Message {
    body: Body,
    /// Where the receiver is once it has this. It is kept until that is acknowledged.
    mark: Mark,
    /// Whether it only acknowledges, so that its mark does not show whether it has arrived.
    is_bare: bool,
    request: Option<Request>,
}

impl Message {
    fn lies_in(&self, buffer: usize) -> bool {
        matches!(self.body, Body::Pooled(index, _) if index == buffer)
    }
}

pub(super) struct Outgoing {
    /// With its device. `None` between connections.
    sender: Option<(Box<dyn Sender>, &'static Properties)>,
    /// Why the sender is of no more use.
    pub(super) fault: Option<ferrule_net::Error>,
    pool: Pool,
    /// The pooled buffer that frames are being added to, and its length so far.
    gathering: Option<(usize, usize)>,
    /// Where its last frame starts.
    last_frame: usize,
    /// Oldest first: `done` that the plugin has finished, then those posted up to `posted`, then
    /// those waiting.
    messages: VecDeque<Message>,
    done: usize,
    posted: usize,
    /// The messages up to the last that the peer waits for.
    awaited: usize,
    sent: u64,
    /// `sent`, just after the last loan that comes back by an acknowledgement.
    lent: u64,
    /// A loan that is to be replaced by a copy instead, and `sent` just after it.
    brief: Option<(Buffer, u64)>,
    /// The acknowledgement in the last frame.
    told: u64,
    /// The last message's mark, and the receiver's [`Mark::progress`] once it has that message.
    mark: Mark,
    progress: u64,
}

impl Outgoing {
    pub(super) fn new(slot_bytes: usize) -> Self {
        Self {
            sender: None,
            fault: None,
            pool: Pool::new(slot_bytes),
            gathering: None,
            last_frame: 0,
            messages: VecDeque::with_capacity(32),
            done: 0,
            posted: 0,
            awaited: 0,
            sent: 0,
            lent: 0,
            brief: None,
            told: 0,
            mark: Mark::default(),
            progress: 0,
        }
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn lent(&self) -> u64 {
        self.lent
    }

    pub(super) fn progress(&self) -> u64 {
        self.progress
    }

    pub(super) fn is_gathering(&self) -> bool {
        self.gathering.is_some_and(|(_, len)| len > 0)
    }

    /// Whether the plugin is done with every message.
    pub(super) fn is_idle(&self) -> bool {
        self.done == self.messages.len()
    }

    /// Whether it is done with all that the peer waits for.
    pub(super) fn is_delivered(&self) -> bool {
        self.done >= self.awaited
    }

    /// The slices that it is done with, where that is more than have been acknowledged.
    pub(super) fn delivered(&self) -> u64 {
        self.done.checked_sub(1).map_or(0, |last| self.messages[last].mark.slices())
    }

    /// Makes room for a frame that carries `bytes`, reusing what is `acknowledged`.
    pub(super) fn make_room(&mut self, bytes: usize, acknowledged: u64) -> Result<()> {
        let (needed, capacity) = (frame_bytes(bytes), self.pool.message_bytes());
        assert!(needed <= capacity, "a slice of {bytes} bytes does not fit its slot");
        if self.gathering.is_some_and(|(_, len)| len + needed > capacity) {
            self.seal(false);
        }
        if self.gathering.is_none() {
            while self.done > 0 && self.messages[0].mark <= Mark::new(acknowledged, false) {
                if let Some(Message { body: Body::Pooled(index, _), .. }) =
                    self.messages.pop_front()
                    && !self.messages.front().is_some_and(|next| next.lies_in(index))
                {
                    self.pool.put(index);
                }
                (self.done, self.posted) = (self.done - 1, self.posted - 1);
                self.awaited = self.awaited.saturating_sub(1);
            }
            self.gathering = Some((self.pool.take()?, 0));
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
        self.awaited = self.messages.len() + 1;
        if len >= FULL_MESSAGE {
            self.flush();
        }
    }

    /// As [`Self::publish`], but the payload is a message of its own, which the peer can receive
    /// wherever it likes.
    pub(super) fn publish_apart(
        &mut self,
        fingerprint: Fingerprint,
        bytes: usize,
        acknowledged: u64,
    ) {
        let (index, _) = self.gathering.expect("room was made");
        let start = self.add_frame(KEPT, fingerprint, bytes, acknowledged);
        self.follow_with(Body::Pooled(index, start..start + bytes));
    }

    /// Sends `data` from where it lies, which the peer is to acknowledge at once.
    pub(super) fn lend(&mut self, fingerprint: Fingerprint, data: Buffer, acknowledged: u64) {
        self.add_frame(LENT, fingerprint, data.len, acknowledged);
        self.follow_with(Body::Lent(data));
        self.lent = self.sent;
    }

    /// Sends `data` from where it lies, and stays until the peer gets round to acknowledging it.
    pub(super) fn send_kept(&mut self, fingerprint: Fingerprint, data: Buffer, acknowledged: u64) {
        self.add_frame(KEPT, fingerprint, data.len, acknowledged);
        self.follow_with(Body::Lent(data));
    }

    /// As [`Self::send_kept`], but `data` stays only until [`Self::replace_brief_loan`].
    pub(super) fn lend_briefly(&mut self, call: Fingerprint, data: Buffer, acknowledged: u64) {
        self.send_kept(call, data, acknowledged);
        self.brief = Some((data, self.sent));
    }

    /// The brief loan, and the acknowledgement that frees it, unless that is what is `acknowledged`.
    pub(super) fn brief_loan(&self, acknowledged: u64) -> Option<(Buffer, u64)> {
        self.brief.filter(|&(_, until)| acknowledged < until)
    }

    /// From now on, the brief loan is sent from `copy`. A send in flight still reads the original.
    pub(super) fn replace_brief_loan(&mut self, copy: *const u8) {
        let (loan, until) = self.brief.take().expect("there is a brief loan");
        let is_it = |it: &&mut Message| (it.mark, it.is_bare) == (Mark::new(until, false), false);
        let message = self.messages.iter_mut().rfind(is_it).expect("it is not acknowledged");
        message.body = Body::Lent(Buffer::new(copy, loan.len, Region::NONE));
    }

    /// Sends the frames so far, and then the payload that the last one announces.
    fn follow_with(&mut self, payload: Body) {
        self.seal(true);
        self.sent += 1;
        self.queue(payload, false);
        self.awaited = self.messages.len();
        self.pump();
    }

    /// Adds a frame with no slice. It `is_awaited` if it returns a loan; otherwise the peer may well
    /// have left, or have no receive posted.
    pub(super) fn acknowledge(&mut self, acknowledged: u64, is_awaited: bool) {
        self.add_frame(NO_SLICE, Fingerprint::default(), 0, acknowledged);
        if is_awaited {
            self.awaited = self.messages.len() + 1;
        }
    }

    /// Sends all that is held back.
    pub(super) fn flush(&mut self) {
        self.seal(false);
        self.pump();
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
        (self.last_frame, self.told) = (*len, acknowledged);
        // SAFETY: there is room, and frames start on multiples of the header's alignment.
        unsafe { self.pool.address(*index, *len).cast::<Header>().write(header) };
        *len += frame_bytes(if kind == COPIED { bytes } else { 0 });
        *len
    }

    fn seal(&mut self, announces: bool) {
        if let Some((index, len)) = self.gathering.take_if(|(_, len)| *len > 0) {
            self.queue(Body::Pooled(index, 0..len), announces);
        }
    }

    fn queue(&mut self, body: Body, announces: bool) {
        let mark = Mark::new(self.sent, announces);
        self.messages.push_back(Message { body, mark, is_bare: mark == self.mark, request: None });
        (self.mark, self.progress) = (mark, mark.progress(self.told));
    }

    /// Posts and tests what is sealed.
    pub(super) fn pump(&mut self) {
        if !self.is_idle() && self.fault.is_none() {
            // Every C plugin counts as pinning; our own TCP does not, and raises no signal.
            let is_foreign = self.sender.as_ref().is_some_and(|(_, it)| it.registration_pins);
            self.fault = match is_foreign && self.is_delivered() {
                true => without_sigpipe(|| self.post_and_test().err()),
                false => self.post_and_test().err(),
            };
        }
    }

    fn post_and_test(&mut self) -> ferrule_net::Result<()> {
        let Some((sender, Properties { max_requests, .. })) = &mut self.sender else {
            return Ok(());
        };
        loop {
            while self.posted < self.messages.len() && self.posted - self.done < *max_requests {
                let message = &mut self.messages[self.posted];
                let buffer = match message.body {
                    Body::Pooled(index, ref part) => {
                        self.pool.buffer(index, part.clone(), &mut **sender)?
                    }
                    Body::Lent(buffer) => buffer,
                };
                // SAFETY: pooled buffers are left alone until done, and lenders promise the same.
                message.request = unsafe { sender.isend(buffer)? };
                if message.request.is_none() {
                    break;
                }
                self.posted += 1;
            }
            let Some(&Message { request: Some(request), .. }) = self.messages.get(self.done) else {
                return Ok(());
            };
            if sender.test(request)?.is_none() {
                return Ok(());
            }
            self.done += 1;
        }
    }

    pub(super) fn disconnect(&mut self) {
        if let Some((sender, _)) = self.sender.take() {
            let in_flight = self.messages.range(self.done..self.posted);
            self.pool.close(sender, |index| in_flight.clone().any(|it| it.lies_in(index)));
        }
        (self.fault, self.posted) = (None, self.done);
    }

    /// Between connections, counts as done just what the peer has `received`.
    pub(super) fn rewind(&mut self, received: Mark) {
        self.done = self.messages.partition_point(|it| (it.mark, it.is_bare) <= (received, false));
        self.posted = self.done;
        self.messages.range_mut(self.done..).for_each(|message| message.request = None);
    }

    pub(super) fn connect(&mut self, sender: Box<dyn Sender>, device: &'static Properties) {
        self.sender = Some((sender, device));
        self.pump();
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.disconnect();
    }
}
