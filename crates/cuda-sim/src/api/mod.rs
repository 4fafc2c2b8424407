//! The driver API: a function for each call, and the table that exports them.

mod context;
mod copy;
mod device;
mod exports;
mod graph;
mod ipc;
mod memory;
mod module;
mod pointers;
mod stream;
mod vmm;
