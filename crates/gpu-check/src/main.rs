//! Checks Ferrule's GPU path against the host's arithmetic. It uses only the public API and the
//! CUDA driver, so the same program runs in CI on the simulator and in the bundle on real GPUs.

mod calls;
mod counts;
mod crew;
mod faults;
mod groups;
mod model;
mod registered;
mod results;
mod streams;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use crew::Crew;
use ferrule::UniqueId;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io, process, thread};

#[derive(Clone, Parser)]
struct Args {
    /// What to check, in order. Those that end a communicator make their own
    #[arg(required = true)]
    checks: Vec<Check>,
    /// Ranks, dealt out over the GPUs
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    ranks: u32,
    /// What runs the ranks
    #[arg(long, value_enum, default_value_t = Mode::OneThread)]
    mode: Mode,
    /// The largest buffer of a call
    #[arg(long, default_value_t = 1 << 20, value_parser = clap::value_parser!(u64).range(16384..))]
    bytes: u64,
    /// Pretend that the processes are spread over this many hosts
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    hosts: u32,
    /// Show each process only its own GPU, as launchers do
    #[arg(long)]
    hide_gpus: bool,
    /// Take the buffers from cuMemCreate, which other processes can map, and not from cuMemAlloc
    #[arg(long)]
    mappable: bool,
    /// Wait for this many peers to map each buffer that is registered
    #[arg(long, default_value_t = 0)]
    readers: usize,
    /// Fail after this many seconds
    #[arg(long, default_value_t = 120)]
    limit: u64,
    /// Be this rank, reading the unique id from standard input
    #[arg(long, hide = true)]
    rank: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Mode {
    OneThread,
    Threads,
    Processes,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Check {
    /// All-reduce in float32 and bfloat16, at odd counts and addresses
    AllReduce,
    /// Small one-shot sums, which have a kernel of their own
    Express,
    /// Every collective by every algorithm and protocol
    Methods,
    /// Every type and operator, and the deterministic mode
    Types,
    /// Groups of sends and receives
    Transfers,
    /// Ordering on the caller's streams
    Streams,
    /// Groups whose calls take different numbers of channels
    UnevenGroups,
    /// Calls that ranks group differently; not for ranks that share both a thread and a GPU
    UnlikeGroups,
    /// Groups that take several kernels, on two GPUs or more
    LongGroups,
    /// Capture and replay
    Graphs,
    /// Registered buffers: on all ranks or some, in graphs, and when their owner aborts
    Registered,
    /// Device memory held, and given back
    Memory,
    /// Abort frees a kernel that waits
    Abort,
    /// Ranks that disagree are reported, and their streams held
    Mismatch,
    /// A rank that leaves early, or never calls, is named
    Absence,
    /// No check: print the instructions, memory traffic and driver calls that the simulator counts
    Counts,
}

fn main() -> Result<()> {
    let args = Args::parse();
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(args.limit));
        eprintln!("Error: not done within {} s", args.limit);
        process::exit(1);
    });
    if let Some(rank) = args.rank {
        let mut id = [0; 128];
        io::stdin().read_exact(&mut id)?;
        return run(&args, &UniqueId::from_bytes(&id)?, rank..rank + 1);
    }
    let (args, id) = (&args, &UniqueId::new()?);
    match args.mode {
        Mode::OneThread => run(args, id, 0..args.ranks),
        Mode::Processes => run_processes(args, id),
        Mode::Threads => thread::scope(|scope| {
            for rank in 0..args.ranks {
                // The other threads may be waiting for this one, so a failure ends them all.
                scope.spawn(move || {
                    run(args, id, rank..rank + 1).unwrap_or_else(|error| fail(&error))
                });
            }
            Ok(())
        }),
    }
}

fn fail(error: &anyhow::Error) -> ! {
    eprintln!("Error: {error:?}");
    process::exit(1)
}

fn run_processes(args: &Args, id: &UniqueId) -> Result<()> {
    let mut children = Vec::new();
    for rank in 0..args.ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg(format!("--rank={rank}")).stdin(Stdio::piped());
        if args.hosts > 1 {
            command.env("NCCL_HOSTID", format!("host{}", rank * args.hosts / args.ranks));
        }
        if args.hide_gpus {
            command
                .env("CUDA_VISIBLE_DEVICES", (rank % crew::driver()?.device_count()?).to_string());
        }
        let mut child = command.spawn()?;
        child.stdin.take().context("no pipe")?.write_all(&id.to_bytes())?;
        children.push(child);
    }
    let mut outcome = Ok(());
    while outcome.is_ok() && !children.is_empty() {
        thread::sleep(Duration::from_millis(10));
        children.retain_mut(|child| match child.try_wait() {
            Ok(None) => true,
            Ok(Some(status)) if status.success() => false,
            ended => {
                outcome = Err(anyhow::anyhow!("a rank ended with {ended:?}"));
                false
            }
        });
    }
    for mut child in children {
        child.kill().and_then(|()| child.wait())?;
    }
    outcome
}

/// Runs the checks for the ranks that this thread drives.
fn run(args: &Args, id: &UniqueId, ranks: std::ops::Range<u32>) -> Result<()> {
    let speaks = ranks.start == 0;
    let crew = Crew::join(id, ranks, args.ranks, args.bytes as usize, args.mappable)?;
    for &check in &args.checks {
        let is_fault =
            matches!(check, Check::Abort | Check::Mismatch | Check::Absence | Check::Registered);
        ensure!(args.ranks > 1 || !is_fault, "{check:?} needs two ranks");
        let outcome = match check {
            Check::AllReduce => results::all_reduce(&crew),
            Check::Express => results::express(&crew),
            Check::Methods => results::methods(&crew),
            Check::Types => results::types(&crew),
            Check::Transfers => results::transfers(&crew),
            Check::Streams => streams::order(&crew),
            Check::UnevenGroups => groups::uneven(&crew),
            Check::UnlikeGroups => groups::unlike(&crew),
            Check::LongGroups => groups::long(&crew),
            Check::Graphs => streams::graphs(&crew),
            Check::Registered => registered::all(&crew, args.readers),
            Check::Memory => faults::memory(&crew),
            Check::Abort => faults::abort(&crew),
            Check::Mismatch => faults::mismatch(&crew),
            Check::Absence => faults::absence(&crew),
            Check::Counts => counts::print(&crew),
        };
        // Not returned: freeing the buffers would wait for any kernel that is still spinning.
        outcome.with_context(|| format!("{check:?} failed")).unwrap_or_else(|error| fail(&error));
        if speaks {
            println!("{check:?}: ok");
        }
    }
    crew.destroy();
    Ok(())
}
