//! The users' buffers, with who has read and written each chunk.
//!
//! Input and output are tracked as separate memory, while a write to the output also counts against
//! the same block of the input. One run thus covers a call both in place and out of place.

use super::FaultKind;
use super::history::{Event, History};
use super::values::Value;
use ferrule_base::Rank;
use ferrule_base::step::Place;

/// A chunk of the input or of the output.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub(super) rank: Rank,
    pub(super) block: u32,
    pub(super) place: Place,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    written: Option<(Event, Value)>,
    /// One more than the index of the latest read since then, or 0.
    last_read: u32,
    /// Slices that point here and have not been received.
    loans: u32,
}

struct Read {
    event: Event,
    lent: bool,
    /// As [`Cell::last_read`], for the read before it.
    previous: u32,
}

pub(super) struct Memory {
    /// For each rank, the input's cells and then the output's.
    cells: Vec<Cell>,
    reads: Vec<Read>,
    blocks: u32,
}

impl Memory {
    pub(super) fn new(ranks: u32, blocks: u32) -> Self {
        let cells = vec![Cell::default(); 2 * ranks as usize * blocks as usize];
        Self { cells, reads: Vec::new(), blocks }
    }

    fn cell(&mut self, chunk: Chunk) -> &mut Cell {
        let buffer = 2 * chunk.rank.index() + usize::from(chunk.place == Place::Output);
        &mut self.cells[buffer * self.blocks as usize + chunk.block as usize]
    }

    /// What was last written to `chunk`.
    pub(super) fn value(&mut self, chunk: Chunk) -> Option<Value> {
        self.cell(chunk).written.map(|(_, value)| value)
    }

    /// Notes a read by the chunk's own rank.
    pub(super) fn read(
        &mut self,
        chunk: Chunk,
        event: Event,
        history: &mut History,
    ) -> Result<(), FaultKind> {
        let Chunk { block, place, .. } = chunk;
        match (place, self.cell(chunk).written) {
            (Place::Input, Some(_)) => return Err(FaultKind::InPlace { block }),
            (_, Some((write, _))) if !history.orders(write, event) => {
                return Err(FaultKind::Race { block });
            }
            _ => self.note_read(chunk, event, false),
        }
        Ok(())
    }

    /// Notes that a slice points to `chunk`.
    pub(super) fn lend(&mut self, chunk: Chunk) {
        self.cell(chunk).loans += 1;
    }

    /// Notes that `event` has read `chunk` through such a slice.
    pub(super) fn give_back(&mut self, chunk: Chunk, event: Event) {
        self.cell(chunk).loans -= 1;
        self.note_read(chunk, event, true);
    }

    fn note_read(&mut self, chunk: Chunk, event: Event, lent: bool) {
        let next = self.reads.len() as u32 + 1;
        let previous = std::mem::replace(&mut self.cell(chunk).last_read, next);
        self.reads.push(Read { event, lent, previous });
    }

    /// Writes `value`, which must come after every earlier use of the chunk.
    pub(super) fn write(
        &mut self,
        chunk: Chunk,
        value: Value,
        event: Event,
        history: &mut History,
    ) -> Result<(), FaultKind> {
        let Chunk { block, place, .. } = chunk;
        let fresh = Cell { written: Some((event, value)), ..Cell::default() };
        let old = std::mem::replace(self.cell(chunk), fresh);
        let unordered = |lent| match place {
            _ if lent => Err(FaultKind::Lend { block }),
            Place::Input => Err(FaultKind::InPlace { block }),
            _ => Err(FaultKind::Race { block }),
        };
        if old.loans > 0 {
            return unordered(true);
        }
        if old.written.is_some_and(|(write, _)| !history.orders(write, event)) {
            return unordered(false);
        }
        let mut link = old.last_read;
        while let Some(read) = link.checked_sub(1).map(|index| &self.reads[index as usize]) {
            if !history.orders(read.event, event) {
                return unordered(read.lent);
            }
            link = read.previous;
        }
        Ok(())
    }
}
