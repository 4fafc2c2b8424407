//! One round of all ranks' schedules, on symbols.

use super::history::{Event, History};
use super::memory::{Chunk, Memory};
use super::values::{Value, Values, is_in_rank_order};
use super::{Call, Fault, FaultKind, Proof};
use ferrule_base::step::{MIN_SLOTS, Operand, Place, Schedule, Step};
use ferrule_base::{Collective, Rank};

/// A slice in a FIFO.
#[derive(Clone, Copy, Default)]
struct Slice {
    sent_by: Event,
    hops: u32,
    /// Its range of [`Run::pieces`].
    first_piece: u32,
    span: u32,
    /// The sender's buffer that it may point to.
    lent_from: Option<Place>,
}

#[derive(Clone, Copy, Default)]
struct Fifo {
    slots: [Slice; MIN_SLOTS as usize],
    sent: u32,
    received: u32,
    /// The lane that waits for a slice or for a slot. Both ends cannot wait at once.
    waiter: Option<u32>,
}

/// Where a lane has got to.
#[derive(Clone, Copy)]
struct Cursor {
    rank: Rank,
    step: u32,
    end: u32,
    repetition: u32,
    /// Operands of the step that are known to be ready.
    ready: u32,
    last: Option<Event>,
    hops: u32,
}

/// A chunk in a slice or in scratch: the block that it is as long as, and its value.
type Piece = (u32, Value);

struct Run<'a> {
    call: Call,
    schedules: &'a [Schedule],
    /// Each rank's FIFOs to its peers, in their order, and a last one that nobody sends to.
    fifos: Vec<Fifo>,
    /// For each rank and each of its peers, the FIFOs from and to that peer.
    connections: Vec<Vec<[u32; 2]>>,
    scratch: Vec<Vec<Option<Piece>>>,
    pieces: Vec<Piece>,
    runnable: Vec<u32>,
    /// The values of the sources at hand; kept to save allocations.
    operands: Vec<Value>,
    history: History,
    memory: Memory,
    values: Values,
}

pub(super) fn run(call: Call, schedules: &[Schedule]) -> Result<Proof, Fault> {
    let mut cursors = Vec::new();
    for (rank, schedule) in (0..).map(Rank).zip(schedules) {
        cursors.extend(schedule.lanes.iter().map(|lane| {
            let (step, end) = (lane.first_step, lane.first_step + lane.steps);
            Cursor { rank, step, end, repetition: 0, ready: 0, last: None, hops: 0 }
        }));
    }
    let mut run = Run::new(call, schedules);
    run.runnable.extend(0..cursors.len() as u32);
    while let Some(lane) = run.runnable.pop() {
        let cursor = &mut cursors[lane as usize];
        run.advance(lane, cursor).map_err(|kind| cursor.fault(kind))?;
    }
    if let Some(stuck) = cursors.iter().find(|cursor| cursor.step < cursor.end) {
        let schedule = &schedules[stuck.rank.index()];
        let operand = schedule.steps[stuck.step as usize].first_operand + stuck.ready;
        let peer = schedule.peers[schedule.operands[operand as usize].index as usize];
        return Err(stuck.fault(FaultKind::Deadlock { peer }));
    }
    run.check_fifos_are_empty()?;
    let ranks = &schedules[..call.ranks as usize];
    let most = |side: usize| ranks.iter().map(|one| traffic(one)[side]).max().unwrap_or(0);
    Ok(Proof {
        hops: cursors.iter().map(|cursor| cursor.hops).max().unwrap_or(0),
        most_received: most(0),
        most_sent: most(1),
        in_rank_order: run.check_outputs()?,
    })
}

/// The chunks that a rank receives and sends in a round.
fn traffic(schedule: &Schedule) -> [u32; 2] {
    let mut chunks = [0; 2];
    for step in &schedule.steps {
        let (sources, sinks) = schedule.operands_of(step);
        chunks[0] += peers(sources).count() as u32 * step.span * step.repeat;
        chunks[1] += peers(sinks).count() as u32 * step.span * step.repeat;
    }
    chunks
}

/// The indices in [`Schedule::peers`] of those operands that are connections.
fn peers(operands: &[Operand]) -> impl Iterator<Item = usize> {
    operands.iter().filter(|operand| operand.place == Place::Peer).map(|peer| peer.index as usize)
}

impl Cursor {
    fn fault(&self, kind: FaultKind) -> Fault {
        Fault { rank: self.rank, step: Some(self.step), kind }
    }
}

impl<'a> Run<'a> {
    fn new(call: Call, schedules: &'a [Schedule]) -> Self {
        // For each rank, the senders that list it, in rank order, with their FIFOs.
        let mut senders = vec![Vec::new(); schedules.len()];
        let mut count = 0;
        for (rank, schedule) in (0..).map(Rank).zip(schedules) {
            for peer in &schedule.peers {
                senders[peer.index()].push((rank, count));
                count += 1;
            }
        }
        let mut outgoing = 0..;
        let connections = schedules.iter().zip(&senders).map(|(schedule, senders)| {
            let from = |peer| senders.binary_search_by_key(peer, |(rank, _)| *rank);
            let incoming =
                schedule.peers.iter().map(|peer| from(peer).map_or(count, |i| senders[i].1));
            incoming.zip(&mut outgoing).map(Into::into).collect()
        });
        Self {
            call,
            schedules,
            fifos: vec![Fifo::default(); count as usize + 1],
            connections: connections.collect(),
            scratch: schedules.iter().map(|one| vec![None; one.scratch as usize]).collect(),
            pieces: Vec::new(),
            runnable: Vec::new(),
            operands: Vec::new(),
            history: History::default(),
            memory: Memory::new(call.ranks, schedules[0].blocks),
            values: Values::default(),
        }
    }

    fn fifo(&mut self, rank: Rank, peer: usize, outgoing: bool) -> &mut Fifo {
        &mut self.fifos[self.connections[rank.index()][peer][usize::from(outgoing)] as usize]
    }

    /// The oldest slice from `peer`, which has one waiting.
    fn head(&mut self, rank: Rank, peer: usize) -> Slice {
        let fifo = self.fifo(rank, peer, false);
        fifo.slots[(fifo.received % MIN_SLOTS) as usize]
    }

    /// Runs a lane until it ends or has to wait.
    fn advance(&mut self, lane: u32, cursor: &mut Cursor) -> Result<(), FaultKind> {
        let schedule = &self.schedules[cursor.rank.index()];
        while cursor.step < cursor.end {
            let step = &schedule.steps[cursor.step as usize];
            while cursor.ready < step.sources + step.sinks {
                let operand = schedule.operands[(step.first_operand + cursor.ready) as usize];
                if operand.place == Place::Peer {
                    let outgoing = cursor.ready >= step.sources;
                    let fifo = self.fifo(cursor.rank, operand.index as usize, outgoing);
                    if fifo.sent - fifo.received == if outgoing { MIN_SLOTS } else { 0 } {
                        fifo.waiter = Some(lane);
                        return Ok(());
                    }
                }
                cursor.ready += 1;
            }
            self.execute(lane, cursor, step)?;
            cursor.ready = 0;
            cursor.repetition += 1;
            if cursor.repetition == step.repeat {
                (cursor.step, cursor.repetition) = (cursor.step + 1, 0);
            }
        }
        Ok(())
    }

    /// Runs one repetition of a step whose connections are all ready.
    fn execute(&mut self, lane: u32, cursor: &mut Cursor, step: &Step) -> Result<(), FaultKind> {
        let Cursor { rank, repetition, .. } = *cursor;
        let schedule = &self.schedules[rank.index()];
        let (sources, sinks) = schedule.operands_of(step);
        let blocks = schedule.blocks_of(step, repetition);

        cursor.last.into_iter().for_each(|last| self.history.caused_by(last));
        for peer in peers(sources) {
            let slice = self.head(rank, peer);
            if slice.span != step.span {
                return Err(FaultKind::BlockMismatch { peer: schedule.peers[peer] });
            }
            self.history.caused_by(slice.sent_by);
            cursor.hops = cursor.hops.max(slice.hops);
        }
        let event = self.history.record(lane);
        cursor.last = Some(event);

        let first_piece = self.pieces.len() as u32;
        for (piece, &block) in (0..).zip(blocks) {
            let at = At { rank, event, block, piece, scratch: repetition * step.span + piece };
            self.operands.clear();
            for source in sources {
                let value = self.read(at, *source, step.pre)?;
                self.operands.push(value);
            }
            let value = self.values.reduce(&self.operands, step.post);
            sinks.iter().try_for_each(|sink| self.write(at, *sink, value))?;
            self.pieces.push((block, value));
        }

        for peer in peers(sources) {
            let fifo = self.fifo(rank, peer, false);
            fifo.received += 1;
            let waiter = fifo.waiter.take();
            self.runnable.extend(waiter);
        }
        let in_output = sinks.iter().any(|sink| sink.place == Place::Output);
        let lent_from =
            step.lend.then_some(if in_output { Place::Output } else { sources[0].place });
        let slice = Slice {
            sent_by: event,
            hops: cursor.hops + 1,
            first_piece,
            span: step.span,
            lent_from,
        };
        for peer in peers(sinks) {
            if let Some(place) = lent_from {
                self.memory.lend(Chunk { rank, block: blocks[0], place });
            }
            let fifo = self.fifo(rank, peer, true);
            fifo.slots[(fifo.sent % MIN_SLOTS) as usize] = slice;
            fifo.sent += 1;
            let waiter = fifo.waiter.take();
            self.runnable.extend(waiter);
        }
        Ok(())
    }

    fn read(&mut self, at: At, source: Operand, pre: bool) -> Result<Value, FaultKind> {
        let At { rank, event, block, .. } = at;
        let chunk = Chunk { rank, block, place: source.place };
        let unwritten = FaultKind::Unwritten { block };
        match source.place {
            Place::Input => {
                self.memory.read(chunk, event, &mut self.history)?;
                Ok(self.values.input(rank, block, pre))
            }
            Place::Output => {
                self.memory.read(chunk, event, &mut self.history)?;
                self.memory.value(chunk).ok_or(unwritten)
            }
            Place::Scratch => {
                let held = self.scratch[rank.index()][(source.index + at.scratch) as usize];
                held.filter(|piece| piece.0 == block).map(|piece| piece.1).ok_or(unwritten)
            }
            Place::Peer => {
                let peer = self.schedules[rank.index()].peers[source.index as usize];
                let slice = self.head(rank, source.index as usize);
                let (sent, value) = self.pieces[(slice.first_piece + at.piece) as usize];
                // An all-to-all transposes its blocks, which are all equally long.
                if sent != block && self.call.collective != Collective::AllToAll {
                    return Err(FaultKind::BlockMismatch { peer });
                }
                if let Some(place) = slice.lent_from {
                    self.memory.give_back(Chunk { rank: peer, block: sent, place }, event);
                }
                Ok(value)
            }
        }
    }

    fn write(&mut self, at: At, sink: Operand, value: Value) -> Result<(), FaultKind> {
        let At { rank, event, block, .. } = at;
        match sink.place {
            Place::Output => {
                let output = Chunk { rank, block, place: Place::Output };
                self.memory.write(output, value, event, &mut self.history)?;
                if self.call.runs_in_place() && !self.values.is_copy(value, (rank, block)) {
                    let input = Chunk { place: Place::Input, ..output };
                    self.memory.write(input, value, event, &mut self.history)?;
                }
            }
            Place::Scratch => {
                self.scratch[rank.index()][(sink.index + at.scratch) as usize] =
                    Some((block, value));
            }
            Place::Input | Place::Peer => {}
        }
        Ok(())
    }

    fn check_fifos_are_empty(&mut self) -> Result<(), Fault> {
        for (rank, schedule) in (0..).map(Rank).zip(self.schedules) {
            for (index, &peer) in schedule.peers.iter().enumerate() {
                let fifo = self.fifo(rank, index, true);
                if fifo.sent != fifo.received {
                    return Err(Fault { rank, step: None, kind: FaultKind::Unreceived { peer } });
                }
            }
        }
        Ok(())
    }

    /// Also says whether every reduction was in rank order.
    fn check_outputs(&mut self) -> Result<bool, Fault> {
        let (call, mut in_rank_order) = (self.call, true);
        for block in 0..self.schedules[0].blocks {
            let mut first = None;
            for rank in (0..call.ranks).map(Rank).filter(|rank| call.has_output(*rank, block)) {
                let fault = |kind| Fault { rank, step: None, kind };
                let wrong = fault(FaultKind::WrongInputs { block });
                let output = Chunk { rank, block, place: Place::Output };
                let value = self.memory.value(output).ok_or(wrong)?;
                if !call.collective.reduces() {
                    self.values
                        .is_copy(value, call.origin(rank, block))
                        .then_some(())
                        .ok_or(wrong)?;
                } else if first.as_ref().is_none_or(|(proved, _)| *proved != value) {
                    let form = self.values.form(call, value, block).map_err(fault)?;
                    in_rank_order &= is_in_rank_order(&form);
                    match &first {
                        Some((_, same)) if *same == form => {}
                        Some(_) => return Err(fault(FaultKind::Order { block })),
                        None => first = Some((value, form)),
                    }
                }
            }
        }
        Ok(in_rank_order)
    }
}

/// One piece of one event.
#[derive(Clone, Copy)]
struct At {
    rank: Rank,
    event: Event,
    block: u32,
    /// Its place in the slice.
    piece: u32,
    /// Its offset from a scratch operand's first chunk.
    scratch: u32,
}
