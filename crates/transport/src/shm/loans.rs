//! Turning a pointer into something that the peer can read in place, and back.
//!
//! Within a process any memory will do. Between processes it must be a shared buffer: the first
//! loan from one is preceded by a letter with its descriptor, which the reader then waits for.

use super::buffer::{self, Extent};
use super::fifo::Loan;
use crate::{Error, Fabric, Mailbox, Mapping, Result, Tag};
use ferrule_base::{Channel, ErrorKind, Rank};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Introduction {
    number: u64,
    len: u64,
    /// The buffers introduced earlier that still exist.
    living: Vec<u64>,
}

pub(super) struct Loans {
    mailbox: Mailbox,
    peer: Rank,
    tag: Tag,
    allowed: bool,
    within_process: bool,
    /// This process's buffers, as of `edition`.
    extents: Vec<Extent>,
    edition: u64,
    /// Those that the peer knows.
    introduced: Vec<u64>,
    /// The peer's buffers.
    mapped: Vec<(u64, Mapping)>,
}

impl Loans {
    pub(super) fn new(fabric: &Fabric, peer: Rank, channel: Channel) -> Self {
        Self {
            mailbox: fabric.mailbox.clone(),
            peer,
            tag: Tag::Region(channel.0),
            allowed: fabric.direct_reads,
            within_process: fabric.mailbox.shares_process(peer),
            extents: Vec::new(),
            edition: 0,
            introduced: Vec::new(),
            mapped: Vec::new(),
        }
    }

    pub(super) fn is_within_process(&self) -> bool {
        self.within_process
    }

    /// How the peer can find this memory of ours, if it can.
    pub(super) fn locate(&mut self, data: *const u8, bytes: usize) -> Option<Loan> {
        let address = data.expose_provenance();
        if !self.allowed || self.within_process {
            return self.allowed.then_some(Loan { buffer: 0, offset: address as u64 });
        }
        let edition = buffer::edition();
        if std::mem::replace(&mut self.edition, edition) != edition {
            self.extents = buffer::extents();
        }
        let extent =
            *self.extents[..self.extents.partition_point(|e| e.start <= address)].last()?;
        let offset = address - extent.start;
        if offset + bytes > extent.len {
            return None;
        }
        if !self.introduced.contains(&extent.number) {
            self.introduce(extent)?;
        }
        Some(Loan { buffer: extent.number, offset: offset as u64 })
    }

    #[cold]
    fn introduce(&mut self, extent: Extent) -> Option<()> {
        let file = buffer::file(extent)?;
        self.introduced.retain(|&number| self.extents.iter().any(|extent| extent.number == number));
        let letter = Introduction {
            number: extent.number,
            len: extent.len as u64,
            living: self.introduced.clone(),
        };
        self.mailbox.send_value(self.peer, self.tag, &letter, vec![file]);
        self.introduced.push(extent.number);
        Some(())
    }

    /// Where the peer's memory lies for us; `None` while its introduction is on the way.
    pub(super) fn resolve(&mut self, loan: Loan, bytes: usize) -> Result<Option<*const u8>> {
        let offset = loan.offset as usize;
        if self.within_process {
            return Ok(Some(std::ptr::with_exposed_provenance(offset)));
        }
        loop {
            match self.mapped.iter().find(|(number, _)| *number == loan.buffer) {
                Some((_, memory)) if offset.saturating_add(bytes) <= memory.size() => {
                    return Ok(Some(memory.as_ptr().wrapping_add(offset)));
                }
                Some(_) => {
                    return Err(Error::new(ErrorKind::Internal, "a loan overruns its buffer"));
                }
                None => {}
            }
            if !self.meet()? {
                return Ok(None);
            }
        }
    }

    /// Maps the next buffer that the peer has introduced, and says whether there was one.
    #[cold]
    fn meet(&mut self) -> Result<bool> {
        let Some(letter) = self.mailbox.try_receive(self.peer, self.tag)? else { return Ok(false) };
        let Introduction { number, len, living } = letter.value()?;
        let no_descriptor = || Error::system("receive a peer's buffer", rustix::io::Errno::MFILE);
        let file = letter.descriptors.first().ok_or_else(no_descriptor)?;
        self.mapped.retain(|(number, _)| living.contains(number));
        self.mapped.push((number, Mapping::open(file, len as usize)?));
        Ok(true)
    }
}
