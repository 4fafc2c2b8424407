//! The cost model: latency plus bytes over bandwidth, for every way to carry out a call.
//!
//! It uses only operations that IEEE 754 defines exactly, so ranks on unlike CPUs still agree.

mod load;
mod machine;
mod tuning;

use crate::exists;
use crate::geometry::VECTOR;
use ferrule_base::{Algorithm, Allowed, Collective, Protocol, Signature};
use load::Load;
pub use machine::{ChannelLimits, Link, LinkKind, Machine, RankKind};
use tuning::*;

/// Bytes a microsecond at 1 GB/s.
const GIGABYTE_A_SECOND: f32 = 1000.0;

/// How to carry out a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// The protocol.
    pub protocol: Protocol,
    /// The number of channels, at least 1.
    pub channels: u32,
    /// The most payload in one slice: a multiple of 16 that fits the protocol's slot.
    pub slice_bytes: u64,
    /// The time that the model expects the call to take.
    pub microseconds: f32,
}

/// Picks algorithm, protocol and channels from nothing but the call and the [`Machine`].
#[derive(Clone, Debug)]
pub struct CostModel {
    machine: Machine,
    tuning: &'static Tuning,
}

/// A way to carry out a call, before its channels and slices are settled.
#[derive(Clone, Copy)]
struct Method {
    collective: Collective,
    algorithm: Algorithm,
    protocol: Protocol,
}

impl CostModel {
    /// The model of `machine`.
    ///
    /// # Panics
    ///
    /// If `machine` has no ranks, or no protocol with a slot of 16 bytes.
    pub fn new(mut machine: Machine) -> Self {
        assert!(machine.ranks > 0, "a communicator has at least one rank");
        assert!(machine.slot_bytes.iter().any(|slot| *slot >= VECTOR), "no protocol is available");
        machine.hosts = machine.hosts.clamp(1, machine.ranks);
        machine.max_sources = machine.max_sources.max(4);
        // Only links that are in use may bear on a choice.
        if machine.hosts == 1 {
            machine.between = machine.inside;
        } else if machine.hosts == machine.ranks {
            machine.inside = machine.between;
        }
        let tuning = match machine.kind {
            RankKind::Host => &HOST,
            RankKind::Gpu => &GPU,
        };
        Self { machine, tuning }
    }

    /// The machine that is modelled.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The fastest way that the machine's settings allow. It prices every candidate, so callers
    /// that count nanoseconds keep the answer for the next call with the same signature.
    pub fn choose(&self, signature: &Signature) -> Choice {
        self.choose_among(signature, &self.machine.allowed, self.machine.channels)
    }

    /// As [`Self::choose`], with one call's own settings in place of the machine's. If no allowed
    /// algorithm, or no allowed protocol, can carry out the call, that restriction is dropped.
    pub fn choose_among(
        &self,
        signature: &Signature,
        allowed: &Allowed,
        limits: ChannelLimits,
    ) -> Choice {
        let any_algorithm = Allowed { protocols: allowed.protocols, ..Allowed::ANY };
        let any_protocol = Allowed { algorithms: allowed.algorithms, ..Allowed::ANY };
        [allowed, &any_protocol, &any_algorithm, &Allowed::ANY]
            .into_iter()
            .find_map(|allowed| self.fastest(signature, allowed, limits))
            .expect("each collective has an algorithm that needs only a slot of 16 bytes")
    }

    fn fastest(
        &self,
        signature: &Signature,
        allowed: &Allowed,
        limits: ChannelLimits,
    ) -> Option<Choice> {
        let collective = signature.collective;
        let in_rank_order = self.machine.deterministic && collective.reduces();
        let mut best: Option<((bool, f32), Choice)> = None;
        // From the direct algorithms back, so that they win ties.
        for algorithm in Algorithm::ALL.into_iter().rev() {
            let direct = matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot);
            if !exists(collective, algorithm)
                || !allowed.algorithm(collective, algorithm)
                || (in_rank_order && !direct)
            {
                continue;
            }
            let last_resort = direct && self.machine.ranks > MOST_DIRECT_RANKS;
            for protocol in Protocol::ALL {
                let method = Method { collective, algorithm, protocol };
                if !allowed.protocol(collective, protocol) || !self.fits(method, in_rank_order) {
                    continue;
                }
                for channels in self.channel_counts(method, limits) {
                    let choice = self.price(method, channels, signature.bytes);
                    let score = (last_resort, choice.microseconds);
                    if best.is_none_or(|(least, _)| score < least) {
                        best = Some((score, choice));
                    }
                }
            }
        }
        best.map(|(_, choice)| choice)
    }

    /// Whether the executor can run `method` at all.
    fn fits(&self, method: Method, at_any_width: bool) -> bool {
        let load = Load::of(&self.machine, method.collective, method.algorithm, false);
        self.machine.slot_bytes[method.protocol as usize] >= VECTOR * u64::from(load.span)
            && (at_any_width || load.width <= self.machine.max_sources)
    }

    /// The numbers of channels worth pricing: the fewest, doubled up to the most that can help.
    fn channel_counts(&self, method: Method, limits: ChannelLimits) -> impl Iterator<Item = u32> {
        let (least, most) = match self.machine.kind {
            _ if method.collective == Collective::SendRecv => (1, 1),
            RankKind::Gpu => (limits.clamp(1), limits.clamp(u32::MAX)),
            RankKind::Host if method.algorithm == Algorithm::Tree => {
                (limits.clamp(1), limits.clamp(2))
            }
            RankKind::Host => (limits.clamp(1), limits.clamp(1)),
        };
        std::iter::successors(Some(least), move |count| {
            (*count < most).then(|| most.min(2 * count))
        })
    }

    /// The largest slice that is good for `protocol` on the machine's links.
    fn largest_slice(&self, protocol: Protocol) -> u64 {
        let Machine { kind, inside, between, l2_bytes, slot_bytes, .. } = self.machine;
        let (least, most) = SHARED_MEMORY_SLICE;
        let wanted = match (kind, inside.kind.max(between.kind)) {
            (RankKind::Gpu, _) => u64::MAX,
            (RankKind::Host, LinkKind::Net) => NETWORK_SLICE,
            (RankKind::Host, _) => (l2_bytes / SLICES_IN_L2).clamp(least, most),
        };
        wanted.min(slot_bytes[protocol as usize])
    }

    fn price(&self, method: Method, channels: u32, bytes: u64) -> Choice {
        let Method { collective, algorithm, protocol } = method;
        let (machine, tuning) = (&self.machine, self.tuning);
        let load = Load::of(machine, collective, algorithm, channels > 1);
        let (bytes, lanes) = (bytes as f32, channels as f32);
        let host = machine.kind == RankKind::Host;
        let crowd = if host { machine.ranks_per_core.max(1.0) } else { 1.0 };
        let mix =
            |far: f32, near_value: f32, far_value: f32| (1.0 - far) * near_value + far * far_value;

        let (near, far) = (self.rates(method, machine.inside), self.rates(method, machine.between));
        let turn = if crowd > 1.0 { YIELD * crowd } else { 0.0 };
        let far_hops = load.far_hops / load.hops.max(1.0);
        let hop = mix(far_hops, near.hop, far.hop) + turn;
        let per_slice = mix(load.far_share, near.slice, far.slice);
        let channel_byte = 1.0 / (tuning.channel_rate * near.efficiency * GIGABYTE_A_SECOND);

        // Finer slices fill a pipeline sooner, and there are more of them to pay for.
        let sliced = bytes * load.sliced / lanes;
        let stages = (load.hops - 1.0).max(0.0);
        let stage_byte = (mix(far_hops, near.byte, far.byte) * lanes).max(channel_byte);
        let mut slice_bytes = self.largest_slice(protocol).max(VECTOR * u64::from(load.span));
        if load.pipelined && stages > 0.0 {
            let round = load.slices * per_slice + hop / 2.0;
            let balanced = (sliced * round / (stages * stage_byte)).sqrt() as u64;
            slice_bytes = slice_bytes.min(balanced.max(LEAST_PIPELINED_SLICE).next_power_of_two());
        }
        slice_bytes -= slice_bytes % VECTOR;
        let rounds = (sliced / slice_bytes as f32).ceil().max(1.0);

        let waiting = if load.pipelined {
            // With two slots in a FIFO, every second slice waits for the receiver.
            (load.hops + (rounds - 1.0) / 2.0) * hop + stages * stage_byte * sliced / rounds
        } else {
            load.hops * hop * rounds
        };
        // A round's hops include the time to send their own slices.
        let slices = rounds * (load.slices * if host { lanes } else { 1.0 });
        let slices = (slices * (crowd * load.mean_share).max(1.0) - load.hops).max(0.0);
        let local = bytes * load.local / (tuning.memory_rate * GIGABYTE_A_SECOND);
        let moved = bytes * load.moved;
        let working = if host {
            let copying = moved * mix(load.far_share, near.byte, far.host_byte) + local;
            copying * (crowd * load.mean_share).max(1.0)
        } else {
            let through_channels = (moved.max(bytes) / lanes) * channel_byte;
            (moved * near.byte).max(through_channels).max(local)
        };
        let crossing = bytes * load.crossing * far.byte;
        let fixed = tuning.call + tuning.channel * (lanes - 1.0);
        let microseconds = fixed + waiting + slices * per_slice + working.max(crossing);
        Choice { algorithm, protocol, channels, slice_bytes, microseconds }
    }

    fn rates(&self, method: Method, link: Link) -> Rates {
        let (machine, tuning) = (&self.machine, self.tuning);
        let protocol = &tuning.protocols[method.protocol as usize];
        let network = link.kind == LinkKind::Net;
        let mut efficiency = protocol.efficiency;
        if method.algorithm == Algorithm::Tree {
            efficiency *= tuning.tree_efficiency;
        }
        let follows_ring = method.algorithm == Algorithm::Ring
            || (method.algorithm == Algorithm::Tree && machine.hosts > 1);
        let reach =
            if network || follows_ring || machine.all_pairs { 1.0 } else { OFF_RING_EFFICIENCY };
        let byte = |bandwidth: f32| 1.0 / (bandwidth * reach * efficiency * GIGABYTE_A_SECOND);
        // A host rank hands a network whole slices, so flags among the data gain it nothing.
        let flag = if network && machine.kind == RankKind::Host {
            tuning.protocols[Protocol::Simple as usize].hop
        } else {
            protocol.hop
        };
        Rates {
            hop: link.latency + flag,
            slice: if network { link.latency * tuning.network_slice } else { tuning.memory_slice },
            byte: byte(link.bandwidth),
            host_byte: byte(link.bandwidth.max(Link::TCP.bandwidth)),
            efficiency,
        }
    }
}

/// The microseconds that one method spends on one link.
struct Rates {
    /// From the start of a small send to the end of its receive.
    hop: f32,
    /// A rank's own time for each slice.
    slice: f32,
    /// The link's time for each byte.
    byte: f32,
    /// A host rank's own time for each byte, which a slow wire does not lengthen.
    host_byte: f32,
    /// The share of the link's bandwidth that carries payload.
    efficiency: f32,
}
