//! Instructions in which threads meet: exchanges within a warp, and barriers.

use super::decoder::Decoder;
use super::lanes::{LANES, Lanes, Mask, Source, lanes_of};
use super::{Barrier, Op, Reduction, compute};
use crate::error::Result;

pub(super) fn exchange(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    if mnemonic == "activemask" {
        let (_, destination) = (d.ty()?, d.register()?);
        return compute(move |lanes| lanes.set(destination, &[lanes.active.into(); LANES]));
    }
    d.require(&["sync"])?;
    match mnemonic {
        "shfl" => shuffle(d),
        "vote" => vote(d),
        "match" => matching(d),
        _ => reduce(d),
    }
}

/// Takes the member mask, which comes last. `action` is told the active members of a lane.
fn together(
    d: &mut Decoder,
    action: impl Fn(&mut Lanes, &[Mask; LANES]) + Send + Sync + 'static,
) -> Result<Op> {
    let members: Source = d.source()?;
    let action = move |lanes: &mut Lanes| {
        action(lanes, &lanes.row(members).map(|mask| mask as Mask & lanes.active));
        Ok(())
    };
    Ok(Op::Together { members, action: Box::new(action) })
}

fn shuffle(d: &mut Decoder) -> Result<Op> {
    /// What is read from a lane that takes no part.
    const UNDEFINED: u64 = 0xdead_beef;
    let mode = d.require(&["up", "down", "bfly", "idx"])?.as_bytes()[0];
    let (_, (destination, in_range)) = (d.ty()?, d.pair()?);
    let (destination, a, b, c) =
        (d.register_of(destination)?, d.source()?, d.source()?, d.source()?);
    together(d, move |lanes, members| {
        let origin = |lane: usize| {
            let (b, c) = (lanes.row(b)[lane] as i32 & 31, lanes.row(c)[lane] as i32);
            let (lane, segment) = (lane as i32, c >> 8 & 31);
            let limit = (lane & segment) | (c & 31 & !segment);
            let origin = match mode {
                b'u' => lane - b,
                b'd' => lane + b,
                b'b' => lane ^ b,
                _ => (lane & segment) | (b & !segment),
            };
            (if mode == b'u' { origin >= limit } else { origin <= limit })
                .then_some(origin as usize)
        };
        let values = lanes.each(|lane| {
            let origin = origin(lane).unwrap_or(lane);
            if members[lane] >> origin & 1 == 1 { lanes.row(a)[origin] } else { UNDEFINED }
        });
        lanes.set_predicate(in_range, lanes.which(|lane| origin(lane).is_some()));
        lanes.set(destination, &values);
    })
}

fn vote(d: &mut Decoder) -> Result<Op> {
    let test: fn(Mask, Mask) -> bool = match d.require(&["all", "any", "uni", "ballot"])? {
        "all" => |ayes, members| ayes == members,
        "any" => |ayes, _| ayes != 0,
        "uni" => |ayes, members| ayes == 0 || ayes == members,
        _ => {
            let (_, destination, votes) = (d.ty()?, d.register()?, d.flag()?);
            return together(d, move |lanes, members| {
                lanes.set(destination, &members.map(|mask| (mask & lanes.flag(votes)).into()));
            });
        }
    };
    let (_, destination, votes) = (d.require(&["pred"])?, d.predicate()?, d.flag()?);
    together(d, move |lanes, members| {
        let outcome = lanes.which(|lane| test(lanes.flag(votes) & members[lane], members[lane]));
        lanes.set_predicate(destination, outcome);
    })
}

fn matching(d: &mut Decoder) -> Result<Op> {
    let (needs_all, t) = (d.require(&["any", "all"])? == "all", d.int()?);
    let (destination, all_alike) = d.pair()?;
    let (destination, a) = (d.register_of(destination)?, d.source()?);
    together(d, move |lanes, members| {
        let a = lanes.row(a);
        let values = lanes.each(|lane| {
            let alike = lanes.which(|other| t.key(a[other]) == t.key(a[lane])) & members[lane];
            if needs_all && alike != members[lane] { 0 } else { alike.into() }
        });
        lanes.set_predicate(all_alike, lanes.which(|lane| values[lane] != 0));
        lanes.set(destination, &values);
    })
}

fn reduce(d: &mut Decoder) -> Result<Op> {
    let join: fn(i128, i128) -> i128 =
        match d.require(&["add", "min", "max", "and", "or", "xor"])? {
            "add" => |a, b| a + b,
            "min" => i128::min,
            "max" => i128::max,
            "and" => |a, b| a & b,
            "or" => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
    let (t, destination, a) = (d.int()?, d.register()?, d.source()?);
    together(d, move |lanes, members| {
        let inputs =
            |lane: usize| lanes_of(members[lane]).map(|other| t.value(lanes.row(a)[other]));
        let values = lanes.each(|lane| inputs(lane).reduce(join).unwrap_or(0) as u64);
        lanes.set(destination, &values);
    })
}

pub(super) fn barrier(d: &mut Decoder) -> Result<Op> {
    d.has("cta");
    d.has("aligned");
    let kind = d.require(&["warp", "sync", "arrive", "red"])?;
    if kind == "warp" {
        d.require(&["sync"])?;
        return Ok(Op::WarpBarrier { members: d.source()? });
    }
    let destination = if kind == "red" { Some(d.operand()?) } else { None };
    let id = d.source()?;
    let has_count = d.upcoming().len() > usize::from(destination.is_some());
    let threads = has_count.then(|| d.source()).transpose()?;
    let reduction = destination.map(|destination| -> Result<_> {
        let (_, vote) = (d.require(&["u32", "pred"])?, d.flag()?);
        Ok(match d.require(&["popc", "and", "or"])? {
            "popc" => Reduction::Count { vote, register: d.register_of(destination)? },
            "and" => Reduction::All { vote, predicate: d.predicate_of(destination)? },
            _ => Reduction::Any { vote, predicate: d.predicate_of(destination)? },
        })
    });
    let (reduction, waits) = (reduction.transpose()?, kind != "arrive");
    Ok(Op::Barrier(Box::new(Barrier { id, threads, waits, reduction })))
}
