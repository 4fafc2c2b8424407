//! Register allocation by linear scan.
//!
//! Compilers name thousands of registers in a kernel, and a warp needs 256 bytes for each. Sharing
//! them keeps a warp in the host's cache. Threads that have diverged cannot disturb each other,
//! since a write touches only the lanes that are active.

use super::syntax::{Function, Operand, Statement};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Renumbers the function's registers so that those never live together share a number.
pub(super) fn allocate(function: &mut Function) {
    let mut intervals = live_intervals(function);
    intervals.sort_unstable();
    let mut numbers = vec![0; function.registers as usize];
    let mut in_use = BinaryHeap::new();
    let mut free = Vec::new();
    function.registers = 0;
    for (first, last, register) in intervals {
        while let Some(&Reverse((end, number))) = in_use.peek()
            && end < first
        {
            in_use.pop();
            free.push(number);
        }
        numbers[register] = free.pop().unwrap_or(function.registers);
        function.registers = function.registers.max(numbers[register] + 1);
        in_use.push(Reverse((last, numbers[register])));
    }
    for operand in function.statements.iter_mut().flat_map(|statement| &mut statement.operands) {
        operand.leaves(&mut |leaf| {
            if let Operand::Register(register) = leaf {
                *register = numbers[*register as usize];
            }
        });
    }
}

/// A straight run of statements.
struct Run {
    first: usize,
    last: usize,
    predecessors: Vec<usize>,
}

fn targets(statement: &mut Statement) -> Vec<usize> {
    let mut labels = Vec::new();
    for operand in &mut statement.operands {
        operand.leaves(&mut |leaf| {
            if let Operand::Label(label) = leaf {
                labels.push(*label);
            }
        });
    }
    labels
}

fn control_flow(statements: &mut [Statement]) -> Vec<Run> {
    let jumps = |s: &Statement| matches!(s.mnemonic(), "bra" | "brx" | "ret" | "exit" | "trap");
    let mut starts = vec![0, statements.len()];
    for (index, statement) in statements.iter_mut().enumerate().filter(|(_, s)| jumps(s)) {
        starts.push(index + 1);
        starts.extend(targets(statement));
    }
    starts.sort_unstable();
    starts.dedup();
    let run = |pair: &[usize]| Run { first: pair[0], last: pair[1] - 1, predecessors: Vec::new() };
    let mut runs: Vec<Run> = starts.windows(2).map(run).collect();
    for index in 0..runs.len() {
        let end = &mut statements[runs[index].last];
        let next = (!jumps(end) || end.guard.is_some()).then_some(runs[index].last + 1);
        for target in targets(end).into_iter().chain(next) {
            runs[starts.partition_point(|&start| start < target)].predecessors.push(index);
        }
    }
    runs
}

/// For each register in use: the first and last statement at which it is live, and its index.
fn live_intervals(function: &mut Function) -> Vec<(usize, usize, usize)> {
    #[derive(Clone, Default)]
    struct Usage {
        interval: Option<(usize, usize)>,
        /// Runs that overwrite it, and runs that read what an earlier run left in it.
        written: Vec<usize>,
        needed: Vec<usize>,
    }
    let runs = control_flow(&mut function.statements);
    let mut usages = vec![Usage::default(); function.registers as usize];
    for (index, run) in runs.iter().enumerate() {
        for at in run.first..=run.last {
            let statement = &mut function.statements[at];
            let (writes, guarded) = (statement.has_destination(), statement.guard.is_some());
            // Backwards, so that sources are seen before the destination.
            for (position, operand) in statement.operands.iter_mut().enumerate().rev() {
                operand.leaves(&mut |leaf| {
                    let Operand::Register(register) = *leaf else { return };
                    let usage = &mut usages[register as usize];
                    usage.interval.get_or_insert((at, at)).1 = at;
                    if usage.written.last() == Some(&index) {
                    } else if !writes || position > 0 {
                        usage.needed.push(index);
                    } else if !guarded {
                        usage.written.push(index);
                    }
                });
            }
        }
    }
    let mut visited_for = vec![usize::MAX; runs.len()];
    let widen = |(register, mut usage): (usize, Usage)| {
        let (mut first, mut last) = usage.interval?;
        while let Some(run) = usage.needed.pop() {
            if std::mem::replace(&mut visited_for[run], register) != register {
                first = first.min(runs[run].first);
                for &before in &runs[run].predecessors {
                    (first, last) = (first.min(runs[before].last), last.max(runs[before].last));
                    if usage.written.binary_search(&before).is_err() {
                        usage.needed.push(before);
                    }
                }
            }
        }
        Some((first, last, register))
    };
    usages.into_iter().enumerate().filter_map(widen).collect()
}
