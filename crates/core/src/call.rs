//! A request whose arguments have been checked: what the executors are given.

use crate::raw::{Kind, Request, Scalar, Stream, Tuning};
use crate::tuner::Tuner;
use crate::{Error, Result};
use ferrule_base::{Collective, Rank, Signature};
use ferrule_graph::{Choice, CostModel};

/// No address space holds more, so a larger count is a mistake, such as a negative number.
const MOST_BYTES: usize = 1 << 56;

/// Whom a call involves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    /// All ranks.
    Collective,
    Send(Rank),
    Receive(Rank),
    /// A send to this same rank, joined with its receive.
    Copy,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub signature: Signature,
    pub route: Route,
    /// Empty where this rank's part of the call has no such buffer.
    pub input: Span,
    pub output: Span,
    pub scalar: Scalar,
    pub stream: Stream,
    pub tuning: Tuning,
}

/// A buffer of the user's, on the host or a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub address: usize,
    pub bytes: usize,
}

/// The reason is a closure, so that a call which passes spends nothing on preparing it.
#[cold]
#[inline(never)]
fn refuse(kind: Kind, why: impl FnOnce() -> String) -> Error {
    Error::argument(format_args!("{kind}: {}", why()))
}

impl Span {
    #[inline(always)]
    fn new(kind: Kind, name: &str, pointer: *const u8, bytes: usize) -> Result<Self> {
        let address = pointer.expose_provenance();
        match bytes {
            0 => Ok(Self::default()),
            _ if address == 0 => Err(refuse(kind, move || format!("{name} is NULL"))),
            _ if address.checked_add(bytes).is_none() => {
                Err(refuse(kind, move || format!("count takes {name} past the end of memory")))
            }
            _ => Ok(Self { address, bytes }),
        }
    }

    #[inline]
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.bytes && other.address < self.address + self.bytes
    }
}

impl Request {
    /// How many times `count` elements this rank's input and output hold.
    #[inline(always)]
    pub(crate) fn shape(&self, rank: Rank, size: u32) -> (usize, usize) {
        use Collective::*;
        let (collective, is_root) = match self.kind {
            Kind::Send => return (1, 0),
            Kind::Receive => return (0, 1),
            Kind::Collective(collective) => (collective, self.peer == i64::from(rank.0)),
        };
        let blocks = |is_used: bool, is_per_rank: bool| match (is_used, is_per_rank) {
            (false, _) => 0,
            (true, false) => 1,
            (true, true) => size as usize,
        };
        (
            blocks(
                is_root || !matches!(collective, Broadcast | Scatter),
                collective.input_is_per_rank(),
            ),
            blocks(
                is_root || !matches!(collective, Reduce | Gather),
                collective.output_is_per_rank(),
            ),
        )
    }
}

impl Call {
    /// Checks `request` for `rank` of `size`. The result may be [empty](Self::is_empty).
    #[inline(always)]
    pub(crate) fn new(request: &Request, rank: Rank, size: u32) -> Result<Self> {
        let Request { kind, peer, .. } = *request;
        let other = |name: &str| match u32::try_from(peer) {
            Ok(peer) if peer < size => Ok(Rank(peer)),
            _ => Err(refuse(kind, move || {
                format!("{name} {peer} is out of range: ranks go from 0 to {}", size - 1)
            })),
        };
        let (collective, route, root) = match request.kind {
            Kind::Send => (Collective::SendRecv, Route::Send(other("peer")?), Rank(0)),
            Kind::Receive => (Collective::SendRecv, Route::Receive(other("peer")?), Rank(0)),
            Kind::Collective(Collective::SendRecv) => {
                return Err(refuse(kind, || "it is no collective".into()));
            }
            Kind::Collective(rooted) if rooted.is_rooted() => {
                (rooted, Route::Collective, other("root")?)
            }
            Kind::Collective(collective) => (collective, Route::Collective, Rank(0)),
        };

        let (count, data) = (request.count, request.data_type);
        let is_per_rank = collective.input_is_per_rank() || collective.output_is_per_rank();
        let widest = data.size() * if is_per_rank { size as usize } else { 1 };
        if count.checked_mul(widest).is_none_or(|bytes| bytes > MOST_BYTES) {
            return Err(refuse(kind, move || {
                format!("count {count} of {data} overflows a buffer's size")
            }));
        }
        let bytes = count * data.size();
        let (inputs, outputs) = request.shape(rank, size);
        let input = Span::new(kind, "sendbuff", request.input, inputs * bytes)?;
        let output = Span::new(kind, "recvbuff", request.output, outputs * bytes)?;
        if input.overlaps(output) {
            let own_block = |whole: Span, part: Span| {
                whole.address + if whole.bytes > part.bytes { rank.index() * bytes } else { 0 }
            };
            if own_block(input, output) != own_block(output, input) {
                return Err(refuse(kind, move || {
                    format!(
                        "sendbuff ({:#x}, {} bytes) and recvbuff ({:#x}, {} bytes) overlap, other than in place",
                        input.address, input.bytes, output.address, output.bytes
                    )
                }));
            }
        }

        let signature =
            Signature::new(collective, bytes as u64, root, Some((data, request.operator.kind)));
        let Request { operator, stream, tuning, .. } = *request;
        Ok(Self { signature, route, input, output, scalar: operator.scalar, stream, tuning })
    }

    /// Empty calls are dropped, and take no sequence number: no executor sees one.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.signature.bytes == 0
    }

    /// How to carry the call out. Every rank gets the same answer.
    pub(crate) fn choice(&self, model: &CostModel, tuner: Option<&Tuner>) -> Choice {
        let Tuning { algorithms, protocols, min_channels, max_channels } = self.tuning;
        let (mut allowed, mut limits) = (model.machine().allowed, model.machine().channels);
        if algorithms != 0 {
            allowed.algorithms.fill(algorithms);
            allowed.protocols.fill(protocols);
        }
        limits.min = min_channels.map_or(limits.min, |least| least.get().into());
        limits.max = max_channels.map_or(limits.max, |most| limits.max.min(most.get().into()));
        match tuner {
            Some(tuner) => tuner.choose(model, &self.signature, &allowed, limits),
            None => model.choose_among(&self.signature, &allowed, limits),
        }
    }

    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        self.input.overlaps(self.output)
    }

    /// Whether the two could give different results if they ran at the same time.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let reads = |call: &Self, span: Span| {
            call.input.overlaps(span)
                || matches!(call.scalar, Scalar::At(address) if span.overlaps(Span { address, bytes: 1 }))
        };
        self.output.overlaps(other.output) || reads(self, other.output) || reads(other, self.output)
    }
}

/// Joins a group's sends from `rank` to itself with their receives, in order.
pub(crate) fn pair_with_self(calls: &mut Vec<Call>, rank: Rank) -> Result<()> {
    let (send, receive) = (Route::Send(rank), Route::Receive(rank));
    let unpaired = || {
        Error::usage(format_args!(
            "rank {rank}'s sends to itself and its receives from itself must pair up within one group"
        ))
    };
    let mut from = 0;
    while let Some(sender) =
        calls.iter().skip(from).position(|call| call.route == send).map(|at| from + at)
    {
        let receiver = calls.iter().position(|call| call.route == receive).ok_or_else(unpaired)?;
        let (input, output) = (calls[sender].input, calls[receiver].output);
        if input.bytes != output.bytes {
            let (sent, wanted) = (input.bytes, output.bytes);
            return Err(Error::usage(format_args!(
                "rank {rank} sends itself {sent} bytes, but receives {wanted}"
            )));
        }
        if input != output && input.overlaps(output) {
            return Err(Error::argument(format_args!(
                "the sendbuff and recvbuff of rank {rank}'s send to itself overlap"
            )));
        }
        calls[sender] = Call { route: Route::Copy, output, ..calls[sender] };
        calls.remove(receiver);
        from = sender;
    }
    if calls.iter().any(|call| call.route == receive) { Err(unpaired()) } else { Ok(()) }
}
