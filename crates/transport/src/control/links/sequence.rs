//! Numbering a link's frames, so that each arrives once and in order, whatever its connections do.

use super::packet::{Head, Packet};
use crate::control::wire::{Body, Frame};
use std::borrow::Cow;
use std::collections::VecDeque;

/// Receipts ride on other packets, but no more than so many frames or bytes go without one.
const UNANSWERED_FRAMES: u64 = 32;
const UNANSWERED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Sequence {
    /// What the peer may not have, each with whether it is our last.
    kept: VecDeque<(Option<Frame>, bool)>,
    /// The number of the first of those.
    first: u64,
    /// How many of them have gone on the present connection.
    written: usize,
    received: u64,
    /// The frames and bytes received since we last said how many.
    unanswered: (u64, usize),
}

impl Sequence {
    pub(super) fn push(&mut self, frame: Option<Frame>, is_last: bool) {
        self.kept.push_back((frame, is_last));
    }

    /// Takes over the frames of a link that never had a connection.
    pub(super) fn append(&mut self, other: Self) {
        self.kept.extend(other.kept);
    }

    pub(super) fn has_unwritten(&self) -> bool {
        self.written < self.kept.len()
    }

    pub(super) fn is_delivered(&self) -> bool {
        self.kept.is_empty()
    }

    /// Has a receipt go at once.
    pub(super) fn owe_receipt(&mut self) {
        self.unanswered.0 = UNANSWERED_FRAMES;
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.has_been_answered() && self.kept.is_empty()
    }

    pub(super) fn has_been_answered(&self) -> bool {
        self.first > 0 || self.received > 0
    }

    /// Starts again, for another connection, from the first frame without a receipt.
    pub(super) fn rewind(&mut self) {
        self.written = 0;
    }

    /// The next packet to write. A Unix socket loses nothing while both ends live, so frames for a
    /// `local` connection are not kept, and neither are their descriptors.
    pub(super) fn next_packet(&mut self, local: bool) -> Option<Packet> {
        let Some((frame, is_last)) = self.kept.get_mut(self.written) else {
            let (frames, bytes) = self.unanswered;
            return (!local && (frames >= UNANSWERED_FRAMES || bytes >= UNANSWERED_BYTES)).then(
                || {
                    self.unanswered = (0, 0);
                    Packet::new(&Head::Receipt(self.received), Body::default())
                },
            );
        };
        let descriptors = frame.as_mut().map(|frame| std::mem::take(&mut frame.descriptors));
        let head = Head::Numbered {
            number: self.first + self.written as u64,
            received: self.received,
            is_last: *is_last,
            contents: frame
                .as_ref()
                .map(|frame| (frame.from, frame.to, Cow::Borrowed(&frame.message))),
        };
        let mut packet =
            Packet::new(&head, frame.as_ref().map(|frame| frame.body.clone()).unwrap_or_default());
        (self.written, self.unanswered) = (self.written + 1, (0, 0));
        if local {
            packet.descriptors = descriptors.unwrap_or_default();
            self.acknowledge(self.first + self.written as u64);
        }
        Some(packet)
    }

    /// Notes that the peer has `count` of our packets.
    pub(super) fn acknowledge(&mut self, count: u64) {
        let done = count.saturating_sub(self.first).min(self.kept.len() as u64) as usize;
        self.kept.drain(..done);
        (self.first, self.written) = (self.first + done as u64, self.written.saturating_sub(done));
    }

    /// Whether a packet is the next one, rather than one seen before. `None` if some are missing.
    pub(super) fn admit(&mut self, number: u64, bytes: usize) -> Option<bool> {
        let is_next = number == self.received;
        if is_next {
            self.received += 1;
            self.unanswered = (self.unanswered.0 + 1, self.unanswered.1.saturating_add(bytes));
        }
        (number < self.received).then_some(is_next)
    }
}
