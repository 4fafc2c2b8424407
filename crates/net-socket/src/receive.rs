//! The receiving end.
//!
//! A message's length is unknown until its header is read, and reading header and payload apart
//! would double a small message's system calls. So the first read goes to a small staging buffer,
//! which takes small messages whole. The rest of a larger one is read into its own buffer.
//! How that first read is made follows from the last two messages, since sizes come in runs.

use std::net::SocketAddr;
use std::ops::Range;
use std::{io, ptr};

use ferrule_net::{Buffer, Connection, Error, ErrorKind, Receiver, Request, Result};

use crate::peek::{MOST_LEFT, Peeker};
use crate::requests::Requests;
use crate::socket::{Socket, part};
use crate::stripes::{Crew, Direction, Striping};
use crate::wire::{HEADER_SIZE, Header};

/// Copying this much costs about as much as the system call that it saves.
const STAGING_SIZE: usize = 16 * 1024 + 512;
/// What is read past the end of a large message: the next header, or a few small messages.
const READ_AHEAD: usize = 512;
/// Messages up to this size are peeked at: more than two of them can be left in the socket.
const TINY: usize = MOST_LEFT / 2 - HEADER_SIZE;
/// How often the kernel is told again to delay acknowledgements.
const READS_A_REMINDER: u32 = 16;

pub(crate) struct Receiving {
    socket: Socket,
    peer: SocketAddr,
    requests: Requests,
    staging: Box<[u8]>,
    /// The part of `staging` that has been read from the socket but not yet delivered.
    staged: Range<usize>,
    /// Payload bytes delivered to the oldest unserved request, once its header has been read.
    filled: Option<usize>,
    /// The sizes of the last two messages.
    recent: [usize; 2],
    peeker: Peeker,
    /// Reads that gave only small messages.
    reads: u32,
    crew: Crew,
}

impl Receiving {
    pub(crate) fn new(
        socket: Socket,
        peer: SocketAddr,
        extra: Vec<Socket>,
        striping: Striping,
    ) -> Result<Self> {
        let crew = Crew::start(Direction::Receive, peer, extra, striping)?;
        socket.expect_polling();
        Ok(Self {
            socket,
            peer,
            requests: Requests::new(),
            staging: vec![0; STAGING_SIZE].into(),
            staged: 0..0,
            filled: None,
            recent: [STAGING_SIZE; 2],
            peeker: Peeker::new(),
            reads: 0,
            crew,
        })
    }

    /// Serves requests up to `request`, or until the socket runs dry.
    fn progress(&mut self, request: Request) -> Result<()> {
        let mut may_have_more = true;
        loop {
            self.deliver()?;
            if !may_have_more || !self.requests.awaits(request) {
                return Ok(());
            }
            may_have_more = self
                .read()
                .map_err(|error| Error::io(format_args!("receiving from {}", self.peer), &error))?;
        }
    }

    /// Hands staged bytes to requests. If one is left unserved, no byte of a payload is staged.
    fn deliver(&mut self) -> Result<()> {
        while let Some(slot) = self.requests.front() {
            let filled = match self.filled {
                Some(filled) => filled,
                None => {
                    let Some(&header) = self.staging[self.staged.clone()].first_chunk() else {
                        break;
                    };
                    let Header { len, padding } = Header::decode(header);
                    if len > slot.buffer.len {
                        return Err(truncated(self.peer, len, slot.buffer.len));
                    }
                    let lead = HEADER_SIZE + usize::from(padding);
                    if lead > self.staged.len() {
                        break;
                    }
                    self.staged.start += lead;
                    slot.buffer.len = len;
                    self.recent = [self.recent[1], slot.buffer.len];
                    // SAFETY: the buffer is lent until the request, and so the job, is done.
                    slot.job = unsafe { self.crew.take(slot.buffer) };
                    if slot.job.is_some() { slot.buffer.len } else { 0 }
                }
            };
            let count = self.staged.len().min(slot.buffer.len - filled);
            if count > 0 {
                let from = self.staging[self.staged.clone()].as_ptr();
                // SAFETY: `count` fits both what is staged and the rest of the lent buffer.
                unsafe { ptr::copy_nonoverlapping(from, slot.buffer.ptr.add(filled), count) };
                self.staged.start += count;
            }
            self.filled = Some(filled + count).filter(|&filled| filled < slot.buffer.len);
            if self.filled.is_some() {
                break;
            }
            self.requests.pop_front();
        }
        Ok(())
    }

    /// Reads once, after `deliver`. Returns whether the kernel filled all the room it was given.
    fn read(&mut self) -> io::Result<bool> {
        let kept = self.staged.len();
        if let (Some(filled), Some(slot)) = (&mut self.filled, self.requests.front()) {
            self.peeker.clear(&self.socket)?;
            let missing = slot.buffer.len - *filled;
            let payload = part(slot.buffer.ptr.wrapping_add(*filled), missing);
            let ahead = part(self.staging.as_mut_ptr(), READ_AHEAD);
            // SAFETY: the rest of the lent buffer, and staging, which `deliver` has emptied.
            let count = unsafe { self.socket.receive(&[payload, ahead]) }?;
            *filled += count.min(missing);
            self.staged = 0..count.saturating_sub(missing);
            return Ok(count == missing + READ_AHEAD);
        }
        if kept > 0 {
            self.staging.copy_within(self.staged.clone(), 0);
        }
        self.staged = 0..kept;
        let size = self.recent[0].max(self.recent[1]);
        let end = match size {
            ..=TINY => MOST_LEFT,
            _ if size <= STAGING_SIZE => STAGING_SIZE,
            _ => READ_AHEAD,
        };
        let room = &mut self.staging[kept..end];
        self.staged.end += if size <= TINY {
            self.peeker.read(&self.socket, room)?
        } else {
            self.peeker.clear(&self.socket)?;
            self.socket.read(room)?
        };
        if (kept + 1..end).contains(&self.staged.end) {
            self.reads = self.reads.wrapping_add(1);
            if self.reads.is_multiple_of(READS_A_REMINDER) {
                self.socket.delay_acknowledgements();
            }
        }
        Ok(self.staged.end == end)
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        // Closing with bytes unread would reset the connection.
        let _ = self.peeker.clear(&self.socket);
    }
}

#[cold]
fn truncated(peer: SocketAddr, size: usize, room: usize) -> Error {
    let message = format!("{peer} sent a message of {size} bytes to a receive of {room} bytes");
    Error::new(ErrorKind::Truncated, message)
}

impl Connection for Receiving {
    fn test(&mut self, request: Request) -> Result<Option<usize>> {
        if self.requests.awaits(request)
            && let Err(error) = self.progress(request)
        {
            self.requests.fail(error);
        }
        self.requests.collect(request, &self.crew)
    }
}

impl Receiver for Receiving {
    unsafe fn irecv(&mut self, buffer: Buffer) -> Result<Option<Request>> {
        Ok(self.requests.post(buffer)?.map(|(request, _)| request))
    }
}
