//! A stand-in `libcuda.so.1` for tests. It interprets real PTX, and wherever CUDA's documents allow
//! several behaviours it takes the worst. It proves logic, never speed.
//!
//! It knows nothing of collectives, and nothing that is shipped knows of it. A test that has this
//! crate among its dev-dependencies starts a process on simulated GPUs like this:
//!
//! ```no_run
//! let status = std::process::Command::new("ferrule")
//!     .args(["bench", "--ranks", "4"])
//!     .envs(ferrule_cuda_sim::environment()?)
//!     .env("FERRULE_SIM_GPUS", "4")
//!     .status()?;
//! assert!(status.success());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! `docs/simulator.md` lists the settings and the reports.

mod api;
mod counters;
mod driver;
mod error;
mod gpu;
mod install;
mod isa;
mod machine;
mod memory;
mod nic;
mod ptx;
mod settings;

use std::ffi::OsString;
use std::io;

/// The variables under which a process finds the simulator in place of NVIDIA's libraries.
///
/// The library is the one that cargo built for the running test.
pub fn environment() -> io::Result<Vec<(&'static str, OsString)>> {
    let executable = std::env::current_exe()?;
    install::environment(executable.ancestors().skip(1).take(3))
}
