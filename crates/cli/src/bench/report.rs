//! The table, laid out as nccl-tests' is, or its JSON.

use super::Args;
use super::bound::Share;
use super::case::{self, Case};
use super::output::Output;
use super::wire::{Measurement, Ready, Trial};
use serde::Serialize;
use std::io::{self, Write};

/// All ranks' measurements of one trial.
pub(super) struct Outcome {
    /// Of one call, averaged over the ranks.
    pub seconds: f64,
    pub calls: u32,
    pub wrong: Option<u64>,
    pub gpu_bytes: u64,
}

impl Outcome {
    pub(super) fn new(trial: &Trial, ranks: &[Measurement]) -> Self {
        let seconds: f64 = ranks.iter().map(|rank| rank.seconds).sum();
        Self {
            seconds: seconds / ranks.len() as f64 / f64::from(trial.calls),
            calls: trial.calls,
            wrong: (trial.checks > 0).then(|| ranks.iter().map(|rank| rank.wrong).sum()),
            gpu_bytes: ranks.iter().map(|rank| rank.gpu_bytes).max().unwrap_or(0),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    collective: &'static str,
    pub size: usize,
    count: usize,
    r#type: &'static str,
    redop: Option<&'static str>,
    root: Option<u32>,
    pub out_of_place: Figures,
    in_place: Figures,
    #[serde(skip)]
    gpu_bytes: u64,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Figures {
    pub time_us: f64,
    algbw: f64,
    pub busbw: f64,
    wrong: Option<u64>,
    iters: u32,
}

impl Row {
    /// What it shares with the other rows of its sweep.
    pub(super) fn name(&self) -> String {
        let root = self.root.map(|root| format!("root {root}"));
        let words = [Some(self.collective), Some(self.r#type), self.redop, root.as_deref()];
        Vec::from_iter(words.into_iter().flatten()).join(", ")
    }

    /// Of one call out of place.
    pub(super) fn seconds(&self) -> f64 {
        self.out_of_place.time_us / 1e6
    }

    pub(super) fn new(case: Case, ranks: u32, out_of_place: Outcome, in_place: Outcome) -> Self {
        let (collective, size) = (case.collective, case.size(ranks));
        let figures = |&Outcome { seconds, calls, wrong, .. }: &Outcome| {
            let algbw = if seconds > 0.0 { size as f64 / seconds / 1e9 } else { 0.0 };
            let busbw = algbw * case.bus_factor(ranks);
            Figures { time_us: seconds * 1e6, algbw, busbw, wrong, iters: calls }
        };
        Self {
            collective: case::collective_name(collective),
            size,
            count: case.count,
            r#type: case::type_name(case.data),
            redop: collective.reduces().then(|| case::op_name(case.op)),
            root: collective.is_rooted().then_some(case.root),
            out_of_place: figures(&out_of_place),
            in_place: figures(&in_place),
            gpu_bytes: out_of_place.gpu_bytes.max(in_place.gpu_bytes),
        }
    }
}

#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub version: &'static str,
    pub device: &'static str,
    mem_alloc: bool,
    pub hosts: usize,
    pub ranks: Vec<Ready>,
    pub results: Vec<Row>,
    bounds: Vec<Share>,
    /// The most that any rank's communicator held.
    gpu_bytes: u64,
    pub wrong: Option<u64>,
    avg_busbw: f64,
}

pub(super) struct Report {
    pub output: Output,
    summary: Summary,
}

impl Report {
    pub(super) fn open(
        mut output: Output,
        args: &Args,
        ranks: &[Ready],
        hosts: usize,
    ) -> io::Result<Self> {
        let (version, mem_alloc) = (ferrule::VERSION, args.mem_alloc);
        let device = if ranks[0].gpu.is_some() { "cuda" } else { "host" };
        writeln!(
            output,
            "# Ferrule {version}  ranks: {} ({device})  buffers: {}  warmup iters: {}  iters: {}  \
             validation: {}\n#\n# Using devices",
            ranks.len(),
            if mem_alloc { "ncclMemAlloc" } else { "ordinary" },
            args.warmups,
            or(args.calls, "auto"),
            args.checks,
        )?;
        for Ready { rank, host, pid, cpus, gpu } in ranks {
            let place = match gpu {
                Some(gpu) => format!("device {} [{}] {}", gpu.device, gpu.busid, gpu.name),
                None if cpus.is_empty() => "any CPU".into(),
                None => {
                    format!("CPU {}", Vec::from_iter(cpus.iter().map(usize::to_string)).join(","))
                }
            };
            writeln!(output, "#  Rank {rank:2} Pid {pid:7} on {host} {place}")?;
        }
        let summary = Summary {
            version,
            device,
            mem_alloc,
            hosts,
            ranks: ranks.into(),
            ..Summary::default()
        };
        Ok(Self { output, summary })
    }

    pub(super) fn shares(&self) -> impl Iterator<Item = &Share> {
        self.summary.bounds.iter()
    }

    pub(super) fn add_share(&mut self, share: Option<Share>) {
        self.summary.bounds.extend(share);
    }

    pub(super) fn add(&mut self, row: Row) -> io::Result<()> {
        if self.summary.results.last().is_none_or(|last| last.collective != row.collective) {
            let (name, apart, together) = (row.collective, "out-of-place", "in-place");
            writeln!(self.output, "#\n# {name:<52}{apart:^36}{together:>22}")?;
            let names = ["time", "algbw", "busbw", "#wrong"];
            self.line('#', ["size", "count", "type", "redop", "root"], [names; 2])?;
            self.line(
                '#',
                ["(B)", "(elements)", "", "", ""],
                [["(us)", "(GB/s)", "(GB/s)", ""]; 2],
            )?;
        }
        let figures = [row.out_of_place, row.in_place].map(|figures| {
            let Figures { time_us, algbw, busbw, wrong, .. } = figures;
            let decimals = [100.0, 10_000.0].iter().filter(|&&limit| time_us < limit).count();
            let time = format!("{time_us:.decimals$}");
            [time, format!("{algbw:.2}"), format!("{busbw:.2}"), or(wrong, "N/A")]
        });
        let (size, count) = (row.size.to_string(), row.count.to_string());
        let call = [size, count, row.r#type.into(), or(row.redop, "none"), or(row.root, "-1")];
        self.line(' ', call, figures)?;
        self.summary.results.push(row);
        Ok(())
    }

    fn line<T: std::fmt::Display>(
        &mut self,
        mark: char,
        [size, count, data, op, root]: [T; 5],
        figures: [[T; 4]; 2],
    ) -> io::Result<()> {
        let mut line = format!("{mark}{size:>11} {count:>13} {data:>9} {op:>7} {root:>7}");
        for [time, algbw, busbw, wrong] in figures {
            line += &format!(" {time:>9} {algbw:>8} {busbw:>8} {wrong:>7}");
        }
        writeln!(self.output, "{}", line.trim_end())
    }

    /// Prints the end.
    pub(super) fn close(self) -> io::Result<Summary> {
        let Self { output: mut table, mut summary } = self;
        let rows = summary.results.iter();
        let figures = rows.clone().flat_map(|row| [row.out_of_place, row.in_place]);
        let busbw: f64 = figures.clone().map(|figures| figures.busbw).sum();
        summary.avg_busbw = busbw / figures.clone().count() as f64;
        summary.wrong = figures.filter_map(|figures| figures.wrong).reduce(|a, b| a + b);
        summary.gpu_bytes = rows.map(|row| row.gpu_bytes).max().unwrap_or(0);

        let verdict = match summary.wrong {
            None => "N/A (not checked)".into(),
            Some(0) => "0 OK".into(),
            Some(wrong) => format!("{wrong} FAILED"),
        };
        writeln!(table, "# Out of bounds values : {verdict}")?;
        writeln!(table, "# Avg bus bandwidth    : {:.4}", summary.avg_busbw)?;
        for share in &summary.bounds {
            writeln!(table, "# Share of the bound   : {share}")?;
        }
        if summary.device == "cuda" {
            let mebibytes = summary.gpu_bytes as f64 / f64::from(1 << 20);
            writeln!(table, "# GPU memory held      : {mebibytes:.1} MiB a rank")?;
        }
        writeln!(table, "#")?;
        table.json(&summary)?;
        Ok(summary)
    }
}

fn or(value: Option<impl ToString>, otherwise: &str) -> String {
    value.map_or_else(|| otherwise.into(), |value| value.to_string())
}
