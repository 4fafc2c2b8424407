//! Operations that run in the background.

use crate::rank::{Ticket, progress, wait_for};
use crate::{Group, Result};
use std::ptr::NonNull;

/// Operations that a progress thread is running, with the buffers that they use.
///
/// It owns the buffers, so leaking it leaks them rather than freeing them under a running
/// operation. Dropping it waits. A communicator runs what it is given in order, as a stream does.
///
/// ```
/// use ferrule::{Communicator, Config, Op, Operation, Pending};
///
/// let ranks = Communicator::all(2, &Config::host().setting("NCCL_SOCKET_IFNAME", "lo"))?;
/// let start = |rank| Pending::start(vec![1.5f32; 4], |data, group| {
///     group.add(rank, Operation::all_reduce_in_place(data, Op::Sum))
/// });
/// let (first, second) = (start(&ranks[0])?, start(&ranks[1])?);
/// assert_eq!(first.wait()?, [3.0; 4]);
/// assert_eq!(second.wait()?, [3.0; 4]);
/// # Ok::<(), ferrule::Error>(())
/// ```
///
/// An operation cannot borrow anything but those buffers:
///
/// ```compile_fail
/// # use ferrule::{Communicator, Op, Operation, Pending};
/// fn start(rank: &Communicator, borrowed: &mut [f32]) {
///     let _ = Pending::start((), |_, group| group.add(rank, Operation::all_reduce_in_place(borrowed, Op::Sum)));
/// }
/// ```
#[must_use = "dropping it waits for the operations, and loses their result"]
pub struct Pending<B> {
    /// A box, kept as a pointer because the operations hold pointers into it.
    buffers: Option<NonNull<B>>,
    tickets: Vec<Ticket>,
}

// SAFETY: it owns the `B`, which nothing but the operations can reach until they have ended.
unsafe impl<B: Send> Send for Pending<B> {}

impl<B: Send + 'static> Pending<B> {
    /// Starts the operations that `describe` adds to a group, on parts of `buffers`.
    pub fn start(
        buffers: B,
        describe: impl for<'a> FnOnce(&'a mut B, &mut Group<'a>) -> Result<()>,
    ) -> Result<Self> {
        let mut buffers = NonNull::from(Box::leak(Box::new(buffers)));
        let mut pending = Self { buffers: Some(buffers), tickets: Vec::new() };
        let mut group = Group::new();
        // SAFETY: nothing else refers to the box yet.
        describe(unsafe { buffers.as_mut() }, &mut group)?;
        // SAFETY: `describe` works for any lifetime, so it has lent only the box or statics, and
        // the box is freed only after the tickets have been waited for.
        let started = unsafe { group.batch.start() };
        pending.tickets = group.batch.tickets;
        progress::hand_over(&pending.tickets);
        started.map(|()| pending)
    }
}

impl<B> Pending<B> {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.tickets.iter().all(|ticket| ticket.outcome().is_some())
    }

    /// Waits for the operations, helping them along, and gives the buffers back.
    pub fn wait(mut self) -> Result<B> {
        self.finish().expect("only this and drop take the buffers")
    }

    fn finish(&mut self) -> Option<Result<B>> {
        let buffers = self.buffers.take()?;
        let outcome = wait_for(&self.tickets);
        // SAFETY: it came from a box, and the operations have ended.
        let buffers = unsafe { Box::from_raw(buffers.as_ptr()) };
        Some(outcome.map(|()| *buffers))
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        self.finish();
    }
}
