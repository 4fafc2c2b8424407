//! Reading tiny messages without an acknowledgement for every second one.
//!
//! A connection is one-way, so TCP's acknowledgements have no data to ride on, and each costs half
//! as much as a message. Linux sends one when a read empties the socket of a second short segment.
//! So tiny messages are only peeked at, and are taken out of the socket several at a time.

use std::io;

use crate::socket::Socket;

/// Linux acknowledges 536 bytes whatever we do, so there is no gain in leaving more.
pub(crate) const MOST_LEFT: usize = 512;
/// Looks in vain before the socket is emptied, which is what lets its end or an error show.
const PATIENCE: u32 = 64;

pub(crate) struct Peeker {
    bytes: Box<[u8; 2 * MOST_LEFT]>,
    /// The bytes at the head of the socket that have been given out already.
    left: usize,
    looks_in_vain: u32,
}

impl Peeker {
    pub(crate) fn new() -> Self {
        Self { bytes: Box::new([0; _]), left: 0, looks_in_vain: 0 }
    }

    /// As [`Socket::read`], for up to [`MOST_LEFT`] bytes.
    #[inline]
    pub(crate) fn read(&mut self, socket: &Socket, into: &mut [u8]) -> io::Result<usize> {
        let seen = socket.peek(&mut self.bytes[..self.left + into.len()])?;
        let fresh = self.bytes.get(self.left..seen).unwrap_or_default();
        let count = fresh.len();
        into[..count].copy_from_slice(fresh);
        self.left += count;
        self.looks_in_vain = if count == 0 { self.looks_in_vain.saturating_add(1) } else { 0 };
        if self.left > MOST_LEFT || self.looks_in_vain == PATIENCE {
            self.clear(socket)?;
        }
        Ok(count)
    }

    /// Takes what was left out of the socket. Any other way of reading it does this first.
    #[inline]
    pub(crate) fn clear(&mut self, socket: &Socket) -> io::Result<()> {
        while self.left > 0 {
            match socket.read(&mut self.bytes[..self.left])? {
                0 => return Err(io::Error::other("bytes that had arrived are gone")),
                count => self.left -= count,
            }
        }
        Ok(())
    }
}
