//! The shared memory of one link: a page for the proof, a FIFO each way, and the spares.

use super::fifo::Fifo;
use super::spares::{SPARES, Spares};
use crate::process::{Descriptor, random};
use crate::{Error, Mapping, Result};
use ferrule_base::ErrorKind;
use std::sync::atomic::{AtomicU64, Ordering};

const PAGE: usize = 4096;

pub(crate) struct Segment {
    memory: Mapping,
    slot_bytes: usize,
    /// Written by the creator. The acceptor turns it into its complement.
    token: u64,
}

impl Segment {
    pub(crate) fn create(slot_bytes: usize) -> Result<(Self, Descriptor)> {
        let (memory, file) = Mapping::create(Self::size(slot_bytes))?;
        let segment = Self { memory, slot_bytes, token: u64::from_le_bytes(random()?) };
        segment.proof().store(segment.token, Ordering::Release);
        Ok((segment, file))
    }

    pub(crate) fn accept(file: Option<&Descriptor>, token: u64, slot_bytes: usize) -> Result<Self> {
        let refuse = |why| Error::new(ErrorKind::System, why);
        let file = file.ok_or_else(|| {
            refuse(
                "the descriptor of their shared memory did not arrive; they are in different \
                 network namespaces with neither /dev/shm nor a FERRULE_SOCKET_DIR in common, or \
                 `ulimit -n` is reached",
            )
        })?;
        let segment =
            Self { memory: Mapping::open(file, Self::size(slot_bytes))?, slot_bytes, token };
        match segment.proof().compare_exchange(token, !token, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => Ok(segment),
            Err(_) => Err(refuse("what one writes to their shared memory, the other does not see")),
        }
    }

    pub(crate) fn token(&self) -> u64 {
        self.token
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.proof().load(Ordering::Acquire) == !self.token
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.memory.is_inherited()
    }

    /// The FIFO that leads `upward`, from the lower rank to the higher, or the other one.
    pub(super) fn fifo(&self, upward: bool) -> Fifo {
        let offset = PAGE + usize::from(upward) * Self::fifo_size(self.slot_bytes);
        Fifo::new(self.memory.as_ptr().wrapping_add(offset), self.slot_bytes)
    }

    /// The spares, as the `lower` rank or the other one starts with them.
    pub(super) fn spares(&self, lower: bool) -> Spares {
        let offset = PAGE + 2 * Self::fifo_size(self.slot_bytes);
        Spares::new(self.memory.as_ptr().wrapping_add(offset), self.slot_bytes, lower.into())
    }

    fn fifo_size(slot_bytes: usize) -> usize {
        Fifo::size(slot_bytes).next_multiple_of(PAGE)
    }

    fn size(slot_bytes: usize) -> usize {
        PAGE + 2 * Self::fifo_size(slot_bytes) + SPARES * slot_bytes
    }

    fn proof(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned, and its first word is only ever used as this atomic.
        unsafe { AtomicU64::from_ptr(self.memory.as_ptr().cast()) }
    }
}
