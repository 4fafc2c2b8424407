//! The control plane: how ranks find each other, set up connections and hear of failures.
//!
//! Each process has one thread and one port for all its communicators. A *job* is everything that
//! descends from one unique id, and shares its secret. From the top down:
//!
//! | module | its job |
//! |---|---|
//! | [`joining`], [`mailbox`] | what ranks call, from their own threads |
//! | [`exchange`], [`meeting`] | who must hear of what |
//! | [`links`] | a proved, ordered stream to each process that we talk to, or the reason why not |
//! | [`os`] | sockets, the clock and the thread |
//!
//! The two in the middle make up the [`plane`], which owns no socket and no clock. Tests run
//! thousands of them on a pretend network.

mod beacon;
mod exchange;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod id;
mod inbox;
mod joining;
mod links;
mod mailbox;
mod meeting;
mod os;
mod plane;
#[cfg(test)]
mod simulation;
mod wire;

pub use beacon::Rendezvous;
pub use id::UniqueId;
pub use inbox::Letter;
pub use joining::{Joining, Venue};
pub use mailbox::Mailbox;
pub use wire::{Member, Tag};

/// The plane's clock: how long ago it started.
type Time = std::time::Duration;
