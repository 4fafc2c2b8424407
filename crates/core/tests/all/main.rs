//! The Rust API, on host ranks.

mod allocation;
mod arithmetic;
mod collnet;
mod counting;
mod failures;
mod family;
mod footprint;
mod harness;
mod operations;
mod pending;
mod program;
mod random;
mod resets;
