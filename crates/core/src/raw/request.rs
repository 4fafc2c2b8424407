//! A call as its caller gives it, not yet checked.

use crate::{Error, Result};
use ferrule_base::settings::parse_algorithms;
use ferrule_base::{Algorithm, Allowed, Channel, Collective, DataType, OpKind, Protocol};
use std::fmt;
use std::num::NonZeroU8;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// One that all ranks make.
    Collective(Collective),
    /// A send of the input.
    Send,
    /// A receive into the output.
    Receive,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(f),
            Self::Send => f.write_str("Send"),
            Self::Receive => f.write_str("Recv"),
        }
    }
}

/// The scalar of [`OpKind::PreMulSum`], of the call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scalar {
    /// These low bits.
    Bits(u64),
    /// What lies at this address, on the rank's device, when the call runs.
    At(usize),
}

impl Scalar {
    /// The bits of the `data` at `pointer`.
    ///
    /// # Safety
    /// `pointer` is readable for one element, at any alignment.
    pub unsafe fn read(pointer: *const u8, data: DataType) -> u64 {
        let mut bytes = [0; 8];
        // SAFETY: the caller's promise.
        unsafe { pointer.copy_to_nonoverlapping(bytes.as_mut_ptr(), data.size()) };
        u64::from_le_bytes(bytes)
    }
}

/// A reduction operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operator {
    /// Which.
    pub kind: OpKind,
    /// Its scalar, if it has one.
    pub scalar: Scalar,
}

impl From<OpKind> for Operator {
    #[inline]
    fn from(kind: OpKind) -> Self {
        Self { kind, scalar: Scalar::Bits(0) }
    }
}

/// Where a GPU call is ordered. Host ranks ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    /// The `cudaStream_t`.
    pub handle: usize,
    /// A `cudaEvent_t` to record on it at launch, or 0.
    pub launch_event: usize,
}

/// One collective's own choices, which must be the same on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(align(4))] // Every call copies and compares one: let that be a single word.
pub struct Tuning {
    /// Masks of what may be chosen; 0 leaves it to the communicator.
    pub(crate) algorithms: u8,
    pub(crate) protocols: u8,
    pub(crate) min_channels: Option<NonZeroU8>,
    pub(crate) max_channels: Option<NonZeroU8>,
}

impl Tuning {
    /// For comparing all of it at once.
    #[inline(always)]
    pub(crate) fn word(self) -> u32 {
        let limit = |limit: Option<NonZeroU8>| limit.map_or(0, u8::from);
        let Self { algorithms, protocols, min_channels, max_channels } = self;
        u32::from_ne_bytes([algorithms, protocols, limit(min_channels), limit(max_channels)])
    }

    /// Limits the number of channels, within the communicator's own limit.
    #[must_use]
    pub fn channels(self, least: Option<u32>, most: Option<u32>) -> Self {
        let clamp = |channels: u32| NonZeroU8::new(channels.clamp(1, Channel::LIMIT) as u8);
        Self { min_channels: least.and_then(clamp), max_channels: most.and_then(clamp), ..self }
    }

    /// Allows `collective` only what `selection` names: a list as in `NCCL_ALGO`, whose entries may
    /// end in a protocol, as `RING_LL` does. It is an error if that leaves nothing.
    pub fn algorithms(self, collective: Collective, selection: &str) -> Result<Self> {
        let mut protocols = 0;
        let mut strip = |entry| -> &str {
            let named = str::rsplit_once(entry, '_')
                .and_then(|(name, last)| Some((name, Protocol::from_name(last.trim())?)));
            protocols |=
                named.map_or(Allowed::ANY.protocols[0], |(_, protocol)| 1 << protocol as u8);
            named.map_or(entry, |(name, _)| name)
        };
        let names = selection.split(',').map(&mut strip).collect::<Vec<_>>().join(",");
        if selection.contains('^') {
            protocols = Allowed::ANY.protocols[0];
        }
        let algorithms = parse_algorithms(&names).map_or(0, |masks| masks[collective as usize]);
        let existing =
            Algorithm::ALL.into_iter().filter(|&each| ferrule_graph::exists(collective, each));
        if !existing.clone().any(|algorithm| algorithms >> algorithm as u8 & 1 == 1) {
            let existing = existing.map(Algorithm::name).collect::<Vec<_>>().join(", ");
            return Err(Error::argument(format_args!(
                "algSelection \"{selection}\" allows none of {collective}'s algorithms: {existing}"
            )));
        }
        Ok(Self { algorithms, protocols, ..self })
    }
}

/// A call. Its arguments mean what they do in `nccl.h`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What to do.
    pub kind: Kind,
    /// `sendbuff`.
    pub input: *const u8,
    /// `recvbuff`.
    pub output: *mut u8,
    /// Elements, in each rank's block where a buffer has one for each.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// For calls that reduce.
    pub operator: Operator,
    /// The root, or the peer of a send or receive.
    pub peer: i64,
    /// For GPU ranks.
    pub stream: Stream,
    /// Choices in place of the communicator's.
    pub tuning: Tuning,
}

impl Request {
    /// A call that sums if it reduces, with rank 0 as any root or peer, on the default stream.
    #[inline]
    pub fn new(
        kind: Kind,
        input: *const u8,
        output: *mut u8,
        count: usize,
        data_type: DataType,
    ) -> Self {
        let (operator, stream) = (OpKind::Sum.into(), Stream::default());
        Self {
            kind,
            input,
            output,
            count,
            data_type,
            operator,
            peer: 0,
            stream,
            tuning: Tuning::default(),
        }
    }
}
