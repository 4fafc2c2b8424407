//! The twin of `cuda/layout.cuh`. Addresses are as kernels see them. No structure has hidden
//! padding, so each can be sent as words.

use ferrule_base::Fingerprint;
use ferrule_base::step::Geometry;
use std::sync::atomic::{AtomicU64, Ordering};

/// The most threads in a block.
pub const MAX_THREADS: u32 = 384;
/// The most sources and sinks, together, of one step.
pub const MAX_OPERANDS: u32 = 128;
/// The most queues of one block.
pub const MAX_QUEUES: u32 = 128;
/// The most blocks that one rank has in a launch.
pub const MAX_BLOCKS: u32 = 80;
/// The fewest bytes of a slice that are worth a NIC reaching into device memory for.
pub const LEAST_DIRECT: u32 = 8192;
pub(super) const EXPRESS_RANKS: u32 = 8;
pub(super) const INLINE_WORDS: usize = 503;
pub(super) const HEADER_AREA: u32 = 256;
pub(super) const NO_PRE: u8 = 255;
pub(super) const RECEIVES: u64 = u64::MAX;

/// Plain data, a whole number of 64-bit words long.
///
/// # Safety
/// The type has no padding.
pub(super) unsafe trait Words: Copy {
    const WORDS: usize = size_of::<Self>() / 8;

    fn append_to(&self, words: &mut Vec<u64>) {
        const { assert!(size_of::<Self>().is_multiple_of(8)) };
        let first = std::ptr::from_ref(self).cast::<u64>();
        // SAFETY: every byte of `self` is initialised.
        words.extend((0..Self::WORDS).map(|index| unsafe { first.add(index).read_unaligned() }));
    }
}

macro_rules! words {
    ($($Type:ty),*) => {
        // SAFETY: a test adds up the fields of each.
        $(unsafe impl Words for $Type {})*
    };
}
words!(Task, Link, Lane, Step, Operand, Program);

/// What the far end of a connection can read of the sender's device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Reach(pub(super) u8);

impl Reach {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// Every buffer of a call, since its kernels run in the same context.
    pub const CONTEXT: Self = Self(255);
    /// The slots whose address the proxy may put in the word after the credit.
    pub const NIC: Self = Self(254);

    /// The buffers for which word number `column` of [`Task::loans`] is set.
    pub fn mapped(column: usize) -> Option<Self> {
        u8::try_from(column + 1).ok().filter(|number| *number < Self::NIC.0).map(Self)
    }
}

/// One collective on all its channels, or one stripe of a send or a receive.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Task {
    /// Where the first channel's chunks lie. Each further channel takes the next range as long.
    pub geometry: Geometry,
    /// The send buffer.
    pub input: u64,
    /// The receive buffer.
    pub output: u64,
    /// The call's, with sequence number 0: the kernel counts, so that replays of a graph do too.
    pub fingerprint: Fingerprint,
    /// A factor's bits or address, or a divisor.
    pub(super) scalar: u64,
    /// Each channel's program, one after another, in pinned host memory.
    pub original: u64,
    /// Zeroed device memory as long, into which a program's first user copies it.
    pub cache: u64,
    /// For the input and the output, 0 or the address of a row of words, one for each peer: 0, or
    /// one more than what turns an address in the buffer into that peer's address for it.
    pub loans: [u64; 2],
    /// The words from one program to the next.
    pub program_words: u32,
    /// Where the queue's next task starts in the work list, or 0.
    pub(super) next: u32,
    pub(super) data: u8,
    pub(super) op: u8,
    pub(super) scaling: u8,
    pub(super) protocol: u8,
    /// Whether peers may read the buffers in place, where they can. Only under Simple.
    pub lends: bool,
    /// The blocks that run a collective, from the rank's first on; 0 for a stripe.
    pub(super) channels: u8,
    /// The most that any later task of the queue has.
    pub(super) later_channels: u8,
    /// For [`EXPRESS`](super::EXPRESS), the number of peers above four bits of the rank; else 0.
    pub(super) express: u8,
}

/// One direction of a connection, as one of its ends sees it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Link {
    /// The FIFO, laid out as [`FifoShape`](super::FifoShape) says. The word before it is 0 until
    /// the sender recalls what it has lent.
    pub fifo: u64,
    /// The count of slices that the receiver is done with. It writes, and the sender reads.
    pub credit: u64,
    /// The kernel's working copy of `counter`.
    pub(super) position: u64,
    /// The credit as the sender last saw it. At the receiving end, [`RECEIVES`].
    pub(super) credited: u64,
    /// This end's count of slices, which only its own kernels touch.
    pub counter: u64,
    pub(super) peer: u32,
    /// Slots in the FIFO: 2, 4 or 8.
    pub slots: u8,
    /// Bit `n` allows the protocol numbered `n`. Simple stands in for the others.
    pub protocols: u8,
    /// Not 0: the far end is a proxy, and a task that sends here ends only once all its slices
    /// are credited.
    pub drains: u8,
    /// What the receiver can read of the sender's memory.
    pub reach: Reach,
    /// The kernel's: this peer's words of the task's loans.
    pub(super) shift: [u64; 2],
    /// The kernel's: the count just after the last slice whose credit this task must wait for.
    pub(super) lent: u64,
    /// The kernel's: the slot, in a NIC's reach, that the pieces of a slice go to; or 0.
    pub(super) place: u64,
}

/// A lane with its cursor. Steps are named by their offsets in the program.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Lane {
    /// Of the round's chunks in their blocks.
    pub(super) offset: u64,
    /// 0 once the lane has ended.
    pub(super) step: u32,
    /// Of the next piece among all the step's.
    pub(super) number: u32,
    pub(super) first_step: u32,
    pub(super) end_step: u32,
    /// Of the next piece in its slice.
    pub(super) piece: u32,
    pub(super) padding: u32,
}

/// A schedule's step, or a fan of them, with what the kernel would have to search for worked out.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Step {
    /// The offsets in the program of its operands, and of its pieces' blocks.
    pub(super) operands: u32,
    pub(super) blocks: u32,
    /// Pieces in all its repetitions, and in one.
    pub(super) numbers: u32,
    pub(super) span: u32,
    /// 2^31 over `fan`, rounded up, to divide by.
    pub(super) inverse: u32,
    /// All its operands.
    pub(super) count: u8,
    /// One copy's sources, and its sources and sinks together.
    pub(super) sources: u8,
    pub(super) width: u8,
    /// The copies of a fan; otherwise 1.
    pub(super) fan: u8,
    /// The source that the pre-step applies to, or [`NO_PRE`].
    pub(super) pre: u8,
    pub(super) post: u8,
    pub(super) padding: [u8; 6],
}

/// A schedule's operand.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Operand {
    /// A peer's is the offset of its [`Link`] in the program.
    pub(super) index: u32,
    pub(super) place: u8,
    /// The user's buffer that it is in, or that it would be lent.
    pub(super) buffer: u8,
    /// Which copy of a fan it belongs to.
    pub(super) copy: u8,
    /// Some of the following.
    pub(super) marks: u8,
}

pub(super) const SINK: u8 = 1;
/// A peer that may read the result where it lies.
pub(super) const LENDS: u8 = 2;
/// An operator's scaling spoils [`LENDS`] or [`COPIES_INPUT`].
pub(super) const SCALED: u8 = 4;
/// An output that only takes the input, and so has nothing to do in place.
pub(super) const COPIES_INPUT: u8 = 8;

/// The head of a program. Its lanes follow at once, then its links, steps, operands and blocks.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Program {
    /// Never 0, which is how a filled cache is told from an empty one.
    pub(super) status: u64,
    pub(super) calls: u64,
    pub(super) scratch: u64,
    pub(super) salt: u64,
    pub(super) slot_bytes: u32,
    pub(super) ll_slot_bytes: u32,
    pub(super) links: u32,
    pub(super) lanes: u32,
}

/// What one block tells the host.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Report {
    /// One more than the peer whose call differs, written after `ours` and `theirs`; else 0.
    pub(super) mismatch: AtomicU64,
    pub(super) ours: [AtomicU64; 2],
    pub(super) theirs: [AtomicU64; 2],
    /// A peer's number picks the slot. Peers in a tree differ by powers of two, so it is a prime.
    pub(super) waits: [WaitSlot; 13],
}

#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct WaitSlot {
    call: [AtomicU64; 2],
    /// The block's steps so far, above one more than the peer awaited; or 0.
    waiting: AtomicU64,
}

impl Report {
    /// The peer that made another call, our call and its call. The block then waits for an abort.
    pub fn mismatch(&self) -> Option<(u32, Fingerprint, Fingerprint)> {
        let peer = self.mismatch.load(Ordering::Acquire).checked_sub(1)?;
        Some((peer as u32, fingerprint(&self.ours), fingerprint(&self.theirs)))
    }

    /// Some waits that the block has been in since this was last asked. Their parts may be torn,
    /// but a block that is stuck gives each of its waits again and again.
    pub fn take_waits(&self) -> impl Iterator<Item = Wait> {
        let used = self.waits.iter().filter(|slot| slot.waiting.load(Ordering::Relaxed) != 0);
        used.filter_map(|slot| {
            let word = slot.waiting.swap(0, Ordering::Relaxed);
            let peer = (word as u32).checked_sub(1)?;
            Some(Wait { peer, call: fingerprint(&slot.call), steps: (word >> 32) as u32 })
        })
    }
}

/// What a block waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    /// The rank whose slice, or room for ours, has not come.
    pub peer: u32,
    /// The call that it is in.
    pub call: Fingerprint,
    /// Steps that the block has done in this launch.
    pub steps: u32,
}

fn fingerprint([bytes, call]: &[AtomicU64; 2]) -> Fingerprint {
    Fingerprint { bytes: bytes.load(Ordering::Relaxed), call: call.load(Ordering::Relaxed) }
}

/// What one rank's kernels and its host share, in pinned memory. All zeros at first.
#[derive(Debug)]
#[repr(C)]
pub struct Status {
    /// Not 0: every kernel that has to wait ends instead.
    pub abort: AtomicU64,
    pub(super) padding: [u64; 7],
    /// One for each of the rank's blocks.
    pub reports: [Report; MAX_BLOCKS as usize],
}

/// The parameter of [`WALK`](super::WALK), within the 4 KiB that every driver takes.
#[repr(C)]
pub struct Launch {
    /// The work list in pinned host memory, or 0 if it is in `words`.
    pub(super) spilled: u64,
    pub(super) words: [u64; INLINE_WORDS],
}

/// The parameter of [`PROVE`](super::PROVE), which writes the words `token`, `token + 1` and so on,
/// two for each thread.
#[repr(C)]
pub struct Proof {
    /// Where, aligned to 16 bytes.
    pub address: u64,
    /// The first word.
    pub token: u64,
}
