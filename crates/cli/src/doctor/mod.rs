//! `ferrule doctor`: what on this host, or between a job's hosts, would break or slow a job.
//!
//! Each area of checks is a module with an `examine`. Those that load other people's code run in a
//! worker process, so that a driver or plugin that hangs or crashes is a finding like any other.

mod container;
mod driver;
mod hosts;
mod library;
mod limits;
mod network;
mod p2p;
mod pcie;
mod rdma;
mod report;
mod settings;
mod system;
mod worker;

use crate::bench::Failed;
use crate::progress::Progress;
use anyhow::{Result, ensure};
use ferrule_base::settings::Variables;
use report::{Area, Host, Severity, word};
use std::path::PathBuf;
use system::System;

/// Look for what would break or slow a job on this host, and say how to mend it
///
/// Under mpirun, srun or torchrun it examines every host of the job, and compares them. The exit
/// status is 1 if there is an error; warnings and notes leave it 0.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ferrule doctor
  ferrule doctor --program .venv/bin/python --json
  srun --nodes 16 --ntasks-per-node 1 ferrule doctor")]
pub(crate) struct Args {
    /// The program, library or Python whose libnccl to find [default: any program, and python3]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// Read sys, proc and dev from this folder, such as a host's files mounted in a container
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Seconds that the driver, a plugin or another host may take to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Examine one area, for the `ferrule doctor` that started us.
    #[arg(long, hide = true)]
    worker: Option<Area>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    ensure!(args.root.join("sys").is_dir(), "--root: {} has no folder sys", args.root.display());
    if let Some(program) = &args.program {
        ensure!(library::locate(program).is_some(), "--program: no file {}", program.display());
    }
    let system = System::new(&args.root, Variables::load());
    if let Some(area) = args.worker {
        return worker::serve(area, &system, &args);
    }
    let Some(report) = hosts::gather(&system, &args, || examine(&system, &args))? else {
        return Ok(());
    };
    report.print(args.json)?;
    let errors = report.count(Severity::Error);
    ensure!(
        errors == 0,
        Failed(format!("the doctor found {}", crate::topo::counted(errors, "error")))
    );
    Ok(())
}

fn examine(system: &System, args: &Args) -> Host {
    let mut host = Host::new(system.host_name());
    host.fact("Ferrule", ferrule::VERSION);
    host.fact("kernel", system.read("proc/sys/kernel/osrelease").unwrap_or_default());
    driver::examine_files(system, &mut host);
    let (mut progress, slow) = (Progress::new(), [Area::Driver, Area::Plugins, Area::Library]);
    for (done, area) in slow.into_iter().enumerate() {
        progress.show(done, slow.len(), format_args!("loading the {}", word(area)));
        worker::delegate(area, args, &mut host);
    }
    p2p::examine(system, &mut host);
    pcie::examine(system, &mut host);
    limits::examine(system, &mut host);
    container::examine(system, &mut host);
    network::examine_interfaces(system, &mut host);
    rdma::examine(system, &mut host);
    settings::examine(system, &mut host);
    host
}
