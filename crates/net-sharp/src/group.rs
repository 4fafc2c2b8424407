//! One member's data path. Each request is cut into pieces, which go to the aggregators in turn,
//! straight from and into the caller's buffers. All members cut alike.

use std::collections::VecDeque;
use std::io;

use ferrule_net::collnet::{Group, Reduction};
use ferrule_net::{Buffer, Connection, Error, ErrorKind, Request, Result};
use ferrule_net_socket::{Socket, part};

use crate::client::printable;
use crate::wire::{DISCORD, FAILURE, Header, PIECE_BYTES};

const MOST_REQUESTS: usize = 32;
/// Below this, sharing a request out costs more in messages than it gains.
const LEAST_PIECE: usize = 16 << 10;

pub(crate) struct Member {
    streams: Vec<Stream>,
    /// The stream that takes the next piece.
    turn: usize,
    /// The length of each request in flight, oldest first.
    requests: VecDeque<usize>,
    /// The number of the oldest.
    oldest: u64,
    speed_mbps: u32,
}

/// The connection to one aggregator, which answers pieces in the order that they went.
pub(crate) struct Stream {
    socket: Socket,
    address: String,
    /// Those that have not been answered.
    pieces: VecDeque<Piece>,
    /// How many of them have gone, and how much of the next one's frame.
    sent: (usize, usize),
    answer: Header,
    /// How much of the first one's answer has come.
    received: usize,
}

struct Piece {
    request: u64,
    header: Header,
    send: *const u8,
    receive: *mut u8,
}

// SAFETY: the addresses are those of `Buffer`s, which are `Send`.
unsafe impl Send for Piece {}

impl Member {
    pub(crate) fn new(streams: Vec<Stream>, speed_mbps: u32) -> Self {
        Self { streams, turn: 0, requests: VecDeque::new(), oldest: 0, speed_mbps }
    }
}

impl Group for Member {
    unsafe fn iallreduce(
        &mut self,
        send: Buffer,
        receive: Buffer,
        reduction: Reduction,
    ) -> Result<Option<Request>> {
        if send.len != receive.len || !send.len.is_multiple_of(reduction.0.size()) {
            let (data, from, to) = (reduction.0, send.len, receive.len);
            let message = format!("cannot reduce {from} bytes of {data} into {to}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if self.requests.len() == MOST_REQUESTS {
            return Ok(None);
        }
        let request = self.oldest + self.requests.len() as u64;
        let share = send.len.div_ceil(self.streams.len()).next_multiple_of(64);
        let length = share.clamp(LEAST_PIECE, PIECE_BYTES);
        for start in (0..send.len).step_by(length) {
            let header = Header::piece(length.min(send.len - start), reduction, send.tag);
            let (send, receive) = (send.ptr.wrapping_add(start), receive.ptr.wrapping_add(start));
            self.streams[self.turn].pieces.push_back(Piece { request, header, send, receive });
            // At once, so that the pieces leave in turn too.
            self.streams[self.turn].advance(Stream::send)?;
            self.turn = (self.turn + 1) % self.streams.len();
        }
        self.requests.push_back(send.len);
        Ok(Some(Request(request)))
    }

    fn speed_mbps(&self) -> Option<u32> {
        Some(self.speed_mbps)
    }
}

impl Connection for Member {
    fn test(&mut self, Request(request): Request) -> Result<Option<usize>> {
        if request != self.oldest || self.requests.is_empty() {
            let message = format!("request {request} is not the oldest in flight");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let is_pending = |streams: &[Stream]| {
            streams.iter().filter_map(|one| one.pieces.front()).any(|next| next.request == request)
        };
        if is_pending(&self.streams) {
            for stream in &mut self.streams {
                stream.advance(Stream::send)?;
                stream.advance(Stream::receive)?;
            }
            if is_pending(&self.streams) {
                return Ok(None);
            }
        }
        self.oldest += 1;
        Ok(self.requests.pop_front())
    }
}

impl Stream {
    pub(crate) fn new(socket: Socket, address: &str) -> Self {
        let (pieces, sent, answer, received) = Default::default();
        Self { socket, address: address.into(), pieces, sent, answer, received }
    }

    fn advance(&mut self, step: fn(&mut Self) -> io::Result<()>) -> Result<()> {
        step(self).map_err(|cause| {
            let is_discord = self.answer.kind() == DISCORD;
            let kind = if is_discord { ErrorKind::InvalidUsage } else { ErrorKind::Closed };
            Error::new(kind, format!("aggregator {}: {cause}", self.address))
        })
    }

    fn send(&mut self) -> io::Result<()> {
        while let Some(Piece { header, send, .. }) = self.pieces.get(self.sent.0) {
            let (head, body) =
                (self.sent.1.min(Header::BYTES), self.sent.1.saturating_sub(Header::BYTES));
            let rest = [
                part(header.0[head..].as_ptr(), Header::BYTES - head),
                part(send.wrapping_add(body), header.bytes() - body),
            ];
            // SAFETY: whoever posted the request keeps its buffers until it is done.
            self.sent.1 += unsafe { self.socket.send(&rest) }?;
            if self.sent.1 < Header::BYTES + header.bytes() {
                break;
            }
            self.sent = (self.sent.0 + 1, 0);
        }
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        while let Some(&Piece { header, receive, .. }) = self.pieces.front() {
            if self.received < Header::BYTES {
                self.received += self.socket.read(&mut self.answer.0[self.received..])?;
                if self.received < Header::BYTES {
                    break;
                }
            }
            if self.answer != header || self.sent.0 == 0 {
                return Err(self.failure());
            }
            let body = self.received - Header::BYTES;
            let rest = part(receive.wrapping_add(body), header.bytes() - body);
            // SAFETY: as in `send`.
            self.received += unsafe { self.socket.receive(&[rest]) }?;
            if self.received < Header::BYTES + header.bytes() {
                break;
            }
            self.pieces.pop_front();
            (self.sent.0, self.received) = (self.sent.0 - 1, 0);
        }
        Ok(())
    }

    /// Why the answer is not the piece that was due.
    #[cold]
    fn failure(&self) -> io::Error {
        if !matches!(self.answer.kind(), FAILURE | DISCORD) {
            return io::Error::other("it answered out of turn");
        }
        let mut words = [0; 1024];
        let length = self.socket.read(&mut words).unwrap_or(0);
        io::Error::other(format!("it ended the job: {}", printable(&words[..length])))
    }
}
