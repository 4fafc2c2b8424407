//! Tests of plans, schedules, their checker, geometry and the cost model.

mod bytes;
mod clusters;
mod cost;
mod faults;
mod layout;
mod plan;
mod proofs;

use ferrule_base::step::Schedule;
use ferrule_base::{Algorithm, Channel, Collective, Rank};
use ferrule_graph::{Layout, exists, schedule};

/// Every collective with each of its algorithms that need no CollNet.
fn methods() -> impl Iterator<Item = (Collective, Algorithm)> {
    let collectives = Collective::ALL.into_iter().filter(|one| *one != Collective::SendRecv);
    let pairs = collectives.flat_map(|collective| Algorithm::ALL.map(|one| (collective, one)));
    pairs.filter(|(collective, algorithm)| {
        exists(*collective, *algorithm) && !algorithm.is_collnet()
    })
}

fn one_host(ranks: u32) -> Layout {
    Layout::new(&vec![0; ranks as usize])
}

/// All ranks' schedules.
fn schedules(
    layout: &Layout,
    (collective, algorithm): (Collective, Algorithm),
    root: u32,
    channel: u32,
) -> Vec<Schedule> {
    let of =
        |rank| schedule(layout, collective, algorithm, Rank(root), Channel(channel), Rank(rank));
    (0..layout.ranks()).map(of).collect()
}

/// A seeded source of numbers (SplitMix64), so that a failure repeats.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % u64::from(bound)) as u32
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u32) as usize]
    }

    /// Unequal hosts with their ranks numbered in any order, and up to three shuffled rings.
    fn layout(&mut self, ranks: u32) -> Layout {
        let count = 1 + self.below(ranks);
        let hosts: Vec<u32> = (0..ranks).map(|_| 7 * self.below(count)).collect();
        let rings = (0..self.below(4)).map(|_| {
            let mut ring: Vec<Rank> = (0..ranks).map(Rank).collect();
            (1..ranks).for_each(|last| ring.swap(last as usize, self.below(last + 1) as usize));
            ring
        });
        Layout::with_rings(&hosts, rings.collect())
    }
}
