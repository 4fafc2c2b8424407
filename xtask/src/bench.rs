//! `cargo xtask bench`: builds, then runs `ferrule bench`.

use crate::dist;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Arguments for `ferrule bench`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let ferrule = dist::build()?.join("bin/ferrule");
    let error = Command::new(&ferrule).arg("bench").args(args.arguments).exec();
    Err(error).with_context(|| format!("cannot start {}", ferrule.display()))
}
