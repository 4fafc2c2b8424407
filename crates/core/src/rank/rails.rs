//! The network ports of host ranks: which one a link takes, and how fast they are together.
//!
//! A rank uses those of its devices that are as fast as its fastest, so a management port stays
//! out of the way. Channel `c` takes the `c`th of them on every host, and so stays on one *rail*.

use super::Terms;
use crate::Result;
use ferrule_base::settings::Settings;
use ferrule_base::{Channel, Rank, info};
use ferrule_graph::{Layout, Link, Machine};
use serde::{Deserialize, Serialize};

/// The share of an Ethernet port's bits that carry payload, in frames of 1,500 bytes.
const GOODPUT: f32 = 0.95;

/// The GB/s of payload that a port of `speed_mbps` carries.
pub(super) fn payload_rate(speed_mbps: u64) -> f32 {
    speed_mbps as f32 / 8000.0 * GOODPUT
}

/// One rank's fastest devices.
#[derive(Serialize, Deserialize)]
pub(super) struct Ports {
    devices: Vec<usize>,
    speed_mbps: u64,
    latency_us: f32,
    /// Whether the rank's own thread copies each byte.
    copies: bool,
    may_cross: bool,
}

impl Ports {
    pub(super) fn new(terms: &Terms, settings: &Settings) -> Result<Self> {
        let all = terms.fabric.network.get()?.devices();
        let speed = |device: usize| settings.net_speed.unwrap_or(all[device].speed_mbps.into());
        let speed_mbps = (0..all.len()).map(speed).max().unwrap_or_default();
        let fastest = (0..all.len()).filter(|&device| speed(device) == speed_mbps);
        let devices: Vec<_> = fastest.take(Channel::LIMIT as usize / 2).collect();
        let first = &all[devices[0]];
        let copies = !first.registration_pins;
        let latency_us =
            first.latency_us.max(if copies { Link::ETHERNET } else { Link::RDMA }.latency);
        Ok(Self { devices, speed_mbps, latency_us, copies, may_cross: settings.cross_nic })
    }
}

/// What a host rank has agreed with the others about the network.
#[derive(Clone)]
pub(crate) struct Rails {
    /// This rank's.
    devices: Vec<usize>,
    /// The channels that it takes to use all of every rank's.
    count: u32,
    between: Link,
    /// Each rank's place among those of its host.
    places: Vec<u32>,
}

impl Default for Rails {
    /// For a communicator on one host.
    fn default() -> Self {
        Self { devices: vec![0], count: 1, between: Link::TCP, places: Vec::new() }
    }
}

impl Rails {
    pub(super) fn new(terms: &Terms, mut all: Vec<Ports>) -> Self {
        if all.iter().any(|ports| !ports.may_cross) {
            let fewest = all.iter().map(|ports| ports.devices.len()).min().unwrap_or(1);
            all.iter_mut().for_each(|ports| ports.devices.truncate(fewest));
        }
        let count = all.iter().map(|ports| ports.devices.len()).max().unwrap_or(1);
        let rate = |ports: &Ports| {
            let most = if ports.copies { Link::TCP.bandwidth } else { f32::MAX };
            let channels_a_port = count.div_ceil(ports.devices.len());
            payload_rate(ports.speed_mbps).min(most) * count as f32 / channels_a_port as f32
        };
        let bandwidth = all.iter().map(rate).fold(f32::MAX, f32::min);
        let latency = all.iter().map(|ports| ports.latency_us).fold(0.0, f32::max);

        let mut seen = vec![0; terms.host_count() as usize];
        let place = |&host: &u32| {
            seen[host as usize] += 1;
            seen[host as usize] - 1
        };
        let devices = all.swap_remove(terms.rank.index()).devices;
        info!(Init, "Rails: {count}, on devices {devices:?}; {bandwidth:.3} GB/s between hosts");
        let (between, count) = (Link { bandwidth, latency, ..Link::TCP }, count as u32);
        Self { devices, count, between, places: terms.hosts.iter().map(place).collect() }
    }

    /// Two channels keep a port busy: one sends while the other waits.
    pub(super) fn channels(&self) -> u32 {
        self.count.max(2)
    }

    pub(crate) fn layout(&self, hosts: &[u32]) -> Layout {
        Layout::taking_turns(hosts, if self.places.is_empty() { 1 } else { 2 * self.count })
    }

    /// `machine` on this network.
    pub(crate) fn carry(&self, machine: Machine) -> Machine {
        Machine {
            between: self.between,
            ring_period: self.count,
            tree_period: self.count,
            ..machine
        }
    }

    /// This rank's device for the link between `ranks` on `channel`. Both ends pick the same rail.
    pub(crate) fn device(&self, ranks: [Rank; 2], channel: Channel) -> usize {
        let rail = match channel {
            Channel::POINT_TO_POINT => {
                self.places.get(ranks[0].min(ranks[1]).index()).copied().unwrap_or(0)
            }
            // Even and odd channels have different trees, and each port should carry one of each.
            Channel(number) if self.count.is_multiple_of(2) => number + number / self.count,
            Channel(number) => number,
        };
        self.devices[(rail % self.count) as usize % self.devices.len()]
    }
}
