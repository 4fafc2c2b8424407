//! The types that buffers hold, and the operators on them.

use ferrule_base::{DataType, OpKind};
use ferrule_kernels::host::convert;

/// A type that collectives can carry. Any bits are a valid value of it.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// Its `ncclDataType_t`.
    const DATA_TYPE: DataType;
}

pub(crate) mod sealed {
    pub trait Sealed {
        /// The value's bits, in the low end of a word.
        fn bits(self) -> u64;
    }
}

macro_rules! elements {
    ($($Type:ty: $data:ident, $bits:expr;)*) => {$(
        impl Element for $Type {
            const DATA_TYPE: DataType = DataType::$data;
        }

        impl sealed::Sealed for $Type {
            fn bits(self) -> u64 {
                $bits(self).into()
            }
        }
    )*};
}

elements! {
    i8: Int8, i8::cast_unsigned;
    u8: Uint8, u64::from;
    i32: Int32, i32::cast_unsigned;
    u32: Uint32, u64::from;
    i64: Int64, i64::cast_unsigned;
    u64: Uint64, u64::from;
    F16: Float16, F16::to_bits;
    f32: Float32, f32::to_bits;
    f64: Float64, f64::to_bits;
    Bf16: Bfloat16, Bf16::to_bits;
    F8E4M3: Float8E4M3, F8E4M3::to_bits;
    F8E5M2: Float8E5M2, F8E5M2::to_bits;
}

macro_rules! small_floats {
    ($($(#[$doc:meta])* $Name:ident($Bits:ty), $widen:ident, $narrow:ident;)*) => {$(
        $(#[$doc])*
        /// It is only storage: equality compares bits.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $Name($Bits);

        impl $Name {
            /// The value with these bits.
            pub const fn from_bits(bits: $Bits) -> Self {
                Self(bits)
            }

            /// The value's bits.
            pub const fn to_bits(self) -> $Bits {
                self.0
            }

            /// `value`, rounded as a reduction's result is.
            pub fn from_f32(value: f32) -> Self {
                Self(convert::$narrow(value))
            }

            /// The value, exactly.
            pub fn to_f32(self) -> f32 {
                convert::$widen(self.0)
            }
        }
    )*};
}

small_floats! {
    /// IEEE 754's binary16.
    F16(u16), f16_to_f32, f32_to_f16;
    /// bfloat16.
    Bf16(u16), bf16_to_f32, f32_to_bf16;
    /// An 8-bit float with 4 exponent bits and no infinity.
    F8E4M3(u8), e4m3_to_f32, f32_to_e4m3;
    /// An 8-bit float with 5 exponent bits.
    F8E5M2(u8), e5m2_to_f32, f32_to_e5m2;
}

/// How a reduction combines elements. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op<T> {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// The mean. That of integers is rounded toward zero.
    Avg,
    /// The sum, after each rank has multiplied its input by its own scalar.
    PreMulSum(T),
}

impl<T: Element> Op<T> {
    pub(crate) fn erase(self) -> crate::raw::Operator {
        let (kind, bits) = match self {
            Self::Sum => (OpKind::Sum, 0),
            Self::Prod => (OpKind::Prod, 0),
            Self::Max => (OpKind::Max, 0),
            Self::Min => (OpKind::Min, 0),
            Self::Avg => (OpKind::Avg, 0),
            Self::PreMulSum(scalar) => (OpKind::PreMulSum, scalar.bits()),
        };
        crate::raw::Operator { kind, scalar: crate::raw::Scalar::Bits(bits) }
    }
}
