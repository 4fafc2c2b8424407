//! What a rank says of itself.

use ferrule_base::Channel;
use serde::{Deserialize, Serialize};
use std::fmt;

/// One rank at one moment. Its `Display` is the text of a dump.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The communicator's id, as in the log.
    pub communicator: String,
    /// This rank.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// Where it runs.
    pub process: Process,
    /// Its GPU; `None` for a host rank.
    pub gpu: Option<u32>,
    /// What it is doing.
    pub state: State,
    /// Why it has failed, if it has.
    pub error: Option<String>,
    /// The collectives that it has started, or on a GPU launched, outside CUDA graphs.
    pub collectives: u64,
    /// What holds it up, by channel.
    pub waits: Vec<Wait>,
    /// What its process waits for in another communicator, if this rank waits for nothing.
    pub waits_elsewhere: Option<String>,
    /// Its connections, by channel and then by peer.
    pub connections: Vec<Connection>,
    /// The memory in use.
    pub memory: Memory,
    /// Its latest calls, oldest first.
    pub calls: Vec<Call>,
}

/// A process of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its host's name.
    pub host: String,
    /// Its id there.
    pub pid: u32,
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// A host rank is between calls.
    Idle,
    /// A host rank is in a call, which is making progress.
    Running,
    /// No kernel of a GPU rank waits for a peer. Only the application knows whether one is queued.
    Unblocked,
    /// It is in a call, and waits for a peer.
    Waiting,
    /// It takes no calls until it is resumed.
    Suspended,
    /// It takes no more calls.
    Finalized,
    /// It has been revoked or aborted.
    Revoked,
    /// Its communicator has failed.
    Failed,
}

/// A connection that holds a rank up.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The rank at its other end.
    pub peer: u32,
    /// Its channel; `None` for that of sends and receives.
    pub channel: Option<u32>,
    /// The call that waits.
    pub call: String,
    /// The steps that the channel has done: of this call on the host, of this launch on a GPU.
    pub steps_done: u64,
    /// On the host, the steps that it has to do in all.
    pub steps: Option<u64>,
    /// How long it has waited.
    pub seconds: f64,
}

/// The totals of a connection. On a GPU the bytes count from their launch, and not in graphs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Connection {
    /// The rank at its other end.
    pub peer: u32,
    /// Its channel; `None` for that of sends and receives.
    pub channel: Option<u32>,
    /// Payload to the peer.
    pub bytes_sent: u64,
    /// Payload from the peer.
    pub bytes_received: u64,
    /// Time spent waiting for it, past each wait's first 2 ms on the host, or 50 ms on a GPU.
    pub stalled_seconds: f64,
}

/// Memory in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// The GPU memory that Ferrule holds for this rank.
    pub gpu_bytes: u64,
    /// All the resident memory of the rank's process.
    pub resident_bytes: u64,
    /// The part of that which is shared memory, as connections within a host are.
    pub shared_bytes: u64,
}

/// A call from the record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Call {
    /// Counts from 0 among the rank's collectives, its sends to one peer or its receives from one.
    /// `None` for a call that went into a CUDA graph.
    pub number: Option<u64>,
    /// The function and its arguments.
    pub call: String,
    /// The address of the input; 0 if there is none.
    pub sendbuff: u64,
    /// The address of the output; 0 if there is none.
    pub recvbuff: u64,
    /// The algorithm that was chosen.
    pub algorithm: String,
    /// The protocol that was chosen.
    pub protocol: String,
    /// The number of channels that was chosen.
    pub channels: u32,
}

/// A rank whose init has not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Joiner {
    /// The rank that it asked to be.
    pub rank: u32,
    /// Where it runs.
    pub process: Process,
    /// Whom it waits for, in words.
    pub waits_for: String,
}

/// A rank that gave no report.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Silent {
    /// The rank.
    pub rank: u32,
    /// Where it runs, or ran.
    pub process: Process,
    /// Why it is gone, if it is known to be. Otherwise it is frozen or cut off.
    pub gone: Option<String>,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, pid {}", self.host, self.pid)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            Some(number) => write!(f, "{} as call {number}", self.call),
            None => write!(f, "{} in a graph", self.call),
        }
    }
}

/// A channel in words.
fn channel(number: Option<u32>) -> String {
    number.map_or("sends and receives".into(), |number| format!("channel {number}"))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size, communicator, process, state, collectives, .. } = self;
        let device = self.gpu.map_or("on the CPU".into(), |gpu| format!("on GPU {gpu}"));
        writeln!(f, "rank {rank} of {size} in comm {communicator} ({process}), {device}: {state}")?;
        self.error.iter().try_for_each(|error| writeln!(f, "  error: {error}"))?;
        self.waits_elsewhere.iter().try_for_each(|wait| writeln!(f, "  its process {wait}"))?;
        for Wait { peer, channel: number, call, steps_done, steps, seconds } in &self.waits {
            let (place, of) = (channel(*number), steps.map(|steps| format!(" of {steps}")));
            let progress = format_args!("{steps_done}{} steps", of.unwrap_or_default());
            writeln!(
                f,
                "  {place}: {seconds:.1} s of waiting for rank {peer} in {call}, after {progress}"
            )?;
        }
        for connection in &self.connections {
            let Connection { peer, bytes_sent, bytes_received, stalled_seconds, .. } = connection;
            writeln!(
                f,
                "  {} with rank {peer}: {bytes_sent} bytes sent, {bytes_received} received, \
                 {stalled_seconds:.3} s stalled",
                channel(connection.channel)
            )?;
        }
        let Memory { gpu_bytes, resident_bytes, shared_bytes } = self.memory;
        let [gpu, resident, shared] = [gpu_bytes, resident_bytes, shared_bytes].map(|n| n >> 10);
        writeln!(f, "  KiB of memory: {gpu} on the GPU, {resident} resident, {shared} shared")?;
        write!(f, "  {collectives} collectives so far; the last {} calls:", self.calls.len())?;
        let repeats = |a: &Call, b: &Call| {
            *b == Call { number: a.number.map(|number| number + 1), ..a.clone() }
        };
        for run in self.calls.chunk_by(repeats) {
            let Call { sendbuff, recvbuff, algorithm, protocol, channels, .. } = &run[0];
            write!(f, "\n    {}", run[0])?;
            match (run.len(), run[run.len() - 1].number) {
                (1, _) => {}
                (_, Some(last)) => write!(f, " to {last}")?,
                (times, None) => write!(f, " {times} times")?,
            }
            write!(f, ": sendbuff {sendbuff:#x} recvbuff {recvbuff:#x}")?;
            write!(f, " Algo {algorithm} proto {protocol} channels {channels}")?;
        }
        Ok(())
    }
}

impl Memory {
    pub(crate) fn measure(gpu_bytes: u64) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let bytes = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|value| value.trim_end_matches("kB").trim().parse::<u64>().ok())
        };
        let [resident_bytes, shared_bytes] =
            ["VmRSS:", "RssShmem:"].map(|name| bytes(name).unwrap_or(0) << 10);
        Self { gpu_bytes, resident_bytes, shared_bytes }
    }
}

/// A channel as reports give it.
pub(crate) fn channel_number(channel: Channel) -> Option<u32> {
    (channel != Channel::POINT_TO_POINT).then_some(channel.0)
}
