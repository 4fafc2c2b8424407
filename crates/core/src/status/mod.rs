//! Seeing inside ranks: this process's with [`Communicator::report`](crate::Communicator::report),
//! and those of running jobs with [`ask`], as `ferrule status` does.
//!
//! ```
//! use ferrule::{Communicator, Config};
//!
//! let ranks = Communicator::all(1, &Config::host().setting("NCCL_SOCKET_IFNAME", "lo"))?;
//! ranks[0].barrier()?;
//! assert_eq!(ranks[0].report().calls[0].call, "AllReduce(1 x uint8, max)");
//!
//! let jobs = ferrule::status::ask(&[std::process::id()], 1)?;
//! assert_eq!(jobs.communicators[0].ranks[0].collectives, 1);
//! # Ok::<(), ferrule::Error>(())
//! ```

mod client;
mod report;
pub(crate) mod socket;

pub use client::{Jobs, Ranks, Unanswered, ask};
pub(crate) use report::channel_number;
pub use report::{Call, Connection, Joiner, Memory, Process, Report, Silent, State, Wait};
