//! The thread that stands in for peers on the network.
//!
//! To a kernel it is the far end of two FIFOs in pinned host memory. It copies slices between those
//! and a network [`Link`], and makes no CUDA call.

use super::sizes::CREDIT_BYTES;
use super::{HostPool, Piece};
use crate::process::{self, Generation};
use crate::{Error, Link, Mailbox, Result};
use ferrule_base::{ErrorKind, Protocol, Rank};
use ferrule_kernels::cuda::{FifoShape, Header};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SLOTS: u32 = 4;
/// The most host memory to pin for connections that may never be used.
const LARGEST_RESERVE: usize = 32 << 20;
/// After a launch or any traffic the thread yields between polls for this long, then naps.
const EAGER: Duration = Duration::from_millis(2);
/// A kernel may start long after its launch, so the thread never sleeps for longer than this.
const LONGEST_NAP: Duration = Duration::from_millis(1);
const SHORTEST_NAP: Duration = Duration::from_micros(50);

/// What a proxy shares with other threads.
#[derive(Default)]
pub struct Health {
    failure: OnceLock<Error>,
    stop: AtomicBool,
    launched: AtomicBool,
    /// Graphs that may be replayed hold clones.
    replays: Arc<()>,
}

impl Health {
    /// Why the proxy has stopped.
    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }
}

pub(super) struct Proxy {
    mailbox: Mailbox,
    shape: FifoShape,
    health: Arc<Health>,
    /// Started with the first connection.
    thread: Option<(JoinHandle<()>, mpsc::Sender<Relay>, Generation)>,
}

impl Proxy {
    pub(super) fn new(mailbox: Mailbox, slot_bytes: u32) -> Self {
        let shape = FifoShape { slots: SLOTS, slot_bytes, ll_slot_bytes: 0 };
        Self { mailbox, shape, health: Arc::default(), thread: None }
    }

    /// The host memory to set aside for up to this many connections.
    pub(super) fn reserve(&self, connections: usize) -> usize {
        LARGEST_RESERVE.min(connections * 2 * (CREDIT_BYTES + self.shape.bytes()))
    }

    /// Takes over `link`. Gives the FIFO, credit and slots for receiving, then for sending.
    pub(super) fn add(
        &mut self,
        peer: Rank,
        link: Link,
        pool: &mut HostPool,
    ) -> Result<[(u64, u64, u8); 2]> {
        let mut fifo = || {
            let memory = pool.take(CREDIT_BYTES + self.shape.bytes())?;
            Ok::<_, Error>(Fifo { memory, shape: self.shape, position: 0 })
        };
        let relay = Relay { peer, link, inbound: fifo()?, outbound: fifo()?, broken: None };
        let addresses = [&relay.inbound, &relay.outbound].map(|fifo| fifo.memory.address());
        let (_, relays, _) = match &self.thread {
            Some(running) => running,
            None => {
                let (sender, receiver) = mpsc::channel();
                let (health, mailbox) = (self.health.clone(), self.mailbox.clone());
                let thread =
                    process::spawn("ferrule-proxy", move || run(&health, &mailbox, &receiver))?;
                self.thread.insert((thread, sender, Generation::current()))
            }
        };
        // If the thread has ended, its failure is on record.
        let _ = relays.send(relay);
        Ok(addresses.map(|address| (address + CREDIT_BYTES as u64, address, SLOTS as u8)))
    }

    pub(super) fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    pub(super) fn replay_token(&self) -> &Arc<()> {
        &self.health.replays
    }

    #[inline]
    pub(super) fn wake(&self) {
        if let Some((thread, ..)) = &self.thread {
            self.health.launched.store(true, Ordering::Relaxed);
            thread.thread().unpark();
        }
    }

    pub(super) fn stop(&mut self) {
        self.health.stop.store(true, Ordering::Relaxed);
        match self.thread.take() {
            Some(thread) if thread.2.is_inherited() => std::mem::forget(thread),
            Some((thread, ..)) => {
                thread.thread().unpark();
                let _ = thread.join();
            }
            None => {}
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(health: &Health, mailbox: &Mailbox, arrivals: &mpsc::Receiver<Relay>) {
    let (mut relays, mut busy) = (Vec::new(), Instant::now());
    while !health.stop.load(Ordering::Relaxed) {
        relays.extend(arrivals.try_iter());
        let mut moved = health.launched.swap(false, Ordering::Relaxed);
        for relay in &mut relays {
            match relay.poll() {
                Ok(progress) => moved |= progress,
                Err(error) => {
                    let place = format!("the connection to {}", mailbox.describe(relay.peer));
                    health.failure.get_or_init(|| error.context(place));
                    return;
                }
            }
        }
        let now = Instant::now();
        if moved {
            busy = now;
        } else if now - busy < EAGER {
            thread::yield_now();
        } else if Arc::strong_count(&health.replays) > 1 {
            thread::park_timeout(SHORTEST_NAP);
        } else {
            thread::park_timeout(((now - busy) / 64).clamp(SHORTEST_NAP, LONGEST_NAP));
        }
    }
}

/// A credit, then a FIFO, with this end's count of slices.
struct Fifo {
    memory: Piece,
    shape: FifoShape,
    position: u64,
}

impl Fifo {
    fn credit(&self) -> &AtomicU64 {
        // SAFETY: the piece starts with the credit, which kernels also access atomically.
        unsafe { self.memory.pointer().cast().as_ref() }
    }

    fn header(&self) -> &[AtomicU64; 4] {
        // SAFETY: it lies in the piece, aligned, and kernels access its words atomically.
        unsafe {
            self.memory
                .pointer()
                .add(CREDIT_BYTES + self.shape.header(self.position))
                .cast()
                .as_ref()
        }
    }

    fn slot(&self) -> *mut u8 {
        // SAFETY: it lies in the piece.
        unsafe { self.memory.pointer().add(CREDIT_BYTES + self.shape.slot(self.position)).as_ptr() }
    }

    fn checked(&self, bytes: usize) -> Result<usize> {
        if bytes <= self.shape.slot_bytes as usize {
            return Ok(bytes);
        }
        Err(Error::new(
            ErrorKind::Internal,
            format_args!("a slice of {bytes} bytes overflows its slot"),
        ))
    }
}

/// Both directions of one connection.
struct Relay {
    peer: Rank,
    link: Link,
    inbound: Fifo,
    outbound: Fifo,
    /// Why the link is of no more use. A peer that has finished may leave, so this is a failure
    /// only once there is something to send. A kernel that waits to receive is the watchdog's case.
    broken: Option<Error>,
}

impl Relay {
    /// Says whether anything moved.
    fn poll(&mut self) -> Result<bool> {
        let before = self.inbound.position + self.outbound.position;
        if self.broken.is_none() {
            self.broken = self.receive().and_then(|()| self.send()).err();
        }
        let Fifo { position, .. } = self.outbound;
        let owes = self.outbound.credit().load(Ordering::Relaxed) < position
            || Header::poll(self.outbound.header(), position).is_some();
        match &self.broken {
            Some(error) if owes || error.kind() != ErrorKind::Remote => Err(error.clone()),
            _ => Ok(self.inbound.position + position != before),
        }
    }

    fn send(&mut self) -> Result<()> {
        let fifo = &mut self.outbound;
        while let Some(Header { fingerprint, length }) = Header::poll(fifo.header(), fifo.position)
        {
            let bytes = fifo.checked(length as usize)?;
            if !self.link.reserve(bytes)? {
                break;
            }
            // SAFETY: both slots hold `bytes`, and the kernel leaves its own alone until credited.
            unsafe {
                fifo.slot().copy_to_nonoverlapping(self.link.slot(bytes, Protocol::Simple), bytes)
            };
            self.link.publish(fingerprint, bytes, Protocol::Simple);
            fifo.position += 1;
        }
        // A kernel ends only once its last slice is credited: hold that back until it is on its way.
        let held = u64::from(!self.link.flush()?);
        fifo.credit().fetch_max(fifo.position.saturating_sub(held), Ordering::Release);
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        let fifo = &mut self.inbound;
        while fifo.position - fifo.credit().load(Ordering::Acquire) < u64::from(SLOTS)
            && self.link.has_slice(0, Protocol::Simple)?
        {
            let slice = self.link.take()?;
            let bytes = fifo.checked(slice.bytes)?;
            // SAFETY: both hold `bytes`, and the kernel has given the slot back.
            unsafe { slice.data.copy_to_nonoverlapping(fifo.slot(), bytes) };
            self.link.release()?;
            Header { fingerprint: slice.fingerprint, length: bytes as u32 }
                .post(fifo.header(), fifo.position);
            fifo.position += 1;
        }
        Ok(())
    }
}
