//! Planning: which algorithm a call should use, and what each rank then does, as data. Everything
//! here is a pure function, so all ranks reach the same answer. It knows nothing of sockets,
//! devices or clocks.
//!
//! ```
//! use ferrule_base::{Channel, Collective, DataType, OpKind, Rank, Signature};
//! use ferrule_graph::{CostModel, Layout, Machine, check, geometry, schedule};
//!
//! let sum = Some((DataType::Float32, OpKind::Sum));
//! let call = Signature::new(Collective::AllReduce, 1 << 20, Rank(0), sum);
//! let choice = CostModel::new(Machine::host(4, 1)).choose(&call);
//!
//! let layout = Layout::new(&[0; 4]);
//! let of = |rank| schedule(&layout, call.collective, choice.algorithm, call.root, Channel(0), rank);
//! let schedules: Vec<_> = (0..4).map(Rank).map(of).collect();
//! check(call.collective, call.root, &schedules).expect("every schedule is proved");
//! assert_eq!(geometry(&call, &schedules[0], &choice, Channel(0)).total, 1 << 20);
//! ```

#![forbid(unsafe_code)]

mod algorithm;
mod check;
mod cost;
mod geometry;
mod layout;
pub mod plan;

pub use algorithm::{copy_schedule, exists, receive_schedule, schedule, send_schedule};
pub use check::{Fault, FaultKind, Proof, check};
pub use cost::{ChannelLimits, Choice, CollNet, CostModel, Link, LinkKind, Machine, RankKind};
pub use geometry::geometry;
pub use layout::{Layout, TreeNode};
