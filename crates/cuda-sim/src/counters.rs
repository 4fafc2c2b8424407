//! What the simulated GPUs were asked to do, in numbers that do not depend on the host's speed.

use crate::isa::{Mask, Row, lanes_of};
use crate::memory::Place;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Default)]
struct Traffic {
    bytes: u64,
    /// The 128-byte lines that each warp's instruction touched.
    transactions: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    /// By name.
    pub kernels: BTreeMap<String, u64>,
    /// One for each warp that runs one, spinning included.
    pub instructions: u64,
    /// Strong loads that saw nothing new.
    pub spins: u64,
    /// Fences, and stores and atomics with release semantics.
    pub releases: u64,
    pub calls: BTreeMap<&'static str, u64>,
    /// Bytes that NICs have moved, by port, GPU and verb.
    pub dma: BTreeMap<(usize, usize, &'static str), u64>,
    /// By place, then by direction.
    traffic: [[Traffic; 2]; 3],
}

impl Counters {
    #[inline]
    pub(crate) fn count_access(
        &mut self,
        place: Place,
        writes: bool,
        bytes: u64,
        at: &Row,
        lanes: Mask,
    ) {
        let Some(traffic) = self.traffic.get_mut(place as usize) else { return };
        let (traffic, mut line) = (&mut traffic[usize::from(writes)], u64::MAX);
        traffic.bytes += bytes * u64::from(lanes.count_ones());
        for next in lanes_of(lanes).map(|lane| at[lane] / 128) {
            traffic.transactions += u64::from(std::mem::replace(&mut line, next) != next);
        }
    }

    pub(crate) fn all(&self) -> Vec<(String, u64)> {
        let totals = [
            ("kernels", self.kernels.values().sum()),
            ("instructions", self.instructions),
            ("spins", self.spins),
            ("releases", self.releases),
            ("calls", self.calls.values().sum()),
        ];
        let mut all: Vec<_> = totals.map(|(name, count)| (name.to_owned(), count)).into();
        for (place, traffic) in ["device", "peer", "host"].iter().zip(&self.traffic) {
            for (verb, traffic) in ["load", "store"].iter().zip(traffic) {
                all.push((format!("{place}.{verb}.bytes"), traffic.bytes));
                all.push((format!("{place}.{verb}.transactions"), traffic.transactions));
            }
        }
        for ((port, gpu, verb), &bytes) in &self.dma {
            all.push((format!("nic{port}.gpu{gpu}.{verb}.bytes"), bytes));
        }
        all.extend(self.kernels.iter().map(|(name, &count)| (format!("kernels.{name}"), count)));
        all.extend(self.calls.iter().map(|(name, &count)| (format!("calls.{name}"), count)));
        all
    }
}
