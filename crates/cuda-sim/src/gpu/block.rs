//! A block: warps that take turns, and the barriers between them.

use super::bus::BlockMemory;
use super::warp::{Arrival, Warp};
use super::weak::{View, Weak};
use super::{Launch, System};
use crate::error::{Result, bail, ensure};
use crate::isa::LANES;
use crate::isa::types::Reach;
use std::sync::Arc;

/// Instructions that a warp runs before the next one, and a block before the next block.
const WARP_QUANTUM: u64 = 2_000;
const BLOCK_QUANTUM: u64 = 20_000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Turn {
    Finished,
    Progressed,
    /// It only looked again at what it had seen before.
    Spun,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    warps: u32,
    expected: Option<u32>,
    voters: u32,
    ayes: u32,
}

pub(crate) struct Block {
    pub launch: Arc<Launch>,
    memory: BlockMemory,
    warps: Vec<Warp>,
    barriers: [Tally; 16],
}

impl Block {
    pub(crate) fn new(launch: Arc<Launch>, index: usize, system: &mut System) -> Block {
        let view = system.weak.as_mut().map_or_else(View::default, |w| w.view(launch.accessor.gpu));
        let warps = (0..launch.block.volume().div_ceil(LANES)).map(|warp| Warp::new(&launch, warp));
        let (warps, memory) = (warps.collect(), BlockMemory::new(&launch, index, view));
        Block { launch, memory, warps, barriers: Default::default() }
    }

    pub(crate) fn take_turn(&mut self, system: &mut System) -> Result<Turn> {
        let turn = self.run(system);
        let turn =
            turn.map_err(|e| e.within(format!("{}, block {}", self.launch, self.memory.index)))?;
        let Some(weak) = &mut system.weak else { return Ok(turn) };
        if turn == Turn::Finished {
            self.retire(weak);
        } else if weak.trickle(&mut self.memory.view) {
            return Ok(Turn::Progressed);
        }
        Ok(turn)
    }

    /// Hands the block's buffered stores to its GPU.
    pub(super) fn retire(&mut self, weak: &mut Weak) {
        weak.release(&mut self.memory.view, Reach::Gpu);
    }

    /// The lines of PTX at which the warps stand.
    pub(crate) fn lines(&self) -> Vec<u32> {
        let mut lines: Vec<_> =
            self.warps.iter().flat_map(|w| w.line(&self.launch.program)).collect();
        lines.sort_unstable();
        lines.dedup();
        lines
    }

    fn run(&mut self, system: &mut System) -> Result<Turn> {
        if self.warps.iter_mut().map(Warp::wake).filter(|&ready| ready).count() == 0 {
            let lines = self.lines();
            bail!(
                LAUNCH_FAILED,
                "deadlock: every thread waits at a barrier, at PTX lines {lines:?}"
            );
        }
        // Weak mode varies the schedule too: who starts, and how far each gets.
        let (first, quantum, budget) = match &mut system.weak {
            Some(Weak { random, .. }) => {
                (random.usize(..self.warps.len()), 8 << random.u32(..9), 1 << random.u32(..15))
            }
            None => (0, WARP_QUANTUM, BLOCK_QUANTUM),
        };
        let (mut instructions, mut progressed, mut stalled) = (0, false, false);
        while instructions < budget && self.warps.iter().any(Warp::is_ready) {
            for index in (first..self.warps.len()).chain(0..first) {
                let warp = &mut self.warps[index];
                if !warp.is_ready() {
                    continue;
                }
                let outcome = warp.run(&self.launch, &mut self.memory, system, quantum)?;
                instructions += outcome.instructions;
                (progressed, stalled) =
                    (progressed | outcome.progressed, stalled | outcome.stalled);
                if let Some(arrival) = outcome.arrival {
                    self.arrive(index, arrival)?;
                } else if warp.has_exited() {
                    (0..16).for_each(|id| self.open_if_full(id));
                }
            }
        }
        system.counters.instructions += instructions;
        Ok(if self.warps.iter().all(Warp::has_exited) {
            Turn::Finished
        } else if progressed || (!stalled && instructions >= WARP_QUANTUM) {
            Turn::Progressed
        } else {
            Turn::Spun
        })
    }

    fn arrive(&mut self, warp: usize, arrival: Arrival) -> Result {
        let Arrival { id, expected, waits, voters, ayes } = arrival;
        let all = Some((self.warps.len() * LANES) as u32);
        let tally = &mut self.barriers[id as usize];
        let agree = tally.warps == 0 || tally.expected.or(all) == expected.or(all);
        ensure!(agree, ILLEGAL_INSTRUCTION, "warps disagree on the size of barrier {id}");
        let (voters, ayes) = (tally.voters + voters, tally.ayes + ayes);
        *tally = Tally { warps: tally.warps + 1, expected, voters, ayes };
        match waits {
            true => self.warps[warp].waits_at = Some(id),
            false => self.warps[warp].pass_barrier(&self.launch.program, 0, 0),
        }
        self.open_if_full(id);
        Ok(())
    }

    fn open_if_full(&mut self, id: u32) {
        let tally = self.barriers[id as usize];
        let live = || self.warps.iter().filter(|warp| !warp.has_exited()).count() as u32;
        if tally.warps > 0 && tally.warps >= tally.expected.map_or_else(live, |n| n / LANES as u32)
        {
            self.barriers[id as usize] = Tally::default();
            for warp in self.warps.iter_mut().filter(|warp| warp.waits_at == Some(id)) {
                warp.pass_barrier(&self.launch.program, tally.ayes, tally.voters);
            }
        }
    }
}
