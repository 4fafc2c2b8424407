//! The operators, on the types that values are accumulated in.

/// A type that values are accumulated in.
pub(super) trait Number: Copy + Default {
    /// The number held in the low bits of `bits`.
    fn from_low_bits(bits: u64) -> Self;
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    /// Integers round toward zero.
    fn divide(self, ranks: u32) -> Self;
}

macro_rules! integers {
    ($($Integer:ty: $divide:expr;)*) => {$(
        impl Number for $Integer {
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                bits as Self
            }
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                ($divide)(self, ranks.max(1))
            }
        }
    )*};
}

/// Vectors divide only floats. One with bits to spare never rounds a quotient up to a whole number.
macro_rules! through {
    ($Float:ty) => {
        // SAFETY: dividing by at least 1 leaves the value within its type's range.
        |value, ranks| unsafe { (<$Float>::from(value) / ranks as $Float).to_int_unchecked() }
    };
}

integers! {
    i8: through!(f32);
    u8: through!(f32);
    i32: through!(f64);
    u32: through!(f64);
    i64: |value, ranks| value / i64::from(ranks);
    u64: |value, ranks| value / u64::from(ranks);
}

/// The least and the greatest pass over NaN, and hold -0 to be less than +0, as a GPU does. Equal
/// values differ at most in the sign of zero, which the bitwise operator settles.
macro_rules! floats {
    ($($Float:ty),*) => {$(
        impl Number for $Float {
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let least = if (other < self) | self.is_nan() { other } else { self };
                if self == other { Self::from_bits(self.to_bits() | other.to_bits()) } else { least }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                let most = if (other > self) | self.is_nan() { other } else { self };
                if self == other { Self::from_bits(self.to_bits() & other.to_bits()) } else { most }
            }
            #[inline(always)]
            fn divide(self, ranks: u32) -> Self {
                self / ranks as Self
            }
        }
    )*};
}

floats!(f32, f64);

/// What a kernel does to its sources.
pub(super) trait Operator {
    /// Whether one source is multiplied by the kernel's argument.
    const PRE: bool = false;
    /// Whether the result is divided by the kernel's argument.
    const POST: bool = false;
    /// Whether it is used enough to have loops of its own for the commonest shapes of pass.
    const IS_COMMON: bool = false;

    #[inline(always)]
    fn combine<T: Number>(left: T, right: T) -> T {
        left.sum(right)
    }
}

pub(super) struct Sum;
pub(super) struct ScaledSum;
pub(super) struct DividedSum;
pub(super) struct Product;
pub(super) struct Least;
pub(super) struct Greatest;

impl Operator for Sum {
    const IS_COMMON: bool = true;
}

impl Operator for ScaledSum {
    const PRE: bool = true;
}

impl Operator for DividedSum {
    const POST: bool = true;
}

impl Operator for Product {
    #[inline(always)]
    fn combine<T: Number>(left: T, right: T) -> T {
        left.product(right)
    }
}

impl Operator for Least {
    #[inline(always)]
    fn combine<T: Number>(left: T, right: T) -> T {
        left.least(right)
    }
}

impl Operator for Greatest {
    #[inline(always)]
    fn combine<T: Number>(left: T, right: T) -> T {
        left.greatest(right)
    }
}
