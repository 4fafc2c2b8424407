//! The times, and the ratios that matter on a cluster.

use super::{AUTO, AUTO_WITH_AGGREGATORS, Args, MPI};
use crate::compare::Job;
use crate::compare::contenders::Contender;
use crate::compare::report::median;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::fmt;

/// All that was measured of one contender.
pub(super) struct Column {
    name: String,
    version: String,
    /// For each size, each repetition's microseconds.
    runs: BTreeMap<u64, Vec<f64>>,
}

impl Column {
    pub(super) fn new(contender: &Contender, job: &Job) -> Self {
        let runs = job.sizes.0.iter().map(|&size| (size, Vec::new())).collect();
        Self { name: contender.name.clone(), version: contender.version.clone(), runs }
    }

    pub(super) fn add(&mut self, sizes: &[u64], times: Vec<f64>) {
        for (&size, time) in sizes.iter().zip(times) {
            self.runs.entry(size).or_default().push(time);
        }
    }

    fn time(&self, size: u64) -> Option<f64> {
        median(self.runs[&size].clone())
    }
}

pub(super) struct Report<'a> {
    args: &'a Args,
    /// Bytes a second through one NIC.
    goodput: f64,
    columns: Vec<Column>,
}

/// Each ratio's key in JSON, its heading, and its meaning.
const RATIOS: [(&str, &str, &str); 5] = [
    ("share_of_bound", "bound/Auto", "the least time for what must leave a host, over Auto's"),
    ("mpi_over_auto", "MPI/Auto", "Open MPI's time over Auto's"),
    ("auto_over_best", "Auto/best", "Auto's time over the best forced algorithm's"),
    ("ring_over_collnet", "ring/CollNet", "the better ring's time over the better CollNet's"),
    ("collnet_auto_over_best", "with CollNet", "Auto/best, where CollNet may be chosen too"),
];

impl<'a> Report<'a> {
    pub(super) fn new(args: &'a Args, goodputs: &[f64], columns: Vec<Column>) -> Self {
        Self { args, goodput: median(goodputs.to_vec()).unwrap_or(f64::NAN), columns }
    }

    /// The best time among the columns whose names pass `test`.
    fn best(&self, size: u64, test: impl Fn(&str) -> bool) -> Option<f64> {
        let columns = self.columns.iter().filter(|column| test(&column.name));
        columns.filter_map(|column| column.time(size)).reduce(f64::min)
    }

    /// The microseconds that its NICs take for the least that a host can send without aggregators.
    fn bound(&self, size: u64) -> f64 {
        let Args { hosts, nics, ref collective, .. } = *self.args;
        let laps = if collective == "all_reduce" { 2.0 } else { 1.0 };
        let bytes = size as f64 * laps * f64::from(hosts - 1) / f64::from(hosts);
        bytes / (self.goodput * f64::from(nics)) * 1e6
    }

    /// In the order of [`RATIOS`].
    fn ratios(&self, size: u64) -> [Option<f64>; RATIOS.len()] {
        let of = |wanted: &str| self.best(size, |name| name == wanted);
        let is_forced = |name: &str| !name.starts_with(AUTO) && name != MPI;
        let is_collnet = |name: &str| name.starts_with("CollNet");
        [
            (Some(self.bound(size)), of(AUTO)),
            (of(MPI), of(AUTO)),
            (of(AUTO), self.best(size, |name| is_forced(name) && !is_collnet(name))),
            (
                self.best(size, |name| name == "Ring" || name == "Hierarchical"),
                self.best(size, is_collnet),
            ),
            (of(AUTO_WITH_AGGREGATORS), self.best(size, is_forced)),
        ]
        .map(|(above, below)| Some(above? / below?))
    }

    pub(super) fn json(&self) -> Value {
        let row = |&size: &u64| {
            let time = |column: &Column| (column.name.clone(), json!(column.time(size)));
            let times: Map<_, _> = self.columns.iter().map(time).collect();
            let mut row = json!({"bytes": size, "time_us": times, "bound_us": self.bound(size)});
            RATIOS.iter().zip(self.ratios(size)).for_each(|((key, ..), it)| row[key] = json!(it));
            row
        };
        let Args { hosts, ranks_per_host, nics, rate, aggregators, ref collective, .. } =
            *self.args;
        json!({
            "collective": collective, "hosts": hosts, "ranks_per_host": ranks_per_host,
            "nics": nics, "rate_mbps": rate, "aggregators": aggregators,
            "goodput_mbps": self.goodput * 8e-6,
            "rows": self.args.sizes.0.iter().map(row).collect::<Vec<_>>(),
        })
    }

    fn table(
        &self,
        f: &mut fmt::Formatter<'_>,
        headings: &[&str],
        digits: usize,
        row: impl Fn(u64) -> Vec<Option<f64>>,
    ) -> fmt::Result {
        let width = |heading: &str| heading.len().max(8) + 2;
        write!(f, "\n{:>10}", "bytes")?;
        headings.iter().try_for_each(|heading| write!(f, "{heading:>0$}", width(heading)))?;
        for &size in &self.args.sizes.0 {
            write!(f, "\n{size:>10}")?;
            for (heading, value) in headings.iter().zip(row(size)) {
                let text = value.map_or("-".into(), |value| format!("{value:.digits$}"));
                write!(f, "{text:>0$}", width(heading))?;
            }
        }
        writeln!(f)
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Args { hosts, ranks_per_host, nics, rate, aggregators, ref collective, .. } =
            *self.args;
        writeln!(
            f,
            "{collective} on {hosts} hosts of {ranks_per_host} ranks, each with {nics} x {rate} \
             Mbit/s, and {aggregators} aggregators; in microseconds"
        )?;
        writeln!(f, "one TCP stream carries {:.0} Mbit/s", self.goodput * 8e-6)?;
        for column in self.columns.iter().filter(|column| !column.version.is_empty()) {
            writeln!(f, "{} is version {}", column.name, column.version)?;
        }
        let names: Vec<_> = self.columns.iter().map(|column| column.name.as_str()).collect();
        self.table(f, &names, 0, |size| self.columns.iter().map(|it| it.time(size)).collect())?;
        self.table(f, &RATIOS.map(|(_, heading, _)| heading), 2, |size| self.ratios(size).into())?;
        RATIOS.iter().try_for_each(|(_, heading, meaning)| write!(f, "\n{heading}: {meaning}"))
    }
}
