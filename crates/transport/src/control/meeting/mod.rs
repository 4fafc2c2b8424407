//! Meetings: every rank brings a card, and all leave with the roster or with an error.
//!
//! Guests wait in a tree, in which each has [`FAN_OUT`] children and watches its neighbours. The
//! roster goes down it; a failure spreads over it from wherever it is seen.
//!
//! The ranks of a unique id know only the address in it. They check in at the [`Desk`] there, which
//! builds the tree in the order of their arrival and hangs up on all but its own children:
//!
//! ```text
//! guest → desk    Join       with its card
//! desk → guest    Refer      to a guest that came earlier
//! guest → parent  Follow
//! parent → guest  Adopted    from here on the parent sees the guest's death
//! guest → desk    Settled    and the connection closes
//! ```
//!
//! Ranks that have met before need no desk for a *reunion*: each works the tree out for itself, and
//! the cards go up it. That serves split, shrink and grow, whatever has become of the other ranks.

mod desk;
mod guest;
mod roll;
pub(super) mod roster;

pub(super) use desk::Desk;
pub(super) use guest::{Arrival, Guest, Invitation};
pub(super) use roll::Roll;

use super::Time;
use super::wire::{Address, Body, Endpoint, Member, Message, Neighbour};
use crate::Error;
use ferrule_base::ErrorKind;
use std::sync::Arc;

/// More children make a flatter tree, whose every node sends more copies of the roster.
pub(super) const FAN_OUT: usize = 8;
/// How long a meeting waits before it says for whom. Most are over by then.
const ROLL_DELAY: Time = Time::from_millis(100);
/// Set in the mailbox numbers of a reunion, which others can write to before they are open.
pub(super) const REUNION: u64 = 1 << 63;

/// What a desk or a guest wants done.
pub(super) enum Step {
    /// Have a connection to this process, so that its end is heard of.
    Reach(Arc<Endpoint>),
    Send(Address, Message, Body),
}

impl Step {
    fn send(to: Address, message: Message) -> Self {
        Self::Send(to, message, Body::default())
    }
}

impl Neighbour {
    fn new(member: &Member, rank: u32, mailbox: u64) -> Self {
        Self { endpoint: member.endpoint.clone(), mailbox, rank, name: member.describe(rank) }
    }

    fn address(&self) -> Address {
        Address { node: self.endpoint.node, mailbox: self.mailbox }
    }
}

/// The failure of a meeting that the guest called `name` has walked out of, or has been lost to.
fn gone(name: &str, cause: Option<&Error>, absent: &Roll) -> Error {
    let (kind, mut words) = match cause {
        Some(cause) => {
            (cause.kind(), format!("{name} was lost before all ranks had joined: {cause}"))
        }
        None => (ErrorKind::Remote, format!("{name} left before all ranks had joined")),
    };
    if !absent.is_empty() {
        words += &format!("; {absent} had not come");
    }
    Error::new(kind, words)
}
