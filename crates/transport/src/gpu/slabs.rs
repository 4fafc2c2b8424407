//! The one pool of device memory that each GPU has in a process.
//!
//! It grows by slabs, which it cuts into blocks for communicators. A block goes back without any
//! call to the driver, so even an abort can return one, and it serves the next communicator once no
//! other process can write to it any more. Freeing a slab may wait for running kernels, so that
//! happens only in [`trim`].

use super::lease::Lease;
use crate::Result;
use crate::process::{Descriptor, PerProcess, lock};
use ferrule_cuda::{Buffer, Context, Stream};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// The driver's own unit, so that a slab wastes nothing that the pool cannot see.
const SLAB_UNIT: usize = 2 << 20;
/// A page of a GPU's PCIe window, so that a NIC that is given one block reaches no other.
const BLOCK_UNIT: usize = 64 << 10;

static SLABS: PerProcess<Mutex<Vec<Slab>>> = PerProcess::new();

struct Slab {
    buffer: Arc<Buffer>,
    /// Whether memory that is shared by descriptor was asked for.
    mappable: bool,
    /// In order, and no two adjoin.
    free: Vec<Range<usize>>,
    /// Blocks that this process still uses.
    blocks: usize,
    /// Blocks that only other processes may still use. With no lease, that is for ever.
    leased: Vec<(Range<usize>, Option<Lease>)>,
}

impl Slab {
    fn put(&mut self, range: Range<usize>) {
        let place = self.free.partition_point(|free| free.start < range.start);
        self.free.insert(place, range);
        self.free.dedup_by(|next, free| {
            let adjoins = free.end == next.start;
            free.end = if adjoins { next.end } else { free.end };
            adjoins
        });
    }

    fn collect(&mut self, deadline: Instant) {
        for (range, mut lease) in std::mem::take(&mut self.leased) {
            match lease.as_mut().is_some_and(|lease| lease.has_ended(deadline)) {
                true => self.put(range),
                false => self.leased.push((range, lease)),
            }
        }
    }

    fn cut(&mut self, bytes: usize) -> Option<Block> {
        self.collect(Instant::now());
        let free = self.free.iter_mut().filter(|free| free.len() >= bytes);
        let free = free.min_by_key(|free| free.len())?;
        let range = free.start..free.start + bytes;
        free.start = range.end;
        self.free.retain(|free| !free.is_empty());
        self.blocks += 1;
        let (buffer, lease, is_unwatched) = (self.buffer.clone(), OnceLock::new(), false.into());
        Some(Block { buffer, range, lease, is_unwatched })
    }
}

/// Device memory from the pool.
pub(super) struct Block {
    /// The whole slab, which is what other processes map.
    pub buffer: Arc<Buffer>,
    pub range: Range<usize>,
    lease: OnceLock<Result<Lease>>,
    is_unwatched: AtomicBool,
}

impl Block {
    /// At least `bytes` of zeros. Where the pool has to grow, this may wait for running kernels.
    pub(super) fn new(
        context: &Context,
        bytes: usize,
        mappable: bool,
        stream: &Stream,
    ) -> Result<Self> {
        let bytes = bytes.next_multiple_of(BLOCK_UNIT);
        let suits =
            |slab: &&mut Slab| slab.buffer.context() == context && slab.mappable == mappable;
        let found = lock(SLABS.get()).iter_mut().filter(suits).find_map(|slab| slab.cut(bytes));
        let grow = || {
            Self::from_new_slab(context, bytes, mappable).map_err(|error| {
                let Ok((free, _)) = context.memory() else { return error };
                let (wanted, free) = (bytes.div_ceil(1 << 20), free >> 20);
                let gpu = context.device().ordinal();
                error.context(format_args!(
                    "taking {wanted} MiB of GPU {gpu}, which has {free} MiB free"
                ))
            })
        };
        let block = found.map_or_else(grow, Ok)?;
        block.buffer.fill(block.range.start, bytes, 0, stream)?;
        stream.synchronize()?;
        Ok(block)
    }

    fn from_new_slab(context: &Context, bytes: usize, mappable: bool) -> Result<Self> {
        let whole = bytes.next_multiple_of(SLAB_UNIT);
        // Containers and virtual GPUs may refuse mappable memory that the driver says it has.
        let mapped = mappable.then(|| Buffer::mappable(context, whole).ok()).flatten();
        let buffer = Arc::new(mapped.map_or_else(|| Buffer::new(context, whole), Ok)?);
        let mut slab = Slab { buffer, mappable, free: Vec::new(), blocks: 0, leased: Vec::new() };
        slab.put(0..slab.buffer.bytes());
        let block = slab.cut(bytes).expect("the slab was made for it");
        lock(SLABS.get()).push(slab);
        Ok(block)
    }

    pub(super) fn address(&self) -> u64 {
        self.buffer.address() + self.range.start as u64
    }

    /// What another process keeps for as long as it may write here.
    pub(super) fn lease(&self) -> Result<Descriptor> {
        self.lease.get_or_init(Lease::new).as_ref().map_err(Clone::clone)?.grant()
    }

    /// Notes that a process has it mapped which no lease has reached.
    pub(super) fn lose_track(&self) {
        self.is_unwatched.store(true, Ordering::Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut slabs = lock(SLABS.get());
        let is_ours = |slab: &&mut Slab| Arc::ptr_eq(&slab.buffer, &self.buffer);
        // A forked child has another pool.
        let Some(slab) = slabs.iter_mut().find(is_ours) else { return };
        slab.blocks -= 1;
        match (self.lease.take(), *self.is_unwatched.get_mut()) {
            (_, true) => slab.leased.push((self.range.clone(), None)),
            (Some(Ok(lease)), _) => slab.leased.push((self.range.clone(), Some(lease))),
            _ => slab.put(self.range.clone()),
        }
    }
}

/// Frees the slabs that this process has no use for, in one context or all. It may wait for running
/// kernels.
///
/// Memory that is shared by legacy handle must not be freed while another process has it open. Such
/// a slab is waited for during `patience`, and else left for the next time.
pub fn trim(only: Option<&Context>, patience: Duration) {
    let is_unused =
        |slab: &mut Slab| slab.blocks == 0 && only.is_none_or(|only| only == slab.buffer.context());
    let unused: Vec<_> = lock(SLABS.get()).extract_if(.., is_unused).collect();
    let deadline = Instant::now() + patience;
    for mut slab in unused.into_iter().filter(|slab| !slab.buffer.is_mappable()) {
        slab.collect(deadline);
        if !slab.leased.is_empty() {
            lock(SLABS.get()).push(slab);
        }
    }
}
