//! The sending end: lengths and payloads go to the kernel together, from where they lie. Only
//! `test` sends, so that messages posted together share a system call.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use ferrule_net::{Buffer, Connection, Error, ErrorKind, Request, Result, Sender};

use crate::requests::{Requests, Slot};
use crate::socket::{Socket, part};
use crate::stripes::{Crew, Direction, Striping};
use crate::wire::{HEADER_SIZE, Header, MAX_MESSAGE};

/// The most messages in one system call.
const BATCH: usize = 8;
/// Up to this size, copying the parts together costs less than having the kernel gather them.
const JOINED_SIZE: usize = 2048;
/// As long as the distance that [`padding`] makes. A whole number of cache lines is slower.
static PADDING: [u8; 96] = [0; _];

pub(crate) struct Sending {
    socket: Socket,
    peer: SocketAddr,
    requests: Requests,
    /// Bytes of the oldest unserved request that have gone, its header included.
    sent: usize,
    crew: Crew,
}

/// The lengths of what a request sends on the main socket: header, padding and payload.
fn lengths(slot: &Slot) -> [usize; 3] {
    [HEADER_SIZE, slot.padding.into(), if slot.job.is_some() { 0 } else { slot.buffer.len }]
}

/// The padding for a payload at `address` that would start `offset` bytes into a system call.
///
/// An idle socket's kernel copies that call to the start of a page, with a string move. On AMD's
/// cores that is twenty times as slow where the sink is just past the source within a page, which
/// it would be for a payload at the start of a page, or of a tensor that PyTorch has allocated.
fn padding(address: usize, offset: usize) -> u8 {
    match offset.wrapping_sub(address) % 4096 {
        distance @ 1..64 => (PADDING.len() - distance) as u8,
        _ => 0,
    }
}

impl Sending {
    pub(crate) fn new(
        socket: Socket,
        peer: SocketAddr,
        extra: Vec<Socket>,
        striping: Striping,
    ) -> Result<Self> {
        let crew = Crew::start(Direction::Send, peer, extra, striping)?;
        Ok(Self { socket, peer, requests: Requests::new(), sent: 0, crew })
    }

    fn progress(&mut self) {
        if let Err(error) = self.send_batch() {
            self.requests.fail(Error::io(format_args!("sending to {}", self.peer), &error));
        }
    }

    fn send_batch(&mut self) -> io::Result<()> {
        let mut headers = [[0; HEADER_SIZE]; BATCH];
        let mut parts = [part(std::ptr::null(), 0); 3 * BATCH];
        let (mut count, mut skip) = (0, self.sent);
        for (slot, header) in self.requests.unserved().zip(&mut headers) {
            *header = Header { len: slot.buffer.len, padding: slot.padding }.encode();
            let starts = [header.as_ptr(), PADDING.as_ptr(), slot.buffer.ptr];
            for (start, len) in starts.into_iter().zip(lengths(slot)) {
                if len > skip {
                    parts[count] = part(start.wrapping_add(skip), len - skip);
                    count += 1;
                }
                skip = skip.saturating_sub(len);
            }
        }
        let mut joined = MaybeUninit::<[u8; JOINED_SIZE]>::uninit();
        if parts[..count].iter().map(|part| part.iov_len).sum::<usize>() <= JOINED_SIZE {
            let (start, mut len) = (joined.as_mut_ptr().cast::<u8>(), 0);
            for part in &parts[..count] {
                // SAFETY: the parts are readable, and together they fit.
                unsafe {
                    start.add(len).copy_from_nonoverlapping(part.iov_base.cast(), part.iov_len)
                };
                len += part.iov_len;
            }
            (parts[0], count) = (part(start, len), 1);
        }
        // SAFETY: the parts lie in this frame, in `PADDING`, or in buffers lent until their requests are done.
        self.sent += unsafe { self.socket.send(&parts[..count]) }?;

        while let Some(slot) = self.requests.front()
            && let Some(beyond) = self.sent.checked_sub(lengths(slot).iter().sum())
        {
            self.sent = beyond;
            self.requests.pop_front();
        }
        Ok(())
    }
}

impl Connection for Sending {
    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        if self.requests.has_unserved() {
            self.progress();
        }
        self.requests.collect(request, &self.crew)
    }
}

impl Sender for Sending {
    unsafe fn isend(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        if buffer.len > MAX_MESSAGE {
            let message = format!("a message of {} bytes is above {MAX_MESSAGE}", buffer.len);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let ahead: usize = self.requests.unserved().flat_map(lengths).sum();
        let Some((request, slot)) = self.requests.post(buffer)? else { return Ok(None) };
        // SAFETY: the buffer is lent until the request, and so the job, is done.
        slot.job = unsafe { self.crew.take(buffer) };
        if slot.job.is_none() && buffer.len > JOINED_SIZE {
            slot.padding = padding(buffer.ptr.addr(), ahead + HEADER_SIZE);
        }
        Ok(Some(request))
    }
}
