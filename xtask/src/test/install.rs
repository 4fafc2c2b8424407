//! What the tests need beyond Rust.

use crate::{shell, tools};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::process::Command;

/// Folders in the cache, each as `pip install --target` leaves it.
pub(super) struct Tools {
    /// ruff and mypy.
    pub(super) linters: PathBuf,
    /// NVIDIA's library and headers, which our ABI is compared with.
    pub(super) nvidia: PathBuf,
    /// Python programs that drive our library. NVIDIA's must not be among them.
    pub(super) clients: PathBuf,
}

const LINTERS: &[&str] = &["--no-compile", "ruff==0.17.8", "mypy==2.5.0"];
const NVIDIA: &[&str] = &[
    "--no-deps",
    "nvidia-nccl-cu13==2.32.7",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
];
const CLIENTS: &[&str] = &[
    "--no-compile",
    "--no-deps",
    "cupy-cuda13x==14.2.0",
    "nccl4py==0.7.0",
    "cuda-pathfinder==1.10.2",
    "numpy>=2.0,<2.6",
];

/// A command that proves something present, and the Debian package that brings it.
const SYSTEM: &[(&[&str], &str)] = &[
    (&["c++", "--version"], "g++"),
    (&["make", "--version"], "make"),
    (&["pkg-config", "--version"], "pkg-config"),
    (&["readelf", "--version"], "binutils"),
    (&["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin tc -V"], "iproute2"),
    (&["mpirun", "--version"], "openmpi-bin"),
    (&["python3", "-m", "pip", "--version"], "python3-pip"),
];

/// Likewise, for the IB plugin. Without these its tests say so, and are left out.
const VERBS: &[(&[&str], &str)] = &[
    (&["pkg-config", "--exists", "libibverbs"], "libibverbs-dev"),
    (&["pkg-config", "--exists", "librdmacm"], "librdmacm-dev"),
    (&["test", "-e", "/etc/libibverbs.d/rxe.driver"], "ibverbs-providers"),
];

pub(super) fn everything() -> Result<Tools> {
    system_packages(SYSTEM)?;
    if let Err(error) = system_packages(VERBS) {
        eprintln!("for the IB plugin, {error}");
    }
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !works(shell::cargo().args([subcommand, "--version"])) {
            eprintln!("adding {component} through rustup");
            shell::run(Command::new("rustup").args(["component", "add", component]))
                .with_context(|| format!("install {component} for your Rust toolchain"))?;
        }
    }
    let python = tools::python_tag()?;
    Ok(Tools {
        linters: tools::pip(&format!("linters-{python}"), LINTERS)?,
        nvidia: nvidia()?,
        clients: tools::pip(&format!("clients-{python}"), CLIENTS)?,
    })
}

pub(super) fn nvidia() -> Result<PathBuf> {
    tools::pip("nvidia-nccl", NVIDIA)
}

/// Installs what is missing where we are root on a system with apt, and otherwise asks for it.
fn system_packages(needs: &[(&[&str], &str)]) -> Result<()> {
    let is_missing = |probe: &[&str]| !works(Command::new(probe[0]).args(&probe[1..]));
    let missing: Vec<_> = needs.iter().filter(|need| is_missing(need.0)).map(|n| n.1).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    let is_root = shell::output(Command::new("id").arg("-u"))?.trim() == "0";
    ensure!(
        is_root && !is_missing(&["apt-get", "--version"]),
        "the tests need system packages; on Debian: sudo apt-get install {names}\n\
         `cargo xtask test --quick` runs without them"
    );
    eprintln!("installing system packages with apt-get: {names}");
    shell::run(Command::new("apt-get").arg("update"))?;
    shell::run(
        Command::new("apt-get").args(["install", "-y", "--no-install-recommends"]).args(missing),
    )
}

fn works(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}
