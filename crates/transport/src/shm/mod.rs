//! Links through shared memory.

mod buffer;
mod fifo;
mod loans;
mod segment;
mod spares;
mod sync;
#[cfg(test)]
mod tests;

pub use buffer::SharedBuffer;
pub use fifo::LOW_LATENCY_BYTES;
pub(crate) use segment::Segment;

use crate::{Error, Fabric, Result, Slice};
use ferrule_base::{Channel, ErrorKind, Fingerprint, Protocol, Rank};
use fifo::{Arrival, Reader, Writer};
use loans::Loans;
use spares::Spares;

/// No link lends less: a copy is cheaper than waiting for the peer to hand the memory back.
pub const LEAST_LOAN: usize = 8 << 10;

pub(crate) struct ShmLink {
    writer: Writer,
    reader: Reader,
    spares: Spares,
    /// Whether a slice has been published since the last was taken.
    has_answered: bool,
    loans: Box<Loans>,
    /// Behind all the rest.
    segment: Segment,
}

impl ShmLink {
    pub(crate) fn new(
        segment: Segment,
        lower: bool,
        fabric: &Fabric,
        peer: Rank,
        channel: Channel,
    ) -> Self {
        // SAFETY: the two ranks take opposite ends, and the segment lives as long as they do.
        let (writer, reader) =
            unsafe { (Writer::new(segment.fifo(lower)), Reader::new(segment.fifo(!lower))) };
        Self {
            writer,
            reader,
            spares: segment.spares(lower),
            has_answered: false,
            loans: Box::new(Loans::new(fabric, peer, channel)),
            segment,
        }
    }

    #[inline(always)]
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<bool> {
        Ok(self.writer.has_room(bytes))
    }

    #[inline(always)]
    pub(crate) fn slot(&mut self, bytes: usize, protocol: Protocol) -> *mut u8 {
        self.writer.slot(bytes, protocol, &self.spares)
    }

    #[inline(always)]
    pub(crate) fn publish(&mut self, fingerprint: Fingerprint, bytes: usize, protocol: Protocol) {
        self.writer.publish(fingerprint, bytes, protocol, self.reader.released(), &mut self.spares);
        self.has_answered = true;
    }

    #[inline]
    pub(crate) fn can_lend(&mut self, data: *const u8, bytes: usize) -> bool {
        bytes >= LEAST_LOAN && self.loans.locate(data, bytes).is_some()
    }

    #[inline]
    pub(crate) fn has_spare(&self) -> bool {
        self.spares.has_any()
    }

    pub(crate) fn lend(
        &mut self,
        fingerprint: Fingerprint,
        data: *const u8,
        bytes: usize,
        _: bool,
    ) {
        let loan = self.loans.locate(data, bytes).expect("can_lend has agreed");
        self.writer.lend(fingerprint, bytes, loan, self.reader.released());
    }

    #[inline(always)]
    pub(crate) fn has_slice(&mut self, bytes: usize, protocol: Protocol) -> Result<bool> {
        match self.reader.peek(bytes, protocol) {
            None => Ok(false),
            Some(Arrival::Copy) => Ok(true),
            Some(Arrival::Loan(loan, bytes)) => Ok(self.loans.resolve(loan, bytes)?.is_some()),
        }
    }

    #[inline(always)]
    pub(crate) fn take(&mut self) -> Result<Slice> {
        let (mut slice, loan, credit) = self.reader.take(&mut self.spares).ok_or_else(withdrawn)?;
        self.writer.credit(credit);
        // Only where slices flow one way can the writer be ahead.
        if !std::mem::take(&mut self.has_answered) {
            self.reader.look_ahead();
        }
        if let Some(loan) = loan {
            slice.data = self.loans.resolve(loan, slice.bytes)?.expect("has_slice has found it");
        }
        Ok(slice)
    }

    #[inline(always)]
    pub(crate) fn release(&mut self) -> Result<()> {
        if self.reader.release() { Ok(()) } else { Err(withdrawn()) }
    }

    pub(crate) fn abandon(&mut self) {
        if !self.segment.is_inherited() {
            self.reader.abandon();
        }
    }

    #[inline]
    pub(crate) fn is_settled(&mut self) -> bool {
        self.writer.is_settled()
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.abandon();
        if !self.segment.is_inherited() {
            // Another process reads through a mapping of its own, so cannot be harmed or do harm.
            self.writer.withdraw(self.loans.is_within_process());
        }
    }
}

#[cold]
fn withdrawn() -> Error {
    Error::new(ErrorKind::Remote, "the peer gave up the call while its buffer was being read")
}
