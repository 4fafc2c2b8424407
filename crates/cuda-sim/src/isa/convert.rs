//! Moves, special registers, and conversions of numbers and addresses.

use super::decoder::Decoder;
use super::float::Mode;
use super::format::Format;
use super::lanes::{LANES, Lanes};
use super::types::{Int, Space, Type, window};
use super::{Op, compute};
use crate::error::{Result, bail};
use crate::ptx::syntax::Operand;
use std::time::{SystemTime, UNIX_EPOCH};

pub(super) fn mov(d: &mut Decoder) -> Result<Op> {
    if d.has("pred") {
        let (destination, source) = (d.predicate()?, d.flag()?);
        return compute(move |lanes| lanes.set_predicate(destination, lanes.flag(source)));
    }
    let bits = d.ty()?.as_int().bits;
    match d.upcoming() {
        [Operand::List(parts), _] if matches!(parts.len(), 2 | 4) => {
            let parts = d.list()?.iter().map(|part| d.register_of(part));
            let (parts, source) = (parts.collect::<Result<Vec<_>>>()?, d.source()?);
            let width = bits as usize / parts.len();
            compute(move |lanes| {
                let whole = *lanes.row(source);
                for (index, &part) in parts.iter().enumerate() {
                    lanes.set(part, &whole.map(|value| value >> (index * width)));
                }
            })
        }
        [_, Operand::List(parts)] if matches!(parts.len(), 2 | 4) => {
            let destination = d.register()?;
            let parts = d.list()?.iter().map(|part| d.source_of(part));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let part = Int::new(bits / parts.len() as u32, false);
            compute(move |lanes| {
                let mut whole = [0; LANES];
                for &source in parts.iter().rev() {
                    for (whole, value) in whole.iter_mut().zip(lanes.row(source)) {
                        *whole = *whole << part.bits | (value & part.mask);
                    }
                }
                lanes.set(destination, &whole);
            })
        }
        [_, Operand::Name(name)] if name.starts_with('%') => special_register(name, d),
        _ => d.map(|[a]| a),
    }
}

fn special_register(name: &str, d: &mut Decoder) -> Result<Op> {
    let destination = d.register()?;
    d.operand()?;
    let (base, axis) = match name.split_once('.') {
        Some((base, "x")) => (base, 0),
        Some((base, "y")) => (base, 1),
        Some((base, "z")) => (base, 2),
        _ => (name, 0),
    };
    let read: fn(&Lanes, usize, usize) -> u32 = match base {
        "%tid" => |l, lane, axis| l.bus.launch.block.position(l.bus.thread(lane))[axis],
        "%ntid" => |l, _, axis| l.bus.launch.block.0[axis],
        "%ctaid" => |l, _, axis| l.bus.launch.grid.position(l.bus.block.index)[axis],
        "%nctaid" => |l, _, axis| l.bus.launch.grid.0[axis],
        "%laneid" => |_, lane, _| lane as u32,
        "%warpid" => |l, _, _| l.bus.warp.index as u32,
        "%lanemask_eq" => |_, lane, _| 1 << lane,
        "%lanemask_lt" => |_, lane, _| !(u32::MAX << lane),
        "%lanemask_le" => |_, lane, _| u32::MAX >> (31 - lane),
        "%lanemask_ge" => |_, lane, _| u32::MAX << lane,
        "%lanemask_gt" => |_, lane, _| !(u32::MAX >> (31 - lane)),
        "%dynamic_smem_size" => |l, _, _| l.bus.launch.dynamic_shared_bytes as u32,
        // The simulated clock runs at 1 GHz.
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" | "%globaltimer_hi" => {
            let shift = if base.ends_with("hi") { 32 } else { 0 };
            return compute(move |lanes| {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                lanes.set(destination, &[now.as_nanos() as u64 >> shift; LANES]);
                lanes.bus.stalled = true;
            });
        }
        _ => bail!(INVALID_PTX, "unknown special register {name}"),
    };
    compute(move |lanes| lanes.set(destination, &lanes.each(|lane| read(lanes, lane, axis).into())))
}

pub(super) fn cvt(d: &mut Decoder) -> Result<Op> {
    let (to, from) = (d.ty()?, d.ty()?);
    let to_whole = d.modifier(|name| -> Option<fn(f64) -> f64> {
        match name {
            "rni" => Some(f64::round_ties_even),
            "rzi" => Some(f64::trunc),
            "rmi" => Some(f64::floor),
            "rpi" => Some(f64::ceil),
            _ => None,
        }
    });
    if let (Type::Int(to), Type::Int(from)) = (to, from) {
        return match d.has("sat") {
            true => d.map(move |[a]| to.saturate(from.value(a))),
            false => d.map(move |[a]| to.extend(from.extend(a))),
        };
    }
    // Here `.ftz` concerns only the side that is f32.
    let mode = Mode::decode(d);
    let [mut input, mut output] = [mode; 2];
    input.flush &= from == Type::Float(Format::F32);
    output.flush &= to == Type::Float(Format::F32);
    match (to, from, to_whole) {
        (Type::Int(to), Type::Float(from), Some(round)) => d.map(move |[a]| {
            let value = round(input.read(from, a));
            let is_wide = to.bits == 64 || from == Format::F64;
            match value.is_nan() && is_wide {
                true => to.extend(1 << (to.bits - 1)),
                false => to.saturate(value as i128),
            }
        }),
        (Type::Float(to), Type::Int(from), None) => d.map(move |[a]| {
            let value = from.value(a);
            let rounded = to.round(value < 0, value.unsigned_abs() as u64, 0, mode.rounding);
            output.write(to, to.decode(rounded))
        }),
        (Type::Float(to), Type::Float(from), Some(round)) => {
            d.map(move |[a]| output.write(to, round(input.read(from, a))))
        }
        (Type::Float(to), Type::Float(from), None) => {
            d.map(move |[a]| output.write(to, input.read(from, a)))
        }
        (Type::Packed(to), Type::Float(from), None) => d.map(move |[high, low]| {
            let [high, low] = [high, low].map(|half| output.write(to, input.read(from, half)));
            high << to.bits() | low
        }),
        (Type::Packed(to), Type::Packed(from), None) => d.map(move |[a]| {
            let halves = [a >> from.bits(), a];
            let [high, low] = halves.map(|half| output.write(to, input.read(from, half)));
            high << to.bits() | low
        }),
        _ => bail!(INVALID_PTX, "unknown conversion"),
    }
}

pub(super) fn address(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let base = match d.modifier(Space::named) {
        Some(Space::Shared) => window::SHARED,
        Some(Space::Local) => window::LOCAL,
        Some(Space::Param) => window::PARAM,
        Some(_) => 0,
        None => bail!(INVALID_PTX, "needs a state space"),
    };
    if mnemonic == "isspacep" {
        let (destination, source) = (d.predicate()?, d.source()?);
        return compute(move |lanes| {
            let inside = lanes.which(|lane| window::of(lanes.row(source)[lane]) == base);
            lanes.set_predicate(destination, inside);
        });
    }
    d.require(&["u64"])?;
    // An access to a window ignores the high bits, so a generic address serves as it is.
    if d.has("to") || base == 0 {
        d.map(|[a]| a)
    } else {
        d.map(move |[a]| base | u64::from(a as u32))
    }
}
