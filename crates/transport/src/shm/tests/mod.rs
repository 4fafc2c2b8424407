mod model;

use super::fifo::Loan;
use super::sync::{BODIES, SLOTS};
use super::*;
use std::time::{Duration, Instant};

const SLOT_BYTES: usize = 8192;

/// One rank's side of a segment, which must outlive it.
struct End {
    writer: Writer,
    reader: Reader,
    spares: Spares,
}

fn ends(segment: &Segment) -> [End; 2] {
    [true, false].map(|lower| {
        // SAFETY: the two take opposite ends.
        let (writer, reader) =
            unsafe { (Writer::new(segment.fifo(lower)), Reader::new(segment.fifo(!lower))) };
        End { writer, reader, spares: segment.spares(lower) }
    })
}

impl End {
    fn send(&mut self, payload: &[u8], protocol: Protocol) -> bool {
        self.writer.has_room(payload.len()) && {
            let slot = self.writer.slot(payload.len(), protocol, &self.spares);
            // SAFETY: the slot is ours, and that long.
            unsafe { slot.copy_from(payload.as_ptr(), payload.len()) };
            let credit = self.reader.released();
            self.writer.publish(
                Fingerprint::default(),
                payload.len(),
                protocol,
                credit,
                &mut self.spares,
            );
            true
        }
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        self.reader.peek(0, Protocol::Simple)?;
        let (slice, _, credit) = self.reader.take(&mut self.spares).unwrap();
        self.writer.credit(credit);
        // SAFETY: the slice is ours until it is released.
        let payload = unsafe { std::slice::from_raw_parts(slice.data, slice.bytes) }.to_vec();
        assert!(self.reader.release());
        Some(payload)
    }
}

#[test]
fn slices_of_every_form_cross_whole_and_in_order_both_ways_at_once() {
    const SIZES: [usize; 11] =
        [0, 1, 32, 33, 88, 89, 2048, 2049, LOW_LATENCY_BYTES, LOW_LATENCY_BYTES + 1, SLOT_BYTES];
    const SLICES: usize = 4000;
    let payload = |side: usize, slice: usize| -> Vec<u8> {
        (0..SIZES[slice % SIZES.len()]).map(|at| (at * 7 + slice * 13 + side) as u8).collect()
    };
    let (segment, _) = Segment::create(SLOT_BYTES).unwrap();
    let deadline = Instant::now() + Duration::from_secs(120);
    std::thread::scope(|scope| {
        for (side, mut end) in ends(&segment).into_iter().enumerate() {
            scope.spawn(move || {
                let (mut sent, mut received) = (0, 0);
                while sent < SLICES || received < SLICES {
                    let protocol = [Protocol::LowLatency, Protocol::Simple][sent % 2];
                    while sent < SLICES && end.send(&payload(side, sent), protocol) {
                        sent += 1;
                    }
                    while let Some(slice) = end.receive() {
                        assert!(slice == payload(1 - side, received), "slice {received}");
                        received += 1;
                    }
                    assert!(Instant::now() < deadline, "stuck at {sent} and {received}");
                    std::thread::yield_now();
                }
            });
        }
    });
}

#[test]
fn one_way_traffic_of_any_mix_of_lengths_never_stalls_or_overwrites() {
    let (segment, _) = Segment::create(SLOT_BYTES).unwrap();
    let [mut sender, mut receiver] = ends(&segment);
    // Gives the sender's spare away.
    assert!(sender.send(&[0; 100], Protocol::Simple) && receiver.receive().is_some());
    for long_every in 1..=SLOTS as usize + 1 {
        let payload = |slice: usize| {
            vec![slice as u8; if slice.is_multiple_of(long_every) { SLOT_BYTES } else { 100 }]
        };
        let mut sent = 0;
        for received in 0..200 {
            while sent < 200 && sender.send(&payload(sent), Protocol::Simple) {
                sent += 1;
            }
            assert!(sent == 200 || sent - received > BODIES as usize / 2, "{long_every}");
            assert_eq!(receiver.receive(), Some(payload(received)), "{long_every}");
        }
    }
}

#[test]
fn a_credit_that_lay_unread_while_its_bits_wrapped_frees_no_slot() {
    let (segment, _) = Segment::create(SLOT_BYTES).unwrap();
    let [mut busy, mut quiet] = ends(&segment);
    assert!(quiet.send(&[], Protocol::Simple));
    for _ in 0..(1 << 16) - SLOTS {
        assert!(busy.send(&[], Protocol::Simple) && quiet.receive().is_some());
    }
    while busy.send(&[], Protocol::Simple) {}
    assert!(busy.receive().is_some());
    assert!(!busy.writer.has_room(0));
}

#[test]
fn a_reader_learns_that_a_loan_was_withdrawn_before_or_while_it_read() {
    for is_reading in [false, true] {
        let (segment, _) = Segment::create(SLOT_BYTES).unwrap();
        let [mut lender, mut borrower] = ends(&segment);
        lender.writer.lend(Fingerprint::default(), 64, Loan { buffer: 1, offset: 0 }, 0);
        if is_reading {
            assert!(borrower.reader.take(&mut borrower.spares).is_some());
            lender.writer.withdraw(false);
            assert!(!borrower.reader.release());
        } else {
            lender.writer.withdraw(true);
            assert!(borrower.reader.take(&mut borrower.spares).is_none());
        }
    }
}
