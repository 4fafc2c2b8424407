//! The FIFO's own source under loom, which tries the interleavings and the stale reads that the
//! C++ memory model allows, and fails on any plain access that races with another.

#[path = "../../fifo.rs"]
#[expect(clippy::duplicate_mod, reason = "this copy is built on loom")]
#[allow(unreachable_pub)]
mod fifo;
mod sync;

use crate::Mapping;
use crate::shm::spares::{self, SPARES, Spares};
use ferrule_base::{Fingerprint, Protocol};
use fifo::{Arrival, Fifo, Loan, Reader, Writer};
use std::cell::Cell;
use std::panic::catch_unwind;
use std::rc::Rc;
use sync::{SITES, WEAKENED, note_read, note_write};

/// The most times in an execution that a thread is interrupted, besides when it waits.
const PREEMPTIONS: usize = 3;
const SLOT_BYTES: usize = 2112;
/// A payload of each form that is copied.
const INLINE: (usize, Protocol) = (8, Protocol::Simple);
const LINES: (usize, Protocol) = (40, Protocol::LowLatency);
const SHORT: (usize, Protocol) = (64, Protocol::Simple);
const BODY: (usize, Protocol) = (SLOT_BYTES, Protocol::Simple);
/// Stands for the user's buffer.
static LENT: u8 = 0;

struct End {
    writer: Writer,
    reader: Reader,
    spares: Spares,
}

fn until(mut is_ready: impl FnMut() -> bool) {
    while !is_ready() {
        loom::thread::yield_now();
    }
}

impl End {
    /// Sends slice `number`, every byte of which is that.
    fn send(&mut self, number: u8, (bytes, protocol): (usize, Protocol)) {
        until(|| self.writer.has_room(bytes));
        let slot = self.writer.slot(bytes, protocol, &self.spares);
        note_write(slot);
        // SAFETY: the slot is ours, and that long.
        unsafe { slot.write_bytes(number, bytes) };
        let (fingerprint, credit) =
            (Fingerprint { bytes: 0, call: number.into() }, self.reader.released());
        self.writer.publish(fingerprint, bytes, protocol, credit, &mut self.spares);
    }

    fn receive(&mut self, number: u8, (bytes, protocol): (usize, Protocol)) {
        // The reader does not know the form, so that it fetches no line ahead: those loads are
        // only a hint, and would multiply the executions.
        until(|| matches!(self.reader.peek(0, protocol), Some(Arrival::Copy)));
        let (slice, _, credit) = self.reader.take(&mut self.spares).unwrap();
        self.writer.credit(credit);
        self.reader.look_ahead();
        note_read(slice.data);
        assert_eq!((slice.fingerprint.call, slice.bytes), (number.into(), bytes));
        // SAFETY: the slice is ours until it is released.
        let payload = unsafe { std::slice::from_raw_parts(slice.data, bytes) };
        assert_eq!(payload, vec![number; bytes]);
        assert!(self.reader.release());
    }

    fn lend(&mut self) {
        note_write(&LENT);
        self.writer.lend(Fingerprint::default(), 1, Loan { buffer: 0, offset: 7 }, 0);
    }

    /// Says whether the loan still stands.
    fn borrow(&mut self) -> bool {
        until(|| {
            matches!(
                self.reader.peek(0, Protocol::Simple),
                Some(Arrival::Loan(Loan { offset: 7, .. }, 1))
            )
        });
        self.reader.take(&mut self.spares).is_some()
    }
}

/// Checks the executions of two ends, as `script` makes them afresh for each.
fn check<A, B>(script: impl Fn() -> (A, B) + Send + Sync + 'static)
where
    A: FnOnce(&mut End),
    B: FnOnce(&mut End) + 'static,
{
    let fifo_bytes = Fifo::size(SLOT_BYTES).next_multiple_of(128);
    let memory = Mapping::private(2 * fifo_bytes + SPARES * SLOT_BYTES).unwrap();
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(PREEMPTIONS);
    model.check(move || {
        sync::begin();
        // SAFETY: the last execution has ended.
        unsafe { memory.as_ptr().write_bytes(0, memory.size()) };
        let part = |number: usize| memory.as_ptr().wrapping_add(number * fifo_bytes);
        let fifo = |number| Fifo::new(part(number), SLOT_BYTES);
        let [mut first, mut second] = [0, 1].map(|side| {
            // SAFETY: the two take opposite ends.
            let (writer, reader) =
                unsafe { (Writer::new(fifo(side)), Reader::new(fifo(1 - side))) };
            End { writer, reader, spares: Spares::new(part(2), SLOT_BYTES, side as u8) }
        });
        let (ours, theirs) = script();
        let other = loom::thread::spawn(move || theirs(&mut second));
        ours(&mut first);
        other.join().unwrap();
    });
}

/// The writer runs ahead until it has to wait for a slot, which it then fills in any form.
fn one_way() {
    for forms in
        [[INLINE; 5], [LINES, SHORT, SHORT, INLINE, LINES], [BODY, BODY, BODY, INLINE, BODY]]
    {
        check(move || {
            let each = move |act: fn(&mut End, u8, (usize, Protocol))| {
                move |end: &mut End| {
                    (1..).zip(forms).for_each(|(number, form)| act(end, number, form))
                }
            };
            (each(End::send), each(End::receive))
        });
    }
}

/// Slots are freed by the credits that come with slices, and the spare bodies change hands.
fn both_ways() {
    let exchange = |end: &mut End| {
        for number in 1..=5 {
            end.send(number, BODY);
            end.receive(number, BODY);
        }
    };
    check(move || (exchange, exchange));
}

/// A buffer that is back may be written.
fn loan_returned() {
    check(|| {
        let lender = |end: &mut End| {
            end.lend();
            until(|| end.writer.is_settled());
            note_write(&LENT);
        };
        let borrower = |end: &mut End| {
            assert!(end.borrow());
            note_read(&LENT);
            assert!(end.reader.release());
        };
        (lender, borrower)
    });
}

/// Within a process, so may one that has been withdrawn: the reader is waited for, or never starts.
fn loan_withdrawn_within_a_process() {
    check(|| {
        let lender = |end: &mut End| {
            end.lend();
            end.writer.withdraw(true);
            note_write(&LENT);
        };
        let borrower = |end: &mut End| {
            if end.borrow() {
                note_read(&LENT);
            }
            end.reader.abandon();
        };
        (lender, borrower)
    });
}

/// Between processes the lender does not wait. A read that is called valid must then come before
/// the lender's write; the others may race, and are thrown away.
fn loan_withdrawn_between_processes() {
    check(|| {
        // Loom does not see these, so they order nothing.
        let [is_written, is_valid] = [(); 2].map(|()| Rc::new(Cell::new(false)));
        let (was_written, was_valid) = (is_written.clone(), is_valid.clone());
        let lender = move |end: &mut End| {
            end.lend();
            end.writer.withdraw(false);
            is_written.set(true);
            was_valid.get().then(|| note_write(&LENT));
        };
        let borrower = move |end: &mut End| {
            if end.borrow() {
                note_read(&LENT);
                is_valid.set(end.reader.abandon());
                assert!(
                    !(is_valid.get() && was_written.get()),
                    "a withdrawn loan passed for valid"
                );
            }
        };
        (lender, borrower)
    });
}

/// The quickest first.
const MODELS: [fn(); 5] = [
    loan_returned,
    loan_withdrawn_within_a_process,
    loan_withdrawn_between_processes,
    one_way,
    both_ways,
];

#[test]
fn the_fifo_has_no_race_and_gets_one_if_any_ordering_is_weakened() {
    MODELS.iter().for_each(|model| model());

    let sites = SITES.take();
    let source = include_str!("../../fifo.rs");
    let written = ["Acquire)", "Release)", "AcqRel)"].map(|word| source.matches(word).count());
    assert_eq!(sites.len(), written.iter().sum(), "the models reach only {sites:#?}");
    for site in sites {
        WEAKENED.set(Some(site));
        let failure = MODELS.iter().find_map(|&model| catch_unwind(model).err());
        let failure = failure.unwrap_or_else(|| panic!("all pass with a relaxed access at {site}"));
        let words = failure.downcast_ref::<String>().expect("loom says why");
        assert!(words.contains("Causality violation"), "at {site}: {words}");
    }
    // A failure leaves nothing that would make the next model fail too.
    WEAKENED.set(None);
    loan_returned();
}
