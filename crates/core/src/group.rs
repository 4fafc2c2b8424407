//! Groups: calls that run together, on one communicator or several.

use crate::call::{Call, pair_with_self};
use crate::rank::{RankState, Ticket, wait_for};
use crate::{Communicator, Operation, Result, cuda};
use std::marker::PhantomData;
use std::sync::Arc;

/// Operations that progress together, so that sends and receives cannot block each other and one
/// thread can drive several ranks. Nothing starts before [`Group::run`].
///
/// ```
/// use ferrule::{Communicator, Config, Group, Operation};
///
/// let ranks = Communicator::all(2, &Config::host().setting("NCCL_SOCKET_IFNAME", "lo"))?;
/// let mut received = [0u8; 5];
/// let mut group = Group::new();
/// group.add(&ranks[0], Operation::send(b"hello", 1))?;
/// group.add(&ranks[1], Operation::receive(&mut received, 0))?;
/// group.run()?;
/// assert_eq!(&received, b"hello");
/// # Ok::<(), ferrule::Error>(())
/// ```
#[derive(Default)]
pub struct Group<'a> {
    pub(crate) batch: Batch,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operation. After an error the group is as it was.
    pub fn add(&mut self, communicator: &Communicator, operation: Operation<'a>) -> Result<()> {
        if let Some(call) = communicator.call(operation)? {
            self.batch.add(&communicator.state, call);
        }
        Ok(())
    }

    /// Runs all the operations to their end, and gives the first error.
    pub fn run(mut self) -> Result<()> {
        // SAFETY: the operations borrow their buffers until this returns.
        let started = unsafe { self.batch.start() };
        wait_for(&self.batch.tickets).and(started)
    }
}

/// A group's calls, sorted by rank. It keeps its memory from one group to the next.
#[derive(Default)]
pub(crate) struct Batch {
    parts: Vec<(Arc<RankState>, Vec<Call>)>,
    spare: Vec<Vec<Call>>,
    /// What has been started, and must be waited for.
    pub tickets: Vec<Ticket>,
}

impl Batch {
    pub(crate) fn add(&mut self, rank: &Arc<RankState>, call: Call) {
        let known = self.parts.iter().rposition(|(other, _)| Arc::ptr_eq(other, rank));
        let part = known.unwrap_or_else(|| {
            self.parts.push((rank.clone(), self.spare.pop().unwrap_or_default()));
            self.parts.len() - 1
        });
        self.parts[part].1.push(call);
    }

    /// Starts the calls: none if any is refused. GPU calls are then on their streams; host calls
    /// leave [`Self::tickets`], even after an error.
    ///
    /// # Safety
    /// The calls' buffers stay valid, and otherwise unused, until they have ended.
    pub(crate) unsafe fn start(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        let started = unsafe { self.start_parts() };
        self.discard();
        started
    }

    unsafe fn start_parts(&mut self) -> Result<()> {
        for (rank, calls) in &mut self.parts {
            pair_with_self(calls, rank.still_usable()?.rank)?;
        }
        if self.parts.iter().any(|(rank, _)| !rank.is_host()) {
            let on_gpus = self.parts.iter().filter(|(rank, _)| !rank.is_host());
            let on_gpus = on_gpus.map(|(rank, calls)| (&**rank, &calls[..]));
            // SAFETY: the caller's promise.
            RankState::with_gpu_engines(on_gpus, |work| unsafe { cuda::launch(work) })?;
        }
        for (rank, calls) in self.parts.iter().filter(|(rank, _)| rank.is_host()) {
            // SAFETY: the caller's promise.
            self.tickets.push(unsafe { rank.submit(calls)? });
        }
        Ok(())
    }

    /// The microseconds that the cost model expects the calls to take.
    pub(crate) fn estimate(&self) -> Result<f32> {
        self.parts
            .iter()
            .try_fold(0.0, |most: f32, (rank, calls)| Ok(most.max(rank.estimate(calls)?)))
    }

    /// Forgets the calls that have not been started.
    pub(crate) fn discard(&mut self) {
        for (_, mut calls) in self.parts.drain(..) {
            calls.clear();
            self.spare.push(calls);
        }
    }
}
