//! The work list of one launch.
//!
//! It is a run of words: one for each block, saying where its queues start; then the tasks. All of a
//! rank's blocks share one queue of collectives, which keeps the list short enough for a parameter.

use super::layout::{EXPRESS_RANKS, INLINE_WORDS, Launch, MAX_BLOCKS, MAX_QUEUES, Task, Words};
use crate::host::Scaling;
use ferrule_base::{DataType, OpKind, Protocol, Rank};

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

    /// Says that it is a one-shot all-reduce, between ranks whose links all carry LL.
    pub fn set_one_shot(&mut self, rank: Rank, ranks: u32) {
        if (2..=EXPRESS_RANKS).contains(&ranks) {
            self.express = ((ranks - 1) << 4 | rank.0) as u8;
        }
    }

    /// Whether [`EXPRESS`](super::EXPRESS) can run it, in blocks of this many threads.
    pub fn is_express(&self, threads: u32) -> bool {
        let types = [DataType::Float32, DataType::Float16, DataType::Bfloat16];
        self.express != 0
            && self.protocol == Protocol::LowLatency as u8
            && (self.op, self.scaling) == (OpKind::Sum as u8, 0)
            && types.map(|data| data as u8).contains(&self.data)
            && self.geometry.rounds == 1
            && self.geometry.chunk <= 16 * u64::from(threads)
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

/// Indices into the list have this many bits.
const INDEX_BITS: u32 = 24;

/// Gathers tasks and lays them out. It keeps its memory from one launch to the next.
#[derive(Default)]
pub struct WorkList {
    entries: Vec<Entry>,
    words: Vec<u64>,
    blocks: usize,
}

struct Entry {
    /// The rank's number in the launch.
    rank: u32,
    /// For a stripe, the block's number in the rank and the queue's in the block.
    queue: Option<(u32, u32)>,
    /// The task's number in the list.
    number: usize,
    task: Task,
}

/// Where a block's queues start.
#[derive(Clone, Copy, Default)]
struct Heads {
    /// Or 0.
    collectives: usize,
    /// Their first tasks lie side by side.
    transfers: usize,
    transfer_queues: usize,
}

impl Heads {
    fn queues(self) -> usize {
        usize::from(self.collectives != 0) + self.transfer_queues
    }

    /// `block` is the block's number in its rank: its channel, and its [`Report`](super::Report).
    fn word(self, block: usize) -> u64 {
        let indices = self.collectives << INDEX_BITS | self.transfers;
        ((block << 8 | self.transfer_queues) << (2 * INDEX_BITS) | indices) as u64
    }
}

impl WorkList {
    /// Empties it.
    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Appends a collective, for a rank's first `channels` blocks.
    pub fn push_collective(&mut self, rank: u32, channels: u32, task: Task) {
        assert!((1..=MAX_BLOCKS).contains(&channels));
        let task = Task { channels: channels as u8, ..task };
        self.entries.push(Entry { rank, queue: None, number: self.entries.len(), task });
    }

    /// Appends a stripe to a queue of one of a rank's blocks. The numbers need not be consecutive.
    pub fn push_stripe(&mut self, rank: u32, block: u32, queue: u32, task: Task) {
        assert!(block < MAX_BLOCKS);
        let queue = Some((block, queue));
        self.entries.push(Entry { rank, queue, number: self.entries.len(), task });
    }

    /// Lays the tasks out, and returns the number of blocks; `None` if a block has more than
    /// [`MAX_QUEUES`], or the list is too long to index.
    pub fn finish(&mut self) -> Option<u32> {
        let Self { entries, words, .. } = self;
        entries.sort_unstable_by_key(|entry| (entry.rank, entry.queue, entry.number));
        let same_rank = |a: &Entry, b: &Entry| a.rank == b.rank;
        self.blocks = entries.chunk_by(same_rank).map(blocks_of).sum();
        words.clear();
        words.resize(self.blocks, 0);
        let mut number = 0;
        for rank in entries.chunk_by_mut(same_rank) {
            let mut heads = [Heads::default(); MAX_BLOCKS as usize];
            let (collectives, stripes) =
                rank.split_at_mut(rank.partition_point(|entry| entry.queue.is_none()));
            lay_collectives(collectives, words, &mut heads);
            lay_stripes(stripes, words, &mut heads);
            for (block, heads) in heads.iter().enumerate().filter(|(_, heads)| heads.queues() > 0) {
                words[number] =
                    (heads.queues() <= MAX_QUEUES as usize).then(|| heads.word(block))?;
                number += 1;
            }
        }
        (words.len() >> INDEX_BITS == 0).then_some(self.blocks as u32)
    }

    /// Whether each rank has just one task, and that [is express](Task::is_express). It must be
    /// finished.
    pub fn is_express(&self, threads: u32) -> bool {
        self.words.len() <= INLINE_WORDS
            && self.entries.is_sorted_by(|a, b| a.rank < b.rank)
            && self.entries.iter().all(|entry| entry.task.is_express(threads))
    }

    /// The finished list.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The words just before a spilled list, which each block sets when it has no more use for it.
    pub fn receipts(&self) -> usize {
        self.blocks
    }

    /// The parameter that holds the finished list, if it fits.
    pub fn inline(&self) -> Option<Launch> {
        let mut launch = Launch::spilled(0);
        launch.words.get_mut(..self.words.len())?.copy_from_slice(&self.words);
        Some(launch)
    }
}

/// The number of blocks that one rank's entries use.
fn blocks_of(rank: &[Entry]) -> usize {
    let used = |entry: &Entry| match entry.queue {
        Some((block, _)) => 1 << block,
        None => (1u128 << entry.task.channels) - 1,
    };
    rank.iter().fold(0, |all, entry| all | used(entry)).count_ones() as usize
}

fn lay_collectives(entries: &mut [Entry], words: &mut Vec<u64>, heads: &mut [Heads]) {
    let mut later = 0;
    for Entry { task, .. } in entries.iter_mut().rev() {
        task.later_channels = later;
        later = later.max(task.channels);
    }
    let mut started = 0;
    for &mut Entry { task, .. } in entries {
        let reached = started.max(task.channels.into());
        heads[started..reached].iter_mut().for_each(|heads| heads.collectives = words.len());
        started = reached;
        Task { next: (words.len() + Task::WORDS) as u32, ..task }.append_to(words);
    }
}

fn lay_stripes(entries: &[Entry], words: &mut Vec<u64>, heads: &mut [Heads]) {
    let block_of = |entry: &Entry| entry.queue.map_or(0, |(block, _)| block as usize);
    for block in entries.chunk_by(|a, b| block_of(a) == block_of(b)) {
        let queues = || block.chunk_by(|a, b| a.queue == b.queue);
        let heads = &mut heads[block_of(&block[0])];
        (heads.transfers, heads.transfer_queues) = (words.len(), queues().count());
        let mut tail = words.len() + heads.transfer_queues * Task::WORDS;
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
}

impl Launch {
    /// The parameter for a list whose words were copied to `address`, in pinned host memory.
    pub fn spilled(address: u64) -> Self {
        Self { spilled: address, words: [0; INLINE_WORDS] }
    }
}
