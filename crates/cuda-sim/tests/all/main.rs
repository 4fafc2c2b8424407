//! The simulator, tested through the C interface as a program would use it.
//!
//! `opcodes`, `threads` and `driver` assert only what CUDA promises, on one GPU. With
//! `FERRULE_SIM_HARDWARE=1` they run on the real driver, which checks the simulator against it.

#![allow(unused_unsafe, clippy::undocumented_unsafe_blocks, reason = "plain calls of the C API")]

#[macro_use]
mod harness;

mod capture;
mod driver;
mod faults;
mod machine;
mod opcodes;
mod runtime;
mod sharing;
mod threads;
mod weak;
