//! `cargo xtask gpu-bundle`: prebuilt checks and benchmarks, to carry to a machine with a GPU.

use crate::release::Release;
use crate::{dist, shell, sim};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

const LARGEST: u64 = 40 << 20;
const SIMULATOR: &str = "--package=ferrule-cuda-sim";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Then run it, at small sizes, on a simulated GPU
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let release = Release::default();
    if args.check {
        return check(&release, SIMULATOR);
    }
    let bundle = build(&release, SIMULATOR)?;
    eprintln!("built {}; run its run.sh on a machine with a GPU", bundle.display());
    Ok(())
}

/// Builds the bundle and runs it under the simulator, so that it cannot rot.
pub(crate) fn check(release: &Release, scope: &str) -> Result<()> {
    let mut command = Command::new(build(release, scope)?.join("run.sh"));
    command.arg(shell::target_dir().join("gpu-results"));
    shell::run(command.envs(sim::environment(Some(1), None)?))
}

/// It builds the simulator too, with its tests. `scope` decides their dependencies' features, and so
/// what must be compiled again.
fn build(release: &Release, scope: &str) -> Result<PathBuf> {
    let dist = dist::build_as(release)?;
    let sources = shell::root().join("crates/gpu-check/bundle");
    // Built alone it would get other features, and everything would be compiled again.
    shell::run(dist::cargo(release)?.args(["--package", "ferrule-gpu-check"]))?;
    let mut tests = shell::cargo();
    tests.args(["test", scope, "--test=all"]).args(dist::locked());
    let vectors = shell::test_program(&mut tests, "crates/cuda-sim/tests/all/main.rs")?;
    let mut files = vec![
        (sources.join("run.sh"), "run.sh"),
        (sources.join("ddp.py"), "ddp.py"),
        (release.folder().join("ferrule-gpu-check"), "bin/ferrule-gpu-check"),
        (release.folder().join("ferrule-gpu-speed"), "bin/ferrule-gpu-speed"),
        (vectors, "bin/driver-vectors"),
        (dist.join("bin/ferrule"), "bin/ferrule"),
        (dist.join("lib/libnccl.so.2"), "lib/libnccl.so.2"),
        (dist.join("lib/libnccl-net-socket.so"), "lib/libnccl-net-socket.so"),
    ];
    let installed = dist::places()?;
    let cubins = installed.iter().filter(|place| place.starts_with("lib/ferrule"));
    files.extend(cubins.filter_map(|place| Some((dist.join(place), place.to_str()?))));

    let bundle = dist.join("gpu-bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    ["bin", "lib/ferrule"].iter().try_for_each(|folder| fs::create_dir_all(bundle.join(folder)))?;
    for (source, place) in &files {
        fs::copy(source, bundle.join(place))
            .with_context(|| format!("copying {}", source.display()))?;
    }
    shell::run(Command::new("strip").arg(bundle.join("bin/driver-vectors")))?;
    let sizes = files.iter().map(|(_, place)| Ok(fs::metadata(bundle.join(place))?.len()));
    let bytes = sizes.sum::<Result<u64>>()?;
    ensure!(bytes < LARGEST, "the bundle has grown to {} MiB", bytes >> 20);
    Ok(bundle)
}
