//! NCCL's own calling model, over pointers: thread-wide groups, streams, and calls that may return
//! before their work has ended. `libnccl.so.2` is a thin layer over this, and it is the way to use
//! GPU memory from Rust.
//!
//! ```
//! use ferrule::raw::{self, Collective, Kind, Request};
//! use ferrule::{Communicator, Config, DataType};
//!
//! let ranks = Communicator::all(2, &Config::host().setting("NCCL_SOCKET_IFNAME", "lo"))?;
//! let mut data = [[1i32; 4], [2; 4]];
//! raw::group_start();
//! for (rank, data) in ranks.iter().zip(&mut data) {
//!     let (kind, data) = (Kind::Collective(Collective::AllReduce), data.as_mut_ptr().cast());
//!     // SAFETY: the data is left alone until the group has ended.
//!     unsafe { rank.as_raw().submit(&Request::new(kind, data, data, 4, DataType::Int32))? };
//! }
//! raw::group_end()?;
//! assert_eq!(data, [[3; 4]; 2]);
//! # Ok::<(), ferrule::Error>(())
//! ```

mod group;
mod handle;
mod memory;
mod request;
mod resources;

pub use crate::rank::Hardware;
pub use ferrule_base::{Collective, OpKind};
pub use group::{fail_group, group_end, group_simulate_end, group_start};
pub use handle::{Handle, Properties};
pub use memory::{allocate, free};
pub use request::{Kind, Operator, Request, Scalar, Stream, Tuning};
pub(crate) use resources::Resources;

/// How far a call's work has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has ended, is on its stream, or waits in the thread's group.
    Done,
    /// A non-blocking communicator goes on with it: see [`Handle::status`].
    InProgress,
}

/// Reads the settings afresh, as making a communicator does, and sets logging up by them.
#[doc(hidden)] // For the C API and the command: `Settings` may change in any release.
pub fn load_settings() -> crate::Result<ferrule_base::settings::Settings> {
    crate::Config::default().settings()
}
