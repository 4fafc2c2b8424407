//! `--startup`: times a first init in fresh processes, and then splits.

use super::crew::Team;
use super::output::Output;
use super::placement::Placement;
use super::wire::Order;
use super::{Args, Session, median};
use anyhow::Result;
use serde::Serialize;
use std::io::Write;

const RUNS: u32 = 9;

/// Medians over the runs, of the slowest rank's time.
#[derive(Serialize)]
struct Row {
    ranks: u32,
    init_ms: f64,
    split_ms: f64,
    /// The median of each run's own ratio.
    split_share: f64,
}

pub(super) fn run(args: &Args, team: &Team, mut output: Output) -> Result<()> {
    let counts = if args.ranks.is_none() && !team.is_launched() {
        vec![Some(8), Some(64)]
    } else {
        vec![args.ranks]
    };
    let (runs, mut rows) = (args.calls.unwrap_or(RUNS) as usize, Vec::new());
    writeln!(
        output,
        "# Ferrule {}  median of {runs} runs, each of the slowest rank\n#",
        ferrule::VERSION
    )?;
    writeln!(
        output,
        "# {:>6} {:>10} {:>10} {:>11}",
        "ranks", "init (ms)", "split (ms)", "split/init"
    )?;
    for &count in &counts {
        let (placement, mut times) = (Placement::new(team, count)?, Vec::new());
        for run in 0..runs {
            output.progress(
                rows.len() * runs + run,
                counts.len() * runs,
                format_args!("{} ranks", placement.size),
            );
            let mut session = Session::start(args, team, &placement, 0)?;
            let init = session.id_seconds
                + session.joined.iter().map(|rank| rank.seconds).fold(0.0, f64::max);
            let splits: Vec<f64> = session.crew.ask(|_| Order::Split)?;
            times.push((init * 1e3, splits.into_iter().fold(0.0, f64::max) * 1e3));
            session.crew.finish()?;
        }
        let of = |figure: fn(&(f64, f64)) -> f64| median(times.iter().map(figure));
        let (ranks, init_ms, split_ms) = (placement.size, of(|run| run.0), of(|run| run.1));
        let split_share = of(|run| run.1 / run.0);
        writeln!(output, "  {ranks:6} {init_ms:10.2} {split_ms:10.2} {split_share:11.2}")?;
        rows.push(Row { ranks, init_ms, split_ms, split_share });
    }
    Ok(output.json(&serde_json::json!({ "startup": rows }))?)
}
