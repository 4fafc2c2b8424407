//! The always-on record of a rank's latest calls.

use super::ring::Ring;
use crate::call::{Call, Route};
use crate::method::{Method, plain};
use ferrule_base::{Fingerprint, Rank, Signature};
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A call that was recorded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub signature: Signature,
    pub route: Route,
    /// Among the rank's collectives, its sends to the same peer, or its receives from it.
    pub number: u64,
    pub input: u64,
    pub output: u64,
    pub method: Method,
    /// Whether it went into a CUDA graph. It then has no number.
    pub is_captured: bool,
}

impl Entry {
    pub(super) fn new(call: &Call, number: u64, method: Method) -> Self {
        let (input, output) = (call.input.address as u64, call.output.address as u64);
        let Call { signature, route, .. } = *call;
        Self { signature, route, number, input, output, method, is_captured: false }
    }

    /// The function's name, as NCCL logs it.
    pub(crate) fn name(&self) -> &'static str {
        match self.route {
            Route::Collective => self.signature.collective.name(),
            Route::Send(_) => "Send",
            Route::Receive(_) => "Recv",
            Route::Copy => "SendRecv",
        }
    }
}

/// The call with its arguments.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, bytes) = (self.name(), self.signature.bytes);
        match self.route {
            Route::Collective => self.signature.fmt(f),
            Route::Send(peer) => write!(f, "{name}({bytes} bytes, to rank {peer})"),
            Route::Receive(peer) => write!(f, "{name}({bytes} bytes, from rank {peer})"),
            Route::Copy => write!(f, "{name}({bytes} bytes, to itself)"),
        }
    }
}

/// An entry: its stamped fingerprint, its number, its buffers, and its route.
type Words = [u64; 6];

/// Cache lines of its own, since the writer's stores would slow whatever else lay in them.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Record {
    collectives: AtomicU64,
    calls: Ring<6>,
}

impl Record {
    #[inline(always)]
    pub(super) fn number_collective(&self) -> u64 {
        let number = self.collectives();
        self.collectives.store(number + 1, Relaxed);
        number
    }

    #[inline(always)]
    pub(super) fn collectives(&self) -> u64 {
        self.collectives.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn write(&self, call: &Call, number: u64, method: Method, is_captured: bool) {
        self.calls.write(pack(&Entry { is_captured, ..Entry::new(call, number, method) }));
    }

    /// The latest entries, oldest first.
    pub(super) fn read(&self) -> Vec<Entry> {
        self.calls.read().into_iter().filter_map(unpack).collect()
    }
}

#[inline(always)]
fn pack(entry: &Entry) -> Words {
    let (kind, peer) = match entry.route {
        Route::Collective => (0, 0),
        Route::Send(peer) => (1, peer.0),
        Route::Receive(peer) => (2, peer.0),
        Route::Copy => (3, 0),
    };
    let route = u64::from(peer) << 32 | u64::from(entry.is_captured) << 2 | kind;
    let Fingerprint { bytes, call } = entry.method.stamp(Fingerprint::new(&entry.signature, 0));
    [bytes, call, entry.number, entry.input, entry.output, route]
}

fn unpack([bytes, call, number, input, output, route]: Words) -> Option<Entry> {
    let (stamped, peer) = (Fingerprint { bytes, call }, Rank((route >> 32) as u32));
    let routes = [Route::Collective, Route::Send(peer), Route::Receive(peer), Route::Copy];
    Some(Entry {
        signature: plain(stamped).signature()?,
        route: routes[route as usize & 3],
        number,
        input,
        output,
        method: Method::of(stamped)?,
        is_captured: route & 4 != 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::{Kind, Request};
    use ferrule_base::{Algorithm, DataType, Protocol};

    /// Every word of call `number` shows that number.
    fn write(record: &Record, number: u64) {
        let (buffer, count) = (std::ptr::without_provenance_mut(number as usize), number as usize);
        let mut request = Request::new(Kind::Send, buffer, buffer, count, DataType::Int8);
        request.peer = number as i64 % 1000;
        let call = Call::new(&request, Rank(0), 1000).unwrap();
        let method = Method::new(Algorithm::Ring, Protocol::Simple, number as u32 % 32 + 1);
        record.write(&call, number, method, false);
    }

    #[test]
    fn a_reader_that_races_the_writer_gets_only_whole_calls_in_order() {
        const CALLS: u64 = 300_000;
        let record = Record::default();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..=CALLS).for_each(|number| write(&record, number)));
            while !writer.is_finished() {
                let entries = record.read();
                for (entry, number) in entries.iter().zip(entries.first().map_or(0, |e| e.number)..)
                {
                    assert_eq!([entry.number, entry.signature.bytes, entry.input], [number; 3]);
                    assert_eq!(entry.route, Route::Send(Rank(number as u32 % 1000)));
                    assert_eq!(entry.method.channels(), number as u32 % 32 + 1);
                }
            }
        });
        assert!(record.read().iter().map(|entry| entry.number).eq(CALLS - 255..=CALLS));
    }
}
