//! What the launcher and its ranks tell each other: a line of JSON, and a line in answer.

use super::case::Case;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// The first order, answered by [`Ready`].
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub parent: u32,
    /// The unique id. It holds a secret, which a command line would show to everyone.
    pub id: Vec<u8>,
    pub rank: u32,
    pub size: u32,
    pub gpu: Option<u32>,
    /// None, to run anywhere.
    pub cpus: Vec<usize>,
    /// The bytes in each of the two buffers.
    pub capacity: usize,
    pub mem_alloc: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ready {
    pub rank: u32,
    pub pid: u32,
    /// Those that it is pinned to.
    pub cpus: Vec<usize>,
    pub gpu: Option<Gpu>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Gpu {
    pub device: u32,
    pub busid: String,
    pub name: String,
}

/// Each later order, answered by a [`Measurement`].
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
