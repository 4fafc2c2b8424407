//! The instruction sets that kernels are compiled for, and the few things that the compiler cannot
//! vectorise by itself: float16 conversions and stores that bypass the caches.

use super::arithmetic::Operator;
use super::format::Format;
use super::{Pass, Refill};
use super::{copy, kernel};
use std::sync::LazyLock;

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// What every CPU of the architecture has: SSE2 on x86-64, NEON on AArch64.
    Baseline,
    /// AVX2 and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    /// The level that reductions use on this CPU.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Level> =
            LazyLock::new(|| Level::available().last().unwrap_or(Level::Baseline));
        *BEST
    }

    /// The levels that this CPU has, from the narrowest.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wider = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 =
                has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [avx2.then_some(Self::Avx2), (avx2 && avx512).then_some(Self::Avx512)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let wider: [Option<Self>; 0] = [];
        std::iter::once(Self::Baseline).chain(wider.into_iter().flatten())
    }
}

/// The code of one [`Level`]. Every method needs a CPU that has it, and valid memory.
pub(super) trait Vectors: Sized {
    /// Bytes in a vector: a divisor of a cache line.
    const BYTES: usize;

    /// [`kernel::reduce`], compiled for this level.
    unsafe fn reduce<F: Format, O: Operator>(pass: &Pass, argument: u64);

    /// [`copy::copy_all`], compiled for this level. If it `STREAMS`, [`fence`] must follow.
    unsafe fn copy_all<const STREAMS: bool>(
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        is_cold: bool,
    );

    /// [`copy::refill`], compiled for this level.
    unsafe fn refill(refill: &Refill);

    /// Copies one vector.
    unsafe fn store(from: *const u8, to: *mut u8);

    /// Copies one vector past the caches, to an aligned address. [`fence`] must follow.
    unsafe fn stream(from: *const u8, to: *mut u8);

    /// Converts in hardware, or returns false.
    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(_from: *const u8, _wide: &mut [f32; N]) -> bool {
        false
    }

    /// Converts in hardware, or returns false.
    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(_wide: &[f32; N], _bits: &mut [u16; N]) -> bool {
        false
    }
}

/// Writes `group`, a whole number of vectors, to `to`, which is aligned if `stream`.
#[inline(always)]
pub(super) unsafe fn write<V: Vectors, Group>(group: *const Group, to: *mut u8, stream: bool) {
    let (from, vectors) = (group.cast::<u8>(), size_of::<Group>() / V::BYTES);
    // SAFETY: each vector lies within the group, for which the caller has room at `to`.
    unsafe {
        if stream {
            for vector in 0..vectors {
                V::stream(from.add(vector * V::BYTES), to.add(vector * V::BYTES));
            }
        } else {
            for vector in 0..vectors {
                V::store(from.add(vector * V::BYTES), to.add(vector * V::BYTES));
            }
        }
    }
}

/// Orders earlier [`Vectors::stream`] stores before all later stores.
#[inline(always)]
pub(super) fn fence() {
    // SAFETY: every x86-64 CPU has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// The methods that differ between levels only in their types and attributes.
macro_rules! level {
    ($Vector:ty, $stream:path $(, $features:literal)?) => {
        const BYTES: usize = size_of::<$Vector>();

        $(#[target_feature(enable = $features)])?
        unsafe fn reduce<F: Format, O: Operator>(pass: &Pass, argument: u64) {
            // SAFETY: as the caller promises.
            unsafe { kernel::reduce::<Self, F, O>(pass, argument) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn copy_all<const STREAMS: bool>(
            from: *const u8,
            to: *mut u8,
            bytes: usize,
            is_cold: bool,
        ) {
            // SAFETY: as the caller promises.
            unsafe { copy::copy_all::<Self, STREAMS>(from, to, bytes, is_cold) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn refill(refill: &Refill) {
            // SAFETY: as the caller promises.
            unsafe { copy::refill::<Self>(refill) }
        }

        #[inline(always)]
        unsafe fn store(from: *const u8, to: *mut u8) {
            // SAFETY: as the caller promises.
            unsafe { to.cast::<$Vector>().write_unaligned(from.cast::<$Vector>().read_unaligned()) }
        }

        #[inline(always)]
        unsafe fn stream(from: *const u8, to: *mut u8) {
            // SAFETY: as the caller promises.
            unsafe { $stream(to.cast::<$Vector>(), from.cast::<$Vector>().read_unaligned()) }
        }
    };
}

pub(super) struct Baseline;

#[cfg(not(target_arch = "x86_64"))]
impl Vectors for Baseline {
    level!([u8; 16], std::ptr::write);
}

#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::*;
    use std::arch::x86_64::*;

    /// The float32 NaN that narrows to the canonical float16 one.
    const NAN: f32 = f32::from_bits(u32::MAX >> 1);

    pub(in crate::host) struct Avx2;
    pub(in crate::host) struct Avx512;

    impl Vectors for Baseline {
        level!(__m128i, _mm_stream_si128);
    }

    impl Vectors for Avx2 {
        level!(__m256i, _mm256_stream_si256, "avx2,f16c");

        #[inline(always)]
        unsafe fn widen_f16<const N: usize>(from: *const u8, wide: &mut [f32; N]) -> bool {
            for group in 0..N / 8 {
                // SAFETY: the group is 8 of the `N` elements.
                unsafe {
                    let halves = _mm_loadu_si128(from.add(16 * group).cast());
                    _mm256_storeu_ps(wide.as_mut_ptr().add(8 * group), _mm256_cvtph_ps(halves));
                }
            }
            N.is_multiple_of(8)
        }

        #[inline(always)]
        unsafe fn narrow_f16<const N: usize>(wide: &[f32; N], bits: &mut [u16; N]) -> bool {
            for group in 0..N / 8 {
                // SAFETY: the group is 8 of the `N` elements.
                unsafe {
                    let values = _mm256_loadu_ps(wide.as_ptr().add(8 * group));
                    let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(values, values);
                    let values = _mm256_blendv_ps(values, _mm256_set1_ps(NAN), is_nan);
                    let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values);
                    _mm_storeu_si128(bits.as_mut_ptr().add(8 * group).cast(), halves);
                }
            }
            N.is_multiple_of(8)
        }
    }

    impl Vectors for Avx512 {
        level!(__m512i, _mm512_stream_si512, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl");

        #[inline(always)]
        unsafe fn widen_f16<const N: usize>(from: *const u8, wide: &mut [f32; N]) -> bool {
            if !N.is_multiple_of(16) {
                // SAFETY: as the caller promises; this level includes that one.
                return unsafe { Avx2::widen_f16(from, wide) };
            }
            for group in 0..N / 16 {
                // SAFETY: the group is 16 of the `N` elements.
                unsafe {
                    let halves = _mm256_loadu_si256(from.add(32 * group).cast());
                    _mm512_storeu_ps(wide.as_mut_ptr().add(16 * group), _mm512_cvtph_ps(halves));
                }
            }
            true
        }

        #[inline(always)]
        unsafe fn narrow_f16<const N: usize>(wide: &[f32; N], bits: &mut [u16; N]) -> bool {
            if !N.is_multiple_of(16) {
                // SAFETY: as the caller promises; this level includes that one.
                return unsafe { Avx2::narrow_f16(wide, bits) };
            }
            for group in 0..N / 16 {
                // SAFETY: the group is 16 of the `N` elements.
                unsafe {
                    let values = _mm512_loadu_ps(wide.as_ptr().add(16 * group));
                    let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(values, values);
                    let values = _mm512_mask_mov_ps(values, is_nan, _mm512_set1_ps(NAN));
                    let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values);
                    _mm256_storeu_si256(bits.as_mut_ptr().add(16 * group).cast(), halves);
                }
            }
            true
        }
    }
}
