//! `ferrule aggregator`: a server that reduces for the ranks of other hosts.

use anyhow::Result;
use ferrule_base::settings::Variables;
use ferrule_net::{Host, Level};
use ferrule_net_sharp::{Aggregator, DEFAULT_PORT};
use std::io::{self, Write};

/// Reduce in the network, in software, for the jobs whose FERRULE_AGGREGATORS names this host
///
/// Ranks must prove FERRULE_AGGREGATOR_SECRET. This is not NVIDIA's SHARP protocol.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  export FERRULE_AGGREGATOR_SECRET=$(cat ~/.aggregator-secret)\n  \
    ferrule aggregator      # on agg0 and on agg1\n  \
    NCCL_COLLNET_ENABLE=1 FERRULE_AGGREGATORS=agg0,agg1 mpirun ferrule bench"
)]
pub(crate) struct Args {
    /// Where to listen; port 0 takes a free one
    #[arg(long, value_name = "HOST[:PORT]", default_value_t = format!("0.0.0.0:{DEFAULT_PORT}"))]
    listen: String,
    /// The most memory for all jobs' data; a job takes 32 KiB for each member, and 128 KiB
    #[arg(long, value_name = "BYTES", default_value = "1G", value_parser = crate::bench::size)]
    memory: usize,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let variables = Variables::load();
    // A log whose reader has left must not end the jobs.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let log = |level, line: &str| {
        let mark = if level == Level::Warn { "warning: " } else { "" };
        let _ = io::stderr().write_all(format!("ferrule aggregator: {mark}{line}\n").as_bytes());
    };
    let host = Host::new(log, move |name| variables.get(name).map(String::from));
    let aggregator = Aggregator::bind(&args.listen, args.memory, host)?;
    println!("listening at {}", aggregator.address());
    aggregator.run()
}
