//! The calling thread's group.

use super::Status;
use crate::call::Call;
use crate::group::Batch;
use crate::rank::{RankState, Ticket, progress, wait_for};
use crate::{Error, Result};
use std::cell::{Cell, RefCell};
use std::sync::Arc;

thread_local! {
    /// Apart from the rest, since every call asks for it and it needs no destructor.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static OPEN: RefCell<Open> = RefCell::default();
}

#[derive(Default)]
struct Open {
    batch: Batch,
    /// The first call that was refused. The rest would be a different program, so none runs.
    refused: Option<Error>,
}

/// Opens a group: until the matching [`group_end`], calls of this thread are only gathered.
pub fn group_start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Closes a group. The outermost one runs all its calls together.
pub fn group_end() -> Result<Status> {
    close(Status::Done, |open| {
        let refused = open.refused.take().map_or(Ok(()), Err);
        // SAFETY: whoever submitted each call vouched for its buffers.
        let started = refused.and_then(|()| unsafe { open.batch.start() });
        let status = see_through(&open.batch.tickets);
        started.and(status)
    })
}

/// Closes a group without running its operations, and gives the microseconds that the cost model
/// expects them to take; 0 for an inner group.
pub fn group_simulate_end() -> Result<f32> {
    close(0.0, |open| {
        see_through(&open.batch.tickets)?;
        open.refused.take().map_or_else(|| open.batch.estimate(), Err)
    })
}

/// Makes the open group, if there is one, end with `error` and run none of its operations.
pub fn fail_group(error: &Error) {
    if is_open() {
        OPEN.with_borrow_mut(|open| {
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
    OPEN.with_borrow_mut(|open| {
        let outcome = outermost(open);
        open.refused = None;
        open.batch.discard();
        open.batch.tickets.clear();
        outcome
    })
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(super) fn add(rank: &Arc<RankState>, call: Call) {
    OPEN.with_borrow_mut(|open| open.batch.add(rank, call));
}

/// Sees started work through: now, or at the end of the open group.
pub(super) fn finish(tickets: &[Ticket]) -> Result<Status> {
    if !is_open() {
        return see_through(tickets);
    }
    OPEN.with_borrow_mut(|open| open.batch.tickets.extend_from_slice(tickets));
    Ok(Status::Done)
}

/// Waits for the work, unless all of it is for non-blocking communicators.
fn see_through(tickets: &[Ticket]) -> Result<Status> {
    if tickets.is_empty() || tickets.iter().any(|ticket| ticket.rank.is_blocking()) {
        return wait_for(tickets).map(|()| Status::Done);
    }
    progress::hand_over(tickets);
    Ok(Status::InProgress)
}
