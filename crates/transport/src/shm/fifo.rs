//! One direction of a shared-memory link: a FIFO with one writer and one reader.
//!
//! Slice `n` uses slot `n % SLOTS`, and is there once the slot's header is stamped `n + 1`. The
//! header is one cache line, and says where the payload is:
//!
//! | form | payload | cache misses before the reader has it |
//! |---|---|---|
//! | inline | in the header | one |
//! | lines (LL) | in the header and in lines that each carry the stamp | one, since all are fetched together |
//! | body (Simple) | in the slot's body, or in a [spare](super::spares) | two: the header, then the body |
//! | loan | in the writer's own buffer | two |
//!
//! Counters only grow, and 64 bits do not wrap. `tests/model` checks this file with loom, and that
//! each of its orderings is needed.

use super::spares::Spares;
use super::sync::{AtomicU32, AtomicU64, Plain, SLOTS, yield_now};
use crate::Slice;
use ferrule_base::{Fingerprint, Protocol};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const INLINE_BYTES: usize = 32;
const LINE_BYTES: usize = 56;
/// With the header, an even number that is not a page: slots then fall in different cache sets.
const LINES: usize = 65;
/// The most payload in a slice of the LL protocol.
pub const LOW_LATENCY_BYTES: usize = (INLINE_BYTES + LINES * LINE_BYTES) / 64 * 64;

const INLINE: u8 = 0;
const IN_LINES: u8 = 1;
const IN_BODY: u8 = 2;
const ON_LOAN: u8 = 3;
const NO_SPARE: u8 = u8::MAX;

/// A writer that has run out of slots polls `Control::released`, and each store to that must then
/// fetch its line back. So slots go back this many at a time.
const RELEASED_TOGETHER: u64 = SLOTS / 2;
const _: () = assert!(SLOTS - RELEASED_TOGETHER + 1 >= ferrule_base::step::MIN_SLOTS as u64);

/// In `Control::loan`: the reader is using lent memory.
const READING: u32 = 1;
/// In `Control::loan`: the writer has taken all lent memory back.
const WITHDRAWN: u32 = 2;

/// Apart from the slots, and from the line that the CPU fetches along with each.
#[repr(C, align(128))]
struct Control {
    /// Slices that the reader is done with. Its store releases the slot to the writer's load.
    released: AtomicU64,
    loan: AtomicU32,
}

#[repr(C, align(64))]
struct Header {
    /// Its store releases the description, and any body or loan, to the reader's load.
    stamp: AtomicU64,
    description: Plain<Description>,
    inline: Plain<[u8; INLINE_BYTES]>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Description {
    fingerprint: Fingerprint,
    bytes: u32,
    /// The low bits of the opposite FIFO's `released`, which saves its writer a cache miss.
    credit: u16,
    form: u8,
    /// The spare that holds the payload, in place of the slot's body.
    spare: u8,
}

#[repr(C, align(64))]
struct Line {
    payload: Plain<[u8; LINE_BYTES]>,
    /// Its store releases the payload. Never anything but a stamp, so a stale one cannot mislead.
    stamp: AtomicU64,
}

#[repr(C, align(128))]
struct Slot {
    header: Header,
    lines: [Line; LINES],
}

#[repr(C)]
struct Shared {
    control: Control,
    slots: [Slot; SLOTS as usize],
}

/// An LL payload with its stamps taken out.
#[repr(C, align(64))]
struct Unpacked([u8; INLINE_BYTES + LINES * LINE_BYTES]);

/// Where lent memory lies: in a shared buffer, or at an address of the same process.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Loan {
    /// The buffer's number, or 0 if `offset` is an address.
    pub buffer: u64,
    pub offset: u64,
}

/// Where a FIFO lies: [`Shared`], then the bodies.
#[derive(Clone, Copy)]
pub(super) struct Fifo {
    start: *mut u8,
    slot_bytes: usize,
}

// SAFETY: the protocol above, not the thread, says who may touch what.
unsafe impl Send for Fifo {}

impl Fifo {
    pub(super) fn size(slot_bytes: usize) -> usize {
        size_of::<Shared>() + SLOTS as usize * slot_bytes
    }

    pub(super) fn new(start: *mut u8, slot_bytes: usize) -> Self {
        Self { start, slot_bytes }
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: whoever made the writer or reader vouched for the memory.
        unsafe { &*self.start.cast() }
    }

    #[inline(always)]
    fn slot(&self, slice: u64) -> &Slot {
        &self.shared().slots[(slice % SLOTS) as usize]
    }

    #[inline]
    fn body(&self, slice: u64) -> *mut u8 {
        self.start.wrapping_add(size_of::<Shared>() + (slice % SLOTS) as usize * self.slot_bytes)
    }
}

#[inline]
fn form(bytes: usize, protocol: Protocol) -> u8 {
    match protocol {
        _ if bytes <= INLINE_BYTES => INLINE,
        Protocol::LowLatency if bytes <= LOW_LATENCY_BYTES => IN_LINES,
        _ => IN_BODY,
    }
}

#[inline]
fn lines_for(bytes: usize) -> usize {
    (bytes - INLINE_BYTES).div_ceil(LINE_BYTES)
}

pub(super) struct Writer {
    fifo: Fifo,
    sent: u64,
    /// The most that `Control::released` is known to have reached.
    released: u64,
    /// The last credit, which may be far older than `released`.
    credited: u64,
    /// `sent`, just after the last loan.
    lent: u64,
    staging: Box<Unpacked>,
}

impl Writer {
    /// # Safety
    /// `fifo` is aligned memory of [`Fifo::size`], zero at first, that outlives the writer and has
    /// no other.
    pub(super) unsafe fn new(fifo: Fifo) -> Self {
        Self {
            fifo,
            sent: 0,
            released: 0,
            credited: 0,
            lent: 0,
            staging: Box::new(Unpacked([0; _])),
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&mut self) -> bool {
        self.has_released((self.sent + 1).saturating_sub(SLOTS))
    }

    #[inline]
    pub(super) fn is_settled(&mut self) -> bool {
        self.has_released(self.lent)
    }

    #[inline(always)]
    fn has_released(&mut self, slices: u64) -> bool {
        if self.released < slices {
            self.released = self.fifo.shared().control.released.load(Acquire);
        }
        self.released >= slices
    }

    /// Takes note of the credit that came with a slice of the opposite FIFO.
    #[inline(always)]
    pub(super) fn credit(&mut self, low_bits: u16) {
        // Credits only grow, so this falls short if the low bits wrapped, and never overshoots.
        self.credited += u64::from(low_bits.wrapping_sub(self.credited as u16));
        self.released = self.released.max(self.credited);
    }

    #[inline(always)]
    pub(super) fn slot(&mut self, bytes: usize, protocol: Protocol, spares: &Spares) -> *mut u8 {
        assert!(bytes <= self.fifo.slot_bytes, "a slice of {bytes} bytes does not fit its slot");
        match form(bytes, protocol) {
            INLINE => self.fifo.slot(self.sent).header.inline.to_write().cast(),
            IN_LINES => self.staging.0.as_mut_ptr(),
            _ => spares.next().unwrap_or_else(|| self.fifo.body(self.sent)),
        }
    }

    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        fingerprint: Fingerprint,
        bytes: usize,
        protocol: Protocol,
        credit: u64,
        spares: &mut Spares,
    ) {
        let form = form(bytes, protocol);
        let spare = if form == IN_BODY { spares.give() } else { None }.unwrap_or(NO_SPARE);
        let description =
            Description { fingerprint, bytes: bytes as u32, credit: credit as u16, form, spare };
        if form != IN_LINES {
            return self.stamp(description);
        }
        let (fifo, first) =
            (self.fifo, self.staging.0.first_chunk().expect("it holds a header's share"));
        let slot = fifo.slot(self.sent);
        // SAFETY: each line of the slot is ours until it is stamped.
        unsafe { *slot.header.inline.to_write() = *first };
        self.stamp(description);
        let payloads = self.staging.0[INLINE_BYTES..].as_chunks().0;
        for (line, payload) in slot.lines.iter().zip(payloads).take(lines_for(bytes)) {
            // SAFETY: as above.
            unsafe { *line.payload.to_write() = *payload };
            line.stamp.store(self.sent, Release);
        }
    }

    pub(super) fn lend(&mut self, fingerprint: Fingerprint, bytes: usize, loan: Loan, credit: u64) {
        // SAFETY: the slot is ours until it is stamped, and a loan fits its inline payload.
        unsafe { self.fifo.slot(self.sent).header.inline.to_write().cast::<Loan>().write(loan) };
        self.stamp(Description {
            fingerprint,
            bytes: bytes as u32,
            credit: credit as u16,
            form: ON_LOAN,
            spare: NO_SPARE,
        });
        self.lent = self.sent;
    }

    #[inline(always)]
    fn stamp(&mut self, description: Description) {
        let header = &self.fifo.slot(self.sent).header;
        // SAFETY: the slot is ours until it is stamped.
        unsafe { *header.description.to_write() = description };
        header.stamp.store(self.sent + 1, Release);
        self.sent += 1;
    }

    /// Takes back all that is lent. With `wait`, lets the reader finish the slice that it is at.
    pub(super) fn withdraw(&mut self, wait: bool) {
        if !self.is_settled() {
            let loan = &self.fifo.shared().control.loan;
            loan.fetch_or(WITHDRAWN, AcqRel);
            while wait && loan.load(Acquire) & READING != 0 {
                yield_now();
            }
        }
    }
}

pub(super) enum Arrival {
    Copy,
    Loan(Loan, usize),
}

pub(super) struct Reader {
    fifo: Fifo,
    released: u64,
    /// Whether we have set `READING`.
    borrowing: bool,
    staging: Box<Unpacked>,
}

impl Reader {
    /// # Safety
    /// As [`Writer::new`].
    pub(super) unsafe fn new(fifo: Fifo) -> Self {
        Self { fifo, released: 0, borrowing: false, staging: Box::new(Unpacked([0; _])) }
    }

    #[inline]
    pub(super) fn released(&self) -> u64 {
        self.released
    }

    #[inline(always)]
    pub(super) fn peek(&self, expected_bytes: usize, protocol: Protocol) -> Option<Arrival> {
        let Slot { header, lines } = self.fifo.slot(self.released);
        let is_stamped = |stamp: &AtomicU64| stamp.load(Acquire) == self.released + 1;
        // No early exit, so that the lines' cache misses overlap.
        let are_stamped = |bytes| {
            lines
                .iter()
                .take(lines_for(bytes))
                .fold(true, |all, line| all & is_stamped(&line.stamp))
        };
        if form(expected_bytes, protocol) == IN_LINES {
            // Only to fetch them with the header, which alone knows what was really sent.
            std::hint::black_box(are_stamped(expected_bytes));
        }
        if !is_stamped(&header.stamp) {
            return None;
        }
        // SAFETY: the slot is ours from its stamp until we release it.
        let Description { form, bytes, .. } = unsafe { *header.description.to_read() };
        Some(match form {
            ON_LOAN => {
                // SAFETY: as above.
                Arrival::Loan(
                    unsafe { header.inline.to_read().cast::<Loan>().read() },
                    bytes as usize,
                )
            }
            IN_LINES if !are_stamped(bytes as usize) => return None,
            _ => Arrival::Copy,
        })
    }

    /// The slice that was peeked at, its loan if it is one, and its credit. `None` if the loan has
    /// been withdrawn.
    #[inline(always)]
    pub(super) fn take(&mut self, spares: &mut Spares) -> Option<(Slice, Option<Loan>, u16)> {
        let slot = self.fifo.slot(self.released);
        let inline = slot.header.inline.to_read();
        // SAFETY: the slot is ours from its stamp until we release it.
        let Description { fingerprint, bytes, credit, form, spare } =
            unsafe { *slot.header.description.to_read() };
        let (bytes, mut loan) = (bytes as usize, None);
        let data: *const u8 = match form {
            INLINE => inline.cast(),
            IN_BODY if spare == NO_SPARE => self.fifo.body(self.released),
            IN_BODY => spares.gain(spare),
            IN_LINES => {
                let (first, rest) =
                    self.staging.0.split_first_chunk_mut().expect("it holds a header's share");
                // SAFETY: as above.
                *first = unsafe { *inline };
                for (line, payload) in
                    slot.lines.iter().zip(rest.as_chunks_mut().0).take(lines_for(bytes))
                {
                    // SAFETY: as above.
                    *payload = unsafe { *line.payload.to_read() };
                }
                self.staging.0.as_ptr()
            }
            _ => {
                self.borrowing = true;
                // The stamp has acquired the buffer; this only settles who came first.
                if self.fifo.shared().control.loan.fetch_or(READING, Relaxed) & WITHDRAWN != 0 {
                    return None;
                }
                // SAFETY: as above.
                loan = Some(unsafe { inline.cast::<Loan>().read() });
                ptr::null()
            }
        };
        Some((Slice { data, bytes, fingerprint }, loan, credit))
    }

    /// Frees the slot, and says whether its payload stayed valid throughout.
    #[inline(always)]
    pub(super) fn release(&mut self) -> bool {
        let was_lent = self.borrowing;
        let valid = self.abandon();
        self.released += 1;
        // The writer waits for a loan, but of slots it has others to go on with.
        if was_lent || self.released.is_multiple_of(RELEASED_TOGETHER) {
            self.fifo.shared().control.released.store(self.released, Release);
        }
        valid
    }

    /// Stops using lent memory, and says whether it stayed valid throughout.
    #[inline]
    pub(super) fn abandon(&mut self) -> bool {
        !std::mem::take(&mut self.borrowing)
            || self.fifo.shared().control.loan.fetch_and(!READING, AcqRel) & WITHDRAWN == 0
    }
}
