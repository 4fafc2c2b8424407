//! The CUDA executor.
//!
//! [`Setup`] does at init all that could wait for a running kernel. From then on a call is only a
//! launch: the [`planner`] turns it into tasks, and [`launch`] puts a group's tasks on the caller's
//! streams. A [`Monitor`] watches the kernels from outside. `docs/gpu.md` has the whole picture.

mod device;
mod engine;
mod launch;
mod logbook;
mod monitor;
mod planner;
mod routes;
mod setup;
mod spill;

pub(crate) use device::{Allocation, Device};
pub(crate) use engine::Engine;
pub(crate) use launch::launch;
pub(crate) use monitor::Monitor;
pub(crate) use routes::{Atlas, Wiring};
pub(crate) use setup::Setup;
