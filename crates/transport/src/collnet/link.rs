//! A CollNet group as a link. Each slice is one request, and its result is the slice that arrives.
//!
//! A network carries no fingerprints, so no result is handed over until it is known that all members
//! are in the same call. A server compares the requests' tags. A switch is given a [`Ballot`] to add
//! ahead of each call's first slice. If the members differ, the link stalls: ranks that wait for each
//! other compare their calls, and can then show both.

use super::ballot::{Ballot, Votes};
use crate::net::net_error;
use crate::{Error, Mapping, Result, SLOTS, Slice};
use ferrule_base::{ErrorKind, Fingerprint, Protocol, stable_hash};
use ferrule_net::collnet::Group;
use ferrule_net::{Buffer, Memory, Region, Request};
use std::time::{Duration, Instant};

/// How long the ranks have to find their disagreement, before the link reports it with less to say.
const STALL: Duration = Duration::from_secs(4);

/// Slices are counted: `released <= done <= posted <= published <= released + SLOTS`.
pub(crate) struct CollNetLink {
    /// Before `memory`, so that it is closed before the buffers go.
    group: Box<dyn Group>,
    /// For each slot, room for what is sent and then for what comes back. After all those, the
    /// same for each slot's votes.
    memory: Mapping,
    region: Region,
    slot_bytes: usize,
    slots: [Slot; SLOTS as usize],
    /// `None` for a server.
    ballot: Option<Ballot>,
    /// The latest call to have been voted on.
    voted: Option<Fingerprint>,
    published: u64,
    posted: u64,
    done: u64,
    released: u64,
    /// Whether the plugin has been polled since the last flush.
    is_fresh: bool,
    /// The failure, and when it is due to be reported.
    broken: Option<(Error, Instant)>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The network carries none, so a result gets that of the slice that it answers.
    fingerprint: Fingerprint,
    bytes: usize,
    /// `None` for an empty slice, which is empty for all members and never goes.
    request: Option<Request>,
    /// The vote that goes ahead of it, until that is counted.
    vote: Option<Request>,
}

impl CollNetLink {
    pub(super) fn new(
        mut group: Box<dyn Group>,
        ballot: Option<Ballot>,
        slot_bytes: usize,
    ) -> Result<Self> {
        let memory = Mapping::private(2 * SLOTS as usize * (slot_bytes + size_of::<Votes>()))?;
        // SAFETY: the mapping outlives the group.
        let region = unsafe { group.register(Memory::host(memory.as_ptr(), memory.size())) };
        Ok(Self {
            region: region.map_err(net_error)?,
            group,
            memory,
            slot_bytes,
            slots: Default::default(),
            ballot,
            voted: None,
            published: 0,
            posted: 0,
            done: 0,
            released: 0,
            is_fresh: false,
            broken: None,
        })
    }

    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<bool> {
        assert!(bytes <= self.slot_bytes, "a slice of {bytes} bytes does not fit its slot");
        Ok(self.published - self.released < SLOTS)
    }

    pub(crate) fn slot(&mut self, _: usize, _: Protocol) -> *mut u8 {
        self.buffers(self.published)[0]
    }

    pub(crate) fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, _: Protocol) {
        self.slots[index(self.published)] = Slot { fingerprint, bytes, request: None, vote: None };
        self.published += 1;
        // An error is kept for the next call that can return one.
        let _ = self.unless_broken(Self::post);
    }

    pub(crate) fn can_lend(&mut self, _: *const u8, _: usize) -> bool {
        false
    }

    pub(crate) fn lend(&mut self, _: Fingerprint, _: *const u8, _: usize, _: bool) {
        unreachable!("a CollNet takes no loans")
    }

    pub(crate) fn has_slice(&mut self, _: usize, _: Protocol) -> Result<bool> {
        if self.released == self.done {
            self.unless_broken(Self::pump)?;
            self.is_fresh = true;
        }
        Ok(self.released < self.done)
    }

    pub(crate) fn take(&mut self) -> Result<Slice> {
        let Slot { fingerprint, bytes, .. } = self.slots[index(self.released)];
        Ok(Slice { data: self.buffers(self.released)[1], bytes, fingerprint })
    }

    pub(crate) fn release(&mut self) -> Result<()> {
        self.released += 1;
        Ok(())
    }

    pub(crate) fn flush(&mut self) -> Result<bool> {
        if !std::mem::take(&mut self.is_fresh) {
            self.unless_broken(Self::pump)?;
        }
        Ok(self.done == self.published)
    }

    fn buffers(&self, slice: u64) -> [*mut u8; 2] {
        let start = |half| (2 * index(slice) + half) * self.slot_bytes;
        [0, 1].map(|half| self.memory.as_ptr().wrapping_add(start(half)))
    }

    fn votes(&self, slice: u64) -> [*mut Votes; 2] {
        let first = self.memory.as_ptr().wrapping_add(2 * SLOTS as usize * self.slot_bytes);
        [0, 1].map(|half| first.cast::<Votes>().wrapping_add(2 * index(slice) + half))
    }

    fn unless_broken(&mut self, step: fn(&mut Self) -> Result<()>) -> Result<()> {
        if self.broken.is_none()
            && let Err(error) = step(self)
        {
            let delay =
                if error.kind() == ErrorKind::InvalidUsage { STALL } else { Duration::ZERO };
            self.broken = Some((error.context("the CollNet failed"), Instant::now() + delay));
        }
        match &self.broken {
            Some((error, due)) if *due <= Instant::now() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn pump(&mut self) -> Result<()> {
        while self.done < self.published && self.count_votes()? && self.done < self.posted {
            if let Some(request) = self.slots[index(self.done)].request
                && self.group.test(request).map_err(net_error)?.is_none()
            {
                break;
            }
            self.done += 1;
        }
        self.post()
    }

    /// Says whether the oldest unfinished slice has no vote open.
    fn count_votes(&mut self) -> Result<bool> {
        let ([_, sum], slot) = (self.votes(self.done), &mut self.slots[index(self.done)]);
        let Some((request, ballot)) = slot.vote.zip(self.ballot) else { return Ok(true) };
        if self.group.test(request).map_err(net_error)?.is_none() {
            return Ok(false);
        }
        slot.vote = None;
        // SAFETY: it lies in the mapping, and the request that wrote it is done.
        if unsafe { sum.read_unaligned() } != ballot.unanimous(slot.fingerprint) {
            let words = "its members are in different calls, or it adds wrongly";
            return Err(Error::new(ErrorKind::InvalidUsage, words));
        }
        Ok(true)
    }

    fn post(&mut self) -> Result<()> {
        while self.posted < self.published {
            let Slot { fingerprint, bytes, .. } = self.slots[index(self.posted)];
            if bytes > 0 && !(self.post_vote(fingerprint)? && self.post_data(fingerprint, bytes)?) {
                break;
            }
            self.posted += 1;
        }
        Ok(())
    }

    /// Says whether the next slice, which is of `call`, may go.
    fn post_vote(&mut self, call: Fingerprint) -> Result<bool> {
        let Some(ballot) = self.ballot.filter(|_| self.voted != Some(call)) else {
            return Ok(true);
        };
        let votes = self.votes(self.posted);
        let [send, receive] =
            votes.map(|at| Buffer::new(at.cast(), size_of::<Votes>(), self.region));
        // SAFETY: both lie in the mapping, and are left alone until the slot is released.
        let request = unsafe {
            votes[0].write_unaligned(ballot.cast(call));
            self.group.iallreduce(send, receive, ballot.reduction).map_err(net_error)?
        };
        self.slots[index(self.posted)].vote = request;
        self.voted = request.map(|_| call);
        Ok(request.is_some())
    }

    /// Says whether the plugin has taken the next slice, which is `bytes` of `call`.
    fn post_data(&mut self, call: Fingerprint, bytes: usize) -> Result<bool> {
        let reduction = call.signature().and_then(|call| call.reduction);
        let (data, op) = reduction
            .ok_or_else(|| Error::new(ErrorKind::Internal, "a slice for it has no operator"))?;
        let tag = stable_hash([call.bytes, call.call].map(u64::to_le_bytes).as_flattened()) as i32;
        let buffer = |at| Buffer { tag, ..Buffer::new(at, bytes, self.region) };
        let [send, receive] = self.buffers(self.posted).map(|at| buffer(at));
        // SAFETY: the slot is left alone until its request is done and it is released.
        let request = unsafe { self.group.iallreduce(send, receive, (data, op.combining())) };
        let slot = &mut self.slots[index(self.posted)];
        slot.request = request.map_err(net_error)?;
        Ok(slot.request.is_some())
    }
}

fn index(slice: u64) -> usize {
    (slice % SLOTS) as usize
}

impl Drop for CollNetLink {
    fn drop(&mut self) {
        // A registration that requests still use ends with the group.
        if self.done == self.published {
            let _ = self.group.deregister(self.region);
        }
    }
}
