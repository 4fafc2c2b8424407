//! `ferrule bench`: times and checks collectives, with nccl-tests' flags and columns.
//!
//! This process is no rank. It starts one child for each, hands all of them one order at a time, and
//! adds up their answers, so no verdict passes through the communicator that is being checked.

mod args;
mod bound;
mod case;
mod chart;
mod crew;
mod launch;
mod memory;
mod output;
mod pairs;
mod pattern;
mod placement;
mod report;
mod startup;
mod sweep;
mod wire;
mod worker;

pub(crate) use args::{Args, size};

use anyhow::{Context, Result, ensure};
use crew::{Crew, Team};
use output::Output;
use placement::Placement;
use wire::{Joined, Order, Ready, Setup};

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
    let mut output = Output::new(args.json).context("cannot use standard output")?;
    let team = Team::join(args.local)?;
    if team.number() > 0 {
        output = Output::silent();
    }
    match args {
        Args { startup: true, .. } => startup::run(&args, &team, output),
        Args { pairs: true, .. } => pairs::run(&args, &team, output),
        _ => sweep::run(&args, &team, output),
    }
}

/// Ranks that have their buffers and have joined one communicator.
struct Session<'a> {
    crew: Crew<'a>,
    ranks: Vec<Ready>,
    joined: Vec<Joined>,
    /// What making the unique id took.
    id_seconds: f64,
}

impl<'a> Session<'a> {
    /// Each rank gets two buffers of `capacity` bytes.
    fn start(args: &Args, team: &'a Team, placement: &Placement, capacity: usize) -> Result<Self> {
        ensure_room(capacity, if placement.gpus.is_empty() { placement.on_this_host } else { 0 })?;
        let mut crew = Crew::start(team, placement.ours.clone())?;
        let ranks = crew.ask(|rank| {
            Order::Prepare(Setup {
                parent: std::process::id(),
                rank,
                size: placement.size,
                gpu: placement.gpu(rank),
                cpus: if args.no_pin { Vec::new() } else { placement.cpus(rank) },
                capacity,
                mem_alloc: args.mem_alloc,
            })
        })?;
        let made: Vec<Option<(Vec<u8>, f64)>> = crew.ask(|_| Order::MakeId)?;
        let (id, id_seconds) = made.into_iter().flatten().next().context("rank 0 made no id")?;
        let joined = crew.ask(|_| Order::Join(id.clone()))?;
        Ok(Self { crew, ranks, joined, id_seconds })
    }

    /// The ranks of each host, in order of appearance.
    fn hosts(&self) -> Vec<Vec<u32>> {
        let (mut places, mut hosts) = (std::collections::HashMap::new(), Vec::new());
        for (joined, rank) in self.joined.iter().zip(0..) {
            let place = *places.entry(joined.host).or_insert(hosts.len());
            hosts.resize(hosts.len().max(place + 1), Vec::new());
            hosts[place].push(rank);
        }
        hosts
    }
}

/// The middle one, or the higher of the two.
fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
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
