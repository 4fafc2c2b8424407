//! The vocabulary that Ferrule's layers share: data types, operators, the layout of a schedule's
//! steps, settings and logging. It knows nothing of sockets, devices or algorithms' workings.
//!
//! ```
//! use ferrule_base::{Collective, DataType, OpKind, Rank, Signature};
//!
//! let sum = Some((DataType::Float32, OpKind::Sum));
//! let call = Signature::new(Collective::AllReduce, 4096, Rank(0), sum);
//! assert_eq!(call.to_string(), "AllReduce(1024 x float32, sum)");
//! ```

mod call;
mod error;
pub mod log;
mod method;
mod names;
pub mod settings;
pub mod step;

pub use call::{Channel, Collective, DataType, Fingerprint, OpKind, Rank, Signature};
pub use error::ErrorKind;
pub use method::{Algorithm, Allowed, Protocol};

/// FNV-1a: a hash that is the same in every process and build, for names that ranks compare.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
