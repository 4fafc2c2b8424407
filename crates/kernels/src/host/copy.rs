//! Copies: the passes that have one source and no arithmetic.

use super::Pass;
use super::cache::{CACHE_LINE, read_ahead};
#[cfg(target_arch = "x86_64")]
use super::vectors::{Avx2, Avx512};
use super::vectors::{Baseline, Level, Vectors, fence, write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

/// Below this, starting a string move or a stream costs more than it saves.
const LEAST_LONG: usize = 2048;
/// What goes to one of several sinks before the next has its turn: it stays in the first-level cache.
const TURN: usize = 16 << 10;
/// The bytes that a copy by vectors holds in registers.
const GROUP: usize = 4 * CACHE_LINE;

/// Copies the first source to every other address among the sinks. As unsafe as any kernel.
#[inline(always)]
pub(super) unsafe fn copy(pass: &Pass, _: u64) {
    if pass.bytes >= LEAST_LONG {
        // SAFETY: as the caller promises, with a level that the CPU has.
        return unsafe { copy_long(Level::best(), pass) };
    }
    let source = pass.sources[0];
    for &sink in pass.sinks.iter().filter(|sink| sink.cast_const() != source) {
        // SAFETY: the caller vouches for the memory, and a sink overlaps exactly or not at all.
        unsafe { copy_short(source, sink, pass.bytes) };
    }
    // SAFETY: as the caller promises.
    unsafe { pass.refill(0..pass.bytes) }
}

/// Copies `bytes`, unless `from` is `to`.
///
/// # Safety
///
/// As for a pass with this source and this sink.
#[inline(always)]
pub unsafe fn copy_bytes(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        match bytes {
            _ if from == to => {}
            ..LEAST_LONG => copy_short(from, to, bytes),
            _ => move_lines(Level::best(), from, to, bytes),
        }
    }
}

/// A call to the C library would cost more than the shortest copies do.
#[inline(always)]
unsafe fn copy_short(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller vouches for the range. A first and a last word, which may overlap, cover it.
    unsafe {
        let ends = |word: usize| {
            ptr::copy_nonoverlapping(from, to, word);
            ptr::copy_nonoverlapping(from.add(bytes - word), to.add(bytes - word), word);
        };
        match bytes {
            4..8 => ends(4),
            8..=16 => ends(8),
            _ => ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}

#[inline(never)]
pub(super) unsafe fn copy_long(level: Level, pass: &Pass) {
    let source = pass.sources[0];
    let turn = if pass.sinks.len() == 1 { usize::MAX } else { TURN };
    for at in (0..pass.bytes).step_by(turn) {
        let bytes = turn.min(pass.bytes - at);
        for (index, &sink) in pass.sinks.iter().enumerate() {
            // SAFETY: as in `copy`; the turn ends within the pass.
            unsafe {
                let (from, to) = (source.add(at), sink.add(at));
                match pass.stream == Some(index) {
                    _ if from == to => {}
                    true => copy_vectors::<true>(level, from, to, bytes, pass.is_cold),
                    false => move_lines(level, from, to, bytes),
                }
            }
        }
        // SAFETY: likewise.
        unsafe { pass.refill(at..at + bytes) };
    }
    if pass.stream.is_some() {
        fence();
    }
}

/// Copies into the caches. A string move writes whole lines without fetching them first, where
/// vector stores would wait for each line of a slot to come back from the core that last read it.
#[inline(always)]
unsafe fn move_lines(level: Level, from: *const u8, to: *mut u8, bytes: usize) {
    // AMD's cores move single bytes when the sink is just past the source within a page, as a
    // buffer from `malloc` is past a slot. The C library's copy is no way out: it is a string move.
    #[cfg(target_arch = "x86_64")]
    if has_quick_strings()
        && !(1..CACHE_LINE).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
    {
        // SAFETY: the caller vouches for the memory, and the direction flag is always clear here.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") bytes => _,
                options(nostack, preserves_flags),
            )
        };
    }
    // SAFETY: as the caller promises.
    unsafe { copy_vectors::<false>(level, from, to, bytes, false) }
}

/// Before Zen 5, AMD's string moves are at best as quick as vectors, and at times half as quick.
#[cfg(target_arch = "x86_64")]
#[inline]
fn has_quick_strings() -> bool {
    use std::arch::x86_64::__cpuid;
    const ZEN_5: u32 = 0x1a;
    static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers ask for it")]
        // SAFETY: every x86-64 CPU has both leaves.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let is_amd = vendor.to_le_bytes() == *b"Auth";
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        std::arch::is_x86_feature_detected!("ermsb") && (!is_amd || family >= ZEN_5)
    });
    *ANSWER
}

#[inline(never)]
unsafe fn copy_vectors<const STREAMS: bool>(
    level: Level,
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    is_cold: bool,
) {
    // SAFETY: as the caller promises.
    unsafe {
        match level {
            Level::Baseline => Baseline::copy_all::<STREAMS>(from, to, bytes, is_cold),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => Avx2::copy_all::<STREAMS>(from, to, bytes, is_cold),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => Avx512::copy_all::<STREAMS>(from, to, bytes, is_cold),
        }
    }
}

/// The body of [`Vectors::copy_all`]. If it `STREAMS`, whole cache lines go past the caches.
#[inline(always)]
pub(super) unsafe fn copy_all<V: Vectors, const STREAMS: bool>(
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    is_cold: bool,
) {
    let Range { start: head, end: tail } = whole_groups(to, bytes);
    // SAFETY: the three ranges make up the caller's, and the middle one is of whole groups.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for at in (head..tail).step_by(GROUP) {
            copy_group::<V>(from.add(at), to.add(at), STREAMS, is_cold);
        }
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
    }
}

/// Two copies in one sweep: a slot is emptied, and filled again while each line is still at hand.
#[derive(Clone, Copy, Debug)]
pub struct Refill {
    /// The first copy's source and sink.
    pub empty: (*const u8, *mut u8),
    /// The second's. Its sink may be the first's source.
    pub fill: (*const u8, *mut u8),
    /// A third copy, which fills the time that the first spends waiting for another core's lines.
    pub beside: Option<(*const u8, *mut u8)>,
    /// The length of each.
    pub bytes: usize,
    /// Whether the first sink is written past the caches, and fenced.
    pub streams: bool,
    /// As [`Pass::is_cold`].
    pub is_cold: bool,
}

impl Refill {
    /// Makes the copies.
    ///
    /// # Safety
    ///
    /// The sources are readable and the sinks writable, no other thread writes to them meanwhile,
    /// and no sink overlaps anything else except as said above.
    pub unsafe fn run(&self) {
        // SAFETY: as the caller promises, with a level that the CPU has.
        unsafe { self.run_at(Level::best()) }
    }

    pub(super) unsafe fn run_at(&self, level: Level) {
        // SAFETY: as the caller promises.
        unsafe {
            match level {
                Level::Baseline => Baseline::refill(self),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => Avx2::refill(self),
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => Avx512::refill(self),
            }
        }
    }
}

/// The body of [`Vectors::refill`].
#[inline(always)]
pub(super) unsafe fn refill<V: Vectors>(refill: &Refill) {
    let Refill { empty: (old, output), fill: (input, new), beside, bytes, streams, is_cold } =
        *refill;
    let Range { start: head, end: tail } = whole_groups(output, bytes);
    // SAFETY: the three ranges make up the caller's, and each part of `old` is read before that of
    // `new` is written.
    unsafe {
        for (at, bytes) in [(0, head), (tail, bytes - tail)] {
            ptr::copy_nonoverlapping(old.add(at), output.add(at), bytes);
            ptr::copy_nonoverlapping(input.add(at), new.add(at), bytes);
            if let Some((from, to)) = beside {
                ptr::copy_nonoverlapping(from.add(at), to.add(at), bytes);
            }
        }
        for at in (head..tail).step_by(GROUP) {
            copy_group::<V>(old.add(at), output.add(at), streams, is_cold);
            copy_group::<V>(input.add(at), new.add(at), false, is_cold);
            if let Some((from, to)) = beside {
                copy_group::<V>(from.add(at), to.add(at), false, is_cold);
            }
        }
    }
    if streams {
        fence();
    }
}

/// Loads a whole group before it stores any of it. A load just after a store to nearly the same
/// offset within a page would wait for that store.
#[inline(always)]
unsafe fn copy_group<V: Vectors>(from: *const u8, to: *mut u8, streams: bool, is_cold: bool) {
    if is_cold {
        read_ahead(from, GROUP);
    }
    let mut group = MaybeUninit::<[u8; GROUP]>::uninit();
    // SAFETY: the caller vouches for a group at either address, and aligns one that streams.
    unsafe {
        write::<V, [u8; GROUP]>(from.cast(), group.as_mut_ptr().cast(), false);
        write::<V, _>(group.as_ptr(), to, streams);
    }
}

/// The offsets of the whole groups among the `bytes` from `start`, from its first cache line on.
#[inline(always)]
fn whole_groups(start: *mut u8, bytes: usize) -> Range<usize> {
    let head = (start.addr().wrapping_neg() % CACHE_LINE).min(bytes);
    head..bytes - (bytes - head) % GROUP
}
