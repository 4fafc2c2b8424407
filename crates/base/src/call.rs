//! What a call asks for, in the terms that all ranks must agree on.

use crate::names::named_enum;
use std::fmt;

/// A member's number in its communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Rank(pub u32);

impl Rank {
    /// The most ranks that a communicator may have; a [`Fingerprint`] holds a root in 24 bits.
    pub const LIMIT: u32 = 1 << 24;
    /// In a schedule, the peer that stands for a network that reduces. It is no member.
    pub const COLLNET: Self = Self(Self::LIMIT);

    /// The rank as an index into per-rank tables.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One of the parallel parts that a collective is cut into, each with connections of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Channel(pub u32);

impl Channel {
    /// The most channels that a collective may use.
    pub const LIMIT: u32 = 64;
    /// The channel of sends and receives. Ranks may order those differently against collectives,
    /// so the two never share a FIFO.
    pub const POINT_TO_POINT: Self = Self(Self::LIMIT);

    /// The channel as an index into per-channel tables.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

named_enum! {
    /// The type of a buffer's elements, numbered as `ncclDataType_t`.
    #[non_exhaustive]
    DataType {
        Int8 = "int8",
        Uint8 = "uint8",
        Int32 = "int32",
        Uint32 = "uint32",
        Int64 = "int64",
        Uint64 = "uint64",
        Float16 = "float16",
        Float32 = "float32",
        Float64 = "float64",
        Bfloat16 = "bfloat16",
        Float8E4M3 = "float8e4m3",
        Float8E5M2 = "float8e5m2",
    }
}

impl DataType {
    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 | Self::Float8E4M3 | Self::Float8E5M2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }

    /// Whether this is one of the floating-point types.
    #[inline]
    pub const fn is_float(self) -> bool {
        self as u8 >= Self::Float16 as u8
    }
}

named_enum! {
    /// A reduction operator without its scalar. The first five are numbered as `ncclRedOp_t`.
    #[non_exhaustive]
    OpKind {
        Sum = "sum",
        Prod = "prod",
        Max = "max",
        Min = "min",
        Avg = "avg",
        /// Each rank's input is multiplied by that rank's scalar, then summed.
        PreMulSum = "premulsum",
    }
}

impl OpKind {
    /// The operator that combines two values, with no pre- or post-step.
    pub const fn combining(self) -> Self {
        match self {
            Self::Avg | Self::PreMulSum => Self::Sum,
            plain => plain,
        }
    }
}

named_enum! {
    /// A kind of call.
    #[non_exhaustive]
    Collective {
        Broadcast = "Broadcast",
        Reduce = "Reduce",
        AllGather = "AllGather",
        ReduceScatter = "ReduceScatter",
        AllReduce = "AllReduce",
        AllToAll = "AlltoAll",
        Gather = "Gather",
        Scatter = "Scatter",
        /// A send with its receive.
        SendRecv = "SendRecv",
    }
}

impl Collective {
    /// Whether the call takes a root.
    #[inline]
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the call takes an operator.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::ReduceScatter | Self::AllReduce)
    }

    /// Whether the input holds `count` elements for every rank, rather than `count` in all.
    #[inline]
    pub const fn input_is_per_rank(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll | Self::Scatter)
    }

    /// Whether the output holds `count` elements for every rank, rather than `count` in all.
    #[inline]
    pub const fn output_is_per_rank(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::Gather)
    }
}

/// All that ranks must agree on about one call. Calls that only move data carry no type: NCCL lets
/// ranks describe the same bytes differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    /// The kind of call.
    pub collective: Collective,
    /// The call's `count` argument times the size of its type.
    pub bytes: u64,
    /// The root; rank 0 where the call takes none.
    pub root: Rank,
    /// The type and operator, for calls that reduce.
    pub reduction: Option<(DataType, OpKind)>,
}

impl Signature {
    /// Builds a signature, dropping the arguments that `collective` does not take.
    #[inline]
    pub fn new(
        collective: Collective,
        bytes: u64,
        root: Rank,
        reduction: Option<(DataType, OpKind)>,
    ) -> Self {
        let root = if collective.is_rooted() { root } else { Rank(0) };
        Self { collective, bytes, root, reduction: reduction.filter(|_| collective.reduces()) }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.collective)?;
        match self.reduction {
            Some((data, op)) => write!(f, "{} x {data}, {op}", self.bytes / data.size() as u64)?,
            None => write!(f, "{} bytes", self.bytes)?,
        }
        if self.collective.is_rooted() {
            write!(f, ", root {}", self.root)?;
        }
        f.write_str(")")
    }
}

/// A [`Signature`] and the call's sequence number, packed without loss so that a slice can carry
/// it and an error can show it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Fingerprint {
    /// [`Signature::bytes`].
    pub bytes: u64,
    /// From the low end: collective (4 bits), type (4), operator (4), root (24), sequence (28).
    pub call: u64,
}

impl Fingerprint {
    /// Where the sequence number starts in [`Self::call`]. It wraps at the top of the word.
    pub const SEQUENCE_SHIFT: u32 = 36;

    /// The fingerprint of call number `sequence`.
    #[inline]
    pub fn new(signature: &Signature, sequence: u64) -> Self {
        let (data, op) = signature.reduction.map_or((0, 0), |(data, op)| (data as u64, op as u64));
        let root = u64::from(signature.root.0);
        let call = signature.collective as u64 | data << 4 | op << 8 | root << 12;
        Self { bytes: signature.bytes, call: call | sequence << Self::SEQUENCE_SHIFT }
    }

    /// The low 28 bits of the call's sequence number.
    pub fn sequence(self) -> u64 {
        self.call >> Self::SEQUENCE_SHIFT
    }

    /// The signature, unless these bits are no fingerprint.
    pub fn signature(self) -> Option<Signature> {
        let nibble = |shift: u32| (self.call >> shift & 0xf) as usize;
        let reduction = (DataType::from_number(nibble(4))?, OpKind::from_number(nibble(8))?);
        let root = Rank((self.call >> 12) as u32 % Rank::LIMIT);
        Some(Signature::new(Collective::from_number(nibble(0))?, self.bytes, root, Some(reduction)))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signature() {
            Some(signature) => write!(f, "{signature} as call {}", self.sequence()),
            None => write!(f, "an unreadable call ({:#x}, {:#x})", self.call, self.bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_gives_back_its_signature_and_sequence() {
        for collective in Collective::ALL {
            for data in DataType::ALL {
                for op in OpKind::ALL {
                    let root = Rank(Rank::LIMIT - 1);
                    let signature = Signature::new(collective, u64::MAX, root, Some((data, op)));
                    let fingerprint = Fingerprint::new(&signature, (1 << 28) + 7);
                    assert_eq!(fingerprint.signature(), Some(signature));
                    assert_eq!(fingerprint.sequence(), 7);
                }
            }
        }
    }
}
