//! What is in a GPU server, and how fast its parts reach each other. This crate knows nothing of
//! collectives, communicators or CUDA, uses no other crate of Ferrule's, and reads no environment
//! variable.
//!
//! A [`Machine`] is a description: CPUs, the PCI tree under each, GPUs and network ports. Get one
//! from [`Probe`], from a file ([`Machine::read`] takes NCCL's XML, pasted `nvidia-smi topo -m`
//! and hwloc's XML), from a built-in model, or by building it. A [`Topology`] turns a machine into
//! a graph and answers questions about paths. Bandwidths are GB/s in one direction.
//!
//! ```
//! use ferrule_topo::{Machine, PathKind, Rules, Topology};
//!
//! let mut machine = Machine::dgx1();
//! let topology = Topology::new(&machine, &Rules::default());
//! let path = topology.gpu_to_gpu(0, 1);
//! assert_eq!((path.kind, path.bandwidth), (PathKind::Nvl, 20.0));
//!
//! // Every way from GPU 0 to GPU 3 that carries at least 15 GB/s: direct, and by two relays.
//! let gpus = topology.gpus();
//! let routes = topology.routes(gpus[0].device, gpus[3].device, 15.0);
//! assert_eq!((routes.paths.len(), routes.total), (3, 80.0));
//!
//! // Without their NVLink, GPUs 0 and 1 need a third to relay.
//! machine.fail_nvlink(0, 1)?;
//! let topology = Topology::new(&machine, &Rules::default());
//! assert_eq!(topology.gpu_to_gpu(0, 1).kind, PathKind::Nvb);
//!
//! // What is written can be read back, here and by NCCL.
//! assert_eq!(Machine::parse("copy.xml", machine.to_xml().as_bytes())?, machine);
//! # Ok::<(), ferrule_topo::Error>(())
//! ```
//!
//! The cargo feature `nvml` lets [`Probe`] ask the NVIDIA driver for NVLinks and P2P support.
#![deny(unsafe_code)]

mod bus_id;
mod error;
mod format;
mod machine;
mod probe;
mod topology;

pub use bus_id::BusId;
pub use error::Error;
pub use format::{MAX_DEPTH, MAX_DEVICES, MAX_FILE_BYTES, MAX_NUMA_NODES, xml};
pub use machine::{
    Arch, C2c, Clique, Cpu, CpuModel, Gpu, Machine, NvLink, NvPeer, Pci, PciIds, PcieLink, Port,
};
pub use probe::{HostCpu, Probe};
pub use topology::{
    Device, DeviceId, DeviceKind, Gdr, Link, LinkId, LinkKind, NetPort, P2p, Path, PathKind,
    RankedGpu, Routes, Rules, Topology,
};
