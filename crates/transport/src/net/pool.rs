//! Buffers for one direction's messages, made as they are needed. They outlive a connection that
//! fails, and are registered again with the next.

use super::frame::frame_bytes;
use crate::{Mapping, Result};
use ferrule_net::{Buffer, Connection, Memory, Region};
use std::ops::Range;

pub(super) struct Pool {
    message_bytes: usize,
    /// Each with its registration on the present connection, once it has been used there.
    all: Vec<(Mapping, Option<Region>)>,
    /// A stack, so that the one most likely to be in the cache is used next.
    free: Vec<usize>,
}

impl Pool {
    pub(super) fn new(slot_bytes: usize) -> Self {
        Self { message_bytes: frame_bytes(slot_bytes), all: Vec::new(), free: Vec::new() }
    }

    /// The size of each buffer.
    pub(super) fn message_bytes(&self) -> usize {
        self.message_bytes
    }

    pub(super) fn take(&mut self) -> Result<usize> {
        if let Some(index) = self.free.pop() {
            return Ok(index);
        }
        self.all.push((Mapping::private(self.message_bytes)?, None));
        Ok(self.all.len() - 1)
    }

    pub(super) fn put(&mut self, index: usize) {
        self.free.push(index);
    }

    /// A `part` of a buffer, registered with `connection`. That must be ended by
    /// [`Self::close`] before the pool is dropped.
    pub(super) fn buffer(
        &mut self,
        index: usize,
        part: Range<usize>,
        connection: &mut dyn Connection,
    ) -> ferrule_net::Result<Buffer> {
        let (memory, region) = &mut self.all[index];
        let whole = Memory::host(memory.as_ptr(), memory.size());
        let region = match *region {
            Some(region) => region,
            // SAFETY: the mapping lives until the pool is dropped.
            None => *region.insert(unsafe { connection.register(whole) }?),
        };
        Ok(Buffer::new(memory.as_ptr().wrapping_add(part.start), part.len(), region))
    }

    pub(super) fn address(&self, index: usize, offset: usize) -> *mut u8 {
        self.all[index].0.as_ptr().wrapping_add(offset)
    }

    /// Closes `connection`. The registrations that requests are using end with it.
    pub(super) fn close(
        &mut self,
        mut connection: Box<dyn Connection>,
        is_in_flight: impl Fn(usize) -> bool,
    ) {
        for (index, (_, region)) in self.all.iter_mut().enumerate() {
            if let Some(region) = region.take().filter(|_| !is_in_flight(index)) {
                // The connection is about to be closed, whatever it says.
                let _ = connection.deregister(region);
            }
        }
    }
}
