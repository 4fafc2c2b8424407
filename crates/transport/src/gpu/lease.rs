//! Knowing when other processes have let go of device memory.
//!
//! The owner gives each of them the writing end of a pipe along with the memory, and they keep it
//! for as long as they have the memory mapped. So the pipe ends once all have unmapped it or died,
//! whatever has become of the communicator meanwhile.

use crate::process::Descriptor;
use crate::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::time::Instant;

/// The owner's side.
pub(super) struct Lease {
    reader: Descriptor,
    /// Kept while there may be more holders to come.
    writer: Option<Descriptor>,
}

impl Lease {
    pub(super) fn new() -> Result<Self> {
        let mut writer = None;
        let reader = Descriptor::open(|| {
            std::io::pipe().map(|(reader, other)| {
                writer = Some(other);
                reader
            })
        });
        let reader = reader.map_err(|cause| Error::system("make a pipe", cause))?;
        Ok(Self { reader, writer: writer.map(Descriptor::adopt) })
    }

    /// What one more holder keeps.
    pub(super) fn grant(&self) -> Result<Descriptor> {
        self.writer.as_ref().expect("the lease is open").duplicate()
    }

    /// Takes no more holders, and says whether all have let go, waiting for that until `deadline`.
    pub(super) fn has_ended(&mut self, deadline: Instant) -> bool {
        self.writer = None;
        loop {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            let mut watched = [PollFd::new(&self.reader, PollFlags::empty())];
            if poll(&mut watched, left.ok().as_ref()) != Err(rustix::io::Errno::INTR) {
                return watched[0].revents().contains(PollFlags::HUP);
            }
        }
    }
}
