//! The work list of one launch.
//!
//! It is a run of words: one for each block, saying where its tasks start; one for each block to
//! set when it is done; then the tasks, each block's queue heads side by side.

use super::layout::{INLINE_WORDS, Launch, MAX_BLOCKS, MAX_QUEUES, Task, Words};
use crate::host::Scaling;
use ferrule_base::{DataType, OpKind, Protocol};
use std::ops::Range;

/// Where the factor of [`OpKind::PreMulSum`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// In the [`Scaling`].
    Given,
    /// At this device address, as an element, to be read when the task begins.
    At(u64),
}

pub(super) const PRE: u8 = 1;
pub(super) const PRE_INDIRECT: u8 = 2;
pub(super) const POST: u8 = 3;

impl Task {
    /// Sets how slices are handed over.
    pub fn set_protocol(&mut self, protocol: Protocol) {
        self.protocol = protocol as u8;
    }

    /// Makes the task reduce, rather than only move bytes.
    pub fn set_reduction(&mut self, data: DataType, op: OpKind, scaling: Scaling, factor: Factor) {
        let sums = matches!(op, OpKind::Avg | OpKind::PreMulSum);
        (self.data, self.op) = (data as u8, if sums { OpKind::Sum } else { op } as u8);
        (self.scaling, self.scalar) = match (scaling, factor) {
            (Scaling::None, _) => (0, 0),
            (Scaling::Pre(_), Factor::At(address)) if op == OpKind::PreMulSum => {
                (PRE_INDIRECT, address)
            }
            (Scaling::Pre(bits), _) => (PRE, bits),
            (Scaling::Post(ranks), _) => (POST, ranks.into()),
        };
    }
}

/// Gathers tasks and lays them out. It keeps its memory from one launch to the next.
#[derive(Default)]
pub struct WorkList {
    entries: Vec<Entry>,
    words: Vec<u64>,
    blocks: usize,
}

struct Entry {
    /// The rank's number in the launch, the block's number in the rank, the queue's in the block,
    /// and the task's in the list.
    key: (u32, u32, u32, u32),
    task: Task,
}

impl WorkList {
    /// Empties it.
    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Whether it has no task.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Appends a task to a queue of one of a rank's blocks. The numbers need not be consecutive;
    /// `block` is also that of the block's [`Report`](super::Report).
    pub fn push(&mut self, rank: u32, block: u32, queue: u32, task: Task) {
        assert!(block < MAX_BLOCKS);
        self.entries.push(Entry { key: (rank, block, queue, self.entries.len() as u32), task });
    }

    /// Lays the tasks out, and returns the number of blocks; `None` if a block has more than
    /// [`MAX_QUEUES`].
    pub fn finish(&mut self) -> Option<u32> {
        let Self { entries, words, .. } = self;
        entries.sort_unstable_by_key(|entry| entry.key);
        let same_block = |a: &Entry, b: &Entry| (a.key.0, a.key.1) == (b.key.0, b.key.1);
        self.blocks = entries.chunk_by(same_block).count();
        words.clear();
        words.resize(2 * self.blocks, 0);
        for (number, block) in entries.chunk_by(same_block).enumerate() {
            let queues = || block.chunk_by(|a, b| a.key.2 == b.key.2);
            let count = Some(queues().count()).filter(|count| *count <= MAX_QUEUES as usize)?;
            let report = u64::from(block[0].key.1);
            words[number] = report << 48 | (count as u64) << 32 | words.len() as u64;
            let mut tail = words.len() + count * Task::WORDS;
            for queue in queues() {
                let next = if queue.len() > 1 { tail as u32 } else { 0 };
                Task { next, ..queue[0].task }.append_to(words);
                tail += (queue.len() - 1) * Task::WORDS;
            }
            for queue in queues() {
                for (place, entry) in queue.iter().enumerate().skip(1) {
                    let next = if place + 1 < queue.len() { words.len() + Task::WORDS } else { 0 };
                    Task { next: next as u32, ..entry.task }.append_to(words);
                }
            }
        }
        Some(self.blocks as u32)
    }

    /// The finished list.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The words of a spilled list that are 0 until their block has no more use for it.
    pub fn receipts(&self) -> Range<usize> {
        self.blocks..2 * self.blocks
    }

    /// The parameter that holds the finished list, if it fits.
    pub fn inline(&self) -> Option<Launch> {
        let mut launch = Launch::spilled(0);
        launch.words.get_mut(..self.words.len())?.copy_from_slice(&self.words);
        Some(launch)
    }
}

impl Launch {
    /// The parameter for a list whose words were copied to `address`, in pinned host memory.
    pub fn spilled(address: u64) -> Self {
        Self { spilled: address, words: [0; INLINE_WORDS] }
    }
}
