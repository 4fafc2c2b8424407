//! Entries for fuzzers into all that this back end reads. None may panic, whatever the bytes.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use ferrule_net::{Buffer, Connection, Handle, Receiver, Region, Token};

use crate::receive::Receiving;
use crate::socket::Socket;
use crate::stripes::Striping;
use crate::wire::{HEADER_SIZE, Header, Invitation};

fn invitation() -> Invitation {
    let striping = Striping::new(0, 1).expect("a connection needs no threads");
    Invitation { token: Token([7; _]), address: ([127, 0, 0, 1], 1).into(), striping }
}

/// A handle, and a caller's hello, which gets in only with the token.
pub fn greetings(bytes: &[u8]) {
    let mut handle = Handle::default();
    handle.0.iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    if let Ok(theirs) = Invitation::decode(&handle) {
        assert!(handle.0.starts_with(&theirs.encode().0[..40]));
    }
    if let Some(hello) = bytes.first_chunk()
        && let Some(index) = invitation().admit(hello)
    {
        assert_eq!(*hello, invitation().hello(index as u8));
    }
}

/// What a sender writes, in pieces whose length the first byte gives. Each receive must get just its
/// message, or an error. Gives the number of messages.
pub fn messages(bytes: &[u8]) -> usize {
    const ROOM: usize = 1000;
    let Some((&piece, mut rest)) = bytes.split_first() else { return 0 };
    let mut pieces = rest.chunks(usize::from(piece) * 8 + 1);
    let (mut far, near) = UnixStream::pair().unwrap();
    // The receiver leaves short messages in the socket for a while, which can fill it.
    [&far, &near].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    let mut unsent: &[u8] = &[];
    let socket = Socket::open(|| std::io::Result::Ok(OwnedFd::from(near).into())).unwrap();
    let Invitation { address, striping, .. } = invitation();
    let mut memory = [0; 2 * ROOM];
    let mut receiver = Receiving::new(socket, address, Vec::new(), striping).unwrap();
    for count in 0.. {
        memory.fill(0xaa);
        let buffer = Buffer::new(memory.as_mut_ptr(), ROOM, Region::NONE);
        // SAFETY: the memory outlives the receiver, and is left alone until the request has ended.
        let request = unsafe { receiver.irecv(buffer) }.unwrap().unwrap();
        let length = loop {
            match receiver.test(request) {
                Ok(Some(length)) => break length,
                Ok(None) => {
                    if unsent.is_empty() {
                        let Some(piece) = pieces.next() else { return count };
                        unsent = piece;
                    }
                    unsent = &unsent[far.write(unsent).unwrap_or(0)..];
                }
                Err(_) => {
                    assert!(Header::decode(*rest.first_chunk().unwrap()).len > ROOM);
                    return count;
                }
            }
        };
        let Header { len, padding } = Header::decode(*rest.first_chunk().unwrap());
        let payload;
        (payload, rest) = rest[HEADER_SIZE + usize::from(padding)..].split_at(len);
        assert_eq!(payload, &memory[..length]);
        assert!(memory[length..].iter().all(|byte| *byte == 0xaa));
    }
    unreachable!("the bytes run out")
}

#[test]
fn the_entries_take_what_a_peer_sends() {
    greetings(&invitation().encode().0);
    greetings(&invitation().hello(0));
    let frame = |len: usize| {
        let header = Header { len, padding: len as u8 };
        [header.encode().to_vec(), vec![0; header.padding.into()], vec![5; len]].concat()
    };
    for piece in [0, 3, 255] {
        assert_eq!(
            messages(&[vec![piece], frame(0), frame(1000), frame(9), frame(1001)].concat()),
            3
        );
    }
    assert_eq!(messages(&[vec![0], frame(1).repeat(200)].concat()), 200);
}
