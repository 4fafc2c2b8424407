//! `cargo xtask sim`: runs a command with simulated GPUs behind `libcuda.so.1`.

#[path = "../../crates/cuda-sim/src/install.rs"]
mod install;

use crate::shell;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(clap::Args)]
#[command(
    after_help = "Example: cargo xtask sim --gpus 4 -- dist/bin/ferrule bench --ranks 4 -e 64K"
)]
pub(crate) struct Args {
    /// How many GPUs there are [default: 2, or all those of the topology]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=64))]
    gpus: Option<u8>,
    /// The machine to simulate, as a file that `ferrule topo` reads, or dgx1, dgx-a100,
    /// dgx-h100 or pcie [default: one NVSwitch]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Reorder memory accesses as PTX allows, by this seed
    #[arg(long, value_name = "SEED")]
    weak: Option<u64>,
    /// The command, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    build()?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    command.envs(environment(args.gpus.map(usize::from), args.topology.as_deref())?);
    command.envs(args.weak.map(|seed| ("FERRULE_SIM_WEAK", seed.to_string())));
    Err(command.exec()).with_context(|| format!("cannot start {}", args.command[0].display()))
}

pub(crate) fn build() -> Result<()> {
    shell::run(shell::cargo().args(["build", "--package", "ferrule-cuda-sim"]).args(shell::quiet()))
}

/// The variables under which a process uses the simulator, which has been built.
pub(crate) fn environment(
    gpus: Option<usize>,
    topology: Option<&Path>,
) -> Result<Vec<(&'static str, OsString)>> {
    let mut variables = Vec::from_iter(gpus.map(|n| ("FERRULE_SIM_GPUS", n.to_string().into())));
    if let Some(file) = topology {
        // A bare word that is no file may name a built-in model.
        let is_word = file.to_str().is_some_and(|name| !name.contains(['/', '.']));
        let path = file.canonicalize().or_else(|e| if is_word { Ok(file.into()) } else { Err(e) });
        let path = path.with_context(|| format!("cannot read {}", file.display()))?;
        variables.push(("FERRULE_SIM_TOPOLOGY", path.into()));
    }
    variables.extend(install::environment([shell::target_dir().join("debug").as_path()])?);
    Ok(variables)
}
