//! Floating-point arithmetic. Narrow formats are computed exactly, or to odd, in `f64`, and then
//! rounded once. Approximate instructions give the correctly rounded result.

use super::decoder::Decoder;
use super::format::{Format, Rounding, sum};
use super::types::Type;
use super::{Op, compute};
use crate::error::{Result, bail, ensure};

/// What is done to operands on the way in and to the result on the way out.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mode {
    pub rounding: Rounding,
    pub flush: bool,
    saturate: bool,
    relu: bool,
    finite: bool,
}

impl Mode {
    const PLAIN: Mode = Mode {
        rounding: Rounding::Nearest,
        flush: false,
        saturate: false,
        relu: false,
        finite: false,
    };

    pub(super) fn decode(d: &mut Decoder) -> Mode {
        Mode {
            rounding: d.modifier(Rounding::named).unwrap_or(Rounding::Nearest),
            flush: d.has("ftz"),
            saturate: d.has("sat"),
            relu: d.has("relu"),
            finite: d.has("satfinite"),
        }
    }

    #[inline]
    pub(super) fn read(self, format: Format, bits: u64) -> f64 {
        format.decode(if self.flush { format.flush(bits) } else { bits })
    }

    #[inline]
    pub(super) fn write(self, format: Format, mut value: f64) -> u64 {
        if self.saturate {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        } else if self.relu && value <= 0.0 {
            value = 0.0;
        }
        let bits = format.encode(value, self.rounding);
        let bits = if self.finite && !value.is_nan() { format.finite(bits) } else { bits };
        if self.flush { format.flush(bits) } else { bits }
    }
}

pub(super) fn arithmetic(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let (ty, mode) = (d.ty()?, Mode::decode(d));
    let rounding = mode.rounding;
    d.one_of(&["approx", "full"]);
    if let Some(op) = native(mnemonic, ty, mode, d) {
        return op;
    }
    let is_directed = rounding != Rounding::Nearest && ty == Type::Float(Format::F64);
    ensure!(!is_directed, INVALID_PTX, "directed rounding of f64 is not simulated");
    let unary: fn(f64) -> f64 = match mnemonic {
        "add" => return lanewise(ty, mode, d, move |[a, b]| sum(a, b, rounding)),
        "sub" => return lanewise(ty, mode, d, move |[a, b]| sum(a, -b, rounding)),
        "mul" => return lanewise(ty, mode, d, |[a, b]| a * b),
        "mad" | "fma" => return lanewise(ty, mode, d, move |[a, b, c]| sum(a * b, c, rounding)),
        "div" => return lanewise(ty, mode, d, |[a, b]| a / b),
        "min" | "max" => {
            let (greatest, spread_nan) = (mnemonic == "max", d.has("NaN"));
            return lanewise(ty, mode, d, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) if a.total_cmp(&b).is_gt() == greatest => a,
                (true, false) if spread_nan => a,
                (false, true) if !spread_nan => a,
                _ => b,
            });
        }
        "abs" => f64::abs,
        "neg" => |a| -a,
        "rcp" => f64::recip,
        "sqrt" => f64::sqrt,
        "rsqrt" => |a| a.sqrt().recip(),
        "ex2" => f64::exp2,
        "lg2" => f64::log2,
        "sin" => f64::sin,
        "cos" => f64::cos,
        _ => bail!(INVALID_PTX, "not defined for this type"),
    };
    lanewise(ty, mode, d, move |[a]| unary(a))
}

/// The common cases, which the host computes as the GPU does.
fn native(mnemonic: &str, ty: Type, mode: Mode, d: &mut Decoder) -> Option<Result<Op>> {
    let (single, double) = (|bits: u64| f32::from_bits(bits as u32), f64::from_bits);
    let bits = |value: f32| u64::from(if value.is_nan() { 0x7fff_ffff } else { value.to_bits() });
    let (Type::Float(format), Mode::PLAIN) = (ty, mode) else { return None };
    Some(match (mnemonic, format) {
        ("add", Format::F32) => d.map(move |[a, b]| bits(single(a) + single(b))),
        ("mul", Format::F32) => d.map(move |[a, b]| bits(single(a) * single(b))),
        ("add", Format::F64) => d.map(move |[a, b]| (double(a) + double(b)).to_bits()),
        ("sub", Format::F64) => d.map(move |[a, b]| (double(a) - double(b)).to_bits()),
        ("fma" | "mad", Format::F64) => {
            d.map(move |[a, b, c]| double(a).mul_add(double(b), double(c)).to_bits())
        }
        ("copysign", _) => d.map(move |[a, b]| (a & format.sign()) | (b & !format.sign())),
        _ => return None,
    })
}

fn lanewise<const N: usize>(
    ty: Type,
    mode: Mode,
    d: &mut Decoder,
    f: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
) -> Result<Op> {
    let (format, halves) = match ty {
        Type::Float(format) => (format, 1),
        Type::Packed(format) => (format, 2),
        Type::Int(_) => bail!(INVALID_PTX, "needs a floating-point type"),
    };
    d.map(move |operands: [u64; N]| {
        (0..halves).map(|half| half * 16).fold(0, |result, shift| {
            let value = f(operands.map(|bits| mode.read(format, bits >> shift)));
            result | mode.write(format, value) << shift
        })
    })
}

pub(super) fn classify(d: &mut Decoder) -> Result<Op> {
    let classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"];
    let test: fn(f64, bool) -> bool = match d.require(&classes)? {
        "finite" => |value, _| value.is_finite(),
        "infinite" => |value, _| value.is_infinite(),
        "number" => |value, _| !value.is_nan(),
        "notanumber" => |value, _| value.is_nan(),
        "normal" => |value, subnormal| value.is_finite() && !subnormal,
        _ => |_, subnormal| subnormal,
    };
    let Type::Float(format) = d.ty()? else { bail!(INVALID_PTX, "needs a floating-point type") };
    let (destination, source) = (d.predicate()?, d.source()?);
    compute(move |lanes| {
        let passing = lanes.which(|lane| {
            let bits = lanes.row(source)[lane];
            let value = format.decode(bits);
            test(value, value != 0.0 && format.decode(format.flush(bits)) == 0.0)
        });
        lanes.set_predicate(destination, passing);
    })
}
