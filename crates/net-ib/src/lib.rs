//! The InfiniBand and RoCE back end, named `IB`. It uses only the plugin contract, as a vendor's
//! would, and knows nothing of collectives or ranks.
//!
//! A receiver offers its buffers to the sender, which fills each by an RDMA write with immediate.
//! The calling thread drives it; there is no other. Queue pairs are introduced over another back
//! end, which the plugin's crate chooses.
//!
//! The back end, `Ib`, needs the feature `verbs`. All that can be decided without a device lies
//! outside that feature, as does the list of [`ports`]:
//!
//! ```
//! for port in ferrule_net_ib::ports("/sys".as_ref()) {
//!     println!("{port}: {}, {} Mb/s, {} GIDs", port.state, port.speed_mbps, port.gids.len());
//! }
//! ```

#![cfg_attr(not(feature = "verbs"), allow(dead_code))]

mod cache;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hca;
mod line;
mod message;
#[cfg(feature = "verbs")]
mod rdma;
mod route;
mod settings;
mod sysfs;
#[cfg(feature = "verbs")]
mod verbs;
mod words;

pub use hca::HcaList;
#[cfg(feature = "verbs")]
pub use rdma::Ib;
pub use route::{Gid, GidKind};
pub use sysfs::{Fabric, Port, has_peer_memory, ports};

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
