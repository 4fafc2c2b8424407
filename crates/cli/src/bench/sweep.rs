//! The usual run: each case at each size, out of place and in place.

use super::case::{self, Case};
use super::crew::{Crew, Team};
use super::output::{self, Output};
use super::placement::Placement;
use super::report::{Outcome, Report, Row};
use super::wire::{Measurement, Order, Trial};
use super::{Args, Failed, Session, bound, chart};
use anyhow::{Context, Result, ensure};

/// Calls timed for each row unless `-n` is given, and the seconds that short calls are repeated for.
const CALLS: u32 = 20;
const SHORTEST_TIMING: f64 = 0.005;

pub(super) fn run(args: &Args, team: &Team, output: Output) -> Result<()> {
    let placement = Placement::new(team, args.ranks)?;
    let size = placement.size;
    let (cases, sizes) = (Vec::from_iter(args.cases(size)?), args.sizes(size)?);
    let chart_file = args.svg.as_deref().filter(|_| team.number() == 0);
    // Before the run, which may be long.
    chart_file.map(chart::check).transpose()?;

    let capacity = sizes.last().copied().unwrap_or(0);
    let mut session = Session::start(args, team, &placement, capacity)?;
    let mut report = Report::open(output, args, &session.ranks, session.hosts().len())?;
    for (done, &case) in cases.iter().enumerate() {
        let name = case::collective_name(case.collective);
        report.output.progress(
            done,
            cases.len(),
            format_args!("{name} {}", output::size(case.size(size))),
        );
        let mut measure = |in_place| measure(&mut session.crew, args, case, in_place, done as u64);
        let row = Row::new(case, size, measure(false)?, measure(true)?);
        // The largest size of a collective's first sweep.
        if (done + 1) % sizes.len() == 0 && report.shares().all(|share| share.collective != name) {
            report.add_share(bound::share(&mut session, case, row.seconds())?);
        }
        report.add(row)?;
    }
    let summary = report.close()?;
    session.crew.finish()?;
    if let Some(file) = chart_file {
        std::fs::write(file, chart::draw(&summary))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    let wrong = summary.wrong.unwrap_or(0);
    ensure!(wrong == 0, Failed(format!("{wrong} elements were wrong")));
    Ok(())
}

fn measure(crew: &mut Crew, args: &Args, case: Case, in_place: bool, seed: u64) -> Result<Outcome> {
    let mut run = |calls, checks| -> Result<Outcome> {
        let seed = 2 * seed + u64::from(in_place);
        let trial = Trial { case, in_place, warmups: args.warmups, calls, checks, seed };
        let answers: Vec<Measurement> = crew.ask(|_| Order::Measure(trial))?;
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
