//! The cost model: latency plus bytes over bandwidth, for every way to carry out a call.
//!
//! It uses only operations that IEEE 754 defines exactly, so ranks on unlike CPUs still agree.

mod load;
mod machine;
mod price;
mod tuning;

use crate::exists;
use crate::geometry::VECTOR;
use ferrule_base::{Algorithm, Allowed, Collective, Protocol, Signature};
use load::Load;
pub use machine::{ChannelLimits, CollNet, Link, LinkKind, Machine, RankKind};
use price::Plan;
use tuning::{GPU, HOST, MOST_DIRECT_RANKS, Tuning};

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
        machine.fullest_host = machine
            .fullest_host
            .clamp(machine.ranks.div_ceil(machine.hosts), machine.ranks - machine.hosts + 1);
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
                || (algorithm.is_collnet() && !self.collnet_takes(signature))
            {
                continue;
            }
            let Machine { ranks, hosts, .. } = self.machine;
            let is_flat = algorithm == Algorithm::Hierarchical && (hosts == 1 || hosts == ranks);
            let last_resort = is_flat || (direct && ranks > MOST_DIRECT_RANKS);
            for protocol in Protocol::ALL {
                let method = Method { collective, algorithm, protocol };
                if !allowed.protocol(collective, protocol) || !self.fits(method, in_rank_order) {
                    continue;
                }
                for channels in self.channel_counts(method, limits) {
                    let choice = Plan::new(self, method, channels).price(signature.bytes);
                    let score = (last_resort, choice.microseconds);
                    if best.is_none_or(|(least, _)| score < least) {
                        best = Some((score, choice));
                    }
                }
            }
        }
        best.map(|(_, choice)| choice)
    }

    /// Whether there is a CollNet, and it can reduce the call's type by its operator.
    pub fn collnet_takes(&self, signature: &Signature) -> bool {
        let both = self.machine.collnet.zip(signature.reduction);
        both.is_some_and(|(net, (data, op))| net.supports(data, op))
    }

    /// Whether the executor can run `method` at all.
    fn fits(&self, method: Method, at_any_width: bool) -> bool {
        let load = Load::of(&self.machine, method.collective, method.algorithm, 1);
        self.machine.slot_bytes[method.protocol as usize] >= VECTOR * u64::from(load.span)
            && (at_any_width || load.width <= self.machine.max_sources)
    }

    /// The numbers of channels worth pricing: the fewest, doubled up to the most that can help,
    /// and rounded down to whole turns of the planned channels.
    fn channel_counts(&self, method: Method, limits: ChannelLimits) -> impl Iterator<Item = u32> {
        let period = self.machine.period(method.algorithm);
        let useful = match (self.machine.kind, method.algorithm) {
            (RankKind::Gpu, _) => u32::MAX,
            (RankKind::Host, Algorithm::Tree) => 2 * period,
            (RankKind::Host, Algorithm::Hierarchical) => period.max(2),
            (RankKind::Host, other) if other.is_collnet() => u32::MAX,
            (RankKind::Host, _) => period,
        };
        let connected = match self.machine.collnet {
            _ if method.collective == Collective::SendRecv => 1,
            Some(net) if method.algorithm.is_collnet() => net.channels.max(1),
            _ => u32::MAX,
        };
        let [least, most] = [1, useful].map(|count| limits.clamp(count).min(connected));
        let next = move |&count: &u32| {
            let doubled = most.min(2 * count);
            let even = doubled / period * period;
            (count < most).then_some(if even > count { even } else { doubled })
        };
        std::iter::successors(Some(least), next)
    }
}
