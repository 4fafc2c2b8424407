//! The cost model's constants. Times are in microseconds, and rates in GB/s.

use ferrule_base::Protocol;

/// The constants of one kind of rank.
#[derive(Debug)]
pub(super) struct Tuning {
    /// What every call costs.
    pub(super) call: f32,
    /// A rank's reads and writes of its own buffers.
    pub(super) memory_rate: f32,
    /// A rank's own time to send a slice and to receive one, through memory.
    pub(super) memory_slice: f32,
    /// The same through a network.
    pub(super) network_slice: f32,
    /// Each further channel.
    pub(super) channel: f32,
    /// The share of its links' bandwidth that a tree reaches.
    pub(super) tree_efficiency: f32,
    /// For each [`Protocol`] by number.
    pub(super) protocols: [ProtocolTuning; Protocol::ALL.len()],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ProtocolTuning {
    /// Added to each hop.
    pub(super) hop: f32,
    /// The share of a link's bandwidth that carries payload.
    pub(super) efficiency: f32,
}

pub(super) const HOST: Tuning = Tuning {
    call: 0.03,
    memory_rate: 120.0,
    memory_slice: 0.03,
    network_slice: 5.0,
    channel: 0.02,
    tree_efficiency: 0.7,
    protocols: [
        ProtocolTuning { hop: 0.0, efficiency: 0.07 },
        ProtocolTuning { hop: 0.1, efficiency: 0.2 },
        ProtocolTuning { hop: 0.08, efficiency: 1.0 },
    ],
};

pub(super) const GPU: Tuning = Tuning {
    call: 4.0,
    memory_rate: 1500.0,
    memory_slice: 0.15,
    network_slice: 0.5,
    channel: 0.06,
    tree_efficiency: 0.8,
    protocols: [
        ProtocolTuning { hop: 0.8, efficiency: 0.4 },
        ProtocolTuning { hop: 0.85, efficiency: 0.85 },
        ProtocolTuning { hop: 1.8, efficiency: 1.0 },
    ],
};

/// The payload that one block of GPU threads moves, for each [`Protocol`] by number.
pub(super) const GPU_BLOCK_RATES: [f32; Protocol::ALL.len()] = [3.0, 3.5, 15.0];
/// What a hop waits for each rank that shares the receiver's core, where ranks outnumber cores.
pub(super) const YIELD: f32 = 1.5;
/// A slice in shared memory takes this share of the second-level cache, within the range below.
/// On Zen 3, an eighth takes 5 to 15% longer from 1 MiB.
pub(super) const SLICES_IN_L2: u64 = 2;
pub(super) const SHARED_MEMORY_SLICE: (u64, u64) = (64 << 10, 256 << 10);
/// A slice for each rank of the host fits in this much, which bounds the memory of a rank's links.
pub(super) const SHARED_MEMORY_ROUND: u64 = 1 << 20;
/// An exchange that only copies is cut into this many rounds, if its slices stay within that range:
/// the executor runs the end of one round and the start of the next in one sweep.
pub(super) const COPYING_ROUNDS: f32 = 4.0;
/// A host rank's slice on a network: enough to hide its last, short packet and the wait for it.
pub(super) const NETWORK_SLICE: u64 = 512 << 10;
/// The share of a slice's time on the wire that delays a pipeline of host ranks at each hop. It is
/// fitted to shaped links, which pass a short burst at once.
pub(super) const QUEUED_FILL: f32 = 0.25;
/// The share of a host rank's waits for hops that pass while a slow wire drains. Fitted likewise.
pub(super) const HIDDEN_WAIT: f32 = 0.9;
/// What a CollNet that is a server takes in before its first result is on its way.
pub(super) const SERVER_FILL: f32 = (64 << 10) as f32;
/// The share of those bytes' time on the wire that shows. Fitted likewise.
pub(super) const SERVER_FILL_SHARE: f32 = 0.5;
/// No pipeline is cut finer than this.
pub(super) const LEAST_PIPELINED_SLICE: u64 = 4 << 10;
/// The share of a ring's bandwidth that is left between ranks that are not its neighbours, where
/// not all pairs are joined alike.
pub(super) const OFF_RING_EFFICIENCY: f32 = 0.25;
/// Beyond this many ranks, a connection between every pair is too dear to choose unasked.
pub(super) const MOST_DIRECT_RANKS: u32 = 32;
