//! `cargo xtask compare`: one timing loop, `xtask/c/compare.c`, run on Ferrule and on its peers.
//!
//! A shared machine's speed drifts, so the libraries take turns and only ratios are compared.

mod contenders;
mod report;

use crate::dist;
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use contenders::{Contender, Peer};
use report::{Report, Timings};
use std::io::{self, IsTerminal};

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask compare --ranks 4 --sizes 8,1M --peers openmpi,mpich")]
pub(crate) struct Args {
    /// Processes; rank r is pinned to core r mod cores
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=1024))]
    ranks: u32,
    #[arg(long, value_enum, default_value_t = Transport::Shm)]
    transport: Transport,
    #[arg(long, default_value = "all_reduce", value_parser = COLLECTIVES)]
    collective: String,
    /// Sizes of the call's larger buffer, in bytes, with K, M or G for powers of 1024
    #[arg(long, value_delimiter = ',', default_value = "8,1K,64K,1M,16M,128M", value_parser = size)]
    sizes: Vec<u64>,
    /// Turns that each library gets; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Whether inputs are written again before each call, which takes them out of peers' caches
    #[arg(long, default_value = "unchanged", value_parser = ["unchanged", "rewritten"])]
    inputs: String,
    /// Take Ferrule's buffers from ncclMemAlloc
    #[arg(long)]
    mem_alloc: bool,
    /// The peers to run; with no value, none
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0..)]
    #[arg(default_value = "openmpi,ucx,ucc,mpich")]
    peers: Vec<Peer>,
    /// Print JSON instead of the table
    #[arg(long)]
    json: bool,
}

const COLLECTIVES: [&str; 6] =
    ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "alltoall"];

/// The status with which the timing loop reports a wrong result.
const WRONG_RESULT: i32 = 3;
/// The status with which `timeout` reports that time ran out.
const TIMED_OUT: i32 = 124;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Transport {
    /// Shared memory
    Shm,
    /// TCP over the loopback interface
    Tcp,
}

impl Args {
    fn buffers(&self) -> &'static str {
        if self.mem_alloc { "ncclMemAlloc" } else { "malloc" }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut contenders = vec![contenders::ferrule(&dist::build()?, &args)?];
    for peer in &args.peers {
        match peer.prepare(&args) {
            Ok(contender) => contenders.push(contender),
            Err(error) => eprintln!("leaving out {}: {error:#}", peer.name()),
        }
    }
    ensure!(contenders.len() > 1 || args.peers.is_empty(), "no peer can run here");

    let mut timings: Vec<_> = contenders.iter().map(|c| Timings::new(c.name, &c.version)).collect();
    for repetition in 0..args.repetitions as usize {
        if io::stderr().is_terminal() {
            eprint!("repetition {} of {}\r", repetition + 1, args.repetitions);
        }
        // Each repetition starts with another library, so that none always runs first.
        for index in (0..contenders.len()).map(|turn| (turn + repetition) % contenders.len()) {
            let timing = &mut timings[index];
            if timing.failure.is_some() {
                continue;
            }
            match time(&contenders[index], &args) {
                Ok(times) => timing.runs.push(times),
                Err(error) if index == 0 => return Err(error.context("Ferrule failed")),
                Err(error) => timing.failure = Some(format!("{error:#}")),
            }
        }
    }

    let report = Report { args: &args, ours: &timings[0], peers: &timings[1..] };
    if args.json {
        println!("{:#}", report.json());
    } else {
        print!("{report}");
    }
    Ok(())
}

/// One run's microseconds for each size.
fn time(contender: &Contender, args: &Args) -> Result<Vec<f64>> {
    let mut command = contender.command();
    command.arg(args.ranks.to_string()).args([&args.collective, &args.inputs]).arg(args.buffers());
    command.args(args.sizes.iter().map(u64::to_string));
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => {}
        Some(WRONG_RESULT) => bail!("wrong result\n{complaints}"),
        Some(TIMED_OUT) => bail!("a run took more than {} s", contenders::RUN_LIMIT_SECONDS),
        _ => bail!("{command:?} ended with {}\n{complaints}", output.status),
    }
    let printed = String::from_utf8_lossy(&output.stdout);
    let times: Vec<f64> = printed
        .lines()
        .filter_map(|line| line.strip_prefix("time ")?.split_once(' ')?.1.parse().ok())
        .collect();
    ensure!(times.len() == args.sizes.len(), "times are missing from:\n{printed}");
    Ok(times)
}

fn size(text: &str) -> Result<u64, String> {
    let word = text.trim().to_ascii_uppercase();
    let digits = word.trim_end_matches(char::is_alphabetic);
    let unit = match &word[digits.len()..] {
        "" | "B" => Some(1),
        "K" | "KIB" => Some(1 << 10),
        "M" | "MIB" => Some(1 << 20),
        "G" | "GIB" => Some(1 << 30),
        _ => None,
    };
    // The upper limit keeps a count within MPI's int.
    unit.and_then(|unit| digits.trim().parse::<u64>().ok()?.checked_mul(unit))
        .filter(|bytes| (4..=4 << 30).contains(bytes))
        .ok_or_else(|| "expected a size from 4 to 4G, such as 8, 64K or 16M".into())
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_take_units_and_refuse_nonsense() {
        assert_eq!(["8", "64k", "16 MiB"].map(size), [Ok(8), Ok(64 << 10), Ok(16 << 20)]);
        for bad in ["", "0", "K", "1T", "-8", "5G", "99999999999999999G"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}
