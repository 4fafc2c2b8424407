//! One direction of a shared-memory link: a FIFO with one writer and one reader.
//!
//! Slice `n` uses slot `n % SLOTS`, and is there once the slot's header is stamped `n + 1`. The
//! header is one cache line, and says where the payload is:
//!
//! | form | payload | cache misses before the reader has it |
//! |---|---|---|
//! | inline | in the header | one |
//! | lines (LL) | in the header and in lines that each carry the stamp | one, since all are fetched together |
//! | spare (Simple) | in a [spare](super::spares), if the writer has one | two: the header, then the payload |
//! | short (Simple) | in the slot | two |
//! | body (Simple) | in the next of the `BODIES` | two |
//! | loan | in the writer's own buffer | two |
//!
//! Slots outnumber bodies, since it takes many short slices to cover the time that a slot needs to
//! come back, and few long ones.
//!
//! Counters only grow, and 64 bits do not wrap. `tests/model` checks this file with loom, and that
//! each of its orderings is needed.

use super::spares::Spares;
use super::sync::{AtomicU32, AtomicU64, BODIES, Plain, SLOTS, yield_now};
use crate::Slice;
use ferrule_base::step::MIN_SLOTS;
use ferrule_base::{Fingerprint, Protocol};
use ferrule_kernels::host::{Intent, prefetch};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const INLINE_BYTES: usize = 32;
const LINE_BYTES: usize = 56;
const LINES: usize = 65;
/// The most payload in a slice of the LL protocol.
pub const LOW_LATENCY_BYTES: usize = (INLINE_BYTES + LINES * LINE_BYTES) / 64 * 64;
const SHORT_BYTES: usize = 2048;

const INLINE: u8 = 0;
const IN_LINES: u8 = 1;
const IN_SPARE: u8 = 2;
const SHORT: u8 = 3;
const IN_BODY: u8 = 4;
const ON_LOAN: u8 = 5;

/// A writer that has run out of slots polls `Control::released`, and each store to that must then
/// fetch its line back. So slots go back half of them at a time, and so do bodies.
const SLOTS_RELEASED: u64 = SLOTS / 2;
const BODIES_RELEASED: u64 = BODIES / 2;
const _: () = assert!(SLOTS >= BODIES && BODIES - BODIES_RELEASED + 1 >= MIN_SLOTS as u64);

/// Each end prefetches the slot this far past the one that it is at.
const AHEAD: u64 = 2;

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
    /// Which spare, or which body, holds the payload.
    number: u8,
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
    short: UnsafeCell<[u8; SHORT_BYTES]>,
}

impl Slot {
    /// No early exit, so that the lines' cache misses overlap.
    #[inline(never)]
    fn are_lines_stamped(&self, bytes: usize, stamp: u64) -> bool {
        let lines = self.lines.iter().take(lines_for(bytes));
        lines.fold(true, |all, line| all & (line.stamp.load(Acquire) == stamp))
    }

    /// Gathers an LL payload.
    ///
    /// # Safety
    /// Its lines are stamped, and the slot has not been released.
    #[inline(never)]
    unsafe fn unpack(&self, bytes: usize, to: &mut Unpacked) -> *const u8 {
        let (first, rest) = to.0.split_first_chunk_mut().expect("it holds a header's share");
        // SAFETY: the caller's promise.
        *first = unsafe { *self.header.inline.to_read() };
        for (line, payload) in self.lines.iter().zip(rest.as_chunks_mut().0).take(lines_for(bytes))
        {
            // SAFETY: as above.
            *payload = unsafe { *line.payload.to_read() };
        }
        to.0.as_ptr()
    }
}

// Slots then start in different cache sets.
const _: () = assert!(size_of::<Slot>() % 256 == 128);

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
        size_of::<Shared>() + BODIES as usize * slot_bytes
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
    fn body(&self, number: u64) -> *mut u8 {
        self.start.wrapping_add(size_of::<Shared>() + (number % BODIES) as usize * self.slot_bytes)
    }
}

#[inline]
fn form(bytes: usize, protocol: Protocol, has_spare: bool) -> u8 {
    match protocol {
        _ if bytes <= INLINE_BYTES => INLINE,
        Protocol::LowLatency if bytes <= LOW_LATENCY_BYTES => IN_LINES,
        _ if has_spare => IN_SPARE,
        _ if bytes <= SHORT_BYTES => SHORT,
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
    /// `sent`, just after each body's last slice.
    filled: [u64; BODIES as usize],
    next_body: u8,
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
            filled: [0; _],
            next_body: 0,
            staging: Box::new(Unpacked([0; _])),
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&mut self, bytes: usize) -> bool {
        self.has_released((self.sent + 1).saturating_sub(SLOTS))
            && (bytes <= SHORT_BYTES || self.has_released(self.filled[usize::from(self.next_body)]))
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
        match form(bytes, protocol, spares.has_any()) {
            INLINE => self.fifo.slot(self.sent).header.inline.to_write().cast(),
            IN_LINES => self.staging.0.as_mut_ptr(),
            IN_SPARE => spares.next(),
            SHORT => self.fifo.slot(self.sent).short.get().cast(),
            _ => self.fifo.body(self.next_body.into()),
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
        let form = form(bytes, protocol, spares.has_any());
        let number = match form {
            IN_SPARE => spares.give(),
            IN_BODY => self.give_body(),
            _ => 0,
        };
        let description =
            Description { fingerprint, bytes: bytes as u32, credit: credit as u16, form, number };
        if form == IN_LINES {
            let first = self.staging.0.first_chunk().expect("it holds a header's share");
            // SAFETY: the slot is ours until it is stamped.
            unsafe { *self.fifo.slot(self.sent).header.inline.to_write() = *first };
        }
        self.stamp(description);
        if form == IN_LINES {
            self.stamp_lines(bytes);
        }
        self.claim_ahead(form, bytes);
    }

    /// Takes a later slot's lines from the reader's cache, so that a like slice will not wait for them.
    #[inline(always)]
    fn claim_ahead(&self, form: u8, bytes: usize) {
        let slice = self.sent - 1 + AHEAD;
        if slice < self.released + SLOTS {
            let slot = self.fifo.slot(slice);
            prefetch(&raw const slot.header, 1, Intent::Write);
            match form {
                IN_LINES => prefetch(
                    slot.lines.as_ptr(),
                    lines_for(bytes) * size_of::<Line>(),
                    Intent::Write,
                ),
                SHORT => prefetch(slot.short.get(), bytes, Intent::Write),
                _ => {}
            }
        }
    }

    #[inline]
    fn give_body(&mut self) -> u8 {
        let number = self.next_body;
        self.filled[usize::from(number)] = self.sent + 1;
        self.next_body = (number + 1) % BODIES as u8;
        number
    }

    /// Sends the rest of the LL payload whose header has just been stamped.
    #[inline(never)]
    fn stamp_lines(&self, bytes: usize) {
        let slot = self.fifo.slot(self.sent - 1);
        let payloads = self.staging.0[INLINE_BYTES..].as_chunks().0;
        for (line, payload) in slot.lines.iter().zip(payloads).take(lines_for(bytes)) {
            // SAFETY: each line is ours until it is stamped.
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
            number: 0,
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
    /// Whether the slice that was taken ends a run of bodies.
    frees_bodies: bool,
    staging: Box<Unpacked>,
}

impl Reader {
    /// # Safety
    /// As [`Writer::new`].
    pub(super) unsafe fn new(fifo: Fifo) -> Self {
        Self {
            fifo,
            released: 0,
            borrowing: false,
            frees_bodies: false,
            staging: Box::new(Unpacked([0; _])),
        }
    }

    #[inline]
    pub(super) fn released(&self) -> u64 {
        self.released
    }

    /// Fetches a later header. That gains if the writer is ahead, and else only hinders it.
    #[inline(always)]
    pub(super) fn look_ahead(&self) {
        prefetch(&raw const self.fifo.slot(self.released + AHEAD).header, 1, Intent::Read);
    }

    #[inline(always)]
    pub(super) fn peek(&self, expected_bytes: usize, protocol: Protocol) -> Option<Arrival> {
        let (slot @ Slot { header, .. }, stamp) =
            (self.fifo.slot(self.released), self.released + 1);
        if form(expected_bytes, protocol, false) == IN_LINES {
            // Only to fetch them with the header, which alone knows what was really sent.
            std::hint::black_box(slot.are_lines_stamped(expected_bytes, stamp));
        }
        if header.stamp.load(Acquire) != stamp {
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
            IN_LINES if !slot.are_lines_stamped(bytes as usize, stamp) => return None,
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
        let Description { fingerprint, bytes, credit, form, number } =
            unsafe { *slot.header.description.to_read() };
        let (bytes, mut loan) = (bytes as usize, None);
        let data: *const u8 = match form {
            INLINE => inline.cast(),
            IN_SPARE => spares.gain(number, bytes),
            SHORT => slot.short.get().cast(),
            IN_BODY => {
                self.frees_bodies = (u64::from(number) + 1).is_multiple_of(BODIES_RELEASED);
                self.fifo.body(number.into())
            }
            // SAFETY: as above, and `peek` has seen the lines' stamps.
            IN_LINES => unsafe { slot.unpack(bytes, &mut self.staging) },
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
        // The writer waits for a loan, but of slots and bodies it has others to go on with.
        let is_awaited = self.borrowing | std::mem::take(&mut self.frees_bodies);
        let valid = self.abandon();
        self.released += 1;
        if is_awaited || self.released.is_multiple_of(SLOTS_RELEASED) {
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
