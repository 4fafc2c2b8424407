//! What a rank's executor writes down as it works: its latest calls, its traffic and its waits.
//!
//! A host call holds its rank's lock for as long as it waits, so none of this is behind that lock.
//! The watchdog, a dump and `ferrule status` read it from other threads.

mod ledger;
mod record;
mod ring;
pub(crate) mod trace;

pub(crate) use ledger::Claim;
pub(crate) use record::Entry;
pub(crate) use trace::Spans;

use crate::call::{Call, Route};
use crate::method::Method;
use crate::rank::Terms;
use ferrule_base::log::{self, Level, Subsystem};
use ferrule_base::{Channel, DataType, Fingerprint, OpKind, Rank, info};
use ferrule_transport::process::lock;
use ledger::Ledger;
use record::Record;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use trace::Tracks;

/// False only in the build that measures what the checks cost.
pub(crate) const CHECKS: bool = option_env!("FERRULE_MEASURE_WITHOUT_CHECKS").is_none();

/// A connection's name.
pub(crate) type Place = (Channel, Rank);

pub(crate) struct Journal {
    id: u64,
    size: u32,
    record: Record,
    ledger: Ledger,
    connections: Mutex<BTreeMap<Place, Arc<Traffic>>>,
    waits: Mutex<BTreeMap<Place, Wait>>,
    /// `None` unless there is a trace.
    tracks: Option<Tracks>,
}

/// One connection's totals. Each has one writer, so adding needs no locked instruction.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Traffic {
    pub received: Total,
    pub sent: Total,
    pub stalled_nanoseconds: Total,
}

#[derive(Default)]
pub(crate) struct Total(AtomicU64);

impl Total {
    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) {
        if CHECKS {
            self.0.store(self.get().wrapping_add(amount), Relaxed);
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A connection that holds work up.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub peer: Rank,
    pub channel: Channel,
    pub call: Fingerprint,
    /// Whether the call's sequence number is the rank's own. GPU channels count for themselves.
    pub is_numbered: bool,
    /// The steps that the channel has done, and on the host, how many the call has for it.
    pub steps: (u64, Option<u64>),
    /// For how long the executor has been seen to wait.
    pub waited: Duration,
}

impl Wait {
    /// The call, in words.
    pub(crate) fn call(&self) -> String {
        match self.call.signature() {
            Some(signature) if !self.is_numbered => signature.to_string(),
            _ => self.call.to_string(),
        }
    }
}

impl Journal {
    pub(crate) fn new(terms: &Terms) -> Arc<Self> {
        Arc::new(Self {
            id: terms.id,
            size: terms.size,
            record: Record::default(),
            ledger: Ledger::default(),
            connections: Mutex::default(),
            waits: Mutex::default(),
            tracks: Tracks::new(terms),
        })
    }

    /// Notes that a collective starts, and gives its sequence number. Only the holder of the
    /// rank's lock records.
    #[inline(always)]
    pub(crate) fn record_collective(&self, call: &Call, method: Method) -> u64 {
        let number = self.record.number_collective();
        if CHECKS {
            self.record.write(call, number, method, false);
            self.ledger.write(&call.signature, method, number);
        }
        number
    }

    /// Notes that the send to a peer, or the receive from it, with this `number` starts.
    #[inline]
    pub(crate) fn record_transfer(&self, call: &Call, number: u64, method: Method) {
        self.record.write(call, number, method, false);
    }

    /// Notes a call that goes into a CUDA graph, and so takes its numbers when it is replayed.
    pub(crate) fn record_captured(&self, call: &Call, method: Method) {
        self.record.write(call, 0, method, true);
        if call.route == Route::Collective {
            self.ledger.write_captured(&call.signature, method, self.collectives());
        }
    }

    /// Whether [`Self::narrate`] has anything to do.
    #[inline(always)]
    pub(crate) fn is_narrating(&self) -> bool {
        self.tracks.is_some() || log::enabled(Level::Info, Subsystem::Coll)
    }

    /// Logs a call that starts, and opens its span in the trace, if either is wanted.
    #[inline]
    pub(crate) fn narrate(&self, call: &Call, number: u64, method: Method, spans: &mut Spans) {
        if self.is_narrating() {
            self.tell(&Entry::new(call, number, method), call.stream.handle, spans);
        }
    }

    #[cold]
    fn tell(&self, entry: &Entry, stream: usize, spans: &mut Spans) {
        let Entry { signature, number, input, output, method, .. } = *entry;
        let (data, op) = signature.reduction.unwrap_or((DataType::Int8, OpKind::Sum));
        let root = match entry.route {
            Route::Send(peer) | Route::Receive(peer) => peer,
            Route::Collective | Route::Copy => signature.root,
        };
        // Up to the method it is NCCL's line, which tools parse.
        info!(
            Coll,
            "{}: opCount {number:x} sendbuff {input:#x} recvbuff {output:#x} count {} datatype {} \
             op {} root {root} comm {:#x} [nranks={}] stream {stream:#x} {method}",
            entry.name(),
            signature.bytes / data.size() as u64,
            data as u8,
            op as u8,
            self.id,
            self.size
        );
        if let Some(tracks) = &self.tracks {
            spans.open(tracks, entry);
        }
    }

    /// The collectives that have been started, less those in graphs.
    pub(crate) fn collectives(&self) -> u64 {
        self.record.collectives()
    }

    /// The calls with a root that have been started or captured.
    pub(crate) fn rooted_calls(&self) -> u64 {
        self.ledger.rooted_calls()
    }

    /// The latest collectives, and the latest with a root, in order. After a capture there are only
    /// the latter: kernels that wait compare their calls by the numbers that replays have given them.
    pub(crate) fn claims(&self) -> Vec<Claim> {
        // In this order, so that no call is missing between the last of either.
        let (mut claims, mut entries) = (self.ledger.read(), self.calls());
        let has_captured = self.ledger.captured() > 0;
        entries.retain(|entry| {
            !has_captured && !entry.is_captured && entry.route == Route::Collective
        });
        claims.extend(entries.iter().map(Claim::new));
        claims.sort_by_key(|claim| claim.position);
        claims.dedup_by_key(|claim| claim.position);
        claims
    }

    /// The latest calls, oldest first.
    pub(crate) fn calls(&self) -> Vec<Entry> {
        self.record.read()
    }

    pub(crate) fn traffic(&self, place: Place) -> Arc<Traffic> {
        lock(&self.connections).entry(place).or_default().clone()
    }

    pub(crate) fn connections(&self) -> BTreeMap<Place, Arc<Traffic>> {
        lock(&self.connections).clone()
    }

    /// What holds the rank up, by channel and then by peer.
    pub(crate) fn waits(&self) -> Vec<Wait> {
        lock(&self.waits).values().copied().collect()
    }

    /// Replaces the waits, and charges their connections with the time that they have grown by.
    pub(crate) fn set_waits(&self, waits: impl IntoIterator<Item = Wait>) {
        let mut new = BTreeMap::<Place, Wait>::new();
        for wait in waits {
            let longest = new.entry((wait.channel, wait.peer)).or_insert(wait);
            if wait.waited > longest.waited {
                *longest = wait;
            }
        }
        let mut old = lock(&self.waits);
        for (place, wait) in &new {
            let before = old.get(place).map_or(Duration::ZERO, |before| before.waited);
            let grown = wait.waited.checked_sub(before).unwrap_or(wait.waited);
            self.traffic(*place).stalled_nanoseconds.add(grown.as_nanos() as u64);
        }
        if let Some(tracks) = &self.tracks {
            let goes_on = |wait: &Wait| longest(&new).is_some_and(|new| new.waited >= wait.waited);
            longest(&old).filter(|wait| !goes_on(wait)).inspect(|wait| tracks.waited(wait));
        }
        *old = new;
    }

    /// Traces the rank's failure and the wait that it cuts short, and writes them out: the process may
    /// be about to end.
    pub(crate) fn failed(&self, error: &crate::Error) {
        if let Some(tracks) = &self.tracks {
            longest(&lock(&self.waits)).inspect(|wait| tracks.waited(wait));
            tracks.failed(error);
            trace::flush();
        }
    }
}

fn longest(waits: &BTreeMap<Place, Wait>) -> Option<Wait> {
    waits.values().rev().max_by_key(|wait| wait.waited).copied()
}
