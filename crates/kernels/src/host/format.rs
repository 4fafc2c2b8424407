//! How each data type lies in memory, and what it is accumulated in.

use super::arithmetic::Number;
use super::convert::*;
use super::vectors::Vectors;
use ferrule_base::DataType;

/// A data type. Its methods on `N` elements are plain loops, for the compiler to vectorise.
pub(super) trait Format {
    /// An element in memory.
    type Bits: Copy + Default;
    /// An element being reduced.
    type Wide: Number;

    fn widen(bits: Self::Bits) -> Self::Wide;
    /// Rounds, and gives every NaN the same bits.
    fn narrow(wide: Self::Wide) -> Self::Bits;

    /// Reads `N` elements, into any order that [`Self::pack`] undoes.
    ///
    /// # Safety
    ///
    /// They are readable at `from`, which need not be aligned, and the CPU has `V`.
    #[inline(always)]
    unsafe fn load<V: Vectors, const N: usize>(from: *const u8, wide: &mut [Self::Wide; N]) {
        // SAFETY: as the caller promises.
        unsafe { load_each::<Self, N>(from, wide) }
    }

    /// Narrows `N` elements.
    ///
    /// # Safety
    ///
    /// The CPU has `V`.
    #[inline(always)]
    unsafe fn pack<V: Vectors, const N: usize>(wide: &[Self::Wide; N], bits: &mut [Self::Bits; N]) {
        pack_each::<Self, N>(wide, bits);
    }
}

#[inline(always)]
unsafe fn load_each<F: Format + ?Sized, const N: usize>(from: *const u8, wide: &mut [F::Wide; N]) {
    for (lane, value) in wide.iter_mut().enumerate() {
        // SAFETY: the caller of `load` vouches for `N` elements.
        *value = F::widen(unsafe { from.cast::<F::Bits>().add(lane).read_unaligned() });
    }
}

#[inline(always)]
fn pack_each<F: Format + ?Sized, const N: usize>(wide: &[F::Wide; N], bits: &mut [F::Bits; N]) {
    for lane in 0..N {
        bits[lane] = F::narrow(wide[lane]);
    }
}

macro_rules! formats {
    ($($Format:ty: $Bits:ty => $Wide:ty, $widen:expr, $narrow:expr $(, { $($more:item)* })?;)*) => {$(
        impl Format for $Format {
            type Bits = $Bits;
            type Wide = $Wide;

            #[inline(always)]
            fn widen(bits: $Bits) -> $Wide {
                $widen(bits)
            }
            #[inline(always)]
            fn narrow(wide: $Wide) -> $Bits {
                $narrow(wide)
            }
            $($($more)*)?
        }
    )*};
}

pub(super) struct Float16;
pub(super) struct Bfloat16;
pub(super) struct E4M3;
pub(super) struct E5M2;

#[inline(always)]
fn same<T>(value: T) -> T {
    value
}

#[inline(always)]
fn canonical_f32(value: f32) -> u32 {
    if value.is_nan() { u32::MAX >> 1 } else { value.to_bits() }
}

#[inline(always)]
fn canonical_f64(value: f64) -> u64 {
    if value.is_nan() { u64::MAX >> 1 } else { value.to_bits() }
}

formats! {
    i8: i8 => i8, same, same;
    u8: u8 => u8, same, same;
    i32: i32 => i32, same, same;
    u32: u32 => u32, same, same;
    i64: i64 => i64, same, same;
    u64: u64 => u64, same, same;
    f32: u32 => f32, f32::from_bits, canonical_f32;
    f64: u64 => f64, f64::from_bits, canonical_f64;
    E4M3: u8 => f32, e4m3_to_f32, f32_to_e4m3;
    E5M2: u8 => f32, e5m2_to_f32, f32_to_e5m2;

    Float16: u16 => f32, f16_to_f32, f32_to_f16, {
        #[inline(always)]
        unsafe fn load<V: Vectors, const N: usize>(from: *const u8, wide: &mut [f32; N]) {
            // SAFETY: as the caller promises.
            unsafe {
                if !V::widen_f16(from, wide) {
                    load_each::<Self, N>(from, wide);
                }
            }
        }

        #[inline(always)]
        unsafe fn pack<V: Vectors, const N: usize>(wide: &[f32; N], bits: &mut [u16; N]) {
            // SAFETY: as the caller promises.
            if !unsafe { V::narrow_f16(wide, bits) } {
                pack_each::<Self, N>(wide, bits);
            }
        }
    };

    // Taking the low and the high halves of words apart needs only shifts and masks, where keeping
    // the elements in order would need shuffles.
    Bfloat16: u16 => f32, bf16_to_f32, f32_to_bf16, {
        #[inline(always)]
        unsafe fn load<V: Vectors, const N: usize>(from: *const u8, wide: &mut [f32; N]) {
            if N % 2 == 1 {
                // SAFETY: as the caller promises.
                return unsafe { load_each::<Self, N>(from, wide) };
            }
            for pair in 0..N / 2 {
                // SAFETY: the word holds two of the `N` elements.
                let word = unsafe { from.cast::<u32>().add(pair).read_unaligned() };
                wide[pair] = f32::from_bits(word << 16);
                wide[N / 2 + pair] = f32::from_bits(word & 0xffff_0000);
            }
        }

        #[inline(always)]
        unsafe fn pack<V: Vectors, const N: usize>(wide: &[f32; N], bits: &mut [u16; N]) {
            if N % 2 == 1 {
                return pack_each::<Self, N>(wide, bits);
            }
            // Split the values into the halves to keep and the halves to drop, so that rounding
            // works on twice as many lanes at once.
            let mut dropped = [0u16; N];
            for pair in 0..N / 2 {
                let (low, high) = (wide[pair].to_bits(), wide[N / 2 + pair].to_bits());
                // SAFETY: in each array, the word holds two of the `N` elements.
                unsafe {
                    let word = |halves: &mut [u16; N]| halves.as_mut_ptr().cast::<u32>().add(pair);
                    word(bits).write_unaligned(low >> 16 | high & 0xffff_0000);
                    word(&mut dropped).write_unaligned(low & 0xffff | high << 16);
                }
            }
            for lane in 0..N {
                let kept = bits[lane];
                let rounded = kept.wrapping_add(u16::from(dropped[lane] | kept & 1 > 0x8000));
                // A NaN is an input's or is quiet, and either shows in its upper half.
                bits[lane] = if kept & 0x7fff > 0x7f80 { 0x7fff } else { rounded };
            }
        }
    };
}

/// The bits of a `data` element as those of the type that it is accumulated in.
pub(super) fn widen_bits(data: DataType, bits: u64) -> u64 {
    let wide = match data {
        DataType::Float16 => f16_to_f32(bits as u16),
        DataType::Bfloat16 => bf16_to_f32(bits as u16),
        DataType::Float8E4M3 => e4m3_to_f32(bits as u8),
        DataType::Float8E5M2 => e5m2_to_f32(bits as u8),
        _ => return bits & u64::MAX >> (64 - 8 * data.size()),
    };
    wide.to_bits().into()
}

/// The factor that averages floats, in the type that `data` is accumulated in.
pub(super) fn reciprocal_bits(data: DataType, ranks: u32) -> u64 {
    let exact = 1.0 / f64::from(ranks);
    let factor = match data {
        DataType::Float64 => return exact.to_bits(),
        // Rounded as NCCL rounds it, so that the same sums overflow.
        DataType::Float16 => f16_to_f32(f32_to_f16(exact as f32)),
        DataType::Bfloat16 => bf16_to_f32(f32_to_bf16(exact as f32)),
        // The 8-bit floats cannot overflow, and would be off by up to an eighth, or reach zero.
        _ => exact as f32,
    };
    factor.to_bits().into()
}
