//! Other people's bindings, unmodified, driving our library.

use crate::harness::{self, DEADLINE_SECONDS, dist, named, run};
use crate::with_cudarc;
use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use std::process::Command;

pub(crate) fn tests() -> Vec<Trial> {
    named!("clients": cupy_between_processes, nccl4py_between_processes, cudarc_between_threads)
}

/// A client prints this line on each rank, once its results are right, for each libnccl it has mapped.
fn was_answered_by_ours(command: &mut Command, ranks: usize) -> Result<()> {
    let printed = run(command)?;
    let answers: Vec<_> = printed.lines().filter_map(|l| l.strip_prefix("answered by ")).collect();
    let ours = dist("lib/libnccl.so.2")?.canonicalize()?;
    ensure!(answers == vec![ours.to_string_lossy(); ranks], "{printed}");
    Ok(())
}

fn python(script: &str) -> Result<()> {
    let mut command = harness::client(DEADLINE_SECONDS, "python3", &dist("lib")?);
    command.env("PYTHONPATH", harness::python_clients()?);
    was_answered_by_ours(command.arg(harness::root().join("tests/clients").join(script)), 3)
}

fn cupy_between_processes() -> Result<()> {
    python("with_cupy.py")
}

fn nccl4py_between_processes() -> Result<()> {
    python("with_nccl4py.py")
}

fn cudarc_between_threads() -> Result<()> {
    let mut command = harness::client(DEADLINE_SECONDS, std::env::current_exe()?, &dist("lib")?);
    was_answered_by_ours(command.arg(with_cudarc::ARGUMENT), with_cudarc::RANKS as usize)
}
