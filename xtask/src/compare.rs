//! `cargo xtask compare`: one timing loop, in `xtask/c/compare`, run on Ferrule and on its peers.
//!
//! A shared machine's speed drifts, so the libraries take turns and only ratios are compared.

pub(crate) mod cluster;
mod contenders;
mod mpi;
mod placement;
mod report;
mod suite;
mod summary;
mod torch;

use crate::{dist, shell};
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use contenders::{Contender, Peer};
use placement::Batch;
use report::{Report, Timings};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Output;
use std::{fs, thread};
use summary::Summary;

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask compare --ranks 4 --sizes 8,1M --peers openmpi,mpich")]
pub(crate) struct Args {
    #[command(flatten)]
    job: Job,
    /// What to run beside Ferrule; with no value, nothing
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0.., default_values_t = Peer::USUAL)]
    peers: Vec<Peer>,
    /// Run each job of docs/performance.md, and end with a table of their ratios
    #[arg(long, group = "table", conflicts_with_all = ["ranks", "transport", "collective", "mem_alloc"])]
    suite: bool,
    /// Run nothing, and give that table for what earlier runs printed with --json
    #[arg(long, value_name = "FILE", num_args = 1.., group = "table", conflicts_with = "torch")]
    summarize: Vec<PathBuf>,
    /// Plot the table into this file
    #[arg(long, value_name = "FILE", requires = "table")]
    svg: Option<PathBuf>,
    /// Time all-reduce and a DDP step through torch.distributed, beside Gloo
    #[arg(long, conflicts_with_all = ["suite", "peers", "transport", "collective", "inputs", "mem_alloc", "offset"])]
    torch: bool,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

/// What each library is asked to do.
#[derive(Clone, clap::Args)]
struct Job {
    /// Processes; rank r is pinned to core r mod cores
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=1024))]
    ranks: u32,
    #[arg(long, value_enum, default_value_t = Transport::Shm)]
    transport: Transport,
    #[arg(long, default_value = "all_reduce", value_parser = COLLECTIVES)]
    collective: String,
    /// Sizes of the call's larger buffer, in bytes, with K, M or G for powers of 1024; or `all`, for
    /// each power of two from 8 to 256M and the sizes one element either side
    #[arg(long, default_value = "8,1K,64K,1M,16M,128M", value_parser = sizes)]
    sizes: Sizes,
    /// Turns that each library gets; the median counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Whether inputs are written again before each call, which takes them out of peers' caches
    #[arg(long, default_value = "unchanged", value_parser = ["unchanged", "rewritten"])]
    inputs: String,
    /// Take Ferrule's buffers from ncclMemAlloc
    #[arg(long)]
    mem_alloc: bool,
    /// Bytes from the start of a page to each buffer: 16 for malloc's large ones, 64 for PyTorch's
    #[arg(long, default_value_t = 0, value_parser = offset)]
    offset: u16,
}

#[derive(Clone)]
struct Sizes(Vec<u64>);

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

impl Job {
    fn buffers(&self) -> &'static str {
        if self.mem_alloc { "ncclMemAlloc" } else { "malloc" }
    }

    fn is_crowded(&self) -> bool {
        self.ranks as usize > thread::available_parallelism().map_or(1, usize::from)
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.torch {
        return torch::run(args.job, args.json);
    }
    if !args.summarize.is_empty() {
        let summary = Summary::read(&args.summarize)?;
        print!("{summary}");
        return args.svg.map_or(Ok(()), |file| summary.plot(&file));
    }
    let dist = dist::build()?;
    if args.suite {
        return suite::run(&dist, &args);
    }
    race(&dist, args.job, &args.peers)?.print(args.json);
    Ok(())
}

fn race(dist: &Path, job: Job, peers: &[Peer]) -> Result<Report> {
    let mut contenders = vec![contenders::ferrule(dist, &job)?];
    for peer in peers {
        match peer.prepare(&job, &contenders[0]) {
            Ok(prepared) => contenders.extend(prepared),
            Err(error) => {
                let name = peer.to_possible_value().expect("each peer has a name");
                eprintln!("leaving out {}: {error:#}", name.get_name());
            }
        }
    }
    ensure!(contenders.len() > 1 || peers.is_empty(), "no peer can run here");

    let timings = contenders.iter().map(|one| Timings::new(&one.name, &one.version)).collect();
    let mut report = Report::new(job, timings);
    for repetition in 0..report.job.repetitions as usize {
        // Each repetition starts with another library, so that none always runs first.
        for index in (0..contenders.len()).map(|turn| (turn + repetition) % contenders.len()) {
            if repetition > 0 && report.is_out(index) {
                continue;
            }
            progress(repetition, report.job.repetitions, &contenders[index].name);
            match time(&contenders[index], &report.job) {
                Err(error) if index == 0 => return Err(error.context("Ferrule failed")),
                turn => report.add(index, turn),
            }
        }
    }
    Ok(report)
}

/// On a terminal, a line that the next output replaces.
fn progress(repetition: usize, repetitions: u32, contender: &str) {
    if io::stderr().is_terminal() {
        eprint!("repetition {} of {repetitions}: {contender:<20}\r", repetition + 1);
    }
}

/// One run's batches for each size.
fn time(contender: &Contender, job: &Job) -> Result<Vec<Vec<Batch>>> {
    let line = shell::target_dir().join(format!("compare/line-{}", std::process::id()));
    fs::write(&line, [0; 8]).with_context(|| format!("writing {}", line.display()))?;
    let mut command = contender.command(job);
    command.env("COMPARE_LINE_FILE", &line).env("COMPARE_OFFSET", job.offset.to_string());
    let output = command.output();
    fs::remove_file(line)?;
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    let sizes = times(&output, job)?.len();
    let printed = String::from_utf8_lossy(&output.stdout);
    let batches = |part: &str| part.lines().filter_map(Batch::parse).collect();
    Ok(printed.split("\ntime ").take(sizes).map(batches).collect())
}

/// What a run's `output` says of each size.
fn times(output: &Output, job: &Job) -> Result<Vec<f64>> {
    let complaints = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => {}
        Some(WRONG_RESULT) => bail!("wrong result\n{complaints}"),
        Some(TIMED_OUT) => bail!("a run took more than {} s", contenders::RUN_LIMIT_SECONDS),
        _ => bail!("it ended with {}\n{complaints}", output.status),
    }
    let printed = String::from_utf8_lossy(&output.stdout);
    let times: Vec<f64> = printed
        .lines()
        .filter_map(|line| line.strip_prefix("time ")?.split_once(' ')?.1.parse().ok())
        .collect();
    ensure!(times.len() == job.sizes.0.len(), "times are missing from:\n{printed}");
    Ok(times)
}

fn offset(text: &str) -> Result<u16, &'static str> {
    let is_fit = |bytes: &u16| *bytes < 4096 && bytes.is_multiple_of(4);
    text.parse().ok().filter(is_fit).ok_or("expected a multiple of 4 below 4096")
}

fn sizes(text: &str) -> Result<Sizes, String> {
    if text == "all" {
        let powers =
            (3..=28).flat_map(|power| [-4, 0, 4].map(|step| ((1_i64 << power) + step) as u64));
        return Ok(Sizes(powers.collect()));
    }
    text.split(',').map(size).collect::<Result<_, _>>().map(Sizes)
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
