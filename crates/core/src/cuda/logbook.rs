//! A GPU rank's entries in its [`Journal`]. They are made at launch: the kernels' own counts are in
//! device memory, which cannot be read without a call that might wait for them.

use crate::call::{Call, Route};
use crate::journal::{Journal, Spans, Traffic};
use crate::method::Method;
use ferrule_base::step::{Geometry, Place, Schedule};
use ferrule_base::{Channel, Rank};
use std::collections::HashMap;
use std::sync::Arc;

pub(super) struct Logbook {
    pub journal: Arc<Journal>,
    /// Whether the calls that are being launched go into a graph.
    pub is_capturing: bool,
    /// The sends (true) and receives that each peer has had.
    transfers: HashMap<(Rank, bool), u64>,
    spans: Spans,
}

/// For each peer of a schedule, the blocks that it receives from that peer and those that it sends.
pub(super) struct Meter(Vec<(Arc<Traffic>, [Vec<u32>; 2])>);

/// The bytes that one task receives and sends on each of its connections.
pub(super) struct Load(Vec<(Arc<Traffic>, [u64; 2])>);

impl Logbook {
    pub(super) fn new(journal: Arc<Journal>) -> Self {
        Self { journal, is_capturing: false, transfers: HashMap::new(), spans: Spans::default() }
    }

    pub(super) fn meter(&self, schedule: &Schedule, channel: Channel) -> Meter {
        let connection = |&peer| (self.journal.traffic((channel, peer)), Default::default());
        let mut peers: Vec<(_, [Vec<u32>; 2])> = schedule.peers.iter().map(connection).collect();
        for step in &schedule.steps {
            let (sources, sinks) = schedule.operands_of(step);
            for (way, operands) in [sources, sinks].into_iter().enumerate() {
                for operand in operands.iter().filter(|operand| operand.place == Place::Peer) {
                    let blocks = (0..step.repeat).flat_map(|turn| schedule.blocks_of(step, turn));
                    peers[operand.index as usize].1[way].extend(blocks);
                }
            }
        }
        Meter(peers)
    }

    /// Notes a call that is about to be launched.
    pub(super) fn record<'a>(
        &mut self,
        call: &Call,
        method: Method,
        loads: impl Iterator<Item = &'a Load>,
    ) {
        let mut number = 0;
        match call.route {
            _ if self.is_capturing => self.journal.record_captured(call, method),
            Route::Collective => number = self.journal.record_collective(call, method),
            Route::Copy => self.journal.record_transfer(call, 0, method),
            Route::Send(peer) | Route::Receive(peer) => {
                let count =
                    self.transfers.entry((peer, call.route == Route::Send(peer))).or_default();
                number = std::mem::replace(count, *count + 1);
                self.journal.record_transfer(call, number, method);
            }
        }
        self.journal.narrate(call, number, method, &mut self.spans);
        for (traffic, [received, sent]) in
            loads.filter(|_| !self.is_capturing).flat_map(|load| &load.0)
        {
            traffic.received.add(*received);
            traffic.sent.add(*sent);
        }
    }

    /// Ends the trace's spans of the calls that have been launched.
    pub(super) fn launched(&mut self) {
        self.spans.end();
    }
}

impl Meter {
    pub(super) fn load(&self, geometry: &Geometry) -> Load {
        let whole = Geometry { chunk: u64::MAX, ..*geometry };
        let bytes = |blocks: &Vec<u32>| blocks.iter().map(|&block| whole.chunk(block, 0).1).sum();
        Load(
            self.0
                .iter()
                .map(|(traffic, ways)| (traffic.clone(), ways.each_ref().map(bytes)))
                .collect(),
        )
    }
}
