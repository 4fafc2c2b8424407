//! In-network reduction in software, for clusters with no switch that reduces. It is not NVIDIA's
//! SHARP protocol, and talks to no SHARP switch.
//!
//! An [`Aggregator`] is a server on a host of its own. [`Aggregators`] is the CollNet back end that
//! deals each request's pieces out to several of them over TCP. Neither knows of ranks or algorithms.
//!
//! ```
//! use ferrule_net::collnet::{CollNet, DataType, OpKind, Plugin};
//! use ferrule_net::{Buffer, Host, Region};
//! use ferrule_net_sharp::{Aggregator, Aggregators};
//!
//! let mut settings = vec![("NCCL_SOCKET_IFNAME", "lo"), ("FERRULE_AGGREGATOR_SECRET", "sesame")];
//! let server = Aggregator::bind("127.0.0.1:0", 1 << 20, Host::with_settings(&settings))?;
//! let address = server.address().to_string();
//! std::thread::spawn(|| server.run());
//!
//! settings.push(("FERRULE_AGGREGATORS", &address));
//! let (handle, applicant) = Aggregators::init(Host::with_settings(&settings))?.listen(0)?;
//! let mut group = applicant.join(&[handle], 0)?;
//! let (send, mut receive) = ([7_u8], [0_u8]);
//! let [from, to] = [send.as_ptr(), receive.as_mut_ptr()].map(|at| Buffer::new(at, 1, Region::NONE));
//! // SAFETY: both buffers are left alone until the request is done.
//! let request = unsafe { group.iallreduce(from, to, (DataType::Uint8, OpKind::Sum))? }.unwrap();
//! while group.test(request)?.is_none() {}
//! assert_eq!(receive, [7]);
//! # Ok::<(), ferrule_net::Error>(())
//! ```

mod aggregator;
mod client;
mod group;
mod wire;

pub use aggregator::Aggregator;
#[cfg(any(test, fuzzing))]
pub use aggregator::fuzz;
pub use client::Aggregators;
pub use wire::DEFAULT_PORT;
