//! The thread that stands in for peers on the network.
//!
//! It polls a [`Relay`] for each connection, on the CPUs next to its NIC, and makes no CUDA call
//! that could wait.

use super::HostPool;
use super::direct::{Lane, Ring};
use super::relay::{Fifo, Relay};
use super::sizes::{CREDIT_BYTES, NET_SLOTS};
use crate::process::{self, Generation};
use crate::{Error, Link, Mailbox, Result};
use ferrule_base::{Rank, info};
use ferrule_cuda::Context;
use ferrule_kernels::cuda::{Direction, FifoShape};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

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

/// What the thread is handed.
enum Order {
    /// Keep to these CPUs.
    Settle(Vec<usize>),
    Relay(Box<Relay>),
    /// For the relay with this number.
    Lane(usize, Direction, Box<Lane>),
}

pub(super) struct Proxy {
    mailbox: Mailbox,
    context: Context,
    shape: FifoShape,
    health: Arc<Health>,
    /// For each peer and channel, the relay's number and the slots of its outbound FIFO.
    relays: HashMap<(Rank, u32), (usize, Ring)>,
    /// Started with the first connection.
    thread: Option<(JoinHandle<()>, mpsc::Sender<Order>, Generation)>,
}

impl Proxy {
    pub(super) fn new(mailbox: Mailbox, context: &Context, slot_bytes: u32) -> Self {
        let shape = FifoShape { slots: NET_SLOTS, slot_bytes, ll_slot_bytes: 0 };
        let (health, relays) = Default::default();
        Self { mailbox, context: *context, shape, health, relays, thread: None }
    }

    /// The host memory to set aside for up to this many connections.
    pub(super) fn reserve(&self, connections: usize) -> usize {
        LARGEST_RESERVE.min(connections * 2 * (CREDIT_BYTES + self.shape.bytes()))
    }

    /// Moves the thread to the CPUs next to a NIC, unless it has one already.
    pub(super) fn settle(&mut self, cpus: impl FnOnce() -> Vec<usize>) -> Result<()> {
        if self.thread.is_none() { self.order(Order::Settle(cpus())) } else { Ok(()) }
    }

    /// Takes over `link`. Gives the FIFO, credit and slots for receiving, then for sending.
    pub(super) fn add(
        &mut self,
        peer: Rank,
        channel: u32,
        link: Link,
        pool: &mut HostPool,
    ) -> Result<[(u64, u64, u8); 2]> {
        let (inbound, outbound) = (Fifo::new(self.shape, pool)?, Fifo::new(self.shape, pool)?);
        let addresses = [&inbound, &outbound].map(Fifo::address);
        self.relays.insert((peer, channel), (self.relays.len(), outbound.slots()));
        self.order(Order::Relay(Relay::new(peer, link, inbound, outbound).into()))?;
        Ok(addresses.map(|address| (address + CREDIT_BYTES as u64, address, NET_SLOTS as u8)))
    }

    /// The host memory that kernels stage their slices for `peer` in.
    pub(super) fn staging(&self, peer: Rank, channel: u32) -> Ring {
        self.relays[&(peer, channel)].1.clone()
    }

    /// Gives one direction of a connection its lane.
    pub(super) fn add_lane(
        &mut self,
        (peer, channel, direction): (Rank, u32, Direction),
        lane: Lane,
    ) -> Result<()> {
        self.order(Order::Lane(self.relays[&(peer, channel)].0, direction, lane.into()))
    }

    fn order(&mut self, order: Order) -> Result<()> {
        let (_, orders, _) = match &self.thread {
            Some(running) => running,
            None => {
                let (sender, receiver) = mpsc::channel();
                let (health, mailbox) = (self.health.clone(), self.mailbox.clone());
                let context = self.context;
                let thread = process::spawn("ferrule-proxy", move || {
                    // Plugins ask the driver about the memory that they are given.
                    let _ = context.make_current();
                    run(&health, &mailbox, &receiver);
                })?;
                self.thread.insert((thread, sender, Generation::current()))
            }
        };
        // If the thread has ended, its failure is on record.
        let _ = orders.send(order);
        Ok(())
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

fn run(health: &Health, mailbox: &Mailbox, orders: &mpsc::Receiver<Order>) {
    let (mut relays, mut busy) = (Vec::<Relay>::new(), Instant::now());
    while !health.stop.load(Ordering::Relaxed) {
        for order in orders.try_iter() {
            match order {
                Order::Settle(cpus) => keep_to(&cpus, mailbox.rank()),
                Order::Relay(relay) => relays.push(*relay),
                Order::Lane(number, direction, lane) => relays[number].add_lane(direction, *lane),
            }
        }
        let (mut moved, now) = (health.launched.swap(false, Ordering::Relaxed), Instant::now());
        for relay in &mut relays {
            match relay.poll(now) {
                Ok(progress) => moved |= progress,
                Err(error) if relay.peer == Rank::COLLNET => {
                    health.failure.get_or_init(|| error);
                    return;
                }
                Err(error) => {
                    let place = format!("the connection to {}", mailbox.describe(relay.peer));
                    health.failure.get_or_init(|| error.context(place));
                    return;
                }
            }
        }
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

/// Narrows the calling thread to `near`. A launcher's or a container's choice of CPUs comes first,
/// so where the two have none in common, it stays.
fn keep_to(near: &[usize], rank: Rank) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut chosen = CpuSet::new();
    let usable = near.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu));
    usable.for_each(|&cpu| chosen.set(cpu));
    if chosen.count() > 0
        && let Ok(set) = sched_setaffinity(None, &chosen).and_then(|()| sched_getaffinity(None))
    {
        let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)));
        info!(Init, "rank {rank}'s proxy runs next to its NIC, on CPUs {cpus:?}");
    }
}
