//! Runs of copies that a block can do as one step, a *fan*, and so wait and fence once for all.
//!
//! A fan waits until all its copies are ready. That cannot deadlock a schedule that is safe round
//! by round, if the fan opens a lane with sends or closes one with receives. Take the earliest
//! round in which a lane is stuck: all slices of the rounds before have been taken, so the sends
//! have room; and each receive is its connection's last, so no sender in that round waits for it.

use super::MAX_OPERANDS;
use ferrule_base::step::{Operand, Place, Schedule, Step};

/// How much some schedules' steps do at once, which decides how many threads they can use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Breadth {
    /// The most operands of a step or a fan.
    pub operands: u32,
    /// The most copies of a fan; 1 if there is none.
    pub fan: u32,
}

impl Breadth {
    /// Widens it to take in `schedule`.
    pub fn cover(&mut self, schedule: &Schedule) {
        let lanes = schedule.lanes.iter().map(|&lane| schedule.steps_of(lane));
        for group in lanes.flat_map(|steps| groups(schedule, steps)) {
            let operands = group.iter().map(|step| step.sources + step.sinks).sum();
            self.operands = self.operands.max(operands);
            self.fan = self.fan.max(group.len() as u32);
        }
    }
}

/// A lane's steps in groups, of which those longer than 1 are fans.
pub(super) fn groups<'a>(
    schedule: &Schedule,
    steps: &'a [Step],
) -> impl Iterator<Item = &'a [Step]> {
    let opening = run(schedule, steps.iter(), |[source, _]| source.place == Place::Input);
    let (opening, rest) = steps.split_at(opening);
    let closing = run(schedule, rest.iter().rev(), |[_, sink]| sink.place == Place::Output);
    let (middle, closing) = rest.split_at(rest.len() - closing);
    let widest = MAX_OPERANDS as usize / 2;
    opening.chunks(widest).chain(middle.chunks(1)).chain(closing.chunks(widest))
}

/// How many of `steps` are `wanted` copies that have nothing to do with each other.
fn run<'a>(
    schedule: &Schedule,
    steps: impl Iterator<Item = &'a Step>,
    wanted: impl Fn([Operand; 2]) -> bool,
) -> usize {
    let mut taken: Vec<(&Step, [Operand; 2])> = Vec::new();
    for step in steps {
        let (&[source], &[sink]) = schedule.operands_of(step) else { break };
        let ends = [source, sink];
        let is_plain = step.span == 1 && step.repeat == 1 && !step.post;
        let clashes = |&(other, others): &(&Step, [Operand; 2])| {
            schedule.blocks_of(other, 0) == schedule.blocks_of(step, 0)
                || (0..2).any(|side| ends[side].place == Place::Peer && ends[side] == others[side])
                || other.pre != step.pre
        };
        let has_scratch = ends.iter().any(|end| end.place == Place::Scratch);
        if !is_plain || has_scratch || !wanted(ends) || taken.iter().any(clashes) {
            break;
        }
        taken.push((step, ends));
    }
    taken.len()
}
