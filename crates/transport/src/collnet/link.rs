//! A CollNet group as a link. Each slice is one request, and its result is the slice that arrives.

use crate::net::net_error;
use crate::{Error, Mapping, Result, SLOTS, Slice};
use ferrule_base::{ErrorKind, Fingerprint, Protocol, stable_hash};
use ferrule_net::collnet::Group;
use ferrule_net::{Buffer, Memory, Region, Request};

/// Slices are counted: `released <= done <= posted <= published <= released + SLOTS`.
pub(crate) struct CollNetLink {
    /// Before `memory`, so that it is closed before the buffers go.
    group: Box<dyn Group>,
    /// For each slot, room for what is sent and then for what comes back.
    memory: Mapping,
    region: Region,
    slot_bytes: usize,
    slots: [Slot; SLOTS as usize],
    published: u64,
    posted: u64,
    done: u64,
    released: u64,
    /// Whether the plugin has been polled since the last flush.
    is_fresh: bool,
    broken: Option<Error>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The network carries none, so a result gets that of the slice that it answers.
    fingerprint: Fingerprint,
    bytes: usize,
    /// `None` for an empty slice, which is empty for all members and never goes.
    request: Option<Request>,
}

impl CollNetLink {
    pub(super) fn new(mut group: Box<dyn Group>, slot_bytes: usize) -> Result<Self> {
        let memory = Mapping::private(2 * SLOTS as usize * slot_bytes)?;
        // SAFETY: the mapping outlives the group.
        let region = unsafe { group.register(Memory::host(memory.as_ptr(), memory.size())) };
        Ok(Self {
            region: region.map_err(net_error)?,
            group,
            memory,
            slot_bytes,
            slots: Default::default(),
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
        self.slots[index(self.published)] = Slot { fingerprint, bytes, request: None };
        self.published += 1;
        // An error is kept for the next call that can return one.
        let _ = self.unless_broken(Self::post);
    }

    pub(crate) fn can_lend(&mut self, _: *const u8, _: usize) -> bool {
        false
    }

    pub(crate) fn lend(&mut self, _: Fingerprint, _: *const u8, _: usize) {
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

    fn unless_broken(&mut self, step: fn(&mut Self) -> Result<()>) -> Result<()> {
        if self.broken.is_none() {
            self.broken = step(self).err().map(|error| error.context("the CollNet failed"));
        }
        self.broken.clone().map_or(Ok(()), Err)
    }

    fn pump(&mut self) -> Result<()> {
        while self.done < self.posted {
            if let Some(request) = self.slots[index(self.done)].request
                && self.group.test(request).map_err(net_error)?.is_none()
            {
                break;
            }
            self.done += 1;
        }
        self.post()
    }

    fn post(&mut self) -> Result<()> {
        while self.posted < self.published {
            let Slot { fingerprint, bytes, .. } = self.slots[index(self.posted)];
            if bytes > 0 {
                let (data, op) =
                    fingerprint.signature().and_then(|call| call.reduction).ok_or_else(|| {
                        Error::new(ErrorKind::Internal, "a slice for it has no operator")
                    })?;
                let words = [fingerprint.bytes, fingerprint.call].map(u64::to_le_bytes);
                let tag = stable_hash(words.as_flattened()) as i32;
                let buffer = |at| Buffer { tag, ..Buffer::new(at, bytes, self.region) };
                let [send, receive] = self.buffers(self.posted).map(|at| buffer(at));
                // SAFETY: the slot is left alone until its request is done and it is released.
                let request =
                    unsafe { self.group.iallreduce(send, receive, (data, op.combining())) };
                let Some(request) = request.map_err(net_error)? else { break };
                self.slots[index(self.posted)].request = Some(request);
            }
            self.posted += 1;
        }
        Ok(())
    }
}

fn index(slice: u64) -> usize {
    (slice % SLOTS) as usize
}

impl Drop for CollNetLink {
    fn drop(&mut self) {
        // A registration that requests still use ends with the group.
        if self.done == self.posted {
            let _ = self.group.deregister(self.region);
        }
    }
}
