//! The control plane: how ranks find each other, set up connections and hear of failures.
//!
//! Each process has one listener and one thread, the [`reactor`], for all its communicators. A
//! *job* is everything that descends from one unique id, and shares its secret. Two processes of a
//! job connect when one first has something to say, and the end of that connection means the
//! end of the process. The logic is in state machines that own no socket: [`handshake`],
//! [`meeting`] and [`exchange`].

mod exchange;
mod handshake;
mod id;
mod inbox;
mod mailbox;
mod meeting;
mod node;
mod reactor;
mod stream;
mod wire;

pub use id::UniqueId;
pub use inbox::Letter;
pub use mailbox::{Joining, Mailbox, Venue};
pub use wire::{Member, Tag};
