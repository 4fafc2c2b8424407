//! An entry for fuzzers into what a network link reads.

use super::incoming::Incoming;
use ferrule_net::{Buffer, Connection, Properties, Receiver, Request, Result};
use std::collections::VecDeque;

const SLOT_BYTES: usize = 512;
/// The slices that have gone the other way.
const SENT: u64 = 200;

/// Delivers messages that are known beforehand.
struct Replay(VecDeque<Vec<u8>>);

impl Connection for Replay {
    fn test(&mut self, Request(length): Request) -> Result<Option<usize>> {
        Ok(Some(length as usize))
    }
}

impl Receiver for Replay {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        Ok(self.0.pop_front().map(|message| {
            let length = message.len().min(buffer.len);
            // SAFETY: the caller lends the buffer.
            unsafe { buffer.ptr.copy_from(message.as_ptr(), length) };
            Request(length as u64)
        }))
    }
}

/// Messages from a peer, each after a byte that gives its length in fours. Whatever they hold, every
/// slice that is handed over must be a part of one. Gives the number of slices.
pub fn frames(bytes: &[u8]) -> usize {
    let (mut messages, mut rest) = (VecDeque::new(), bytes);
    while let [fours, tail @ ..] = rest
        && let Some((message, tail)) = tail.split_at_checked(4 * usize::from(*fours))
    {
        messages.push_back(message.to_vec());
        rest = tail;
    }
    let (mut incoming, mut device) = (Incoming::new(SLOT_BYTES), Properties::new("replay"));
    device.registration_pins = bytes.len() % 2 == 1;
    incoming.connect(Box::new(Replay(messages)), &device);
    while incoming.poll(SENT) {
        assert!(incoming.acknowledged() <= SENT);
        // Slices are taken in bursts, so that some wait while more come.
        while incoming.acknowledged() % 2 == 0 && incoming.has_slice() {
            let slice = incoming.slice();
            // SAFETY: that is what is being tested.
            let data = unsafe { std::slice::from_raw_parts(slice.data, slice.bytes) };
            assert!(data.is_empty() || bytes.windows(data.len()).any(|part| part == data));
            incoming.release();
        }
        incoming.progress();
    }
    incoming.released() as usize
}

#[test]
fn the_entry_takes_what_a_peer_sends() {
    use super::frame::{COPIED, LENT};
    let header = |number: u8, kind: u32| {
        let mut header = [0; 64];
        (header[0], header[32], header[36]) = (number, 8, kind as u8);
        header
    };
    let copied = [&[32][..], &header(0, COPIED), &[1; 64]].concat();
    let lent = [&[16][..], &header(1, LENT), &[2], &[2; 8]].concat();
    let mut bytes = [copied, lent].concat();
    assert_eq!(frames(&bytes), 2);
    // Believing this acknowledgement would hand buffers back before they have been sent.
    bytes[1 + std::mem::offset_of!(super::frame::Header, acknowledged)] = SENT as u8 + 2;
    assert_eq!(frames(&bytes), 0);
}
