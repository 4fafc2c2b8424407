//! One job at one aggregator: a piece from every member, reduced in their order, back to each.
//!
//! It holds one piece for each member and a few results. It reads no more from a member whose piece
//! waits for the others', and reduces no more while the slowest has not taken the results; TCP then
//! holds the senders back.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use ferrule_kernels::host::{Pass, Reducer};

use super::{interest, send, wait};
use crate::wire::{self, DISCORD, FAILURE, Header, PIECE_BYTES};

const FRAME_BYTES: usize = Header::BYTES + PIECE_BYTES;
const RESULTS: usize = 4;
/// How often a job that lacks members looks whether those that came are still there.
const GATHERING_CHECK: Duration = Duration::from_millis(200);

pub(super) struct Arrival {
    pub number: u32,
    pub stream: TcpStream,
    pub address: SocketAddr,
}

struct Member {
    name: String,
    number: u32,
    stream: TcpStream,
    inbox: Box<[u8]>,
    filled: usize,
    /// How many of the job's results it has been sent, and how much of the next.
    sent: (usize, usize),
    has_left: bool,
}

#[derive(Default)]
pub(super) struct Job {
    /// Those that have not left.
    members: Vec<Member>,
    /// Frames that some member has yet to be sent.
    results: VecDeque<Vec<u8>>,
    spares: Vec<Vec<u8>>,
    sources: Vec<*const u8>,
    reduced_bytes: u64,
    /// Why nothing more will be reduced.
    ending: Option<String>,
}

impl Job {
    /// The most that a job of so many members allocates for data.
    pub(super) fn memory(members: u32) -> usize {
        (members as usize + RESULTS) * FRAME_BYTES
    }

    /// Runs a job until its last member has left, and says how it went.
    pub(super) fn serve(members: u32, arrivals: Receiver<Arrival>, on_full: impl Fn()) -> String {
        let (mut job, mut sockets) = (Self::default(), Vec::new());
        while job.members.len() < members as usize && job.ending.is_none() {
            match arrivals.recv_timeout(GATHERING_CHECK) {
                Ok(arrival) => job.admit(arrival),
                Err(_) => job.exchange(&mut sockets, Duration::ZERO),
            }
        }
        arrivals.try_iter().for_each(|arrival| job.admit(arrival));
        drop(arrivals);
        job.members.sort_by_key(|member| member.number);
        if job.ending.is_none() {
            on_full();
        }
        while !job.members.is_empty() {
            job.turn(&mut sockets, Duration::from_secs(60));
        }
        format!("{} bytes reduced, then {}", job.reduced_bytes, job.ending.unwrap_or_default())
    }

    pub(super) fn admit(&mut self, arrival: Arrival) {
        self.members.push(Member::new(arrival));
    }

    /// Reduces what has come, and waits up to `limit` for more.
    pub(super) fn turn(&mut self, sockets: &mut Vec<libc::pollfd>, limit: Duration) {
        while self.ending.is_none() && self.results.len() < RESULTS && self.reduce() {
            self.deliver();
        }
        self.exchange(sockets, limit);
    }

    /// Waits for the sockets, then reads and writes what they allow.
    fn exchange(&mut self, sockets: &mut Vec<libc::pollfd>, limit: Duration) {
        sockets.clear();
        sockets.extend(self.members.iter().map(|member| {
            let reads = if member.filled < FRAME_BYTES { libc::POLLIN } else { 0 };
            let writes = if member.sent.0 < self.results.len() { libc::POLLOUT } else { 0 };
            interest(&member.stream, reads | writes | libc::POLLRDHUP)
        }));
        wait(sockets, limit);
        for (member, socket) in self.members.iter_mut().zip(sockets) {
            // A member closes only when it wants no more results, so what it sent last is of no use.
            member.has_left |= socket.revents & !(libc::POLLIN | libc::POLLOUT) != 0;
            if socket.revents & libc::POLLIN != 0 {
                member.read();
            }
            // Closing with data unread would reset the connection, and lose the reason.
            if self.ending.is_some() {
                member.filled = 0;
            }
        }
        self.deliver();
    }

    /// Sends results on, and frees those that all have had.
    fn deliver(&mut self) {
        self.members.iter_mut().for_each(|member| member.write(&self.results));
        if let Some(gone) = self.members.iter().find(|member| member.has_left) {
            self.end(FAILURE, format!("{} left", gone.name));
            self.members.retain(|member| !member.has_left);
        }
        let delivered = self.members.iter().map(|member| member.sent.0).min().unwrap_or(0);
        self.members.iter_mut().for_each(|member| member.sent.0 -= delivered);
        self.spares.extend(self.results.drain(..delivered));
    }

    /// The members still get the results so far, and then the reason.
    fn end(&mut self, kind: u8, why: String) {
        if self.ending.is_none() {
            self.results.push_back(wire::frame(kind, why.as_bytes()));
            self.ending = Some(why);
        }
    }

    /// The header of the next piece, once all members' are whole. Members are not told that they
    /// differ before all are in their calls, since they need each other to find out how.
    fn next_piece(&mut self) -> Option<Header> {
        let headers = || self.members.iter().filter_map(|member| Some((member, member.header()?)));
        if let Some((odd, _)) = headers().find(|(_, header)| header.reduction().is_none()) {
            self.end(FAILURE, format!("{} sent something that is no piece", odd.name));
            return None;
        }
        let (first, header) =
            headers().next().filter(|_| headers().count() == self.members.len())?;
        if let Some((other, _)) = headers().find(|(_, theirs)| *theirs != header) {
            self.end(DISCORD, format!("{} and {} are in different calls", first.name, other.name));
            return None;
        }
        let is_whole = |member: &Member| member.filled >= Header::BYTES + header.bytes();
        self.members.iter().all(is_whole).then_some(header)
    }

    /// Reduces the next piece, and says whether it was there.
    fn reduce(&mut self) -> bool {
        let header = self.next_piece();
        let Some((header, (data, op))) = header.and_then(|it| Some((it, it.reduction()?))) else {
            return false;
        };
        let (bytes, length) = (header.bytes(), Header::BYTES + header.bytes());
        let mut result = self.spares.pop().unwrap_or_else(|| Vec::with_capacity(FRAME_BYTES));
        result.resize(length, 0);
        result[..Header::BYTES].copy_from_slice(&header.0);
        self.sources.clear();
        self.sources.extend(self.members.iter().map(|one| one.inbox[Header::BYTES..].as_ptr()));
        let (sources, sinks) = (&self.sources, &[result[Header::BYTES..].as_mut_ptr()]);
        let pass = Pass::new(sources, sinks, bytes);
        // SAFETY: each inbox and the result hold `bytes` after their headers, and are apart.
        unsafe { Reducer::new(data, op, 0, 1).run(&pass) };

        for member in &mut self.members {
            member.inbox.copy_within(length..member.filled, 0);
            member.filled -= length;
        }
        self.results.push_back(result);
        self.reduced_bytes += bytes as u64;
        true
    }
}

impl Member {
    fn new(Arrival { number, stream, address }: Arrival) -> Self {
        let (name, inbox) = (format!("member {number} at {address}"), vec![0; FRAME_BYTES].into());
        Self { name, number, stream, inbox, filled: 0, sent: (0, 0), has_left: false }
    }

    fn header(&self) -> Option<Header> {
        self.inbox[..self.filled].first_chunk().copied().map(Header)
    }

    fn read(&mut self) {
        let outcome = self.stream.read(&mut self.inbox[self.filled..]);
        self.filled += self.moved(outcome);
    }

    fn write(&mut self, results: &VecDeque<Vec<u8>>) {
        while let Some(frame) = results.get(self.sent.0) {
            self.sent.1 += self.moved(send(&self.stream, &frame[self.sent.1..]));
            if self.sent.1 < frame.len() {
                return;
            }
            self.sent = (self.sent.0 + 1, 0);
        }
    }

    /// The bytes that a read or a write moved.
    fn moved(&mut self, outcome: io::Result<usize>) -> usize {
        use io::ErrorKind::{Interrupted, WouldBlock};
        self.has_left |= match &outcome {
            Ok(count) => *count == 0,
            Err(cause) => !matches!(cause.kind(), WouldBlock | Interrupted),
        };
        outcome.unwrap_or(0)
    }
}
