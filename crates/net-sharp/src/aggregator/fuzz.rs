//! Entries for fuzzers into all that aggregators and their members read. None may panic, whatever
//! the bytes.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ferrule_net::collnet::{DataType, Group, OpKind};
use ferrule_net::{Buffer, Connection, Host, Region};
use ferrule_net_socket::Socket;

use super::job::{Arrival, Job};
use crate::group::{Member, Stream};
use crate::wire::{self, Hello, Secret};

/// A connection on which `bytes` have come, and its far end. Neither blocks.
fn connection(bytes: &[u8]) -> (OwnedFd, UnixStream) {
    let (near, mut far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
    let _ = far.write(bytes);
    (near.into(), far)
}

/// A stranger's hello, which must never get in; and an address.
pub fn stranger(bytes: &[u8]) {
    let secret = Secret::from_settings(&Host::with_settings(&[("FERRULE_SECRET", "s")])).unwrap();
    assert!(bytes.first_chunk().is_none_or(|hello| Hello::open(hello, &secret, &[]).is_none()));
    wire::split_address(&String::from_utf8_lossy(bytes));
}

/// What two members send to their job: `bytes`, and the same with one changed, which the first two
/// pick. Both must get the same answers, which it gives.
pub fn pieces(bytes: &[u8]) -> Vec<u8> {
    let [place, change, first @ ..] = bytes else { return Vec::new() };
    let (mut job, mut second) = (Job::default(), first.to_vec());
    second.iter_mut().skip((*place).into()).take(1).for_each(|byte| *byte ^= change);
    let members = [(0, first), (1, &second)].map(|(number, bytes)| {
        let (near, far) = connection(bytes);
        job.admit(Arrival { number, stream: near.into(), address: ([127, 0, 0, 1], 1).into() });
        far
    });
    (0..3).for_each(|_| job.turn(&mut Vec::new(), Duration::ZERO));
    let [first, second] = members.map(|mut far| {
        let mut answers = Vec::new();
        let _ = far.read_to_end(&mut answers);
        answers
    });
    assert_eq!(first, second);
    first
}

/// What an aggregator answers to a request for 8 bytes. Gives the result, if there is one.
pub fn answers(bytes: &[u8]) -> Option<[u8; 8]> {
    let ((near, _far), mut memory) = (connection(bytes), [[0xaa; 8]; 3]);
    let socket = Socket::open(|| std::io::Result::Ok(near.into())).unwrap();
    let mut member = Member::new(vec![Stream::new(socket, "the fuzzer")], 1);
    let start = memory.as_mut_ptr();
    let buffer = |index| Buffer::new(start.wrapping_add(index).cast(), 8, Region::NONE);
    // SAFETY: the memory is left alone until the member has gone.
    let request =
        unsafe { member.iallreduce(buffer(0), buffer(1), (DataType::Uint8, OpKind::Sum)) };
    let outcome = member.test(request.unwrap().unwrap());
    drop(member);
    assert_eq!([memory[0], memory[2]], [[0xaa; 8]; 2]);
    outcome.ok()?.map(|_| memory[1])
}

#[test]
fn the_entries_take_what_a_peer_sends() {
    stranger(&[0; Hello::BYTES]);
    let header = wire::Header::piece(8, (DataType::Uint8, OpKind::Sum), 0);
    let answer = pieces(&[&[16, 2][..], &header.0, &[1; 8]].concat());
    assert_eq!(answers(&answer), Some([4, 2, 2, 2, 2, 2, 2, 2]));
}
