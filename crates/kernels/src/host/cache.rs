//! Hints to the CPU's caches, which change nothing but speed.

pub(super) const CACHE_LINE: usize = 64;

/// How far ahead of a sweep its sources are fetched: enough lines to cover a trip to memory.
const READ_AHEAD: usize = 2 << 10;

/// What lines are fetched for.
#[derive(Clone, Copy, Debug)]
pub enum Intent {
    /// Other cores keep their copies.
    Read,
    /// Takes the lines away from other cores as well.
    Write,
}

/// Starts fetching the `bytes` from `place`, which begins a cache line.
#[inline(always)]
pub fn prefetch<T>(place: *const T, bytes: usize, intent: Intent) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch_line(place.cast::<u8>().wrapping_add(line * CACHE_LINE), intent);
    }
}

/// Starts fetching what a sweep will read soon after the `bytes` from `place`. The CPU's own
/// prefetcher stops at the end of each page.
#[inline(always)]
pub(super) fn read_ahead(place: *const u8, bytes: usize) {
    prefetch(place.wrapping_add(READ_AHEAD), bytes, Intent::Read);
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(line: *const u8, intent: Intent) {
    use std::arch::asm;
    // SAFETY: neither instruction faults, or has any effect that a program can see.
    unsafe {
        match intent {
            Intent::Read => {
                asm!("prefetcht0 [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
            }
            Intent::Write => {
                asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: *const u8, _: Intent) {}
