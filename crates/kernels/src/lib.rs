//! The loops that touch the data: each reads some sources, reduces them and writes the result to
//! some sinks. They know nothing of communicators, transports or which algorithm they serve.
//!
//! ```
//! use ferrule_base::{DataType, OpKind};
//! use ferrule_kernels::host::{Pass, Reducer};
//!
//! let (a, b, mut sum) = ([1.0f32, 2.0], [10.0f32, 20.0], [0.0f32; 2]);
//! let (sources, sinks) = ([a.as_ptr().cast(), b.as_ptr().cast()], [sum.as_mut_ptr().cast()]);
//! let pass = Pass::new(&sources, &sinks, 8);
//! // SAFETY: the three arrays are distinct and 8 bytes long.
//! unsafe { Reducer::new(DataType::Float32, OpKind::Sum, 0, 2).run(&pass) };
//! assert_eq!(sum, [11.0, 22.0]);
//! ```

pub mod cuda;
pub mod host;
