//! What the launcher and its ranks tell each other: a line of JSON, and a line in answer.

use super::case::Case;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// The first three come once each, and in this order.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Answered by [`Ready`].
    Prepare(Setup),
    /// Rank 0 answers with a unique id and the seconds that it took; the others with nothing.
    MakeId,
    /// Answered by [`Joined`]. The id holds a secret, which a command line would show to everyone.
    Join(Vec<u8>),
    /// Answered by a [`Measurement`].
    Measure(Trial),
    /// Copy so many bytes from one buffer to the other. This and the rest are answered in seconds.
    Copy(usize),
    Pass(Errand),
    /// Split into the even and the odd ranks.
    Split,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub parent: u32,
    pub rank: u32,
    pub size: u32,
    pub gpu: Option<u32>,
    /// None, to run anywhere.
    pub cpus: Vec<usize>,
    /// The bytes in each of the two buffers.
    pub capacity: usize,
    pub mem_alloc: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ready {
    pub rank: u32,
    pub host: String,
    pub pid: u32,
    /// Those that it is pinned to.
    pub cpus: Vec<usize>,
    pub gpu: Option<Gpu>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Gpu {
    pub device: u32,
    pub busid: String,
    pub name: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Joined {
    /// What init took.
    pub seconds: f64,
    /// Equal for ranks on one host.
    pub host: u64,
    /// The stated speed of the host's network devices together, if there is another host.
    pub network_megabits: u64,
    pub ring_bandwidth: Option<f64>,
}

/// So many times, a send and a receive at once, or only one of them, or neither.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Errand {
    pub to: Option<u32>,
    pub from: Option<u32>,
    pub bytes: usize,
    pub calls: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Trial {
    pub case: Case,
    pub in_place: bool,
    pub warmups: u32,
    pub calls: u32,
    pub checks: u32,
    /// Makes the inputs differ from all earlier ones, which may linger in the library's buffers.
    pub seed: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Measurement {
    /// For all the timed calls.
    pub seconds: f64,
    pub wrong: u64,
    /// What the communicator holds.
    pub gpu_bytes: u64,
}

/// Any order's other answer, and the rank's last.
#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    pub message: String,
    pub is_bad_input: bool,
    /// Whether it only echoes another rank's failure.
    pub is_remote: bool,
}

pub(super) type Answer<T> = Result<T, Failure>;

pub(super) fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        // SIGPIPE ends this program, and a dead rank must not.
        // SAFETY: the pointer and the length are a slice's.
        let sent = unsafe {
            libc::send(socket.as_raw_fd(), rest.as_ptr().cast(), rest.len(), libc::MSG_NOSIGNAL)
        };
        rest = &rest[usize::try_from(sent).map_err(|_| io::Error::last_os_error())?..];
    }
    Ok(())
}

/// `None` once the other end has closed.
pub(super) fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Option<T>> {
    from.lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}
