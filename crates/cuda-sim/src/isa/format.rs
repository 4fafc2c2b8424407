//! Binary floating-point formats, and rounding into them.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub(crate) fn named(name: &str) -> Option<Rounding> {
        match name {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Format {
    exponent: u32,
    fraction: u32,
}

impl Format {
    /// It has no infinity, and one NaN of each sign.
    pub(crate) const E4M3: Format = Format { exponent: 4, fraction: 3 };
    pub(crate) const E5M2: Format = Format { exponent: 5, fraction: 2 };
    pub(crate) const F16: Format = Format { exponent: 5, fraction: 10 };
    pub(crate) const BF16: Format = Format { exponent: 8, fraction: 7 };
    pub(crate) const F32: Format = Format { exponent: 8, fraction: 23 };
    pub(crate) const F64: Format = Format { exponent: 11, fraction: 52 };

    pub(crate) fn bits(self) -> u32 {
        1 + self.exponent + self.fraction
    }

    pub(crate) fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The NaN that the GPU gives: all ones but the sign.
    fn nan(self) -> u64 {
        self.sign() - 1
    }

    /// The first magnitude that is not finite.
    fn overflow(self) -> u64 {
        if self == Format::E4M3 { self.nan() } else { self.nan() >> self.fraction << self.fraction }
    }

    /// Turns a subnormal into a zero of its sign.
    #[inline]
    pub(crate) fn flush(self, bits: u64) -> u64 {
        if (bits & self.nan()) >> self.fraction == 0 { bits & self.sign() } else { bits }
    }

    /// Turns an overflow into the largest finite value of its sign.
    pub(crate) fn finite(self, bits: u64) -> u64 {
        bits - u64::from(bits & self.nan() == self.overflow())
    }

    #[inline]
    pub(crate) fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & self.nan();
        let value = if magnitude < self.overflow() {
            let scale = f64::from_bits(((2046 - self.bias()) as u64) << 52);
            f64::from_bits(magnitude << (52 - self.fraction)) * scale
        } else if magnitude == self.overflow() && self != Format::E4M3 {
            f64::INFINITY
        } else {
            f64::from_bits(f64::NAN.to_bits() | magnitude << (52 - self.fraction))
        };
        f64::from_bits(value.to_bits() | (bits & self.sign()) << (64 - self.bits()))
    }

    #[inline]
    pub(crate) fn encode(self, value: f64, rounding: Rounding) -> u64 {
        let (bits, negative) = (value.to_bits(), value.is_sign_negative());
        let (exponent, fraction) = ((bits >> 52) as i32 & 0x7ff, bits & ((1 << 52) - 1));
        match exponent {
            _ if self == Format::F64 => bits,
            0x7ff if fraction != 0 => self.nan(),
            0x7ff => (u64::from(negative) * self.sign()) | self.overflow(),
            0 => self.round(negative, fraction, -1074, rounding),
            _ => self.round(negative, fraction | 1 << 52, exponent - 1075, rounding),
        }
    }

    /// The bits of ±`significand` × 2^`exponent`.
    #[inline]
    pub(crate) fn round(
        self,
        negative: bool,
        significand: u64,
        exponent: i32,
        to: Rounding,
    ) -> u64 {
        let sign = u64::from(negative) * self.sign();
        if significand == 0 {
            return sign;
        }
        let zeros = significand.leading_zeros();
        let biased = exponent + 63 - zeros as i32 + self.bias();
        let dropped = 63 - self.fraction + (1 - biased).max(0) as u32;
        let split = u128::from(significand << zeros) << 64 >> dropped.min(127);
        let (kept, rest) = ((split >> 64) as u64, split as u64);
        let outwards = to == if negative { Rounding::Down } else { Rounding::Up };
        let up = match to {
            Rounding::Nearest => rest | (kept & 1) > 1 << 63,
            _ => outwards && rest != 0,
        };
        // The leading bit of a normal number carries into the exponent.
        let magnitude = (((biased.max(1) - 1) as u64) << self.fraction) + kept + u64::from(up);
        let overflows = outwards || to == Rounding::Nearest;
        sign | magnitude.min(self.overflow() - u64::from(!overflows))
    }
}

/// `a + b` rounded to odd, which a second rounding to a narrower format cannot spoil.
#[inline]
pub(crate) fn sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = a + b;
    if sum == 0.0 && rounding == Rounding::Down {
        return -(-a - b);
    }
    let b_taken = sum - a;
    let error = (a - (sum - b_taken)) + (b - b_taken);
    if error == 0.0 || !sum.is_finite() || sum.to_bits() & 1 == 1 {
        sum
    } else if error > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    /// Random bits, often with a tail of zeros so that ties occur.
    fn samples() -> impl Iterator<Item = f32> {
        let mut random = fastrand::Rng::with_seed(1);
        let samples = (0..1_000_000).map(move |_| random.u32(..) & u32::MAX << random.u32(..20));
        samples.map(f32::from_bits).filter(|value| !value.is_nan())
    }

    #[test]
    fn rounding_to_nearest_agrees_with_other_implementations() {
        for (a, b) in samples().zip(samples().skip(1)) {
            let nearest = |format: Format, value| format.encode(value, Rounding::Nearest);
            assert_eq!(nearest(Format::F16, a.into()), f16::from_f32(a).to_bits().into(), "{a}");
            assert_eq!(nearest(Format::BF16, a.into()), bf16::from_f32(a).to_bits().into(), "{a}");
            let fused = a.mul_add(b, a);
            if !fused.is_nan() {
                let ours = sum(f64::from(a) * f64::from(b), a.into(), Rounding::Nearest);
                assert_eq!(nearest(Format::F32, ours), fused.to_bits().into(), "{a} {b}");
            }
        }
    }

    #[test]
    fn directed_roundings_bracket_the_value() {
        for value in samples().map(f64::from) {
            let [down, up, zero] = [Rounding::Down, Rounding::Up, Rounding::Zero]
                .map(|rounding| Format::F16.encode(value, rounding));
            assert!(
                Format::F16.decode(down) <= value && value <= Format::F16.decode(up),
                "{value}"
            );
            assert!(down.abs_diff(up) <= 1 && zero == down.min(up), "{value}");
        }
    }

    #[test]
    fn every_narrow_number_survives_widening() {
        for format in [Format::E4M3, Format::E5M2, Format::F16, Format::BF16] {
            for bits in 0..1 << format.bits() {
                let value = format.decode(bits);
                let expected = if value.is_nan() { format.nan() } else { bits };
                assert_eq!(format.encode(value, Rounding::Zero), expected);
            }
        }
    }
}
