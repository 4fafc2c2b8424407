//! PTX's types, state spaces and scopes.

use super::format::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Const,
    Shared,
    Local,
    Param,
}

impl Space {
    pub(crate) fn named(name: &str) -> Option<Space> {
        Some(match name {
            "global" => Space::Global,
            "const" => Space::Const,
            "shared" | "shared::cta" => Space::Shared,
            "local" => Space::Local,
            "param" | "param::entry" | "param::func" => Space::Param,
            _ => return None,
        })
    }
}

/// Where each space lies among generic addresses: above any address of the host's. The low 32 bits
/// are the address within the space.
pub(crate) mod window {
    pub(crate) const SHARED: u64 = 1 << 56;
    /// Apart from the static variables, so that an overrun of those does not land here.
    pub(crate) const DYNAMIC_SHARED: u64 = SHARED + (1 << 20);
    pub(crate) const LOCAL: u64 = 2 << 56;
    pub(crate) const PARAM: u64 = 3 << 56;
    pub(crate) const FUNCTION: u64 = 4 << 56;

    /// The window that an address is in; 0 for global memory.
    pub(crate) fn of(address: u64) -> u64 {
        address & (0xff << 56)
    }
}

/// Which threads a fence or an atomic access is ordered for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Block,
    Gpu,
    System,
}

impl Reach {
    pub(crate) fn named(name: &str) -> Option<Reach> {
        match name {
            "cta" | "cluster" => Some(Reach::Block),
            "gpu" | "gl" => Some(Reach::Gpu),
            "sys" => Some(Reach::System),
            _ => None,
        }
    }
}

/// An integer type. A register's bits above its type are unspecified, so readers extend.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Int {
    pub bits: u32,
    pub mask: u64,
    /// The sign bit; 0 when unsigned.
    pub sign: u64,
}

impl Int {
    pub(crate) const fn new(bits: u32, signed: bool) -> Int {
        Int { bits, mask: u64::MAX >> (64 - bits), sign: (signed as u64) << (bits - 1) }
    }

    pub(crate) fn is_signed(self) -> bool {
        self.sign != 0
    }

    #[inline(always)]
    pub(crate) fn extend(self, value: u64) -> u64 {
        self.key(value).wrapping_sub(self.sign)
    }

    /// An unsigned number that sorts as `value` does.
    #[inline(always)]
    pub(crate) fn key(self, value: u64) -> u64 {
        (value & self.mask) ^ self.sign
    }

    #[inline(always)]
    pub(crate) fn value(self, value: u64) -> i128 {
        i128::from(self.key(value)) - i128::from(self.sign)
    }

    pub(crate) fn saturate(self, value: i128) -> u64 {
        value.clamp(-i128::from(self.sign), (self.mask - self.sign).into()) as u64
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Type {
    Int(Int),
    Float(Format),
    /// Two values side by side.
    Packed(Format),
}

impl Type {
    pub(crate) fn named(name: &str) -> Option<Type> {
        Some(match name {
            "b8" | "u8" | "s8" => Type::Int(Int::new(8, name == "s8")),
            "b16" | "u16" | "s16" => Type::Int(Int::new(16, name == "s16")),
            "b32" | "u32" | "s32" => Type::Int(Int::new(32, name == "s32")),
            "b64" | "u64" | "s64" => Type::Int(Int::new(64, name == "s64")),
            "f16" => Type::Float(Format::F16),
            "bf16" => Type::Float(Format::BF16),
            "f32" => Type::Float(Format::F32),
            "f64" => Type::Float(Format::F64),
            "f16x2" => Type::Packed(Format::F16),
            "bf16x2" => Type::Packed(Format::BF16),
            "e4m3x2" => Type::Packed(Format::E4M3),
            "e5m2x2" => Type::Packed(Format::E5M2),
            _ => return None,
        })
    }

    pub(crate) fn bytes(self) -> usize {
        self.as_int().bits as usize / 8
    }

    /// The type as moved, rather than as computed with.
    pub(crate) fn as_int(self) -> Int {
        match self {
            Type::Int(int) => int,
            Type::Float(format) => Int::new(format.bits(), false),
            Type::Packed(format) => Int::new(2 * format.bits(), false),
        }
    }
}
