//! `libnccl.so.2`: arguments in, result codes out. The logic is all in [`ferrule::raw`].
//!
//! `include/nccl.h` says what each function means and asks of its caller; those promises are what
//! the unsafe blocks here rest on. `docs/api.md` lists what is supported.

#![expect(clippy::too_many_arguments, reason = "the functions have NCCL's signatures")]

mod boundary;
mod collectives;
mod communicators;
mod config;
mod creation;
mod handles;
mod library;
mod params;
mod resources;
mod unsupported;
