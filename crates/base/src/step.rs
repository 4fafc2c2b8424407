//! Schedules: an algorithm as data, in the layout that both executors read.
//!
//! A call's data is cut into *blocks*. Where a buffer holds `count` elements for each rank, block
//! `b` is rank `b`'s share, and a buffer that holds only `count` elements stands for whichever
//! block a step names. All-reduce, broadcast and reduce cut their one buffer into
//! [`Schedule::blocks`] equal blocks, of which the last may be short or empty.
//!
//! Each channel takes the same range of every block and works through it in *rounds*, one *chunk*
//! of each block a round. A round runs all of a lane's steps once. What a step hands to a
//! connection in one go, at most one FIFO slot, is a *slice*. Empty slices are sent too, so the
//! number of slices never depends on where the data ends.

use crate::Rank;

/// Slots that every FIFO has at least. Schedules must not deadlock with this few.
pub const MIN_SLOTS: u32 = 2;

/// Where an [`Operand`] lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Place {
    /// The user's send buffer, at the step's block.
    Input,
    /// The user's receive buffer, at the step's block.
    Output,
    /// The channel's scratch: piece `p` of repetition `r` is chunk `index + r * span + p`.
    Scratch,
    /// The connection from (as a source) or to (as a sink) the peer `Schedule::peers[index]`.
    Peer,
}

/// A source or a sink of a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Operand {
    /// See [`Place`]; 0 for the user's buffers.
    pub index: u32,
    /// Where it lives.
    pub place: Place,
}

/// Reads its sources, reduces them from left to right, and writes the result to all its sinks.
///
/// It runs `repeat` times. Repetition `r` handles the blocks
/// `Schedule::order[first_block + r * span..][..span]`, and waits until each source connection has
/// a slice and each sink connection a free slot. Within a slice, piece `p` starts `p` whole
/// chunks in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Step {
    /// Index of the first source in [`Schedule::operands`]. The sinks follow the sources.
    pub first_operand: u32,
    /// Number of sources, at least 1. No connection appears twice.
    pub sources: u32,
    /// Number of sinks, at least 1. No connection appears twice.
    pub sinks: u32,
    /// Index of the first block in [`Schedule::order`].
    pub first_block: u32,
    /// Blocks packed into one slice, at least 1.
    pub span: u32,
    /// Times that the step runs, at least 1.
    pub repeat: u32,
    /// The operator's pre-step applies to the step's `Input` source. Scalars differ between
    /// ranks, so an input is always scaled by its owner.
    pub pre: bool,
    /// The result holds every rank's input, so the operator's post-step applies.
    pub post: bool,
    /// Peers may read the result where it lies instead of getting a copy, even when the call is in
    /// place, because nothing overwrites it until they have. It lies in the step's `Output` sink,
    /// or else in its only source, `Input` or `Output`. Needs a `span` of 1, and does not hold
    /// for an `Input` that the operator's pre-step changes.
    pub lend: bool,
}

/// A list of steps that progresses independently of the schedule's other lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Lane {
    /// Index of the first step in [`Schedule::steps`].
    pub first_step: u32,
    /// Number of steps, at least 1.
    pub steps: u32,
}

/// One rank's part of one algorithm on one channel.
///
/// Each direction of a connection, and each chunk of scratch, belongs to one lane. A rank with
/// nothing to do has no lanes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// Blocks that the data is cut into; the same on all ranks.
    pub blocks: u32,
    /// The widest [`Step::span`] on any rank, which bounds the size of a chunk.
    pub max_span: u32,
    /// Chunks of scratch needed, at most `2 * max_span`.
    pub scratch: u32,
    /// The lanes.
    pub lanes: Vec<Lane>,
    /// The steps of all lanes.
    pub steps: Vec<Step>,
    /// The operands of all steps.
    pub operands: Vec<Operand>,
    /// The blocks that steps work on.
    pub order: Vec<u32>,
    /// The other ranks that this one exchanges slices with.
    pub peers: Vec<Rank>,
}

impl Schedule {
    /// The steps of `lane`.
    #[inline]
    pub fn steps_of(&self, lane: Lane) -> &[Step] {
        &self.steps[lane.first_step as usize..][..lane.steps as usize]
    }

    /// The sources and the sinks of `step`.
    #[inline]
    pub fn operands_of(&self, step: &Step) -> (&[Operand], &[Operand]) {
        let all = &self.operands[step.first_operand as usize..];
        all[..(step.sources + step.sinks) as usize].split_at(step.sources as usize)
    }

    /// The blocks of repetition `repetition` of `step`.
    #[inline]
    pub fn blocks_of(&self, step: &Step, repetition: u32) -> &[u32] {
        &self.order[(step.first_block + repetition * step.span) as usize..][..step.span as usize]
    }
}

/// Where one channel's chunks lie in one call's buffers. All lengths are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Geometry {
    /// Distance from one block to the next.
    pub block: u64,
    /// Length of all blocks together; blocks that reach past it are cut short.
    pub total: u64,
    /// [`Self::block`], or 0 where the input stands for any one block.
    pub input_stride: u64,
    /// [`Self::block`], or 0 where the output stands for any one block.
    pub output_stride: u64,
    /// Where the channel's range starts in each block.
    pub start: u64,
    /// Where the channel's range ends in each block.
    pub end: u64,
    /// Length of a whole chunk, a multiple of 16.
    pub chunk: u64,
    /// Number of rounds, at least 1.
    pub rounds: u64,
}

impl Geometry {
    /// The offset within its block, and the length, of the chunk of `block` in `round`.
    #[inline]
    pub fn chunk(&self, block: u32, round: u64) -> (u64, u64) {
        let offset = self.start + round * self.chunk;
        let end = self.end.min(self.total.saturating_sub(u64::from(block) * self.block));
        (offset, end.saturating_sub(offset).min(self.chunk))
    }
}
