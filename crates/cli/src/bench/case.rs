//! One row's call: its names, its buffers' shapes, and what nccl-tests counts as its size.

use ferrule_base::Collective::{self, *};
use ferrule_base::{DataType, OpKind};
use serde::{Deserialize, Serialize};

pub(super) const COLLECTIVES: [Collective; Collective::ALL.len()] =
    [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AllToAll, Gather, Scatter, SendRecv];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "Numbers", try_from = "Numbers")]
pub(super) struct Case {
    pub collective: Collective,
    pub data: DataType,
    pub op: OpKind,
    pub root: u32,
    /// The call's `count`: the elements in a block.
    pub count: usize,
}

type Numbers = (u8, u8, u8, u32, usize);

impl From<Case> for Numbers {
    fn from(case: Case) -> Self {
        (case.collective as u8, case.data as u8, case.op as u8, case.root, case.count)
    }
}

impl TryFrom<Numbers> for Case {
    type Error = &'static str;

    fn try_from((collective, data, op, root, count): Numbers) -> Result<Self, Self::Error> {
        Ok(Self {
            collective: Collective::from_number(collective.into()).ok_or("no such collective")?,
            data: DataType::from_number(data.into()).ok_or("no such type")?,
            op: OpKind::from_number(op.into()).ok_or("no such operator")?,
            root,
            count,
        })
    }
}

impl Case {
    /// The call whose larger buffer fits in `bytes`. Like nccl-tests, it keeps blocks aligned to 16
    /// bytes; unlike it, it does not round smaller ones down to nothing.
    pub(super) fn with_size(self, bytes: usize, ranks: u32) -> Self {
        let block = match self.blocks(ranks) {
            1 => bytes,
            blocks if bytes / blocks < 16 => bytes / blocks,
            blocks => bytes / blocks / 16 * 16,
        };
        Self { count: block / self.data.size(), ..self }
    }

    /// The bytes in the larger buffer.
    pub(super) fn size(&self, ranks: u32) -> usize {
        self.block_bytes() * self.blocks(ranks)
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.count * self.data.size()
    }

    fn blocks(&self, ranks: u32) -> usize {
        let Self { collective, .. } = self;
        let is_per_rank = collective.input_is_per_rank() || collective.output_is_per_rank();
        if is_per_rank { ranks as usize } else { 1 }
    }

    /// The blocks in `rank`'s input; 0 if it has none.
    pub(super) fn input_blocks(&self, rank: u32, ranks: u32) -> u32 {
        match self.collective {
            Broadcast | Scatter if rank != self.root => 0,
            collective if collective.input_is_per_rank() => ranks,
            _ => 1,
        }
    }

    /// The blocks in `rank`'s output; 0 if it has none.
    pub(super) fn output_blocks(&self, rank: u32, ranks: u32) -> u32 {
        match self.collective {
            Reduce | Gather if rank != self.root => 0,
            collective if collective.output_is_per_rank() => ranks,
            _ => 1,
        }
    }

    /// Where `rank`'s input and output start in their one buffer, when the call is in place.
    pub(super) fn offsets_in_place(&self, rank: u32) -> (usize, usize) {
        let own_block = rank as usize * self.block_bytes();
        match self.collective {
            AllGather | Gather => (own_block, 0),
            ReduceScatter | Scatter => (0, own_block),
            _ => (0, 0),
        }
    }

    /// NCCL defines no result for a receive into a buffer that is being sent.
    pub(super) fn is_checkable(&self, in_place: bool) -> bool {
        !(in_place && self.collective == SendRecv)
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub(super) fn bus_factor(&self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self.collective {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => others,
            Broadcast | Reduce | SendRecv => 1.0,
            other => unreachable!("{other} is not handled here"),
        }
    }
}

pub(super) fn collective_name(collective: Collective) -> &'static str {
    match collective {
        AllReduce => "all_reduce",
        AllGather => "all_gather",
        ReduceScatter => "reduce_scatter",
        Broadcast => "broadcast",
        Reduce => "reduce",
        AllToAll => "alltoall",
        Gather => "gather",
        Scatter => "scatter",
        SendRecv => "sendrecv",
        other => unreachable!("{other} is not handled here"),
    }
}

pub(super) fn type_name(data: DataType) -> &'static str {
    match data {
        DataType::Float16 => "half",
        DataType::Float32 => "float",
        DataType::Float64 => "double",
        DataType::Float8E4M3 => "f8e4m3",
        DataType::Float8E5M2 => "f8e5m2",
        other => other.name(),
    }
}

pub(super) fn op_name(op: OpKind) -> &'static str {
    if op == OpKind::PreMulSum { "mulsum" } else { op.name() }
}
