//! `cargo xtask rdma`: the IB plugin's tests, or any command, in a VM with Soft-RoCE.

mod vm;

use crate::release::Release;
use crate::{dist, shell, verbs};
use anyhow::{Result, ensure};
use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, process};
use vm::Vm;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cargo xtask rdma link
  cargo xtask rdma -- dist/bin/ferrule plugin check dist/lib/libnccl-net-ib.so --max-bytes 1M")]
pub(crate) struct Args {
    /// Run only the tests whose names hold one of these
    #[arg(conflicts_with = "command")]
    filters: Vec<OsString>,
    /// Run this in place of the tests, and build nothing
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    if let Some(why) = obstacle() {
        anyhow::bail!("cannot run the VM with Soft-RoCE: {why}");
    }
    if !args.command.is_empty() {
        process::exit(Vm::install()?.run(&env::current_dir()?, &args.command)?);
    }
    dist::build()?;
    test(&["--package=ferrule-net-ib", "--package=ferrule-tests"], &args.filters)
}

/// The stage of `cargo xtask test`, which has built `dist/` and the workspace's tests.
pub(crate) fn check(release: &Release) -> Result<()> {
    if let Some(why) = obstacle() {
        ensure!(!dist::in_ci(), "{why}");
        eprintln!("skipping the tests on Soft-RoCE: {why}");
        return Ok(());
    }
    verbs::lint(release)?;
    // `--all-targets` leaves out a test that `cargo test` does not run.
    let clippy = ["clippy", "--workspace", "--test=soft_roce"];
    shell::run(shell::cargo().args(clippy).args(dist::locked()).args(["--", "--deny=warnings"]))?;
    test(&["--workspace"], &[])
}

fn obstacle() -> Option<String> {
    let system = fs::read_to_string("/etc/os-release").unwrap_or_default();
    if env::consts::ARCH != "x86_64" || !system.lines().any(|line| line == "ID=debian") {
        return Some("it is made from the packages of Debian for x86-64, and needs that".into());
    }
    if !Path::new("/etc/libibverbs.d/rxe.driver").exists() {
        return Some("it needs the package ibverbs-providers".into());
    }
    verbs::obstacle().map(|why| format!("the IB plugin is not built: {why}"))
}

/// `scope` decides the dependencies' features, and so what must be compiled again.
fn test(scope: &[&str], filters: &[OsString]) -> Result<()> {
    let cargo_test = |target: &str| {
        let mut cargo = shell::cargo();
        cargo.arg("test").args(scope).args(dist::locked()).args(["--test", target]);
        cargo
    };
    // To list its tests, this one compiles the C cases, which the VM runs too.
    shell::output(cargo_test("outside").args(["--", "--list"]))?;
    let source = "crates/net-ib/tests/soft_roce/main.rs";
    let program = shell::test_program(&mut cargo_test("soft_roce"), source)?;

    // The tests take links down, so they take turns.
    let mut words = vec![program.into(), "--test-threads=1".into()];
    words.extend_from_slice(filters);
    let status = Vm::install()?.run(shell::root(), &words)?;
    ensure!(status == 0, "the tests on Soft-RoCE ended with status {status}");
    Ok(())
}
