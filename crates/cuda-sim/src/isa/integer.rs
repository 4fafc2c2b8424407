//! Integer arithmetic and bit fields.

use super::decoder::Decoder;
use super::lanes::{CARRY, Flag};
use super::types::Int;
use super::{Op, compute};
use crate::error::{Result, bail};
use crate::ptx::syntax::Operand;

pub(super) fn arithmetic(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let t = d.int()?;
    let carries = d.has("cc");
    if carries || mnemonic.ends_with('c') {
        return with_carry(mnemonic, t, carries, d);
    }
    let wide = move |a, b| t.extend(a).wrapping_mul(t.extend(b));
    match mnemonic {
        "add" if d.has("sat") => d.map(move |[a, b]| t.saturate(t.value(a) + t.value(b))),
        "sub" if d.has("sat") => d.map(move |[a, b]| t.saturate(t.value(a) - t.value(b))),
        "add" => d.map(|[a, b]| a.wrapping_add(b)),
        "sub" => d.map(|[a, b]| a.wrapping_sub(b)),
        "mul" if d.has("hi") => d.map(move |[a, b]| high_product(t, a, b)),
        "mad" if d.has("hi") => d.map(move |[a, b, c]| high_product(t, a, b).wrapping_add(c)),
        "mul" => d.require(&["lo", "wide"]).and_then(|_| d.map(move |[a, b]| wide(a, b))),
        "mad" => {
            d.require(&["lo", "wide"])?;
            d.map(move |[a, b, c]| wide(a, b).wrapping_add(c))
        }
        // Division by zero is unspecified, and does not trap.
        "div" if !t.is_signed() => {
            d.map(move |[a, b]| t.key(a).checked_div(t.key(b)).unwrap_or(!0))
        }
        "rem" if !t.is_signed() => {
            d.map(move |[a, b]| t.key(a).checked_rem(t.key(b)).unwrap_or(!0))
        }
        "div" => d.map(move |[a, b]| t.value(a).checked_div(t.value(b)).unwrap_or(-1) as u64),
        "rem" => d.map(move |[a, b]| t.value(a).checked_rem(t.value(b)).unwrap_or(-1) as u64),
        "abs" => d.map(move |[a]| (t.extend(a) as i64).unsigned_abs()),
        "neg" => d.map(|[a]| a.wrapping_neg()),
        "min" => d.map(move |[a, b]| if t.key(a) < t.key(b) { a } else { b }),
        _ => d.map(move |[a, b]| if t.key(a) > t.key(b) { a } else { b }),
    }
}

fn high_product(t: Int, a: u64, b: u64) -> u64 {
    (t.value(a).wrapping_mul(t.value(b)) >> t.bits) as u64
}

fn with_carry(mnemonic: &str, t: Int, sets_carry: bool, d: &mut Decoder) -> Result<Op> {
    let carry = match mnemonic.ends_with('c') {
        true => Flag { predicate: CARRY, invert: 0 },
        false => Flag::constant(false),
    };
    let subtracts = mnemonic.starts_with("sub");
    let (destination, a) = (d.register()?, d.source()?);
    let product = match mnemonic.starts_with("mad") {
        true => Some((d.require(&["lo", "hi"])? == "hi", d.source()?)),
        false => None,
    };
    let c = d.source()?;
    compute(move |lanes| {
        let exact = |lane: usize| {
            let a = match (lanes.row(a)[lane], product) {
                (a, None) => a,
                (a, Some((true, b))) => high_product(t, a, lanes.row(b)[lane]),
                (a, Some((false, b))) => a.wrapping_mul(lanes.row(b)[lane]),
            };
            let carry = i128::from(lanes.flag(carry) >> lane & 1);
            let (a, c) = (i128::from(a & t.mask), i128::from(lanes.row(c)[lane] & t.mask) + carry);
            if subtracts { a - c } else { a + c }
        };
        let values = lanes.each(|lane| exact(lane) as u64);
        let carried = lanes.which(|lane| exact(lane) >> t.bits != 0);
        lanes.set(destination, &values);
        if sets_carry {
            lanes.set_predicate(CARRY, carried);
        }
    })
}

pub(super) fn bits(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let t = d.int()?;
    // A shift by a constant vectorises where one by a register does not.
    let constant = match d.upcoming().last() {
        Some(&Operand::Integer(count)) if count < 64 => Some(count),
        _ => None,
    };
    match (mnemonic, constant) {
        ("shl", Some(count)) => d.map(move |[a, _]| a << count),
        ("shl", _) => d.map(|[a, count]| a.unbounded_shl(count as u32)),
        ("shr", _) if t.is_signed() => {
            d.map(move |[a, count]| (t.extend(a) as i64).unbounded_shr(count as u32) as u64)
        }
        ("shr", Some(count)) => d.map(move |[a, _]| (a & t.mask) >> count),
        ("shr", _) => d.map(move |[a, count]| (a & t.mask).unbounded_shr(count as u32)),
        ("shf", _) => {
            let left = d.require(&["l", "r"])? == "l";
            let wraps = d.require(&["wrap", "clamp"])? == "wrap";
            d.map(move |[low, high, count]| {
                let count = if wraps { count as u32 & 31 } else { (count as u32).min(32) };
                join(low, high) >> if left { 32 - count } else { count }
            })
        }
        ("popc", _) => d.map(move |[a]| (a & t.mask).count_ones().into()),
        ("clz", _) => d.map(move |[a]| ((a & t.mask).leading_zeros() - (64 - t.bits)).into()),
        ("brev", _) => d.map(move |[a]| a.reverse_bits() >> (64 - t.bits)),
        ("bfind", _) => {
            let as_shift = d.has("shiftamt");
            d.map(move |[a]| {
                match (if a & t.sign != 0 { !a } else { a } & t.mask).checked_ilog2() {
                    Some(bit) => (if as_shift { t.bits - 1 - bit } else { bit }).into(),
                    None => u32::MAX.into(),
                }
            })
        }
        ("bfe", _) => d.map(move |[a, start, length]| {
            let field = (t.value(a) >> (start as u8).min(64)) as u64;
            match length as u8 {
                0 => 0,
                length => Int::new(length.min(64).into(), t.is_signed()).extend(field),
            }
        }),
        ("bfi", _) => d.map(|[field, into, start, length]| {
            let (start, length) = (u32::from(start as u8), u32::from(length as u8));
            let mask = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
            (into & !mask) | (field.unbounded_shl(start) & mask)
        }),
        ("prmt", _) => d.map(|[low, high, selectors]| {
            let bytes = join(low, high).to_le_bytes();
            let pick = |index: usize| {
                let selector = selectors as usize >> (4 * index);
                let byte = bytes[selector & 7];
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes(std::array::from_fn(pick)).into()
        }),
        ("lop3", _) => d.map(|[a, b, c, table]| {
            let literal = |value: u64, set: u64| if set != 0 { value } else { !value };
            let term = |row: u64| literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1);
            (0..8).filter(|row| table >> row & 1 == 1).fold(0, |sum, row| sum | term(row))
        }),
        _ => bail!(INVALID_PTX, "unknown opcode"),
    }
}

fn join(low: u64, high: u64) -> u64 {
    u64::from(low as u32) | high << 32
}
