//! Writing a schedule step by step, without minding its tables.

use ferrule_base::Rank;
use ferrule_base::step::{Lane, Operand, Place, Schedule, Step};

/// A source or a sink.
#[derive(Clone, Copy)]
pub(super) enum End {
    Input,
    Output,
    /// Scratch, from this chunk on.
    Scratch(u32),
    Peer(Rank),
}

/// Until [`Builder::finish`], a peer's operand holds its rank.
pub(super) struct Builder(Schedule);

impl Builder {
    pub(super) fn new(blocks: u32) -> Self {
        Self(Schedule { blocks, max_span: 1, ..Schedule::default() })
    }

    /// A schedule whose slices, on any rank, pack up to `max_span` blocks.
    pub(super) fn packing(blocks: u32, max_span: u32, scratch: u32) -> Self {
        Self(Schedule { blocks, max_span, scratch, ..Schedule::default() })
    }

    /// Adds a step that is repeated for each of `blocks`, of which there is at least one.
    pub(super) fn step(
        &mut self,
        sources: impl IntoIterator<Item = End>,
        sinks: impl IntoIterator<Item = End>,
        blocks: impl IntoIterator<Item = u32>,
    ) -> &mut Step {
        let Schedule { steps, operands, order, .. } = &mut self.0;
        let (first_operand, first_block) = (operands.len() as u32, order.len() as u32);
        operands.extend(sources.into_iter().map(operand));
        let first_sink = operands.len() as u32;
        operands.extend(sinks.into_iter().map(operand));
        order.extend(blocks);
        let index = steps.len();
        steps.push(Step {
            first_operand,
            sources: first_sink - first_operand,
            sinks: operands.len() as u32 - first_sink,
            first_block,
            span: 1,
            repeat: order.len() as u32 - first_block,
            pre: false,
            post: false,
            lend: false,
        });
        &mut steps[index]
    }

    /// Adds a step that handles all of `blocks` in one slice.
    pub(super) fn packed(
        &mut self,
        sources: impl IntoIterator<Item = End>,
        sinks: impl IntoIterator<Item = End>,
        blocks: impl IntoIterator<Item = u32>,
    ) -> &mut Step {
        let step = self.step(sources, sinks, blocks);
        (step.span, step.repeat) = (step.repeat, 1);
        step
    }

    /// Makes a lane of the steps that have none yet, if there are any.
    pub(super) fn end_lane(&mut self) {
        let first_step = self.0.lanes.last().map_or(0, |lane| lane.first_step + lane.steps);
        let steps = self.0.steps.len() as u32 - first_step;
        if steps > 0 {
            self.0.lanes.push(Lane { first_step, steps });
        }
    }

    pub(super) fn finish(mut self) -> Schedule {
        self.end_lane();
        let Schedule { operands, peers, .. } = &mut self.0;
        let remote = operands.iter().filter(|operand| operand.place == Place::Peer);
        peers.extend(remote.map(|operand| Rank(operand.index)));
        peers.sort();
        peers.dedup();
        for operand in operands.iter_mut().filter(|operand| operand.place == Place::Peer) {
            operand.index = peers.partition_point(|peer| peer.0 < operand.index) as u32;
        }
        self.0
    }
}

fn operand(end: End) -> Operand {
    let (place, index) = match end {
        End::Input => (Place::Input, 0),
        End::Output => (Place::Output, 0),
        End::Scratch(chunk) => (Place::Scratch, chunk),
        End::Peer(rank) => (Place::Peer, rank.0),
    };
    Operand { index, place }
}

/// The flags of a [`Step`], for chaining.
pub(super) trait Flags {
    fn pre(self) -> Self;
    fn post(self) -> Self;
    fn lend(self) -> Self;
}

impl Flags for &mut Step {
    fn pre(self) -> Self {
        self.pre = true;
        self
    }

    fn post(self) -> Self {
        self.post = true;
        self
    }

    fn lend(self) -> Self {
        self.lend = true;
        self
    }
}
