//! The command line, and the cases that it asks for.

use super::case::{self, Case};
use anyhow::{Result, ensure};
use clap::value_parser;
use ferrule_base::{Collective, DataType, OpKind};
use std::iter::successors;
use std::path::PathBuf;

/// The checks' inputs stay within the range of 8-bit floats up to here.
pub(super) const MAX_RANKS: u32 = 1024;
const MAX_SIZES: usize = 100_000;

/// Time collectives, on this machine or under mpirun, srun or torchrun, and check their results
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  ferrule bench -b 8 -e 128M -f 2 --ranks 4
  ferrule bench --collective all_gather,reduce_scatter -d bfloat16 -b 1M -e 1M --json
  srun --nodes 16 --ntasks-per-node 8 ferrule bench --pairs"
)]
pub(crate) struct Args {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, scatter,
    /// sendrecv, a list of those, or all
    #[arg(long, value_name = "NAME", default_value = "all_reduce")]
    #[arg(value_parser = |text: &str| choose(text, &case::COLLECTIVES, case::collective_name))]
    collective: Chosen<Collective>,
    /// Processes to start [default: one for each GPU, else for each core; at least 2; under a
    /// launcher, one for each of its own]
    #[arg(short = 'g', long, alias = "ngpus", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    pub(super) ranks: Option<u32>,
    /// The first size, in bytes; K, M and G are powers of 1024 [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The last size [default: 64M; less for more than 16 ranks]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this for each row [default: 2]
    #[arg(short = 'f', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    stepfactor: Option<u32>,
    /// Add this to the size for each row, unless -f is above 1
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size)]
    stepbytes: Option<usize>,
    /// Calls to time [default: 20, or enough to fill 5 ms]
    #[arg(short = 'n', long = "iters", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) calls: Option<u32>,
    /// Calls before those
    #[arg(short, long = "warmup_iters", alias = "warmup-iters", value_name = "N")]
    #[arg(default_value_t = 5)]
    pub(super) warmups: u32,
    /// Further calls whose results are checked, each on new inputs
    #[arg(short, long = "check", value_name = "N", default_value_t = 1)]
    pub(super) checks: u32,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2,
    /// a list of those, or all
    #[arg(short, long, value_name = "TYPE", default_value = "float")]
    #[arg(value_parser = |text: &str| choose(text, &DataType::ALL, case::type_name))]
    datatype: Chosen<DataType>,
    /// sum, prod, max, min, avg, mulsum, a list of those, or all
    #[arg(short, long, default_value = "sum")]
    #[arg(value_parser = |text: &str| choose(text, &OpKind::ALL, case::op_name))]
    op: Chosen<OpKind>,
    /// The root's rank, or all
    #[arg(short, long, default_value = "0", value_parser = root, allow_negative_numbers = true)]
    root: Root,
    /// Take buffers from ncclMemAlloc, so that peers can read them in place
    #[arg(long)]
    pub(super) mem_alloc: bool,
    /// Leave the ranks free to run on any core
    #[arg(long)]
    pub(super) no_pin: bool,
    /// Plot the sweep into this file
    #[arg(long, value_name = "OUT.svg", conflicts_with_all = ["pairs", "startup"])]
    pub(super) svg: Option<PathBuf>,
    /// Time the links between hosts instead, at the size of -e [default: 16M], and name the slow ones
    #[arg(long, conflicts_with = "startup")]
    pub(super) pairs: bool,
    /// Time init and split instead, in -n sets of fresh processes [default: 9, of 8 and of 64 ranks]
    #[arg(long)]
    pub(super) startup: bool,
    /// Run on this machine alone, even where a launcher's variables are set
    #[arg(long)]
    pub(super) local: bool,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Be one rank, at the orders of the `ferrule bench` on standard input.
    #[arg(long, hide = true)]
    pub(super) as_rank: bool,
}

#[derive(Clone)]
struct Chosen<T>(Vec<T>);

#[derive(Clone, Copy)]
enum Root {
    One(u32),
    All,
}

impl Args {
    /// The sweep's sizes in bytes, ascending.
    pub(super) fn sizes(&self, ranks: u32) -> Result<Vec<usize>> {
        let first = self.minbytes.unwrap_or(self.maxbytes.unwrap_or(8).min(8));
        let last = self.maxbytes.unwrap_or(((1 << 30) / ranks.max(16) as usize).max(first));
        ensure!(first <= last, "--minbytes ({first}) is above --maxbytes ({last})");
        let (factor, step) = match (self.stepfactor, self.stepbytes) {
            (None, None) => (2, 0),
            (Some(factor @ 2..), _) => (factor as usize, 0),
            (_, step) => (1, step.unwrap_or(1 << 20)),
        };
        ensure!(factor > 1 || step > 0, "--stepbytes must be above 0");
        let next = |size: &usize| Some(size.checked_mul(factor)?.checked_add(step)?.max(1));
        let sizes = successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        ensure!(
            sizes.len() <= MAX_SIZES,
            "the sweep has over {MAX_SIZES} sizes: raise --stepbytes"
        );
        Ok(sizes)
    }

    /// The bytes that each rank sends at a time in `--pairs`.
    pub(super) fn pair_size(&self) -> usize {
        self.maxbytes.unwrap_or(16 << 20).max(8)
    }

    /// Every row, in the order of printing.
    pub(super) fn cases(&self, ranks: u32) -> Result<impl Iterator<Item = Case>> {
        let roots = match self.root {
            Root::All => 0..ranks,
            Root::One(root) => {
                let last = ranks - 1;
                ensure!(root <= last, "--root {root} is out of range: ranks go from 0 to {last}");
                root..root + 1
            }
        };
        let is_tiny = |data: &DataType| matches!(data, DataType::Float8E4M3 | DataType::Float8E5M2);
        ensure!(
            ranks <= MAX_RANKS || self.checks == 0 || !self.datatype.0.iter().any(is_tiny),
            "8-bit floats can be checked on at most {MAX_RANKS} ranks: add -c 0"
        );
        let mut sweeps = Vec::new();
        for &collective in &self.collective.0 {
            let ops = if collective.reduces() { &self.op.0[..] } else { &[OpKind::Sum] };
            let roots = if collective.is_rooted() { roots.clone() } else { 0..1 };
            for &data in &self.datatype.0 {
                for &op in ops {
                    let case = |root| Case { collective, data, op, root, count: 0 };
                    sweeps.extend(roots.clone().map(case));
                }
            }
        }
        let sizes = self.sizes(ranks)?;
        Ok(sweeps.into_iter().flat_map(move |case| {
            sizes.clone().into_iter().map(move |bytes| case.with_size(bytes, ranks))
        }))
    }
}

/// Reads a list of nccl-tests' names or the library's own, however they are cased or hyphenated.
fn choose<T: Copy + ToString>(
    text: &str,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Result<Chosen<T>, String> {
    let plain = |word: &str| word.trim().to_ascii_lowercase().replace(['_', '-'], "");
    if plain(text) == "all" {
        return Ok(Chosen(all.to_vec()));
    }
    let find = |word: &str| {
        let is_it =
            |value: &T| [plain(name(*value)), plain(&value.to_string())].contains(&plain(word));
        all.iter().copied().find(is_it).ok_or_else(|| {
            let names: Vec<_> = all.iter().copied().map(name).collect();
            format!("'{word}' is not one of {}, or all", names.join(", "))
        })
    };
    text.split(',').map(find).collect::<Result<_, _>>().map(Chosen)
}

fn root(text: &str) -> Result<Root, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "all" | "-1" => Ok(Root::All),
        number => number.parse().map(Root::One).map_err(|_| "expected a rank, or all"),
    }
}

pub(crate) fn size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a number of bytes, such as 8, 64K, 1.5M or 2G";
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        _ => return Err(EXPECTED),
    };
    let number = number.trim().parse::<f64>().ok().filter(|&number| number >= 0.0);
    match number.ok_or(EXPECTED)? * f64::from(1 << shift) {
        bytes if bytes > (1u64 << 50) as f64 => Err("no machine has that much memory"),
        bytes => Ok(bytes as usize),
    }
}
