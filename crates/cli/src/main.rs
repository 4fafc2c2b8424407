//! The `ferrule` command. Each subcommand is a module with its `Args` and a `run`.
//!
//! The exit status is 0 for success, 1 for a run that failed or gave wrong results, and 2 for bad
//! input.

mod aggregator;
mod bench;
mod doctor;
mod env;
mod plan;
mod plugin;
mod progress;
mod run;
mod status;
mod topo;

use clap::Parser;
use std::path::PathBuf;
use std::process::ExitCode;

/// Collective communication for CPUs and GPUs, with NCCL's API
#[derive(Parser)]
#[command(name = "ferrule", version, after_help = "Example:\n  ferrule bench -b 8 -e 64M -f 4")]
enum Command {
    Bench(bench::Args),
    Topo(topo::Args),
    Plan(plan::Args),
    Doctor(doctor::Args),
    Env(env::Args),
    Run(run::Args),
    Status(status::Args),
    Aggregator(aggregator::Args),
    Plugin(plugin::Args),
}

/// The `lib` beside this command's `bin`, where an installation has its library and plugins.
fn library_folder() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib"))
}

fn main() -> ExitCode {
    // A reader that leaves, as `head` does, ends us quietly; Rust's default makes printing panic.
    // SAFETY: the default action is no handler of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Env(args) => env::run(args),
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(args),
        Command::Aggregator(args) => aggregator::run(args),
        Command::Plugin(args) => plugin::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferrule: {error:#}");
            ExitCode::from(if error.is::<bench::Failed>() { 1 } else { 2 })
        }
    }
}
