//! GPUDirect RDMA: large slices that a NIC reads from, or writes to, device memory.
//!
//! Such a slice's header still takes the network link, in order with all the others, but its data
//! takes a *lane*: a plugin connection of its own, one way, from an [`Outlet`] to an [`Inlet`]. Each
//! end has a ring of slots, in device memory where its NIC reaches that and else in pinned host
//! memory. Under PXN the outlet's ring is on the neighbouring GPU that the NIC is next to.
//!
//! A lane is only ever a short cut. Slices are staged until it is up, and for good if it cannot be
//! made. If it breaks later, the inlet invites the outlet again, both move to their next device,
//! and the data goes on from the first slice that did not arrive.

mod inlet;
mod outlet;
mod rings;

pub(super) use inlet::Inlet;
pub(super) use outlet::Outlet;
pub(super) use rings::{Ring, Rings};

use crate::net::{is_first_warning, net_error};
use crate::{Error, Fabric, Result, Tag};
use ferrule_base::{ErrorKind, Rank, info, warn};
use ferrule_kernels::cuda::Direction;
use ferrule_net::{Connection, Net, Region};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Letters are rare, and looking for them takes a lock.
const LETTER_TICK: Duration = Duration::from_millis(1);
/// The first of the tags that lanes use, two for each channel.
const FIRST_TAG: u32 = 16;

/// Where a NIC finds one end's slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In host memory.
    Host,
    /// In the rank's own GPU.
    Gpu,
    /// In the GPU of this neighbour: PXN.
    Relay(Rank),
}

/// One end of one direction of a network connection, as planned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The network device.
    pub device: usize,
    /// Where its slices are.
    pub place: Place,
}

/// The plan's network routes. Every rank gets the same answers.
pub trait Routes: Send {
    /// How `rank` sends to, or receives from, `peer` on `channel`.
    fn route(&self, rank: Rank, peer: Rank, channel: u32, direction: Direction) -> Route;

    /// The device for what `rank` stages to and from `peer` on `channel`.
    fn device(&self, rank: Rank, peer: Rank, channel: u32) -> usize;

    /// The CPUs next to a device of `rank`'s host, if they are known.
    fn cpus(&self, rank: Rank, device: usize) -> Vec<usize>;
}

#[derive(Serialize, Deserialize)]
enum Note {
    /// From the inlet, which has had `received` slices so far.
    Invitation { attempt: u32, handle: Vec<u8>, received: u64 },
    /// From the inlet, once it has registered its ring.
    Ready { attempt: u32 },
    /// From the outlet, whose plugin has delivered `sent` slices.
    Broken { attempt: u32, sent: u64 },
    /// From either, for a lane that never came up.
    Off,
}

/// What both ends of a lane have.
pub(super) struct Lane {
    fabric: Fabric,
    peer: Rank,
    channel: u32,
    direction: Direction,
    route: Route,
    ring: Ring,
    /// Counts the connections that the lane has had.
    attempt: u32,
    /// Why the last of them ended, and how many have since a slice got through.
    trouble: Option<(Error, usize)>,
    /// The device of the last one that came up.
    last_device: Option<usize>,
    looked: Instant,
    /// Shared by a rank's lanes, whose memory a NIC refuses alike.
    has_warned: Arc<AtomicBool>,
}

impl Lane {
    pub(super) fn new(
        fabric: &Fabric,
        (peer, channel, direction): (Rank, u32, Direction),
        route: Route,
        ring: Ring,
        has_warned: &Arc<AtomicBool>,
    ) -> Self {
        let (fabric, looked, has_warned) = (fabric.clone(), Instant::now(), has_warned.clone());
        let (attempt, trouble, last_device) = (0, None, None);
        Self {
            fabric,
            peer,
            channel,
            direction,
            route,
            ring,
            attempt,
            trouble,
            last_device,
            looked,
            has_warned,
        }
    }

    /// The back end, and the device for the present attempt.
    fn device(&self) -> Result<(&'static dyn Net, usize)> {
        let net = self.fabric.network.get()?;
        Ok((net, (self.route.device + self.attempt as usize) % net.devices().len().max(1)))
    }

    fn register(&self, connection: &mut dyn Connection) -> Result<Region> {
        let (net, device) = self.device()?;
        let region = self.ring.memory(&net.devices()[device]).and_then(|memory| {
            // SAFETY: the proxy ends before any of its rank's memory goes.
            unsafe { connection.register(memory) }.map_err(net_error)
        });
        if let Some(why) = region.as_ref().err().filter(|_| self.attempt == 0)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            warn!(
                "GPUDirect RDMA failed, so network traffic is staged in host memory: {why}. It needs \
                 dma-buf support or the nvidia-peermem module; NCCL_NET_GDR_LEVEL=LOC skips the attempt"
            );
        }
        region
    }

    fn tag(&self, is_for_inlet: bool) -> Tag {
        Tag::Gpu(FIRST_TAG + 2 * self.channel + u32::from(is_for_inlet))
    }

    fn send(&self, note: &Note) {
        let tag = self.tag(self.direction == Direction::Send);
        self.fabric.mailbox.send_value(self.peer, tag, note, Vec::new());
    }

    /// The next letter, if it is time to look. A peer that has gone is the watchdog's case.
    fn receive(&mut self, now: Instant) -> Result<Option<Note>> {
        if now.saturating_duration_since(self.looked) < LETTER_TICK {
            return Ok(None);
        }
        let tag = self.tag(self.direction == Direction::Receive);
        match self.fabric.mailbox.try_receive(self.peer, tag) {
            Ok(Some(letter)) => letter.value().map(Some),
            _ => {
                self.looked = now;
                Ok(None)
            }
        }
    }

    /// Logs a connection that has come up.
    fn announce(&mut self) -> Result<()> {
        let ((net, device), rank, peer) = (self.device()?, self.fabric.mailbox.rank(), self.peer);
        let (from, to, verb) = match self.direction {
            Direction::Send => (rank, peer, "send"),
            Direction::Receive => (peer, rank, "receive"),
        };
        let way = match self.route.place {
            Place::Host => String::new(),
            Place::Gpu => "/GDRDMA".into(),
            Place::Relay(relay) => format!("({relay})/GDRDMA"),
        };
        let (channel, name) = (self.channel, net.name());
        info!(Init, "Channel {channel:02} : {from} -> {to} [{verb}] via NET/{name}/{device}{way}");
        if let (Some(last), Some((why, _))) = (self.last_device.replace(device), &self.trouble) {
            let [failed, device] = [last, device].map(|device| &net.devices()[device].name);
            let news = format!(
                "GPUDirect traffic between rank {rank} and {} failed on {failed} ({why}); resumed on {device}",
                self.fabric.mailbox.describe(peer)
            );
            // As for links, so that a NIC which takes both with it is warned of once.
            match rank < peer && is_first_warning(failed, Instant::now()) {
                true => warn!("{news}"),
                false => info!(Net, "{news}"),
            }
        }
        Ok(())
    }

    /// Gives up a lane that has never carried anything. Its peer may only have finished early.
    fn turn_off(&self, why: &Error) {
        self.send(&Note::Off);
        info!(Net, "no GPUDirect lane to rank {} on channel {}: {why}", self.peer, self.channel);
    }

    /// Notes the end of a connection. An error once every device has been tried in vain.
    fn note_failure(&mut self, why: Error) -> Result<()> {
        let failures = self.trouble.as_ref().map_or(0, |(_, count)| *count) + 1;
        if failures > self.fabric.network.get()?.devices().len() + 2 {
            return Err(why.context("GPUDirect traffic failed on every device"));
        }
        self.trouble = Some((why, failures));
        Ok(())
    }

    /// Notes that the connection is being replaced, though nothing was wrong with it at this end.
    fn note_peers_failure(&mut self) {
        self.trouble.get_or_insert_with(|| (failure("the other end reported it"), 0));
    }
}

fn failure(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::System, why)
}

/// A connection, with its ring registered for as long as it is open.
struct Open<C: Connection + ?Sized> {
    connection: Box<C>,
    region: Region,
    /// Requests that are not done. With any, the registration can only end with the connection.
    in_flight: usize,
}

impl<C: Connection + ?Sized> Drop for Open<C> {
    fn drop(&mut self) {
        if self.in_flight == 0 {
            // The connection is about to be closed, whatever it says.
            let _ = self.connection.deregister(self.region);
        }
    }
}
