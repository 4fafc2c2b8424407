//! Loads, stores, atomics and fences.

use super::decoder::Decoder;
use super::format::{Format, Rounding, sum};
use super::lanes::{LANES, Lanes, Row, SINK, Source};
use super::types::{Int, Reach, Space, Type, window};
use super::{Op, compute};
use crate::error::{Result, bail, ensure};
use crate::gpu::Access;
use crate::ptx::syntax::Operand;

#[derive(Clone, Copy)]
struct Address {
    base: Source,
    offset: u64,
    /// The bits of the sum that count, and the window that they are in.
    mask: u64,
    window: u64,
}

impl Address {
    fn decode(space: Space, d: &mut Decoder) -> Result<Address> {
        let Operand::Offset(base, offset) = d.operand()? else {
            bail!(INVALID_PTX, "expected an address");
        };
        let (mask, window) = match space {
            Space::Shared => (u32::MAX.into(), window::SHARED),
            Space::Local => (u32::MAX.into(), window::LOCAL),
            _ => (u64::MAX, 0),
        };
        Ok(Address { base: d.source_of(base)?, offset: *offset, mask, window })
    }

    fn of(self, lanes: &Lanes) -> Row {
        lanes.row(self.base).map(|base| (base.wrapping_add(self.offset) & self.mask) | self.window)
    }
}

/// The modifiers that all accesses share.
fn access(ty: Type, d: &mut Decoder) -> Access {
    let space = d.modifier(Space::named).unwrap_or(Space::Generic);
    let order = d.one_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]);
    let reach = d.modifier(Reach::named).unwrap_or(Reach::Gpu);
    let is_hint = |name: &str| {
        ["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"].contains(&name)
            || ["L1::", "L2::evict_"].iter().any(|prefix| name.starts_with(prefix))
            || ["L2::64B", "L2::128B", "L2::256B"].contains(&name)
    };
    while d.modifier(|name| is_hint(name).then_some(())).is_some() {}
    Access {
        space,
        element: ty.bytes(),
        count: d.one_of(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 }),
        strong: !matches!(order, None | Some("weak")),
        acquire: matches!(order, Some("acquire" | "acq_rel")).then_some(reach),
        release: matches!(order, Some("release" | "acq_rel")).then_some(reach),
    }
}

fn elements<'a>(access: &Access, d: &mut Decoder<'a>) -> Result<&'a [Operand<'a>]> {
    let operands = d.list()?;
    ensure!(operands.len() == access.count, INVALID_PTX, "needs {} values", access.count);
    ensure!(access.bytes() <= 16, INVALID_PTX, "a vector has at most 16 bytes");
    Ok(operands)
}

pub(super) fn load(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let (access, int) = (access(ty, d), ty.as_int());
    let registers = elements(&access, d)?.iter().map(|operand| d.register_of(operand));
    let registers = registers.collect::<Result<Vec<_>>>()?;
    let address = Address::decode(access.space, d)?;
    fn run<const N: usize>(access: Access, address: Address, int: Int, registers: [u32; N]) -> Op {
        Op::Compute(Box::new(move |lanes| {
            let (addresses, mut values) = (address.of(lanes), [[0; LANES]; N]);
            lanes.bus.load(&access, &addresses, lanes.active, lanes.pc, &mut values)?;
            for (&register, row) in registers.iter().zip(&mut values) {
                if int.is_signed() {
                    *row = row.map(|value| int.extend(value));
                }
                lanes.set(register, row);
            }
            Ok(())
        }))
    }
    Ok(match registers[..] {
        [a, b, c, d] => run(access, address, int, [a, b, c, d]),
        [a, b] => run(access, address, int, [a, b]),
        _ => run(access, address, int, [registers[0]]),
    })
}

pub(super) fn store(d: &mut Decoder) -> Result<Op> {
    let access = access(d.ty()?, d);
    let address = Address::decode(access.space, d)?;
    let mut sources = [Source::Register(SINK); 4];
    for (source, operand) in sources.iter_mut().zip(elements(&access, d)?) {
        *source = d.source_of(operand)?;
    }
    Ok(Op::Compute(Box::new(move |lanes| {
        let addresses = address.of(lanes);
        let values = sources.map(|source| lanes.registers.row(lanes.constants, source));
        lanes.bus.store(&access, &addresses, lanes.active, &values[..access.count])
    })))
}

pub(super) fn atomic(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let (access, t) = (Access { strong: true, ..access(ty, d) }, ty.as_int());
    ensure!(access.count == 1, INVALID_PTX, "vector atomics are not simulated");
    let names = ["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"];
    let name = d.require(&names)?;
    let update: fn(Type, u64, u64, u64) -> u64 = match (name, ty) {
        ("add", Type::Float(_) | Type::Packed(_)) => |ty, old, b, _| add_floats(ty, old, b),
        (_, Type::Float(_) | Type::Packed(_)) => bail!(INVALID_PTX, "needs an integer type"),
        ("add", _) => |_, old, b, _| old.wrapping_add(b),
        ("min", _) => |ty, old, b, _| std::cmp::min_by_key(old, b, |&v| ty.as_int().key(v)),
        ("max", _) => |ty, old, b, _| std::cmp::max_by_key(old, b, |&v| ty.as_int().key(v)),
        ("and", _) => |_, old, b, _| old & b,
        ("or", _) => |_, old, b, _| old | b,
        ("xor", _) => |_, old, b, _| old ^ b,
        ("exch", _) => |_, _, b, _| b,
        ("cas", _) => |_, old, b, c| if old == b { c } else { old },
        ("inc", _) => |_, old, b, _| if old >= b { 0 } else { old + 1 },
        _ => |_, old, b, _| if old == 0 || old > b { b } else { old - 1 },
    };
    d.has("noftz");
    let destination = if mnemonic == "atom" { d.register()? } else { SINK };
    let (address, b) = (Address::decode(access.space, d)?, d.source()?);
    let c = if name == "cas" { d.source()? } else { b };
    Ok(Op::Compute(Box::new(move |lanes| {
        let (addresses, b, c) = (address.of(lanes), *lanes.row(b), *lanes.row(c));
        let update = |lane: usize, old| update(ty, old, b[lane] & t.mask, c[lane]) & t.mask;
        let old = lanes.bus.update(&access, &addresses, lanes.active, lanes.pc, &update)?;
        lanes.set(destination, &old);
        Ok(())
    })))
}

fn add_floats(ty: Type, a: u64, b: u64) -> u64 {
    let add = |format: Format, a, b| {
        let sum = sum(format.decode(a), format.decode(b), Rounding::Nearest);
        format.encode(sum, Rounding::Nearest)
    };
    match ty {
        Type::Float(f @ Format::F32) => f.flush(add(f, f.flush(a), f.flush(b))),
        Type::Float(Format::F64) | Type::Int(_) => {
            (f64::from_bits(a) + f64::from_bits(b)).to_bits()
        }
        Type::Float(format) => add(format, a, b),
        Type::Packed(format) => add(format, a >> 16, b >> 16) << 16 | add(format, a, b),
    }
}

pub(super) fn fence(d: &mut Decoder) -> Result<Op> {
    let order = d.one_of(&["sc", "acq_rel", "acquire", "release"]);
    let Some(reach) = d.modifier(Reach::named) else { bail!(INVALID_PTX, "needs a scope") };
    let release = (order != Some("acquire")).then_some(reach);
    let acquire = (order != Some("release")).then_some(reach);
    compute(move |lanes| {
        lanes.bus.release(release);
        lanes.bus.acquire(acquire);
    })
}
