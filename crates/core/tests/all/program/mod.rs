//! Random programs of grouped calls, and a sequential model that judges their results.
//!
//! A [`Program`] is what proptest makes and shrinks. Its [`Script`] gives every rank one arena of
//! bytes and the calls on it. A runner copies the arenas to its device, makes the calls, and hands
//! the arenas back to [`Script::check`]. This folder knows no device and no harness, so a test of
//! any executor can include it by `#[path]`.

mod model;
mod number;
mod script;

pub(crate) use number::mix;
pub(crate) use script::Script;

use ferrule::DataType;
use ferrule::raw::{Collective, OpKind};
use proptest::collection::vec;
use proptest::option::weighted as maybe;
use proptest::prelude::*;
use proptest::sample::select;

/// Numbers that choose a rank, a communicator or a buffer are taken modulo what there is, so any
/// part of a program can shrink alone.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    /// Each rank's host.
    pub hosts: Vec<u8>,
    /// The same on all ranks.
    pub settings: Vec<(&'static str, &'static str)>,
    /// Communicators besides that of all ranks: a seed for the members' order, and how many.
    pub subsets: Vec<(u8, usize)>,
    pub groups: Vec<Vec<Step>>,
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub communicator: usize,
    /// `SendRecv` is one send with its receive.
    pub collective: Collective,
    pub data: DataType,
    pub op: OpKind,
    /// About the length of the larger buffer.
    pub bytes: usize,
    /// The root or the sender, and the receiver.
    pub peers: (usize, usize),
    pub in_place: bool,
    /// Whether new buffers start off 16-byte boundaries, differently on each rank.
    pub misaligned: bool,
    /// Whether new floats are such that reducing them rounds.
    pub rough: bool,
    pub scalar_in_memory: bool,
    /// Earlier buffers to take as the input and the output, counting back, if any are free.
    pub reuse: (Option<usize>, Option<usize>),
}

/// Programs for up to `ranks` ranks on up to `hosts` hosts, with buffers of up to `bytes`.
pub(crate) fn programs(ranks: usize, hosts: u8, bytes: usize) -> impl Strategy<Value = Program> {
    let hosts = prop_oneof![vec(Just(0), 1..=ranks), vec(0..hosts, 2..=ranks)];
    let subsets = vec((any::<u8>(), 0..ranks), 0..3);
    (hosts, settings(), subsets, vec(group(bytes), 1..6), any::<u64>()).prop_map(
        |(hosts, settings, subsets, groups, seed)| Program {
            hosts,
            settings,
            subsets,
            groups,
            seed,
        },
    )
}

fn settings() -> impl Strategy<Value = Vec<(&'static str, &'static str)>> {
    const ALGORITHMS: &[&str] = &[
        "Ring",
        "Tree",
        "PAT",
        "OneShot",
        "TwoShot",
        "Hierarchical",
        "^Direct",
        "Ring;allreduce:Tree",
    ];
    let table: [(_, _, &[_]); 8] = [
        (0.8, "NCCL_ALGO", ALGORITHMS),
        (0.6, "NCCL_PROTO", &["LL", "LL128", "Simple"]),
        (0.6, "NCCL_BUFFSIZE", &["4096", "10000", "65536", "1048576"]),
        (0.4, "NCCL_MIN_NCHANNELS", &["2", "3", "5"]),
        (0.2, "NCCL_MAX_NCHANNELS", &["1", "2", "4"]),
        (0.15, "NCCL_SHM_DISABLE", &["1"]),
        (0.4, "NCCL_P2P_DISABLE", &["1"]),
        (0.15, "FERRULE_DETERMINISTIC", &["1"]),
    ];
    let each = table.map(|(odds, name, values)| maybe(odds, (Just(name), select(values))));
    each.prop_map(|chosen| chosen.into_iter().flatten().collect())
}

fn group(bytes: usize) -> impl Strategy<Value = Vec<Step>> {
    let any_step = || step(select(&Collective::ALL[..]), 0..64, bytes);
    let reduction = select(&[Collective::AllReduce, Collective::ReduceScatter][..]);
    let transfer = |peers, bytes| step(Just(Collective::SendRecv), peers, bytes);
    prop_oneof![
        2 => vec(step(reduction, 0..64, bytes), 1..3),
        4 => vec(any_step(), 1..6),
        // More small calls than go out together.
        1 => vec(step(select(&Collective::ALL[..]), 0..64, 256), 15..40),
        // Many between the same two ranks, and an uneven all-to-all.
        1 => vec(transfer(0..2, bytes / 4), 2..24),
        1 => vec(prop_oneof![4 => transfer(0..64, bytes / 4), 1 => any_step()], 2..24),
    ]
}

fn step(
    collective: impl Strategy<Value = Collective>,
    peers: std::ops::Range<usize>,
    most: usize,
) -> impl Strategy<Value = Step> {
    let up_to = |bytes: usize| 1..=bytes.min(most);
    let edges = (4..=most.ilog2(), 0..3usize).prop_map(|(power, step)| (1 << power) + 8 * step - 8);
    let bytes = prop_oneof![
        1 => Just(0), 6 => up_to(200), 8 => up_to(6000), 3 => up_to(70_000), 3 => edges, 1 => up_to(most),
    ];
    let what = (0..6usize, collective, select(&DataType::ALL[..]), select(&OpKind::ALL[..]));
    let reuse = (maybe(0.3, 0..4usize), maybe(0.15, 0..4usize));
    (what, bytes, (peers.clone(), peers), any::<[bool; 4]>(), reuse).prop_map(
        |((communicator, collective, data, op), bytes, peers, flags, reuse)| {
            let [in_place, misaligned, rough, scalar_in_memory] = flags;
            Step {
                // Mostly the one of all ranks.
                communicator: communicator.saturating_sub(3),
                collective,
                data,
                op,
                bytes,
                peers,
                in_place,
                misaligned,
                rough,
                scalar_in_memory,
                reuse,
            }
        },
    )
}
