//! Collective communication for CPUs and GPUs. This crate holds communicators, groups and the two
//! executors, behind a safe API over slices. It knows no algorithm and no wire format: those are
//! `ferrule-graph`'s and `ferrule-transport`'s.
//!
//! One rank makes a [`UniqueId`] and hands it to the others by any means. Each rank, be it a thread
//! or a process, then makes a [`Communicator`]:
//!
//! ```
//! use ferrule::{Communicator, Config, Op};
//!
//! let config = Config::host().setting("NCCL_SOCKET_IFNAME", "lo");
//! let id = config.unique_id()?;
//! std::thread::scope(|scope| {
//!     for rank in 0..3 {
//!         let (id, config) = (&id, &config);
//!         scope.spawn(move || {
//!             let world = Communicator::with_config(id, rank, 3, config).unwrap();
//!             let mut data = [rank as f32; 1000];
//!             world.all_reduce_in_place(&mut data, Op::Sum).unwrap();
//!             assert_eq!(data, [3.0; 1000]);
//!         });
//!     }
//! });
//! # Ok::<(), ferrule::Error>(())
//! ```
//!
//! [`Operation`] describes any call; a [`Group`] runs several at once; [`Pending`] runs them in the
//! background. GPU memory and streams go through [`raw`]. [`status`] looks inside ranks.

mod buffer;
mod call;
mod communicator;
mod config;
mod cuda;
mod element;
mod error;
mod group;
mod host;
mod journal;
mod launch;
mod method;
mod operation;
mod pending;
mod rank;
pub mod raw;
pub mod status;
mod strategy;
mod tuner;

pub use buffer::Buffer;
pub use communicator::Communicator;
pub use config::{Config, Device, UniqueId};
pub use element::{Bf16, Element, F8E4M3, F8E5M2, F16, Op};
pub use error::{Error, Result};
pub use ferrule_base::{DataType, ErrorKind};
pub use group::Group;
pub use launch::Launch;
pub use operation::Operation;
pub use pending::Pending;

/// Ferrule's own version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The version of NCCL whose ABI Ferrule has, as `ncclGetVersion` gives it.
pub const NCCL_VERSION_CODE: i32 = 23207;
