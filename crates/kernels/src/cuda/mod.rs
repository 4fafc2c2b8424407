//! The CUDA kernels, as PTX, and the layouts of what they are handed.
//!
//! A [`Launch`] gives each block some queues of [`Task`]s. A task is one rank's part in a call,
//! and names a program for each channel: a [`Schedule`](ferrule_base::step::Schedule) bound to its connections by
//! [`assemble`]. The sources are in `cuda/`; `cargo xtask ptx` compiles them.

mod fan;
mod fifo;
mod layout;
mod program;
#[cfg(test)]
mod tests;
mod work;

pub use fan::Breadth;
pub use fifo::{FifoShape, Header};
pub use layout::{
    LEAST_DIRECT, Launch, Link, MAX_BLOCKS, MAX_OPERANDS, MAX_QUEUES, MAX_THREADS, Proof, Reach,
    Report, Status, Task, Wait,
};
pub use program::{Direction, Surroundings, assemble};
pub use work::{Factor, WorkList};

use std::ffi::CStr;

/// The kernel that takes a [`Launch`].
pub const WALK: &CStr = c"ferrule_walk";
/// A quicker one, for a list that is not spilled and has only one task a rank, each of which
/// [is express](Task::is_express).
pub const EXPRESS: &CStr = c"ferrule_express";
/// The kernel that takes a [`Proof`].
pub const PROVE: &CStr = c"ferrule_prove";

/// Newest first.
static PTX: [(u32, &str); 3] = [
    (90, concat!(include_str!("../../ptx/compute_90.ptx"), "\0")),
    (80, concat!(include_str!("../../ptx/compute_80.ptx"), "\0")),
    (70, concat!(include_str!("../../ptx/compute_70.ptx"), "\0")),
];

/// The compute capabilities for which `cargo xtask dist` assembles cubins.
const ASSEMBLED: [u32; 3] = [80, 90, 100];

fn text(capability: u32) -> Option<&'static str> {
    PTX.iter().find(|(least, _)| capability >= *least).map(|(_, ptx)| *ptx)
}

/// The kernels for a compute capability such as 90, unless it is older than 70.
pub fn ptx(capability: u32) -> Option<&'static CStr> {
    CStr::from_bytes_with_nul(text(capability)?.as_bytes()).ok()
}

/// The name of the file, if there is to be one, that holds those kernels assembled. It has the
/// digest from the head of the PTX, so that one from another version is never taken for it.
pub fn cubin_name(capability: u32) -> Option<String> {
    // A cubin runs on the later GPUs of its own generation only.
    let target = ASSEMBLED.into_iter().find(|target| target / 10 == capability / 10)?;
    let digest = text(target)?.lines().find_map(|line| line.strip_prefix("// digest "))?;
    Some(format!("sm_{target}-{digest}.cubin"))
}
