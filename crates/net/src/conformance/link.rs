//! A connection with registered memory, and moving a list of messages over it.

use std::collections::VecDeque;

use super::rig::{Checked, Rig, ensure};
use super::{Block, Outcome};
use crate::{Buffer, Connection, Receiver, Region, Request, Result, Sender};

/// What receive buffers, and the gaps between them, are filled with. No message holds it.
pub(super) const BLANK: u8 = 0xFF;
/// The bytes after each receive buffer. It is odd, so buffers are not aligned.
const GAP: usize = 61;

#[derive(Clone, Copy)]
pub(super) struct Message {
    pub(super) size: usize,
    /// The size of its receive.
    pub(super) room: usize,
    pub(super) tag: i32,
}

impl Message {
    pub(super) fn exact(size: usize) -> Self {
        Self { size, room: size, tag: 0 }
    }
}

/// The bytes of message number `index`. The period is prime, so a piece out of place shows.
fn content(index: usize, size: usize) -> Vec<u8> {
    const PERIOD: usize = 4093;
    let period: Vec<_> =
        (0..PERIOD.min(size)).map(|i| ((i + i / 251 + index) % 251) as u8).collect();
    let mut bytes = period.repeat(size.div_ceil(PERIOD));
    bytes.truncate(size);
    bytes
}

/// One end's memory, and how far its requests have got. An end that is elsewhere has no buffers.
pub(super) struct Side {
    pub(super) block: Box<dyn Block>,
    pub(super) buffers: Vec<Buffer>,
    /// The requests to make. Buffers are used in turn.
    goal: usize,
    in_flight: VecDeque<Request>,
    /// The size reported for each request that is done.
    pub(super) done: Vec<usize>,
}

impl Side {
    fn new(
        rig: &Rig,
        bytes: Vec<u8>,
        parts: impl Iterator<Item = (usize, i32)>,
        gap: usize,
    ) -> Result<Self> {
        let mut block: Box<dyn Block> = match &rig.options.memory {
            Some(allocator) if !bytes.is_empty() => allocator.allocate(&bytes)?,
            _ => Box::new(bytes),
        };
        let mut next = block.memory().ptr;
        let buffer = |(len, tag)| {
            let ptr = next;
            next = next.wrapping_add(len + gap);
            Buffer { ptr, len, region: Region::NONE, tag }
        };
        let buffers: Vec<_> = parts.map(buffer).collect();
        Ok(Self { goal: buffers.len(), buffers, block, in_flight: [].into(), done: Vec::new() })
    }

    pub(super) fn is_here(&self) -> bool {
        !self.buffers.is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.done.len() >= self.goal
    }

    fn register(&mut self, end: &mut dyn Connection) -> Checked {
        // SAFETY: a `Link` drops its ends before its memory.
        let region = unsafe { end.register(self.block.memory()) }?;
        self.buffers.iter_mut().for_each(|buffer| buffer.region = region);
        Ok(())
    }

    /// Posts buffers until one is refused or `window` are in flight.
    fn post(
        &mut self,
        window: usize,
        mut post: impl FnMut(Buffer) -> Result<Option<Request>>,
    ) -> Result<()> {
        while self.in_flight.len() < window.min(self.buffers.len())
            && let next = self.done.len() + self.in_flight.len()
            && next < self.goal
            && let Some(request) = post(self.buffers[next % self.buffers.len()])?
        {
            self.in_flight.push_back(request);
        }
        Ok(())
    }

    fn test(&mut self, end: &mut dyn Connection) -> Result<()> {
        while let Some(&request) = self.in_flight.front()
            && let Some(size) = end.test(request)?
        {
            self.in_flight.pop_front();
            self.done.push(size);
        }
        Ok(())
    }
}

/// The ends of a connection that are here; either is closed by setting it to `None`. They are
/// declared, and so dropped, before the memory that they use.
pub(super) struct Link {
    pub(super) sender: Option<Box<dyn Sender>>,
    pub(super) receiver: Option<Box<dyn Receiver>>,
    pub(super) sends: Side,
    pub(super) receives: Side,
    messages: Vec<Message>,
    /// The most requests to keep in flight at each end.
    pub(super) window: usize,
}

impl Link {
    pub(super) fn new(
        rig: &Rig,
        sender: Option<Box<dyn Sender>>,
        receiver: Option<Box<dyn Receiver>>,
        messages: &[Message],
    ) -> Checked<Self> {
        let sent = if sender.is_some() { messages } else { &[] };
        let received = if receiver.is_some() { messages } else { &[] };
        let mut outbox = Vec::new();
        for (index, message) in sent.iter().enumerate() {
            outbox.extend(content(index, message.size));
            outbox.push(0);
        }
        let inbox = vec![BLANK; received.iter().map(|each| each.room + GAP).sum()];
        let mut link = Self {
            sends: Side::new(rig, outbox, sent.iter().map(|each| (each.size, each.tag)), 1)?,
            receives: Side::new(rig, inbox, received.iter().map(|it| (it.room, it.tag)), GAP)?,
            sender,
            receiver,
            messages: messages.to_vec(),
            window: rig.device()?.max_requests,
        };
        link.register()?;
        Ok(link)
    }

    pub(super) fn register(&mut self) -> Checked {
        self.sender.iter_mut().try_for_each(|end| self.sends.register(&mut **end))?;
        self.receiver.iter_mut().try_for_each(|end| self.receives.register(&mut **end))
    }

    pub(super) fn deregister(&mut self) -> Checked {
        let (from, into) = (&self.sends.buffers, &self.receives.buffers);
        self.sender.iter_mut().try_for_each(|end| end.deregister(from[0].region))?;
        Ok(self.receiver.iter_mut().try_for_each(|end| end.deregister(into[0].region))?)
    }

    /// Sets how many messages are moved in all, going round the list.
    pub(super) fn aim_for(&mut self, messages: usize) {
        for side in [&mut self.sends, &mut self.receives] {
            side.goal = if side.is_here() { messages } else { 0 };
        }
    }

    pub(super) fn post_sends(&mut self) -> Result<()> {
        let Some(sender) = &mut self.sender else { return Ok(()) };
        // SAFETY: the buffers are registered, outlive the sender, and are not written.
        self.sends.post(self.window, |buffer| unsafe { sender.isend(buffer) })
    }

    pub(super) fn post_receives(&mut self) -> Result<()> {
        let Some(receiver) = &mut self.receiver else { return Ok(()) };
        // SAFETY: the buffers are registered and outlive the receiver, and none is in two requests.
        self.receives.post(self.window, |buffer| unsafe { receiver.irecv(buffer) })
    }

    /// Posts and tests at each end that is open.
    pub(super) fn step(&mut self) -> Result<()> {
        self.post_receives()?;
        self.receiver.iter_mut().try_for_each(|end| self.receives.test(&mut **end))?;
        self.post_sends()?;
        self.sender.iter_mut().try_for_each(|end| self.sends.test(&mut **end))
    }

    /// Drives the ends that are here until their messages are done.
    pub(super) fn drive(&mut self, rig: &Rig) -> Checked {
        loop {
            let sides = [&self.sends, &self.receives];
            let pending = sides.iter().filter(|side| !side.is_finished());
            let Some(oldest) = pending.map(|side| side.done.len()).min() else { return Ok(()) };
            let size = self.messages[oldest % self.messages.len()].size;
            let before = self.sends.done.len() + self.receives.done.len();
            rig.wait(format_args!("message {oldest}, of {size} bytes"), || {
                self.step()?;
                Ok((self.sends.done.len() + self.receives.done.len() > before).then_some(()))
            })?;
        }
    }

    /// Moves every message and checks it, then waits for the other end to have done so.
    pub(super) fn finish(&mut self, rig: &Rig) -> Checked {
        self.drive(rig)?;
        self.flush(rig)?;
        self.verify()?;
        rig.meet()
    }

    /// Makes what has been received visible, if it is in a GPU's memory.
    pub(super) fn flush(&mut self, rig: &Rig) -> Checked {
        let (Some(receiver), Some(_)) = (&mut self.receiver, &rig.options.memory) else {
            return Ok(());
        };
        let received = self.receives.buffers.iter().zip(&self.receives.done);
        for (buffer, &size) in received.filter(|(_, size)| **size > 0) {
            let filled = Buffer { len: size.min(buffer.len), ..*buffer };
            // SAFETY: it lies in the registered block.
            if let Some(request) = unsafe { receiver.iflush(filled) }? {
                rig.wait("a flush", || Ok(receiver.test(request)?))?;
            }
        }
        Ok(())
    }

    /// Checks the bytes and sizes of finished messages, and that nothing beyond them was written.
    pub(super) fn verify(&self) -> Checked {
        let inbox = self.receives.block.read()?;
        let mut rest = &inbox[..];
        for (index, &Message { size, room, .. }) in self.messages.iter().enumerate() {
            let which = format!("message {index}, of {size} bytes into a receive of {room}");
            if index < self.receives.done.len() {
                let (message, after) = rest[..room + GAP].split_at(size);
                rest = &rest[room + GAP..];
                let expected = content(index, size);
                if message != expected {
                    let at = message.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                    return Err(Outcome::Failed(format!("{which}, is wrong at byte {at}")));
                }
                ensure!(is_blank(after), "{which}, overwrote what lies after it");
            }
            for (end, side) in [("sender", &self.sends), ("receiver", &self.receives)] {
                let told = side.done.get(index).copied().unwrap_or(size);
                ensure!(told == size, "for {which}, the {end}'s test reported {told} bytes");
            }
        }
        Ok(())
    }

    /// Whether the receiver's memory is untouched from `offset` on.
    pub(super) fn is_blank_from(&self, offset: usize) -> Checked<bool> {
        Ok(self.receives.block.read()?.get(offset..).is_none_or(is_blank))
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| *chunk == [BLANK; 4096][..chunk.len()])
}
