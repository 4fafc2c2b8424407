//! `cargo xtask overhead`: what the always-on checks, or being ready to fail over, add to a
//! collective. It builds the library again without that, and `c/overhead.c` has the two take turns.

use crate::release::Release;
use crate::{dist, shell};
use anyhow::{Context, Result};
use ferrule_testbed::{Cluster, Layout};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask overhead --turns 1000")]
pub(crate) struct Args {
    #[arg(long, value_enum, default_value_t = Part::Checks)]
    of: Part,
    /// The call to time. A size is each rank's input, and the ranks take turns as root
    #[arg(long, default_value = "allreduce", value_parser = ["allreduce", "allgather", "broadcast"])]
    collective: String,
    /// Slow loopback to this many Mbit/s for both directions together, in a namespace of its own
    #[arg(long)]
    rate: Option<u32>,
    /// Turns that each build gets at each size
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(8..))]
    turns: u32,
    /// Time the builds that an earlier run made
    #[arg(long)]
    no_build: bool,
}

/// What is taken out.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Comparing fingerprints, recording calls, counting bytes, and looking for an abort or failure
    Checks,
    /// Numbering and acknowledging slices, over loopback TCP
    Failover,
}

impl Part {
    fn name(self) -> &'static str {
        match self {
            Self::Checks => "checks",
            Self::Failover => "failover",
        }
    }

    /// Each size, and the calls in one turn at it.
    fn trials(self) -> &'static [(u32, u32)] {
        match self {
            Self::Checks => &[(8, 10_000), (1 << 10, 10_000)],
            Self::Failover => {
                &[(8, 400), (64 << 10, 200), (256 << 10, 100), (1 << 20, 40), (16 << 20, 6)]
            }
        }
    }

    /// The builds with it and without it.
    fn libraries(self) -> [PathBuf; 2] {
        [place("with.so"), place(&format!("without-{}.so", self.name()))]
    }
}

fn place(name: &str) -> PathBuf {
    shell::target_dir().join("overhead").join(name)
}

fn build(part: Part) -> Result<()> {
    fs::create_dir_all(place(""))?;
    let [with, without] = part.libraries();
    let switch = format!("FERRULE_MEASURE_WITHOUT_{}", part.name().to_uppercase());
    // The real one last, so that it is what stays in cargo's folder.
    for (library, switch) in [(without, Some((switch, "1"))), (with, None)] {
        shell::run(dist::cargo(&Release::default())?.arg("--lib").envs(switch))?;
        fs::copy(shell::target_dir().join("release/libnccl.so"), library)?;
    }
    let mut cc = Command::new("cc");
    cc.current_dir(shell::root()).args([
        "-O2",
        "-Wall",
        "-pthread",
        "-Iinclude",
        "xtask/c/overhead.c",
    ]);
    shell::run(cc.arg("-ldl").arg("-o").arg(place("overhead")))
}

fn slowed_host(megabits: u32) -> Result<Cluster> {
    let cluster = Layout::hosts(1).start()?;
    let queue = format!("tbf rate {megabits}mbit burst 128k limit 4m");
    cluster.host(0).shell(&format!("tc qdisc replace dev lo root {queue}"))?;
    Ok(cluster)
}

pub(crate) fn run(args: Args) -> Result<()> {
    if !args.no_build {
        build(args.of)?;
    }
    let cluster = args.rate.map(slowed_host).transpose()?;
    println!(
        "{:>8} {:>11} {:>11} {:>9} {:>7}  95% interval of the ns",
        "bytes", "with ns", "without ns", "added ns", "added %"
    );
    for &(bytes, calls) in args.of.trials() {
        let mut timer = match &cluster {
            Some(cluster) => cluster.host(0).command(place("overhead")),
            None => Command::new(place("overhead")),
        };
        timer.args(args.of.libraries());
        timer
            .args([bytes, args.turns, calls].map(|number| number.to_string()))
            .arg(&args.collective);
        timer.env("FERRULE_DEVICE", "host").env("NCCL_SOCKET_IFNAME", "lo");
        if let Part::Failover = args.of {
            timer.env("NCCL_SHM_DISABLE", "1").env("NCCL_NET", "Socket");
        }
        let mut columns = [const { Vec::<f64>::new() }; 3];
        for line in shell::output(&mut timer)?.lines() {
            let (with, without) = line.split_once(' ').context("a turn has two times")?;
            let (with, without): (f64, f64) = (with.parse()?, without.parse()?);
            columns
                .iter_mut()
                .zip([with, without, with - without])
                .for_each(|(all, one)| all.push(one));
        }
        columns.iter_mut().for_each(|column| column.sort_by(f64::total_cmp));
        // The sign test's interval for a median: the square root of the count to either side.
        let (middle, reach) = (args.turns as usize / 2, (args.turns as usize).isqrt());
        let [with, without, added] = columns.each_ref().map(|column| column[middle]);
        let (low, high) = (columns[2][middle - reach], columns[2][middle + reach]);
        let share = 100.0 * added / without;
        println!(
            "{bytes:8} {with:11.1} {without:11.1} {added:9.1} {share:7.1}  {low:.1} to {high:.1}"
        );
    }
    Ok(())
}
