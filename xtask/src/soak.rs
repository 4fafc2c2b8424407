//! `cargo xtask soak`: kills a random rank, job after job. The jobs are `tests/rust/faults/soak.rs`.

use crate::shell::{self, cargo};
use crate::{dist, sim};
use anyhow::Result;
use std::time::SystemTime;

const FABRICS: [&str; 6] = ["host_shm", "host_p2p", "host_net", "gpu_shm", "gpu_p2p", "gpu_net"];

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask soak --kills 50 --fabrics host_net,gpu_net")]
pub(crate) struct Args {
    /// How many jobs to run, each with one kill
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    kills: u32,
    /// Fixes the sizes, victims and delays [default: a new one]
    #[arg(long)]
    seed: Option<u32>,
    /// The kinds of job, which take turns. GPUs are simulated, and the network is loopback
    #[arg(long, value_delimiter = ',', value_parser = FABRICS, default_values = FABRICS)]
    fabrics: Vec<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    dist::build()?;
    sim::build()?;
    let seed = args.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.subsec_micros());
    eprintln!("killing {} ranks, with --seed {seed}", args.kills);
    let mut soak = cargo();
    soak.args(["test", "--package", "ferrule-tests", "--test", "outside", "--", "--soak"]);
    shell::run(soak.args([args.kills, seed].map(|number| number.to_string())).args(args.fabrics))
}
