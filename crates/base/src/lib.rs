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
mod method;
mod names;
pub mod step;

pub use call::{Channel, Collective, DataType, Fingerprint, OpKind, Rank, Signature};
pub use method::{Algorithm, Allowed, Protocol};
