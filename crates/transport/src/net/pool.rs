//! Registered buffers for one connection's messages, made as they are needed.

use super::frame::frame_bytes;
use super::net_error;
use crate::{Mapping, Result};
use ferrule_net::{Buffer, Connection, Memory, Region};

pub(super) struct Pool {
    message_bytes: usize,
    all: Vec<(Mapping, Region)>,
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

    /// The pool must be dropped after `connection`, and after [`Self::deregister`].
    pub(super) fn take(&mut self, connection: &mut dyn Connection) -> Result<usize> {
        if let Some(index) = self.free.pop() {
            return Ok(index);
        }
        let memory = Mapping::private(self.message_bytes)?;
        // SAFETY: the mapping lives until the pool is dropped.
        let region = unsafe { connection.register(Memory::host(memory.as_ptr(), memory.size())) };
        self.all.push((memory, region.map_err(net_error)?));
        Ok(self.all.len() - 1)
    }

    pub(super) fn put(&mut self, index: usize) {
        self.free.push(index);
    }

    /// The first `len` bytes of a buffer.
    pub(super) fn buffer(&self, index: usize, len: usize) -> Buffer {
        let (memory, region) = &self.all[index];
        Buffer::new(memory.as_ptr(), len, *region)
    }

    pub(super) fn address(&self, index: usize, offset: usize) -> *mut u8 {
        self.all[index].0.as_ptr().wrapping_add(offset)
    }

    /// Ends the registrations that no request is using. The others end with their connection.
    pub(super) fn deregister(&mut self, connection: &mut dyn Connection) {
        for index in self.free.drain(..) {
            // The connection is about to be closed, whatever it says.
            let _ = connection.deregister(self.all[index].1);
        }
    }
}
