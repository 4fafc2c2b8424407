//! The C interfaces: a function for each call, and the tables that export them.

mod context;
mod copy;
mod device;
mod exports;
mod graph;
mod ipc;
mod memory;
mod module;
mod nvml;
mod pointers;
mod profiler;
mod runtime;
mod stream;
mod vmm;
