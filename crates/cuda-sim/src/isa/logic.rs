//! Boolean logic, comparison and selection.

use super::decoder::Decoder;
use super::format::{Format, Rounding};
use super::lanes::{Flag, Lanes, Mask, SINK};
use super::types::Type;
use super::{Op, compute};
use crate::error::{Code, Result};
use std::cmp::Ordering;

fn connective(name: &str) -> Option<fn(Mask, Mask) -> Mask> {
    match name {
        "and" => Some(|a, b| a & b),
        "or" => Some(|a, b| a | b),
        "xor" | "not" => Some(|a, b| a ^ b),
        _ => None,
    }
}

pub(super) fn bitwise(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    if let Some(join) = connective(mnemonic)
        && d.has("pred")
    {
        let (destination, a) = (d.predicate()?, d.flag()?);
        let b = if mnemonic == "not" { Flag::constant(true) } else { d.flag()? };
        return compute(move |l| l.set_predicate(destination, join(l.flag(a), l.flag(b))));
    }
    let t = d.int()?;
    match mnemonic {
        "and" => d.map(|[a, b]| a & b),
        "or" => d.map(|[a, b]| a | b),
        "xor" => d.map(|[a, b]| a ^ b),
        "not" => d.map(|[a]| !a),
        _ => d.map(move |[a]| (a & t.mask == 0).into()),
    }
}

pub(super) fn select(d: &mut Decoder) -> Result<Op> {
    d.ty()?;
    let (destination, a, b, choice) = (d.register()?, d.source()?, d.source()?, d.flag()?);
    compute(move |lanes| {
        let (a, b, choice) = (lanes.row(a), lanes.row(b), lanes.flag(choice));
        let values = lanes.each(|lane| if choice >> lane & 1 == 1 { a[lane] } else { b[lane] });
        lanes.set(destination, &values);
    })
}

const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

/// The outcomes for which a comparison holds.
fn relation(name: &str) -> Option<u8> {
    Some(match name {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => relation(name.strip_suffix('u')?)? | UNORDERED,
    })
}

/// The lanes where the relation holds, and the second result: the other lanes, or for a packed
/// type those where it holds of the upper halves.
type Comparison = Box<dyn Fn(&Lanes) -> [Mask; 2] + Send + Sync>;

fn comparison(holds: u8, ty: Type, d: &mut Decoder) -> Result<Comparison> {
    let (a, b, flush) = (d.source()?, d.source()?, d.has("ftz"));
    Ok(match ty {
        Type::Int(t) => {
            // Each relation is `==` or `<`, with its operands swapped or its result inverted.
            let invert = if holds.count_ones() == 2 { Mask::MAX } else { 0 };
            let single = (holds ^ invert as u8) & !(u8::MAX << 3);
            let (a, b) = if single == GREATER { (b, a) } else { (a, b) };
            Box::new(move |lanes| {
                let (a, b) = (lanes.row(a), lanes.row(b));
                let mask = match single {
                    EQUAL => lanes.which(|lane| (a[lane] ^ b[lane]) & t.mask == 0),
                    _ => lanes.which(|lane| t.key(a[lane]) < t.key(b[lane])),
                };
                [mask ^ invert, !mask ^ invert]
            })
        }
        Type::Float(format) | Type::Packed(format) => Box::new(move |lanes| {
            let value = |bits| format.decode(if flush { format.flush(bits) } else { bits });
            let test = |shift: u32| {
                lanes.which(|lane| {
                    let [a, b] = [a, b].map(|source| value(lanes.row(source)[lane] >> shift));
                    let outcome = match a.partial_cmp(&b) {
                        Some(Ordering::Less) => LESS,
                        Some(Ordering::Equal) => EQUAL,
                        Some(Ordering::Greater) => GREATER,
                        None => UNORDERED,
                    };
                    holds & outcome != 0
                })
            };
            let low = test(0);
            [low, if ty == Type::Packed(format) { test(format.bits()) } else { !low }]
        }),
    })
}

pub(super) fn compare(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let holds = d.modifier(relation).ok_or_else(|| Code::INVALID_PTX.because("no comparison"))?;
    let join = d.modifier(connective);
    let result = if mnemonic == "set" { Some(d.ty()?) } else { None };
    let (ty, (destination, second)) = (d.ty()?, d.pair()?);
    let test = comparison(holds, ty, d)?;
    let extra = join.map(|join| d.flag().map(|flag| (join, flag))).transpose()?;
    let test = move |lanes: &Lanes| match extra {
        Some((join, flag)) => test(lanes).map(|mask| join(mask, lanes.flag(flag))),
        None => test(lanes),
    };
    let Some(result) = result else {
        let first = d.predicate_of(destination)?;
        return compute(move |lanes| {
            let masks = test(lanes);
            lanes.set_predicate(first, masks[0]);
            if second != SINK {
                lanes.set_predicate(second, masks[1]);
            }
        });
    };
    let one = |format: Format| format.encode(1.0, Rounding::Nearest);
    let truths = match (result, ty) {
        (Type::Packed(format), _) => [one(format), one(format) << 16],
        (Type::Float(format), _) => [one(format), 0],
        (Type::Int(_), Type::Packed(_)) => [0xffff, 0xffff << 16],
        (Type::Int(_), _) => [u64::MAX, 0],
    };
    let destination = d.register_of(destination)?;
    compute(move |lanes| {
        let masks = test(lanes);
        let half = |half: usize, lane: usize| u64::from(masks[half] >> lane & 1) * truths[half];
        lanes.set(destination, &lanes.each(|lane| half(0, lane) | half(1, lane)));
    })
}
