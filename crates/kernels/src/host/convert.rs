//! Conversions between float32 and the bits of the narrower floats.
//!
//! Widening is exact. Narrowing rounds to the nearest value, ties to even, and gives every NaN the
//! same bits: all set but the sign. No function has a branch that a vector cannot take as a select.

const MAGNITUDE: u32 = 0x7fff_ffff;

/// A float with `EXPONENT` and `MANTISSA` bits, whose range lies well within float32's.
struct Small<const EXPONENT: u32, const MANTISSA: u32>;

impl<const EXPONENT: u32, const MANTISSA: u32> Small<EXPONENT, MANTISSA> {
    const SIGN: u32 = 1 << (EXPONENT + MANTISSA);
    const DROPPED: u32 = 23 - MANTISSA;
    /// The difference between float32's exponent bias and ours, in place in a float32.
    const REBIAS: u32 = (128 - (1 << (EXPONENT - 1))) << 23;
    const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
    /// The float32 whose last place is worth our least subnormal. Adding it rounds to those.
    const PIVOT: u32 = Self::LEAST_NORMAL + (Self::DROPPED << 23);

    /// Magnitudes above `largest` are NaN, but for `infinity`.
    #[inline(always)]
    fn widen(bits: u32, largest: u32, infinity: Option<u32>) -> f32 {
        let magnitude = bits & (Self::SIGN - 1);
        let subnormal = f32::from_bits(Self::PIVOT + magnitude) - f32::from_bits(Self::PIVOT);
        let normal = (magnitude << Self::DROPPED) + Self::REBIAS;
        let finite = if magnitude < 1 << MANTISSA { subnormal.to_bits() } else { normal };
        let special = if Some(magnitude) == infinity { f32::INFINITY.to_bits() } else { MAGNITUDE };
        let wide = if magnitude > largest { special } else { finite };
        f32::from_bits(wide | (bits & Self::SIGN) << (31 - EXPONENT - MANTISSA))
    }

    /// Magnitudes that would pass `limit` become it.
    #[inline(always)]
    fn narrow(value: f32, limit: u32) -> u32 {
        let magnitude = value.to_bits() & MAGNITUDE;
        let subnormal = (value.abs() + f32::from_bits(Self::PIVOT)).to_bits();
        let subnormal = subnormal.wrapping_sub(Self::PIVOT);
        let normal = round(magnitude.wrapping_sub(Self::REBIAS), Self::DROPPED) >> Self::DROPPED;
        let narrow = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal.min(limit) };
        let sign = value.to_bits() >> (31 - EXPONENT - MANTISSA) & Self::SIGN;
        if value.is_nan() { Self::SIGN - 1 } else { narrow | sign }
    }
}

/// Adds what makes dropping the low `dropped` bits round to nearest, ties to even.
#[inline(always)]
fn round(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1).wrapping_add(bits >> dropped & 1)
}

/// The value of a float16.
#[inline(always)]
pub fn f16_to_f32(bits: u16) -> f32 {
    Small::<5, 10>::widen(bits.into(), 0x7bff, Some(0x7c00))
}

/// The nearest float16. Overflow gives an infinity.
#[inline(always)]
pub fn f32_to_f16(value: f32) -> u16 {
    Small::<5, 10>::narrow(value, 0x7c00) as u16
}

/// The value of a bfloat16.
#[inline(always)]
pub fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The nearest bfloat16. Overflow gives an infinity.
#[inline(always)]
pub fn f32_to_bf16(value: f32) -> u16 {
    if value.is_nan() { 0x7fff } else { (round(value.to_bits(), 16) >> 16) as u16 }
}

/// The value of a float8 E4M3, a format without infinities.
#[inline(always)]
pub fn e4m3_to_f32(bits: u8) -> f32 {
    Small::<4, 3>::widen(bits.into(), 0x7e, None)
}

/// The nearest float8 E4M3. Overflow and infinities saturate at ±448.
#[inline(always)]
pub fn f32_to_e4m3(value: f32) -> u8 {
    Small::<4, 3>::narrow(value, 0x7e) as u8
}

/// The value of a float8 E5M2.
#[inline(always)]
pub fn e5m2_to_f32(bits: u8) -> f32 {
    Small::<5, 2>::widen(bits.into(), 0x7b, Some(0x7c))
}

/// The nearest float8 E5M2. Overflow and infinities saturate at ±57,344.
#[inline(always)]
pub fn f32_to_e5m2(value: f32) -> u8 {
    Small::<5, 2>::narrow(value, 0x7b) as u8
}
