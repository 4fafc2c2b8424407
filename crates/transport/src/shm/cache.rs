//! Hints to the CPU's caches, which change nothing but speed.

const LINE: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Intent {
    Read,
    /// Takes the lines away from other cores as well.
    Write,
}

/// Starts fetching the `bytes` from `place`, which begins a cache line.
#[inline(always)]
pub(super) fn prefetch<T>(place: *const T, bytes: usize, intent: Intent) {
    for line in 0..bytes.div_ceil(LINE) {
        prefetch_line(place.cast::<u8>().wrapping_add(line * LINE), intent);
    }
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
