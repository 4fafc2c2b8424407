//! The weak-memory mode: reorderings that PTX allows, chosen by a seed.
//!
//! ```text
//! store ─▶ block's buffer ──release.gpu──▶ GPU's buffer ──release.sys──▶ memory
//!                └──────── single lines, at random: flags soon, data late ──▶┘
//! ```
//!
//! The buffers expose a missing release. To expose a missing acquire, each line that reaches memory
//! leaves what it overwrote in a history, and a block reads that instead until its next acquire.

use crate::isa::types::Reach;
use crate::memory::Cell;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

const LINE: usize = 128;
/// Lines that a buffer, and the history, may hold.
const BUFFER_LINES: usize = 1 << 12;
const HISTORY_LINES: usize = 1 << 16;

/// Some of the bytes of a line.
#[derive(Clone, Copy)]
struct Patch {
    words: [u64; LINE / 8],
    /// The bits of each word that count.
    masks: [u64; LINE / 8],
}

/// A cell as its line, the word of that line, and the bits of that word.
struct Position {
    line: usize,
    word: usize,
    shift: u32,
    mask: u64,
}

impl Position {
    fn of(cell: Cell) -> Position {
        let (address, shift) = (cell.address(), cell.address() as u32 % 8 * 8);
        let mask = u64::MAX >> (64 - 8 * cell.bytes()) << shift;
        Position { line: address / LINE * LINE, word: address % LINE / 8, shift, mask }
    }
}

impl Patch {
    const EMPTY: Patch = Patch { words: [0; LINE / 8], masks: [0; LINE / 8] };

    fn over(&self, word: usize, under: u64) -> u64 {
        (self.words[word] & self.masks[word]) | (under & !self.masks[word])
    }

    fn write(&mut self, word: usize, value: u64, mask: u64) {
        self.words[word] = (value & mask) | (self.words[word] & !mask);
        self.masks[word] |= mask;
    }
}

/// Stores that memory has not seen, by the host's address of their line.
#[derive(Default)]
struct Buffer {
    lines: IndexMap<usize, Patch, FxBuildHasher>,
    /// Lines with a strong store, which someone may be waiting for. Some may have left already.
    urgent: Vec<usize>,
}

/// A block's own picture of memory.
#[derive(Default)]
pub(super) struct View {
    id: u64,
    gpu: usize,
    buffer: Buffer,
    /// It has acquired what its own GPU wrote, and what the others wrote, up to these times.
    gpu_time: u64,
    system_time: u64,
}

impl View {
    pub(super) fn store(&mut self, cell: Cell, value: u64, strong: bool) {
        let (at, buffer) = (Position::of(cell), &mut self.buffer);
        let patch = buffer.lines.entry(at.line).or_insert(Patch::EMPTY);
        patch.write(at.word, value << at.shift, at.mask);
        if strong && buffer.urgent.last() != Some(&at.line) {
            buffer.urgent.push(at.line);
        }
    }
}

#[derive(Default)]
struct Gpu {
    buffer: Buffer,
    /// The latest acquire at system scope by any of its blocks, which the others can inherit.
    system_time: u64,
}

struct Overwritten {
    old: Patch,
    time: u64,
    gpu: usize,
    /// The block that wrote the line, unless its whole GPU had seen it already.
    writer: Option<u64>,
}

pub(crate) struct Weak {
    pub random: fastrand::Rng,
    clock: u64,
    gpus: Vec<Gpu>,
    history: FxHashMap<usize, Overwritten>,
}

impl Weak {
    pub(crate) fn new(seed: u64, gpus: usize) -> Weak {
        let gpus = (0..gpus).map(|_| Gpu::default()).collect();
        Weak {
            random: fastrand::Rng::with_seed(seed),
            clock: 0,
            gpus,
            history: FxHashMap::default(),
        }
    }

    /// A starting block sees all that has reached memory.
    pub(super) fn view(&mut self, gpu: usize) -> View {
        self.clock += 1;
        let mut view = View { id: self.clock, gpu, ..View::default() };
        self.acquire(&mut view, Reach::System);
        view
    }

    /// A strong load brings `dice`, the same for all lanes so that they agree about a line.
    pub(super) fn load(&mut self, view: &View, cell: Cell, dice: Option<u64>) -> u64 {
        let at = Position::of(cell);
        let mut word = cell.load() << at.shift;
        if let Some(past) = self.history.get_mut(&at.line) {
            let is_unseen = match past.gpu == view.gpu {
                true => past.writer.is_some_and(|id| id != view.id) && past.time > view.gpu_time,
                false => past.time > view.system_time,
            };
            if dice.is_some_and(|dice| dice >> (at.line / LINE % 64) & 1 == 0) {
                // No one may go back to the old value once the new one has been observed.
                past.old.masks[at.word] &= !at.mask;
            } else if is_unseen {
                word = past.old.over(at.word, word);
            }
        }
        for buffer in [&self.gpus[view.gpu].buffer, &view.buffer] {
            word = buffer.lines.get(&at.line).map_or(word, |patch| patch.over(at.word, word));
        }
        (word & at.mask) >> at.shift
    }

    /// Makes memory the truth about a cell, for an atomic to work on.
    pub(super) fn expose(&mut self, view: &mut View, cell: Cell) {
        let line = Position::of(cell).line;
        self.drain(view, line);
        self.history.remove(&line);
    }

    pub(super) fn acquire(&mut self, view: &mut View, reach: Reach) {
        let gpu = &mut self.gpus[view.gpu];
        if reach == Reach::System {
            gpu.system_time = self.clock;
        }
        if reach >= Reach::Gpu {
            (view.gpu_time, view.system_time) = (self.clock, gpu.system_time);
        }
    }

    pub(super) fn release(&mut self, view: &mut View, reach: Reach) {
        match reach {
            Reach::Block => {}
            Reach::Gpu => {
                let shared = &mut self.gpus[view.gpu].buffer;
                for (line, patch) in view.buffer.lines.drain(..) {
                    let merged = shared.lines.entry(line).or_insert(Patch::EMPTY);
                    (0..LINE / 8).for_each(|i| merged.write(i, patch.words[i], patch.masks[i]));
                }
                shared.urgent.append(&mut view.buffer.urgent);
                if shared.lines.len() > BUFFER_LINES {
                    self.flush(view.gpu);
                }
            }
            Reach::System => {
                self.flush(view.gpu);
                view.buffer.urgent.clear();
                for (line, patch) in view.buffer.lines.drain(..) {
                    self.commit(line, &patch, view.gpu, Some(view.id));
                }
            }
        }
    }

    /// Empties a GPU's buffer, as the end of a kernel does.
    pub(crate) fn flush(&mut self, gpu: usize) {
        for (line, patch) in std::mem::take(&mut self.gpus[gpu].buffer).lines {
            self.commit(line, &patch, gpu, None);
        }
    }

    /// Forgets every address, once the blocks have handed over their buffers.
    pub(super) fn settle(&mut self) {
        (0..self.gpus.len()).for_each(|gpu| self.flush(gpu));
        self.history.clear();
    }

    /// Lets some lines through after a block's turn. Says whether anyone may be waiting for one.
    pub(super) fn trickle(&mut self, view: &mut View) -> bool {
        let mut urgent = std::mem::take(&mut view.buffer.urgent);
        for line in std::mem::take(&mut self.gpus[view.gpu].buffer.urgent) {
            self.drain_shared(view.gpu, line);
        }
        let is_awaited = !urgent.is_empty();
        self.random.shuffle(&mut urgent);
        for line in urgent {
            match self.random.bool() {
                true => self.drain(view, line),
                false => view.buffer.urgent.push(line),
            }
        }
        let held = view.buffer.lines.len();
        let leaks = usize::from(held > 0 && self.random.u8(..16) == 0);
        for _ in 0..held.saturating_sub(BUFFER_LINES).max(leaks) {
            let lines = &view.buffer.lines;
            if let Some((&line, _)) = lines.get_index(self.random.usize(..lines.len())) {
                self.drain(view, line);
            }
        }
        is_awaited
    }

    fn drain(&mut self, view: &mut View, line: usize) {
        self.drain_shared(view.gpu, line);
        if let Some(patch) = view.buffer.lines.swap_remove(&line) {
            self.commit(line, &patch, view.gpu, Some(view.id));
        }
    }

    fn drain_shared(&mut self, gpu: usize, line: usize) {
        if let Some(patch) = self.gpus[gpu].buffer.lines.swap_remove(&line) {
            self.commit(line, &patch, gpu, None);
        }
    }

    fn commit(&mut self, line: usize, patch: &Patch, gpu: usize, writer: Option<u64>) {
        let mut old = *patch;
        for word in (0..LINE / 8).filter(|&word| patch.masks[word] != 0) {
            // SAFETY: a checked store wrote part of this word, so its page is mapped, and buffers
            // are settled before any memory is unmapped. Bytes outside the patch keep their value.
            let cell = unsafe { Cell::new((line + 8 * word) as *mut u8, 8) };
            old.words[word] = cell.update(|under| patch.over(word, under));
        }
        if self.history.len() >= HISTORY_LINES {
            self.history.clear();
        }
        self.clock += 1;
        self.history.insert(line, Overwritten { old, time: self.clock, gpu, writer });
    }
}
