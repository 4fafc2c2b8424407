//! `ferrule bench`: times and checks collectives, with nccl-tests' flags and columns.
//!
//! This process is no rank. It starts one child for each, hands all of them one case at a time, and
//! adds up their answers, so no verdict passes through the library that is being checked.

mod args;
mod case;
mod launch;
mod memory;
mod pattern;
mod placement;
mod report;
mod wire;
mod worker;

pub(crate) use args::{Args, size};

use anyhow::{Context, Result, ensure};
use case::Case;
use launch::Ranks;
use placement::Placement;
use report::{Outcome, Report, Row};
use wire::{Measurement, Ready, Setup, Trial};

/// Calls timed for each row unless `-n` is given, and the seconds that short calls are repeated for.
const CALLS: u32 = 20;
const SHORTEST_TIMING: f64 = 0.005;

/// A run that went wrong although its input was good.
#[derive(Debug)]
pub(crate) struct Failed(pub String);

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failed {}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.as_rank {
        return worker::serve();
    }
    let mut report = Report::new(args.json).context("cannot use standard output")?;
    let placement = Placement::new(&ferrule::raw::load_settings()?, args.ranks)?;
    let size = placement.ranks;
    let (cases, capacity) = (args.cases(size)?, args.sizes(size)?.last().copied().unwrap_or(0));
    ensure_room(capacity, if placement.gpus.is_empty() { size } else { 0 })?;

    let id = ferrule::UniqueId::new()?.to_bytes();
    let mut ranks = Ranks::start(size)?;
    let ready: Vec<Ready> = ranks.ask(|rank| Setup {
        parent: std::process::id(),
        id: id.to_vec(),
        rank,
        size,
        gpu: placement.gpu(rank),
        cpus: if args.no_pin { Vec::new() } else { placement.cpus(rank) },
        capacity,
        mem_alloc: args.mem_alloc,
    })?;
    report.open(&args, ready)?;

    for (case, seed) in cases.zip(0..) {
        let mut measure = |in_place| measure(&mut ranks, &args, case, in_place, seed);
        report.add(Row::new(case, size, measure(false)?, measure(true)?))?;
    }
    let wrong = report.close()?;
    ranks.finish()?;
    ensure!(wrong == 0, Failed(format!("{wrong} elements were wrong")));
    Ok(())
}

fn measure(
    ranks: &mut Ranks,
    args: &Args,
    case: Case,
    in_place: bool,
    seed: u64,
) -> Result<Outcome> {
    let mut run = |calls, checks| -> Result<Outcome> {
        let seed = 2 * seed + u64::from(in_place);
        let trial = Trial { case, in_place, warmups: args.warmups, calls, checks, seed };
        let answers: Vec<Measurement> = ranks.ask(|_| trial)?;
        Ok(Outcome::new(&trial, &answers))
    };
    let checks = if case.is_checkable(in_place) { args.checks } else { 0 };
    let first = run(args.calls.unwrap_or(CALLS), checks)?;
    let wanted = (SHORTEST_TIMING / first.seconds).min(10_000.0) as u32;
    if args.calls.is_some() || wanted < 2 * CALLS {
        return Ok(first);
    }
    Ok(Outcome { wrong: first.wrong, ..run(wanted, 0)? })
}

/// Host memory is overcommitted: asking for too much gets some process killed, not an error.
fn ensure_room(capacity: usize, host_ranks: u32) -> Result<()> {
    let available = || {
        let table = std::fs::read_to_string("/proc/meminfo").ok()?;
        let line = table.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        line.trim_end_matches("kB").trim().parse::<u128>().ok()
    };
    let needed = (2 * capacity as u128 * u128::from(host_ranks)) >> 20;
    let available = available().map_or(u128::MAX, |kibibytes| kibibytes >> 10);
    ensure!(
        needed <= available,
        "the buffers of {host_ranks} ranks need {needed} MiB of memory, and {available} MiB is \
         available: lower --maxbytes or --ranks"
    );
    Ok(())
}
