//! The GPU path, on simulated GPUs.

mod checks;
mod clusters;
#[path = "../../../core/tests/all/counting.rs"]
mod counting;
mod harness;
mod memory;
mod nics;
#[allow(unused_imports, reason = "it also serves the host ranks' tests")]
#[path = "../../../core/tests/all/program/mod.rs"]
mod program;
mod random;
