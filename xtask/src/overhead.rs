//! `cargo xtask overhead`: what the always-on checks add to a small all-reduce.
//!
//! It builds the library again without them: no fingerprint compared, no call recorded, no bytes
//! counted, and no look for an abort or failure. `c/overhead.c` has the two builds take turns.

use crate::shell::{self, cargo};
use anyhow::{Context, Result};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask overhead --turns 1000")]
pub(crate) struct Args {
    /// Turns that each build gets at each size, of 10,000 calls
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(8..))]
    turns: u32,
    /// Time the builds that an earlier run made
    #[arg(long)]
    no_build: bool,
}

fn place(name: &str) -> PathBuf {
    shell::target_dir().join("overhead").join(name)
}

fn build() -> Result<()> {
    fs::create_dir_all(place(""))?;
    // The real one last, so that it is what stays in cargo's folder.
    for (name, features) in [("without.so", "ferrule-ccl/measure-without-checks"), ("with.so", "")]
    {
        shell::run(cargo().args([
            "build",
            "--release",
            "--package",
            "ferrule-capi",
            "--features",
            features,
        ]))?;
        fs::copy(shell::target_dir().join("release/libnccl.so"), place(name))?;
    }
    let mut cc = Command::new("cc");
    cc.current_dir(shell::root()).args([
        "-O2",
        "-Wall",
        "-pthread",
        "-Iinclude",
        "xtask/c/overhead.c",
    ]);
    shell::run(cc.arg("-ldl").arg("-o").arg(place("overhead")))
}

pub(crate) fn run(args: Args) -> Result<()> {
    if !args.no_build {
        build()?;
    }
    println!(
        "{:>6} {:>10} {:>10} {:>9}  95% interval",
        "bytes", "with ns", "without ns", "added ns"
    );
    for bytes in [8, 1024] {
        let mut timer = Command::new(place("overhead"));
        timer.args([place("with.so"), place("without.so")]);
        timer.args([bytes, args.turns].map(|number| number.to_string()));
        timer.env("FERRULE_DEVICE", "host").env("NCCL_SOCKET_IFNAME", "lo");
        let mut columns = [const { Vec::<f64>::new() }; 3];
        for line in shell::output(&mut timer)?.lines() {
            let (with, without) = line.split_once(' ').context("a turn has two times")?;
            let (with, without): (f64, f64) = (with.parse()?, without.parse()?);
            columns
                .iter_mut()
                .zip([with, without, with - without])
                .for_each(|(all, one)| all.push(one));
        }
        columns.iter_mut().for_each(|column| column.sort_by(f64::total_cmp));
        // The sign test's interval for a median: the square root of the count to either side.
        let (middle, reach) = (args.turns as usize / 2, (args.turns as usize).isqrt());
        let [with, without, added] = columns.each_ref().map(|column| column[middle]);
        let (low, high) = (columns[2][middle - reach], columns[2][middle + reach]);
        println!("{bytes:6} {with:10.1} {without:10.1} {added:9.1}  {low:.1} to {high:.1}");
    }
    Ok(())
}
