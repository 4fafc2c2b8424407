//! What the checks share: connecting, registered memory, and moving a list of messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Options, Outcome};
use crate::{
    Buffer, Connection, Error, Memory, Net, Properties, Receiver, Region, Request, Sender,
};

/// A check stops at the first thing that it has to report.
pub(super) type Checked<T = ()> = Result<T, Outcome>;

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err($crate::conformance::Outcome::Failed(format!($($why)+)));
        }
    };
}
pub(super) use ensure;

/// What receive buffers, and the gaps between them, are filled with. No message holds it.
pub(super) const BLANK: u8 = 0xFF;
/// The bytes after each receive buffer. It is odd, so buffers are not aligned.
const GAP: usize = 61;

pub(super) struct Rig {
    pub(super) net: Arc<dyn Net>,
    pub(super) options: Options,
    /// Counts turns of the polling loops, to show that no call is stuck.
    turns: Arc<AtomicU64>,
}

impl Rig {
    pub(super) fn new(net: Arc<dyn Net>, options: Options) -> Self {
        Self { net, options, turns: Arc::default() }
    }

    pub(super) fn pulse(&self) -> impl Fn() -> u64 + use<> {
        let turns = self.turns.clone();
        move || turns.load(Relaxed)
    }

    pub(super) fn device(&self) -> Checked<&Properties> {
        let (device, count) = (self.options.device, self.net.devices().len());
        ensure!(device < count, "there is no device {device}: the network has {count}");
        Ok(&self.net.devices()[device])
    }

    /// `size`, or the largest message allowed.
    pub(super) fn at_most(&self, size: usize) -> Checked<usize> {
        Ok(size.min(self.device()?.max_message).min(self.options.max_message))
    }

    /// Calls `poll` until it gives something or `time` has passed.
    pub(super) fn poll_for<T, E>(
        &self,
        time: Duration,
        mut poll: impl FnMut() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        let start = Instant::now();
        loop {
            let is_last = start.elapsed() >= time;
            self.turns.fetch_add(1, Relaxed);
            match poll()? {
                None if !is_last => std::thread::yield_now(),
                answer => return Ok(answer),
            }
        }
    }

    pub(super) fn wait<T>(
        &self,
        what: &str,
        poll: impl FnMut() -> Checked<Option<T>>,
    ) -> Checked<T> {
        let patience = self.options.patience;
        let late = || Outcome::Failed(format!("waited {patience:?} for {what}"));
        self.poll_for(patience, poll)?.ok_or_else(late)
    }

    /// A connection with registered memory for `messages`, none of them posted yet.
    pub(super) fn link(&self, messages: &[Message]) -> Checked<Link> {
        let (handle, mut listener) = self.net.listen(self.options.device)?;
        let mut connector = self.net.connect(self.options.device, &handle)?;
        let (mut sender, mut receiver) = (None, None);
        self.wait("connect and accept", || {
            if sender.is_none() {
                sender = connector.poll()?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            Ok((sender.is_some() && receiver.is_some()).then_some(()))
        })?;

        let mut outbox = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            outbox.extend(content(index, message.size));
            outbox.push(0);
        }
        let inbox = vec![BLANK; messages.iter().map(|each| each.room + GAP).sum()];
        let mut link = Link {
            sender,
            receiver,
            sends: Side::new(outbox, messages.iter().map(|each| (each.size, each.tag)), 1),
            receives: Side::new(inbox, messages.iter().map(|each| (each.room, each.tag)), GAP),
            messages: messages.to_vec(),
            window: self.device()?.max_requests,
        };
        link.register()?;
        Ok(link)
    }

    /// Moves `messages` over a new connection and checks them.
    pub(super) fn transfer(&self, messages: &[Message]) -> Checked {
        let mut link = self.link(messages)?;
        link.finish(self)?;
        link.verify()?;
        link.deregister()
    }
}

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

/// One end's memory, and how far its requests have got.
pub(super) struct Side {
    pub(super) memory: Vec<u8>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) in_flight: VecDeque<Request>,
    /// The size reported for each request that is done.
    pub(super) done: Vec<usize>,
}

impl Side {
    fn new(mut memory: Vec<u8>, parts: impl Iterator<Item = (usize, i32)>, gap: usize) -> Self {
        let mut next = memory.as_mut_ptr();
        let buffers = parts.map(|(len, tag)| {
            let ptr = next;
            next = next.wrapping_add(len + gap);
            Buffer { ptr, len, region: Region::NONE, tag }
        });
        Self { buffers: buffers.collect(), memory, in_flight: VecDeque::new(), done: Vec::new() }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.done.len() == self.buffers.len()
    }

    fn register(&mut self, end: &mut dyn Connection) -> Checked {
        // SAFETY: a `Link` drops its ends before its memory.
        let region =
            unsafe { end.register(Memory::host(self.memory.as_mut_ptr(), self.memory.len())) }?;
        self.buffers.iter_mut().for_each(|buffer| buffer.region = region);
        Ok(())
    }

    /// Posts buffers until one is refused or `window` are in flight.
    fn post(
        &mut self,
        window: usize,
        mut post: impl FnMut(Buffer) -> crate::Result<Option<Request>>,
    ) -> crate::Result<()> {
        while self.in_flight.len() < window
            && let Some(&buffer) = self.buffers.get(self.done.len() + self.in_flight.len())
            && let Some(request) = post(buffer)?
        {
            self.in_flight.push_back(request);
        }
        Ok(())
    }

    fn test(&mut self, end: &mut dyn Connection) -> crate::Result<()> {
        while let Some(&request) = self.in_flight.front()
            && let Some(size) = end.test(request)?
        {
            self.in_flight.pop_front();
            self.done.push(size);
        }
        Ok(())
    }
}

/// Both ends of a connection; either is closed by setting it to `None`. They are declared, and so
/// dropped, before the memory that they use.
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
    pub(super) fn register(&mut self) -> Checked {
        self.sender.iter_mut().try_for_each(|end| self.sends.register(&mut **end))?;
        self.receiver.iter_mut().try_for_each(|end| self.receives.register(&mut **end))
    }

    pub(super) fn deregister(&mut self) -> Checked {
        let (from, into) = (self.sends.buffers[0].region, self.receives.buffers[0].region);
        self.sender.iter_mut().try_for_each(|end| end.deregister(from))?;
        Ok(self.receiver.iter_mut().try_for_each(|end| end.deregister(into))?)
    }

    pub(super) fn post_sends(&mut self) -> crate::Result<()> {
        let Some(sender) = &mut self.sender else { return Ok(()) };
        // SAFETY: the buffers are registered, outlive the sender, and are not written.
        self.sends.post(self.window, |buffer| unsafe { sender.isend(buffer) })
    }

    pub(super) fn post_receives(&mut self) -> crate::Result<()> {
        let Some(receiver) = &mut self.receiver else { return Ok(()) };
        // SAFETY: the buffers are registered and outlive the receiver, and each is posted once.
        self.receives.post(self.window, |buffer| unsafe { receiver.irecv(buffer) })
    }

    pub(super) fn step_sender(&mut self) -> crate::Result<()> {
        self.post_sends()?;
        self.sender.iter_mut().try_for_each(|end| self.sends.test(&mut **end))
    }

    pub(super) fn step_receiver(&mut self) -> crate::Result<()> {
        self.post_receives()?;
        self.receiver.iter_mut().try_for_each(|end| self.receives.test(&mut **end))
    }

    /// Drives both ends until every message is done.
    pub(super) fn finish(&mut self, rig: &Rig) -> Checked {
        while !(self.sends.is_finished() && self.receives.is_finished()) {
            let (sent, received) = (self.sends.done.len(), self.receives.done.len());
            let oldest = sent.min(received);
            let what = format!("message {oldest}, of {} bytes", self.messages[oldest].size);
            rig.wait(&what, || {
                self.step_receiver()?;
                self.step_sender()?;
                let moved = (self.sends.done.len(), self.receives.done.len()) != (sent, received);
                Ok(moved.then_some(()))
            })?;
        }
        Ok(())
    }

    /// Checks the bytes and sizes of finished messages, and that nothing beyond them was written.
    pub(super) fn verify(&self) -> Checked {
        let mut rest = &self.receives.memory[..];
        for (index, &Message { size, room, .. }) in self.messages.iter().enumerate() {
            let (message, after) = rest[..room + GAP].split_at(size);
            rest = &rest[room + GAP..];
            let which = format!("message {index}, of {size} bytes into a receive of {room}");
            let expected = content(index, size);
            if message != expected {
                let at = message.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                return Err(Outcome::Failed(format!("{which}, is wrong at byte {at}")));
            }
            ensure!(is_blank(after), "{which}, overwrote what lies after it");
            for (end, side) in [("sender", &self.sends), ("receiver", &self.receives)] {
                let reported = side.done[index];
                ensure!(
                    reported == size,
                    "for {which}, the {end}'s test reported {reported} bytes"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| *chunk == [BLANK; 4096][..chunk.len()])
}
