//! The calling thread's group.

use super::Status;
use crate::call::Call;
use crate::group::Batch;
use crate::rank::{RankState, Ticket, progress, wait_for};
use crate::{Error, Result};
use ferrule_transport::thread_state;
use std::cell::Cell;
use std::sync::{Arc, Once};

thread_local! {
    /// Apart from the rest, since every call asks for it and it needs no destructor.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

thread_state!(fn with_open: Open);

#[derive(Default)]
struct Open {
    batch: Batch,
    /// The first call that was refused. The rest would be a different program, so none runs.
    refused: Option<Error>,
    /// Ranks to destroy, once the calls before have run.
    destroyed: Vec<Arc<RankState>>,
}

/// Opens a group: until the matching [`group_end`], calls of this thread are only gathered.
pub fn group_start() {
    static AT_FORK: Once = Once::new();
    // SAFETY: the handler stays loaded, since the library is linked with `-z nodelete`.
    AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) });
    DEPTH.set(DEPTH.get() + 1);
}

/// A forked child starts with no group open: the calls in it are its parent's to make.
extern "C" fn forget_in_child() {
    if DEPTH.replace(0) > 0 {
        with_open(|open| std::mem::forget(std::mem::take(open)));
    }
}

/// Closes a group. The outermost one runs all its calls together.
pub fn group_end() -> Result<Status> {
    close(Status::Done, |open| {
        // SAFETY: whoever submitted each call vouched for its buffers.
        let started = unsafe { open.batch.start() };
        let status = see_through(&open.batch.tickets);
        started.and(status)
    })
}

/// Closes a group without running its operations, and gives the microseconds that the cost model
/// expects them to take; 0 for an inner group.
pub fn group_simulate_end() -> Result<f32> {
    close(0.0, |open| {
        see_through(&open.batch.tickets)?;
        open.batch.estimate()
    })
}

/// Makes the open group, if there is one, end with `error` and run none of its operations.
pub fn fail_group(error: &Error) {
    if is_open() {
        with_open(|open| {
            open.refused.get_or_insert_with(|| error.clone());
        });
    }
}

fn close<T>(inner: T, outermost: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
    let unbalanced = || {
        Error::usage(
            "no group is open: each ncclGroupEnd needs an ncclGroupStart on the same thread",
        )
    };
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(unbalanced)?);
    if is_open() {
        return Ok(inner);
    }
    with_open(|open| {
        let outcome = match open.refused.take() {
            None => outermost(open),
            // A rank that is joining would wait for the one that was refused.
            Some(refusal) => {
                open.batch.tickets.iter().for_each(|ticket| ticket.rank.cancel_init(&refusal));
                see_through(&open.batch.tickets).and(Err(refusal))
            }
        };
        open.destroyed.drain(..).for_each(|rank| rank.destroy());
        open.batch.discard();
        open.batch.tickets.clear();
        outcome
    })
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Adds a call to the open group, or else makes it a group of its own.
pub(super) fn submit(rank: &Arc<RankState>, call: &Call) -> Result<Status> {
    group_start();
    with_open(|open| open.batch.add(rank, *call));
    group_end()
}

/// Destroys a rank: now, or at the end of the open group.
pub(super) fn destroy(rank: &Arc<RankState>) {
    if is_open() { with_open(|open| open.destroyed.push(rank.clone())) } else { rank.destroy() }
}

/// Sees started work through: now, or at the end of the open group.
pub(super) fn finish(tickets: &[Ticket]) -> Result<Status> {
    if !is_open() {
        return see_through(tickets);
    }
    with_open(|open| open.batch.tickets.extend_from_slice(tickets));
    Ok(Status::Done)
}

/// Waits for the work, unless all of it is for non-blocking communicators.
fn see_through(tickets: &[Ticket]) -> Result<Status> {
    if tickets.is_empty() || tickets.iter().any(|ticket| ticket.is_blocking()) {
        return wait_for(tickets).map(|()| Status::Done);
    }
    progress::hand_over(tickets);
    Ok(Status::InProgress)
}
