//! `cargo xtask wheel`: the Python package, with all of `dist/` inside it.

use crate::release::{GLIBC, Release};
use crate::{dist, shell};
use anyhow::{Context, Result};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Build for this machine's glibc, with the maturin on PATH
    #[arg(long)]
    local: bool,
}

/// The cargo that maturin is given. Asked to build, it gives the report of the build that made
/// `dist/`. The real one would pick features for the module alone, and compile everything again.
const CARGO: &str = r#"#!/bin/sh
[ "$1" = rustc ] && exec cat "$0.json"
exec "$FERRULE_CARGO" "$@"
"#;

pub(crate) fn run(args: Args) -> Result<()> {
    let release = if args.local { Release::with_python() } else { Release::portable()? };
    println!("{}", build(&release)?.display());
    Ok(())
}

/// Leaves one wheel in `dist/wheels/`, and returns its path.
pub(crate) fn build(release: &Release) -> Result<PathBuf> {
    let dist = dist::build_as(release)?;
    let data = shell::empty_folder(dist.join("wheel-data"))?;
    // A wheel holds no links, so `libnccl.so` becomes a copy.
    dist::copy_to(&data.join("platlib/ferrule"), dist::Links::Follow)?;

    let cargo = shell::empty_folder(shell::target_dir().join("wheel"))?.join("cargo");
    shell::write_program(&cargo, CARGO)?;
    let report = shell::output(dist::cargo(release)?.args(["--quiet", "--message-format=json"]))?;
    let module = report.lines().filter(|line| line.contains(r#""name":"ferrule_python""#));
    fs::write(cargo.with_extension("json"), module.collect::<Vec<_>>().join("\n"))?;

    let wheels = shell::empty_folder(dist.join("wheels"))?;
    let mut maturin = Command::new(release.maturin());
    maturin.current_dir(shell::root()).args(["build", "--release", "--out"]).arg(&wheels);
    maturin.env("CARGO", &cargo).env("FERRULE_CARGO", shell::cargo().get_program());
    maturin.env("MATURIN_NO_MISSING_BUILD_BACKEND_WARNING", "1");
    if release.is_portable() {
        let tag = format!("manylinux_{}", GLIBC.replace('.', "_"));
        maturin.args(["--auditwheel", "check", "--compatibility", &tag]);
    } else {
        maturin.args(["--auditwheel", "skip", "--compatibility", "linux"]);
    }
    shell::run(&mut maturin)?;
    fs::remove_dir_all(data)?;
    Ok(fs::read_dir(wheels)?.next().context("maturin made no wheel")??.path())
}
