//! How ranks find each other and pass slices: the control plane, and connections over shared
//! memory and networks. It knows nothing of algorithms, types or operators.
//!
//! Nothing here waits for a peer. Everything is polled, so that one thread can drive many ranks:
//!
//! ```
//! use ferrule_base::settings::{Settings, Variables};
//! use ferrule_base::Rank;
//! use ferrule_transport::{Joining, Tag, UniqueId};
//!
//! let mut variables = Variables::default();
//! variables.set("NCCL_SOCKET_IFNAME", "lo");
//! let (settings, _) = Settings::new(variables)?;
//!
//! let id = UniqueId::new(&settings)?;
//! let join = |rank| Joining::new((&id).into(), Rank(rank), 2, Vec::new(), &settings);
//! let mut mailboxes = Vec::new();
//! for (joining, rank) in [join(0)?, join(1)?].iter().zip(0..) {
//!     let members = loop { if let Some(members) = joining.poll()? { break members } };
//!     mailboxes.push(joining.mailbox(Rank(rank), members));
//! }
//!
//! mailboxes[0].send(Rank(1), Tag::Link(0), b"hello".into(), Vec::new());
//! let letter = loop {
//!     if let Some(letter) = mailboxes[1].try_receive(Rank(0), Tag::Link(0))? { break letter }
//! };
//! assert_eq!(letter.bytes, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod collnet;
mod connect;
mod control;
mod error;
pub mod gpu;
mod latch;
mod link;
mod memory;
mod net;
pub mod process;
mod shm;

pub use connect::Fabric;
#[cfg(any(test, fuzzing))]
pub use control::fuzz;
pub use control::{Joining, Letter, Mailbox, Member, Rendezvous, Tag, UniqueId, Venue};
pub use error::{Error, Result};
pub use latch::{Latch, LatchGuard};
pub use link::{Link, SLOTS, Slice};
pub use memory::Mapping;
pub use net::{Network, plugin_folder};
pub use shm::{LEAST_LOAN, LOW_LATENCY_BYTES, SharedBuffer};
