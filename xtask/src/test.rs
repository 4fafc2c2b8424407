//! `cargo xtask test`: every check that CI makes, cheapest first.

mod crates;
mod install;
pub(crate) mod installed;
mod rows;

use crate::dist::{self, locked};
use crate::release::Release;
use crate::shell::{self, cargo};
use crate::{gpu_bundle, ptx};
use anyhow::{Context, Result, ensure};
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Leave out the checks that need something installed
    #[arg(long, conflicts_with = "slow")]
    quick: bool,
    /// Also run the slow tests, as CI does
    #[arg(long)]
    slow: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut stages = Stages::default();
    let slow = args.slow || dist::in_ci();
    let outcome = if args.quick { quick(&mut stages) } else { full(&mut stages, slow) };
    stages.summarise();
    outcome?;
    let failed = Vec::from_iter(stages.0.iter().filter(|stage| !stage.2).map(|stage| stage.0));
    ensure!(failed.is_empty(), "failed: {}", failed.join("; "));
    Ok(())
}

fn quick(stages: &mut Stages) -> Result<()> {
    lint_rust(stages);
    stages.run("dist", dist::build)?;
    // Without CI, tests that need something installed skip rather than fail.
    stages.check("tests", || shell::run(cargo_test().env_remove("CI")));
    Ok(())
}

fn full(stages: &mut Stages, slow: bool) -> Result<()> {
    let tools = stages.run("install", install::everything)?;
    let linter = |name| {
        let mut command = Command::new("python3");
        command.args(["-m", name]).env("PYTHONPATH", &tools.linters).current_dir(shell::root());
        command
    };
    stages.check("ruff", || {
        shell::run(linter("ruff").arg("check"))?;
        shell::run(linter("ruff").args(["format", "--check"]))
    });
    stages.check("mypy", || shell::run(&mut linter("mypy")));
    lint_rust(stages);
    stages.check("PTX", ptx::check);
    stages.check("library crates", crates::check);
    let release = stages.run("install zig", Release::portable)?;
    stages.run("dist", || dist::build_as(&release))?;

    let tests = || {
        let mut command = cargo_test();
        command.env("FERRULE_TEST_NVIDIA", &tools.nvidia);
        command.env("FERRULE_TEST_CLIENTS", &tools.clients);
        command
    };
    stages.run("build tests", || shell::run(tests().arg("--no-run")))?;
    stages.check("tests", || shell::run(&mut tests()));
    stages.check("wheel and packages", || installed::check(&release, &[]));
    stages.check("GPU bundle, simulated", || gpu_bundle::check(&release, "--workspace"));
    stages.check("Soft-RoCE, in a VM", || crate::rdma::check(&release));
    if slow {
        stages.check("slow tests", || shell::run(tests().args(["--tests", "--", "--ignored"])));
    }
    Ok(())
}

fn lint_rust(stages: &mut Stages) {
    stages.check("rustfmt", || shell::run(cargo().args(["fmt", "--all", "--check"])));
    stages.check("crate rows", rows::check);
    stages.check("clippy", || {
        let clippy = ["clippy", "--workspace", "--all-targets"];
        shell::run(cargo().args(clippy).args(locked()).args(["--", "--deny", "warnings"]))
    });
}

/// All tests and doctests, kept off the machine's real networks.
fn cargo_test() -> Command {
    let mut command = cargo();
    command.args(["test", "--workspace", "--no-fail-fast"]).args(locked());
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", "1");
    command
}

/// The stages so far, each with its time and whether it passed.
#[derive(Default)]
struct Stages(Vec<(&'static str, Duration, bool)>);

impl Stages {
    /// Runs a stage that the later ones can do without, so that one run shows all that fails.
    fn check(&mut self, name: &'static str, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.run(name, work) {
            eprintln!("{error:#}");
        }
    }

    fn run<T>(&mut self, name: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("==> {name}");
        let start = Instant::now();
        let outcome = work();
        self.0.push((name, start.elapsed(), outcome.is_ok()));
        outcome.with_context(|| format!("{name} failed"))
    }

    fn summarise(&self) {
        eprintln!();
        for (name, time, passed) in &self.0 {
            let verdict = if *passed { "ok" } else { "FAILED" };
            eprintln!("{name:<24}{:>7.1} s  {verdict}", time.as_secs_f64());
        }
        let total: Duration = self.0.iter().map(|(_, time, _)| time).sum();
        eprintln!("{:<24}{:>7.1} s", "total", total.as_secs_f64());
    }
}
