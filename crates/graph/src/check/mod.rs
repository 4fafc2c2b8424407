//! The checker: a proof, with no hardware and no data, that a set of schedules is right.
//!
//! It runs one round on symbols, with FIFOs of [`MIN_SLOTS`] slots. That covers every run:
//!
//! - Each FIFO has one sending and one receiving lane, and a step that can run stays so until it
//!   does. So if one interleaving finishes, all do, and each step receives the same slices.
//! - Any two uses of a chunk, one of them a write, must be ordered by a chain of steps and slices.
//!   So each step also reads the same values in every interleaving.
//! - A round must leave the FIFOs empty, and read no scratch that it has not written. Rounds use
//!   different chunks of the user's buffers. So what holds for one round holds for any number.
//!
//! [`MIN_SLOTS`]: ferrule_base::step::MIN_SLOTS

mod collnet;
mod history;
mod memory;
mod run;
mod tables;
mod values;

use ferrule_base::step::Schedule;
use ferrule_base::{Collective, Rank};

/// What was measured on the way to proving schedules right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// The longest chain of slices that wait for one another in a round.
    pub hops: u32,
    /// The most chunks that any rank sends in a round.
    pub most_sent: u32,
    /// The most chunks that any rank receives in a round.
    pub most_received: u32,
    /// Whether every reduction takes all inputs in one step, in rank order.
    pub in_rank_order: bool,
}

/// Why schedules are wrong, and where it showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank}{}: {kind}", .step.map(|step| format!(", step {step}")).unwrap_or_default())]
pub struct Fault {
    /// The rank.
    pub rank: Rank,
    /// The index in its [`Schedule::steps`], if one step is to blame.
    pub step: Option<u32>,
    /// What is wrong.
    pub kind: FaultKind,
}

/// A way for schedules to be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum FaultKind {
    #[error("{0}")]
    Malformed(&'static str),
    #[error("two lanes use the same connection or chunk of scratch")]
    SharedByLanes,
    #[error("its buffers have no block {block} that it may use so")]
    NoSuchBlock { block: u32 },
    #[error("it waits for rank {peer} for ever")]
    Deadlock { peer: Rank },
    #[error("rank {peer} never receives a slice that it sends")]
    Unreceived { peer: Rank },
    #[error("it takes a slice from rank {peer} for other blocks than were sent")]
    BlockMismatch { peer: Rank },
    #[error("it reads block {block} from where that has not been written")]
    Unwritten { block: u32 },
    #[error("in place, it may read block {block} of its input after the output has replaced it")]
    InPlace { block: u32 },
    #[error("nothing orders two lanes' uses of block {block} of its output")]
    Race { block: u32 },
    #[error("it may overwrite block {block} while a peer has it on loan")]
    Lend { block: u32 },
    #[error("block {block} of its output does not hold each input that it should, exactly once")]
    WrongInputs { block: u32 },
    #[error("the pre-step does not apply exactly once to each input of block {block}")]
    Pre { block: u32 },
    #[error("the post-step does not apply exactly once, and last, to block {block}")]
    Post { block: u32 },
    #[error("it reduces block {block} in another order than rank 0 does")]
    Order { block: u32 },
}

/// Proves that `schedules`, one for each rank, carry out `collective` on one channel: in place
/// (where that is defined) and out of place, lending or copying, in any interleaving.
///
/// Collectives without a root ignore `root`. For [`Collective::SendRecv`] it names the sender, and
/// the one other rank receives. In a fault, a CollNet is the rank after the last.
pub fn check(collective: Collective, root: Rank, schedules: &[Schedule]) -> Result<Proof, Fault> {
    let ranks = schedules.len() as u32;
    let rooted = collective.is_rooted() || collective == Collective::SendRecv;
    let call = Call { collective, root: if rooted { root } else { Rank(0) }, ranks };
    if call.root.0 >= ranks {
        let kind = FaultKind::Malformed("it is the root, and has no schedule");
        return Err(Fault { rank: call.root, step: None, kind });
    }
    for (rank, schedule) in (0..).map(Rank).zip(schedules) {
        tables::check(call, rank, schedule, &schedules[0])?;
    }
    match collnet::stand_in(schedules) {
        Some(all) => run::run(call, &all),
        None => run::run(call, schedules),
    }
}

/// What a collective means.
#[derive(Clone, Copy)]
struct Call {
    collective: Collective,
    root: Rank,
    ranks: u32,
}

impl Call {
    fn has_input(self, rank: Rank, block: u32) -> bool {
        match self.collective {
            Collective::Broadcast | Collective::Scatter | Collective::SendRecv => rank == self.root,
            Collective::AllGather | Collective::Gather => block == rank.0,
            _ => true,
        }
    }

    fn has_output(self, rank: Rank, block: u32) -> bool {
        match self.collective {
            Collective::Reduce | Collective::Gather => rank == self.root,
            Collective::ReduceScatter | Collective::Scatter => block == rank.0,
            Collective::SendRecv => rank != self.root,
            _ => true,
        }
    }

    /// Whether a rank's input and output may be the same memory wherever it has a block in both.
    fn runs_in_place(self) -> bool {
        self.collective != Collective::AllToAll
    }

    /// The rank and the block of the input that a call without an operator copies to an output.
    fn origin(self, rank: Rank, block: u32) -> (Rank, u32) {
        match self.collective {
            Collective::AllGather | Collective::Gather => (Rank(block), block),
            Collective::AllToAll => (Rank(block), rank.0),
            _ => (self.root, block),
        }
    }
}
