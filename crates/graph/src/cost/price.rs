//! The time of one method: what its load costs at the machine's rates.
//!
//! ```text
//! time = the call + waiting for hops + handling slices + moving bytes
//! ```
//!
//! Where host ranks have other slices to work on while a wire drains, only the longer of the two
//! counts, and most of their waiting for hops passes in that time too.

use super::load::Load;
use super::tuning::*;
use super::{Choice, CostModel, Link, LinkKind, Machine, Method, RankKind};
use crate::geometry::VECTOR;
use ferrule_base::{Algorithm, Protocol};

/// The microseconds that a byte takes at `rate` GB/s.
fn byte_time(rate: f32) -> f32 {
    0.001 / rate
}

/// The microseconds that one method spends on one link.
#[derive(Clone, Copy)]
struct Times {
    /// From the start of a small send to the end of its receive.
    hop: f32,
    /// A rank's own time for each slice.
    slice: f32,
    /// The link's time for each byte.
    link_byte: f32,
    /// One channel's own time for each byte, which a slow wire does not lengthen.
    own_byte: f32,
}

impl Times {
    fn new(model: &CostModel, method: Method, link: Link) -> Self {
        let (machine, tuning) = (&model.machine, model.tuning);
        let network = link.kind == LinkKind::Net;
        let ProtocolTuning { mut hop, mut efficiency } = tuning.protocols[method.protocol as usize];
        if network && machine.kind == RankKind::Host {
            // A network is handed whole slices, so flags among the data gain nothing.
            hop = tuning.protocols[Protocol::Simple as usize].hop;
        }
        let tree = method.algorithm == Algorithm::Tree;
        let chained = matches!(method.algorithm, Algorithm::Hierarchical | Algorithm::CollNetChain);
        // A host rank's kernel keeps a wire full, whatever the rank is waiting for.
        let wire = if network && machine.kind == RankKind::Host { Some(efficiency) } else { None };
        if tree || (chained && !network) {
            efficiency *= tuning.tree_efficiency;
        }
        let follows_ring = method.algorithm == Algorithm::Ring
            || chained
            || (tree && (machine.hosts > 1 || machine.planned_trees));
        let joined = network || follows_ring || machine.all_pairs;
        let bandwidth = link.bandwidth * if joined { 1.0 } else { OFF_RING_EFFICIENCY };
        let own_rate = match machine.kind {
            RankKind::Host if network => bandwidth.max(Link::TCP.bandwidth),
            RankKind::Host => bandwidth,
            RankKind::Gpu => GPU_BLOCK_RATES[method.protocol as usize] / efficiency,
        };
        Self {
            hop: link.latency + hop,
            slice: match (network, machine.kind) {
                (false, _) => tuning.memory_slice,
                // Most of a message's time is spent in the two kernels, on the ranks' own threads.
                (true, RankKind::Host) => {
                    tuning.network_slice * link.latency.min(Link::ETHERNET.latency)
                        / Link::TCP.latency
                }
                (true, RankKind::Gpu) => tuning.network_slice.min(link.latency),
            },
            link_byte: byte_time(bandwidth * wire.unwrap_or(efficiency)),
            own_byte: byte_time(own_rate * efficiency),
        }
    }

    /// The average of `self` and, for the given share, `far`.
    fn mix(self, far: Self, share: f32) -> Self {
        let mix = |near: f32, far: f32| (1.0 - share) * near + share * far;
        Self {
            hop: mix(self.hop, far.hop),
            slice: mix(self.slice, far.slice),
            link_byte: mix(self.link_byte, far.link_byte),
            own_byte: mix(self.own_byte, far.own_byte),
        }
    }
}

/// A method on a number of channels, ready to be priced.
pub(super) struct Plan<'a> {
    machine: &'a Machine,
    tuning: &'a Tuning,
    method: Method,
    channels: u32,
    load: Load,
    /// The ranks that share a core; 1 for GPUs.
    crowd: f32,
    near: Times,
    far: Times,
    /// An average hop of the longest chain.
    path: Times,
    /// An average slice of the busiest rank.
    busiest: Times,
}

impl<'a> Plan<'a> {
    pub(super) fn new(model: &'a CostModel, method: Method, channels: u32) -> Self {
        let (machine, tuning) = (&model.machine, model.tuning);
        let load = Load::of(machine, method.collective, method.algorithm, channels);
        let between = match machine.collnet.filter(|_| method.algorithm.is_collnet()) {
            Some(net) => Link { bandwidth: net.bandwidth, ..machine.between },
            None => machine.between,
        };
        let [near, far] = [machine.inside, between].map(|link| Times::new(model, method, link));
        let mut path = near.mix(far, load.far_hops / load.hops.max(1.0));
        let mut crowd = 1.0;
        if machine.kind == RankKind::Host && machine.ranks_per_core > 1.0 {
            crowd = machine.ranks_per_core;
            path.hop += YIELD * crowd;
        }
        let busiest = near.mix(far, load.far_share);
        Self { machine, tuning, method, channels, load, crowd, near, far, path, busiest }
    }

    pub(super) fn price(&self, bytes: u64) -> Choice {
        let Self { method: Method { algorithm, protocol, .. }, channels, .. } = *self;
        let sliced = bytes as f32 * self.load.sliced / channels as f32;
        let slice_bytes = self.slice_bytes(sliced);
        let rounds = (sliced / slice_bytes as f32).ceil().max(1.0);
        let (handling, (own, wire)) = (self.handling(rounds), self.moving(bytes as f32));
        let waiting = self.waiting(rounds, sliced / rounds);
        let is_host = self.machine.kind == RankKind::Host;
        let overlaps = is_host && (self.load.pipelined || channels > 1);
        let busy = if overlaps { (handling + own).max(wire) } else { handling + own.max(wire) };
        let draining = if is_host { (wire - handling - own).max(0.0) } else { 0.0 };
        let microseconds = self.tuning.call
            + self.tuning.channel * (channels - 1) as f32
            + self.serving()
            + self.server_filling(bytes as f32)
            + waiting
            + busy
            - HIDDEN_WAIT * waiting.min(draining);
        Choice { algorithm, protocol, channels, slice_bytes, microseconds }
    }

    /// The size of slice for a channel that has `sliced` bytes to cut into rounds.
    fn slice_bytes(&self, sliced: f32) -> u64 {
        let Machine { kind, inside, between, slot_bytes, .. } = *self.machine;
        let mut wanted = match (kind, inside.kind.max(between.kind)) {
            (RankKind::Gpu, _) => u64::from(u32::MAX),
            (RankKind::Host, LinkKind::Net) => NETWORK_SLICE,
            (RankKind::Host, _) => self.shared_memory_slice(sliced),
        };
        if self.load.pipelined && self.load.hops > 1.0 {
            // Finer slices fill a pipeline sooner, and make more rounds to pay for.
            let round =
                self.slices_in_turn() * self.busiest.slice + self.serving() + self.path.hop / 2.0;
            let balanced = (sliced * round / self.filling_byte()).sqrt() as u64;
            wanted =
                wanted.min(balanced.min(wanted).next_power_of_two().max(LEAST_PIPELINED_SLICE));
        }
        if let Some(net) = self.machine.collnet.filter(|_| self.method.algorithm.is_collnet()) {
            wanted = wanted.min(net.slot_bytes);
        }
        let slot = slot_bytes[self.method.protocol as usize];
        wanted.max(VECTOR * u64::from(self.load.span)).min(slot) / VECTOR * VECTOR
    }

    fn shared_memory_slice(&self, sliced: f32) -> u64 {
        let Machine { l2_bytes, fullest_host, .. } = *self.machine;
        let share = SHARED_MEMORY_ROUND / u64::from(fullest_host.next_power_of_two());
        let mut wanted = share.min(l2_bytes / SLICES_IN_L2);
        if !self.load.pipelined && !self.method.collective.reduces() {
            wanted = wanted.min((sliced / COPYING_ROUNDS) as u64);
        }
        wanted.clamp(SHARED_MEMORY_SLICE.0, SHARED_MEMORY_SLICE.1)
    }

    /// What each byte of a pipeline's first slice takes to reach the last hop.
    fn filling_byte(&self) -> f32 {
        let is_queued = self.machine.kind == RankKind::Host && self.machine.hosts > 1;
        let share = if is_queued { QUEUED_FILL } else { self.channels as f32 };
        let stage = self.path.own_byte.max(self.path.link_byte * share);
        (self.load.hops - 1.0).max(0.0) * stage
    }

    fn is_served(&self) -> bool {
        self.method.algorithm.is_collnet() && self.machine.collnet.is_some_and(|net| net.is_server)
    }

    /// What a CollNet that is a server takes, on each channel, for the hosts' slices and to wake up.
    fn serving(&self) -> f32 {
        let messages = if self.is_served() { self.channels * (self.machine.hosts + 1) } else { 0 };
        messages as f32 * self.far.slice
    }

    /// A server answers whole pieces, so the first bytes cross the wire twice, one way at a time.
    fn server_filling(&self, bytes: f32) -> f32 {
        let twice = if self.is_served() { bytes.min(SERVER_FILL) } else { 0.0 };
        twice * SERVER_FILL_SHARE * self.far.link_byte
    }

    fn waiting(&self, rounds: f32, slice: f32) -> f32 {
        if self.load.pipelined && self.load.hops > 0.0 {
            // With two slots in a FIFO, every second slice waits for the receiver.
            (self.load.hops + (rounds - 1.0) / 2.0) * self.path.hop + slice * self.filling_byte()
        } else {
            let Load { hops, leading_hops, .. } = self.load;
            let leading = leading_hops * (self.near.hop + slice * self.near.own_byte);
            rounds * (hops * self.path.hop - leading_hops * self.near.hop) + leading
        }
    }

    /// The slices of one round that are handled one after another, by a rank or by a shared core.
    fn slices_in_turn(&self) -> f32 {
        let channels = if self.machine.kind == RankKind::Host { self.channels as f32 } else { 1.0 };
        self.load.slices * channels * (self.crowd * self.load.mean_share).max(1.0)
    }

    fn handling(&self, rounds: f32) -> f32 {
        // A hop that is waited for includes the handling of its own slice.
        let waited = self.load.hops * if self.load.pipelined { 1.0 } else { rounds };
        (rounds * self.slices_in_turn() - waited).max(0.0) * self.busiest.slice
    }

    /// The time of the bytes inside a host, and on the wire between hosts.
    fn moving(&self, bytes: f32) -> (f32, f32) {
        let Load { moved, mean_share, local, mean_local, crossing, .. } = self.load;
        let memory_byte = byte_time(self.tuning.memory_rate);
        // The channels past the last whole turn leave some planned links idle.
        let turns = self.channels.next_multiple_of(self.machine.period(self.method.algorithm));
        let uneven = turns as f32 / self.channels as f32;
        let near_uneven = if self.machine.hosts == 1 { uneven } else { 1.0 };
        let own = match self.machine.kind {
            RankKind::Host => {
                let copying = moved * self.busiest.own_byte;
                let mean = mean_share * copying + mean_local * memory_byte;
                (copying + local * memory_byte).max(self.crowd * mean)
            }
            RankKind::Gpu => {
                let in_channels = moved.max(1.0) * self.near.own_byte / self.channels as f32;
                in_channels.max(moved * self.near.link_byte * near_uneven).max(local * memory_byte)
            }
        };
        (bytes * own, bytes * (crossing * self.far.link_byte * uneven))
    }
}
