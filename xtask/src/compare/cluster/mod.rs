//! `cargo xtask cluster`: the timing loop on hosts made of namespaces, whose links are slow enough
//! to be the bottleneck. Ferrule's own choice runs beside each forced algorithm, beside aggregators
//! on hosts of their own, and beside Open MPI.

mod goodput;
mod launch;
mod report;

use super::contenders::{self, Contender};
use super::mpi::Mpi;
use super::progress;
use super::{COLLECTIVES, Job, Sizes, Transport, sizes};
use crate::dist;
use anyhow::{Context, Result};
use ferrule_testbed::Layout;
use launch::Launcher;
use report::{Column, Report};

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask cluster --sizes 16M --only Auto,Ring,'Open MPI'")]
pub(crate) struct Args {
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..=64))]
    hosts: u32,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    ranks_per_host: u32,
    /// NICs in each host
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=8))]
    nics: u32,
    /// Each NIC's Mbit/s
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Further hosts, which each run `ferrule aggregator`
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(..=64))]
    aggregators: u32,
    #[arg(long, default_value = "all_reduce", value_parser = clap::builder::PossibleValuesParser::new(&COLLECTIVES[..3]))]
    collective: String,
    /// Sizes of the call's larger buffer, in bytes, with K, M or G for powers of 1024
    #[arg(long, default_value = "8,512,4K,8K,16K,32K,64K,256K,1M,4M,16M", value_parser = sizes)]
    sizes: Sizes,
    /// Turns that each column gets; the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    /// Run only the columns with these names
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    stream: goodput::Role,
}

/// Past this, the direct algorithms take many times as long as any other.
const LARGEST_DIRECT: u64 = 1 << 20;

const AUTO: &str = "Auto";
const AUTO_WITH_AGGREGATORS: &str = "Auto+CollNet";
const MPI: &str = "Open MPI";

pub(crate) fn run(args: Args) -> Result<()> {
    if args.stream.play()? {
        return Ok(());
    }
    let job = Job {
        ranks: args.hosts * args.ranks_per_host,
        transport: Transport::Shm,
        collective: args.collective.clone(),
        sizes: args.sizes.clone(),
        repetitions: args.repetitions,
        inputs: "unchanged".into(),
        mem_alloc: false,
        offset: 0,
    };
    let dist = dist::build()?;
    let layout = Layout::hosts((args.hosts + args.aggregators) as usize);
    let cluster = layout.nics(args.nics as usize).rate(args.rate).start();
    let cluster = cluster.context("cannot make a cluster")?;
    let launcher = Launcher::new(&cluster, &args, &dist)?;
    let mut contenders = line_up(&contenders::ferrule(&dist, &job)?, &args, &launcher);
    if args.wants(MPI) {
        match Mpi::Open.prepare(&job) {
            Ok(mpi) => contenders.push(mpi),
            Err(error) => eprintln!("leaving out {MPI}: {error:#}"),
        }
    }

    let mut columns: Vec<_> = contenders.iter().map(|one| Column::new(one, &job)).collect();
    let mut goodputs = Vec::new();
    for repetition in 0..args.repetitions as usize {
        goodputs.push(goodput::measure(&cluster)?);
        // Each repetition starts with another column, so that none always runs first.
        for index in (0..columns.len()).map(|turn| (turn + repetition) % contenders.len()) {
            let (contender, mut job) = (&contenders[index], job.clone());
            job.sizes.0.retain(|&size| size <= LARGEST_DIRECT || !contender.name.ends_with("Shot"));
            if !job.sizes.0.is_empty() {
                progress(repetition, args.repetitions, &contender.name);
                let times = launcher.time(contender, &job).context(contender.name.clone())?;
                columns[index].add(&job.sizes.0, times);
            }
        }
    }
    let report = Report::new(&args, &goodputs, columns);
    println!("{}", if args.json { format!("{:#}", report.json()) } else { report.to_string() });
    Ok(())
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|only| only.eq_ignore_ascii_case(name))
    }
}

/// Ferrule, left to choose and with each algorithm forced.
fn line_up(ours: &Contender, args: &Args, launcher: &Launcher) -> Vec<Contender> {
    let forced = |name: &&str| ours.renamed(name).with([("NCCL_ALGO", *name)]);
    let is_all_reduce = args.collective == "all_reduce";
    let algorithms: &[_] = match is_all_reduce {
        true => &[AUTO, "Hierarchical", "Ring", "Tree", "OneShot", "TwoShot"],
        false => &[AUTO, "Hierarchical", "Ring", "PAT", "OneShot"],
    };
    let mut all: Vec<_> = algorithms.iter().map(forced).collect();
    if is_all_reduce && args.aggregators > 0 {
        let reducing = ["CollNetChain", "CollNetDirect"].iter().map(forced);
        let reducing = [ours.renamed(AUTO_WITH_AGGREGATORS)].into_iter().chain(reducing);
        all.extend(reducing.map(|contender| contender.with(launcher.collnet_settings())));
    }
    all.retain(|contender| args.wants(&contender.name));
    all
}
