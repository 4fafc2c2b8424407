//! Branches, calls and the ends of threads.

use super::decoder::Decoder;
use super::lanes::{LANES, Lanes, Source, lanes_of};
use super::types::window;
use super::{Op, compute};
use crate::error::{Code, Result, bail, ensure};
use crate::ptx::syntax::{Operand, TAKE_RESULTS};
use std::ops::Range;

pub(super) fn flow(mnemonic: &str, d: &mut Decoder) -> Result<Op> {
    d.has("uni");
    match mnemonic {
        "bra" => Ok(Op::Branch(label(d.operand()?, d)?)),
        "brx" => {
            let (_, index) = (d.require(&["idx"])?, d.source()?);
            let labels = d.list()?.iter().map(|target| label(target, d));
            let labels = labels.collect::<Result<Vec<_>>>()?;
            Ok(Op::Jump(Box::new(move |lanes| {
                let index = lanes.row(index).map(|index| index as u32 as usize);
                let outside = lanes.which(|lane| index[lane] >= labels.len());
                ensure!(outside == 0, INVALID_PC, "a branch index is outside its table");
                Ok(lanes.each(|lane| labels[index[lane]].into()))
            })))
        }
        "call" => call(d),
        "ret" if !d.scope.function.is_kernel => {
            let results = d.scope.function.results.iter().map(|&index| variable(index, d));
            let results: Vec<_> = results.collect();
            let return_address = Source::Register(d.scope.place.base.registers);
            Ok(Op::Jump(Box::new(move |lanes| {
                hand_over(lanes, &results, |result, slot| (result, slot));
                Ok(*lanes.row(return_address))
            })))
        }
        TAKE_RESULTS => {
            let results = variables(d)?;
            compute(move |lanes| hand_over(lanes, &results, |result, slot| (slot, result)))
        }
        "ret" | "exit" => Ok(Op::Exit),
        "trap" => Ok(Op::Compute(Box::new(|_| bail!(LAUNCH_FAILED, "trap")))),
        // A sleep may last any time from zero to twice that asked for.
        "nanosleep" => {
            let _ = (d.ty()?, d.source()?);
            compute(|lanes| lanes.bus.stalled = true)
        }
        // Hints. Kernels of one stream never overlap here, so there is nothing to wait for.
        _ => {
            while d.modifier(Some).is_some() || d.operand().is_ok() {}
            compute(|_| {})
        }
    }
}

fn label(operand: &Operand, d: &Decoder) -> Result<u32> {
    match operand {
        Operand::Label(index) => Ok(d.scope.place.entry + *index as u32),
        _ => bail!(INVALID_PTX, "expected a label, not {operand:?}"),
    }
}

/// The local memory that one of the function's variables takes.
fn variable(index: usize, d: &Decoder) -> Range<usize> {
    let start = d.scope.variables[index] as u32 as usize;
    start..start + d.scope.function.variables[index].bytes
}

fn variables(d: &mut Decoder) -> Result<Vec<Range<usize>>> {
    let place = |operand: &Operand, d: &Decoder| match *operand {
        Operand::Variable(index) => Ok(variable(index, d)),
        _ => bail!(INVALID_PTX, "arguments and results must be in .param space"),
    };
    d.list()?.iter().map(|operand| place(operand, d)).collect()
}

/// Copies results to or from the start of local memory: `direction` gives (from, to).
fn hand_over(
    lanes: &mut Lanes,
    results: &[Range<usize>],
    direction: fn(usize, usize) -> (usize, usize),
) {
    for lane in lanes_of(lanes.active) {
        let mut slot = 0;
        for result in results {
            let (from, to) = direction(result.start, slot);
            lanes.bus.warp.local(lane).copy_within(from..from + result.len(), to);
            slot += result.len();
        }
    }
}

fn call(d: &mut Decoder) -> Result<Op> {
    let target = d.operand()?;
    let has_arguments = matches!(d.upcoming().first(), Some(Operand::List(_)));
    let arguments = if has_arguments { variables(d)? } else { Vec::new() };
    let _prototype = d.operand();
    match target {
        Operand::Name("__assertfail") => {
            return Ok(Op::Compute(Box::new(|_| bail!(ASSERT, "an assertion failed"))));
        }
        Operand::Name("vprintf") => {
            return Ok(Op::Compute(Box::new(|_| bail!(NOT_SUPPORTED, "printf is not simulated"))));
        }
        _ => {}
    }
    let (target, callees) = (d.source_of(target)?, d.scope.symbols.callees.clone());
    Ok(Op::Jump(Box::new(move |lanes| {
        let (targets, active, mut entries) = (*lanes.row(target), lanes.active, [0; LANES]);
        let mut waiting = active;
        while let Some(first) = lanes_of(waiting).next() {
            let target = targets[first];
            let callee = callees.get(target.wrapping_sub(window::FUNCTION) as usize);
            let callee = callee.filter(|callee| {
                callee.parameters.iter().map(Range::len).eq(arguments.iter().map(Range::len))
            });
            let callee = callee.ok_or_else(|| {
                Code::INVALID_PC.because(format_args!("{target:#x} is no function of this type"))
            })?;
            lanes.active = waiting;
            lanes.active = lanes.which(|lane| targets[lane] == target);
            for lane in lanes_of(lanes.active) {
                for (argument, parameter) in arguments.iter().zip(&callee.parameters) {
                    lanes.bus.warp.local(lane).copy_within(argument.clone(), parameter.start);
                }
                entries[lane] = callee.entry.into();
            }
            lanes.set(callee.base.registers, &[u64::from(lanes.pc) + 1; LANES]);
            waiting &= !lanes.active;
        }
        lanes.active = active;
        Ok(entries)
    })))
}
