//! Medians and ratios, as a table or as JSON.

use super::contenders::FLOOR;
use super::{Job, Transport};
use serde_json::{Value, json};
use std::fmt;
use std::ops::Range;

/// A peer that takes this many times as long as the best one, at every size, gets no more turns.
const OUTCLASSED: f64 = 4.0;
const COLUMNS: usize = 6;

/// All that was measured of one library.
pub(super) struct Timings {
    name: String,
    version: String,
    /// For each repetition, microseconds for each size.
    pub(super) runs: Vec<Vec<f64>>,
    /// Why it dropped out. None of its times count then.
    pub(super) failure: Option<String>,
}

impl Timings {
    pub(super) fn new(name: &str, version: &str) -> Self {
        Self { name: name.into(), version: version.into(), runs: Vec::new(), failure: None }
    }

    fn median(&self, size: usize) -> Option<f64> {
        median(self.runs.iter().map(|run| run[size]).collect()).filter(|_| self.failure.is_none())
    }
}

pub(super) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

pub(super) struct Report {
    pub(super) job: Job,
    /// Ferrule's come first.
    pub(super) timings: Vec<Timings>,
}

impl Report {
    fn sizes(&self) -> Range<usize> {
        0..self.job.sizes.0.len()
    }

    fn ours(&self, size: usize) -> Option<f64> {
        self.timings[0].median(size)
    }

    fn transport(&self) -> &'static str {
        match self.job.transport {
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
        }
    }

    /// The fastest peer at one size, and its time.
    fn best(&self, size: usize) -> Option<(&str, f64)> {
        let peers = self.timings[1..].iter().filter(|peer| peer.name != FLOOR);
        let medians = peers.filter_map(|peer| Some((peer.name.as_str(), peer.median(size)?)));
        medians.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The fastest peer's time over ours.
    pub(super) fn ratio(&self, size: usize) -> Option<f64> {
        Some(self.best(size)?.1 / self.ours(size)?)
    }

    pub(super) fn geometric_mean(&self) -> Option<f64> {
        let logs: Option<f64> = self.sizes().map(|size| Some(self.ratio(size)?.ln())).sum();
        Some((logs? / self.sizes().len() as f64).exp())
    }

    /// Whether a contender has failed, or is so slow that more turns could not make it the best.
    pub(super) fn is_out(&self, index: usize) -> bool {
        let timings = &self.timings[index];
        let lag = |size| Some(timings.median(size)? / self.best(size)?.1);
        let is_slow = self.sizes().all(|size| lag(size).is_some_and(|lag| lag > OUTCLASSED));
        timings.failure.is_some() || index > 0 && is_slow
    }

    /// The most that our time grows from one size to another of up to twice as much, and the two.
    fn steepest(&self) -> Option<(f64, [u64; 2])> {
        let bytes = &self.job.sizes.0;
        let pairs = self.sizes().flat_map(|from| self.sizes().map(move |to| [from, to]));
        pairs
            .filter(|&[from, to]| bytes[from] < bytes[to] && bytes[to] <= 2 * bytes[from])
            .filter_map(|[from, to]| {
                Some((self.ours(to)? / self.ours(from)?, [bytes[from], bytes[to]]))
            })
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    pub(super) fn print(&self, as_json: bool) {
        if as_json { println!("{:#}", self.json()) } else { print!("{self}") }
    }

    pub(super) fn json(&self) -> Value {
        let library = |timings: &Timings| {
            json!({
                "name": timings.name,
                "version": timings.version,
                "median_us": self.sizes().map(|size| timings.median(size)).collect::<Vec<_>>(),
                "runs_us": timings.runs,
                "failure": timings.failure,
            })
        };
        json!({
            "collective": self.job.collective,
            "ranks": self.job.ranks,
            "transport": self.transport(),
            "inputs": self.job.inputs,
            "buffers": self.job.buffers(),
            "bytes": self.job.sizes.0,
            "libraries": self.timings.iter().map(library).collect::<Vec<_>>(),
            "best_peer": self.sizes().map(|size| Some(self.best(size)?.0)).collect::<Vec<_>>(),
            "ratio": self.sizes().map(|size| self.ratio(size)).collect::<Vec<_>>(),
            "geometric_mean": self.geometric_mean(),
        })
    }

    fn table(&self, f: &mut fmt::Formatter<'_>, sizes: &[usize]) -> fmt::Result {
        let mut row = |label: &str, cell: &dyn Fn(usize) -> Option<String>| {
            write!(f, "\n{label:<22}")?;
            let mut cells = sizes.iter().map(|&size| cell(size));
            cells.try_for_each(|cell| write!(f, "{:>12}", cell.as_deref().unwrap_or("-")))
        };
        row("", &|size| Some(bytes(self.job.sizes.0[size])))?;
        for timings in &self.timings {
            let label = format!("{} {}", timings.name, timings.version);
            row(&label, &|size| timings.median(size).map(microseconds))?;
        }
        if self.geometric_mean().is_some() {
            row("best peer / Ferrule", &|size| Some(format!("{:.2}", self.ratio(size)?)))?;
        }
        writeln!(f)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Job { collective, ranks, inputs, repetitions, .. } = &self.job;
        let (transport, buffers) = (self.transport(), self.job.buffers());
        writeln!(
            f,
            "float32 {collective}, {ranks} ranks, {transport}, inputs {inputs}, {buffers}"
        )?;
        writeln!(f, "µs a call, median of {repetitions} interleaved runs, results checked")?;
        Vec::from_iter(self.sizes()).chunks(COLUMNS).try_for_each(|sizes| self.table(f, sizes))?;
        if let Some(mean) = self.geometric_mean() {
            writeln!(f, "\ngeometric mean {mean:.2}; above 1, Ferrule is faster")?;
        }
        if let Some((growth, sizes)) = self.steepest() {
            let [from, to] = sizes.map(bytes);
            writeln!(f, "steepest doubling: {growth:.2} times as long at {to} as at {from}")?;
        }
        for peer in &self.timings {
            if let Some(failure) = &peer.failure {
                writeln!(f, "\n{} failed: {failure}", peer.name)?;
            }
        }
        Ok(())
    }
}

pub(super) fn bytes(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} B"),
    }
}

/// At least three significant digits.
fn microseconds(time: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].into_iter().filter(|limit| time < *limit).count();
    format!("{time:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::{Args as _, Command, FromArgMatches};

    fn report(sizes: &str, timings: Vec<Timings>) -> Report {
        let words = Job::augment_args(Command::new("x")).get_matches_from(["x", "--sizes", sizes]);
        Report { job: Job::from_arg_matches(&words).unwrap(), timings }
    }

    fn timings<const N: usize>(name: &str, runs: &[[f64; N]]) -> Timings {
        Timings { runs: runs.iter().map(Vec::from).collect(), ..Timings::new(name, "1") }
    }

    #[test]
    fn ratios_take_the_best_median_at_each_size_among_peers_that_did_not_fail() {
        let all = vec![
            timings("ours", &[[1.0, 4.0], [90.0, 4.0], [0.5, 4.0]]),
            timings("a", &[[7.0, 9.0], [9.0, 9.0]]),
            timings("b", &[[20.0, 2.0]]),
            Timings { failure: Some("wrong result".into()), ..timings("c", &[[0.1, 0.1]]) },
            timings(FLOOR, &[[0.1, 0.1]]),
            timings("slow", &[[33.0, 9.0]]),
        ];
        let report = report("8,1K", all);
        let json = report.json();
        assert_eq!(json["best_peer"], json!(["a", "b"]));
        assert_eq!(json["ratio"], json!([8.0, 0.5]));
        assert!((json["geometric_mean"].as_f64().unwrap() - 2.0).abs() < 1e-9);
        assert_eq!(Vec::from_iter((0..6).filter(|&index| report.is_out(index))), [3, 5]);
    }

    #[test]
    fn the_steepest_step_is_sought_among_sizes_at_most_twice_apart() {
        let report = report("8,12,16,1K", vec![timings("ours", &[[2.0, 1.0, 3.0, 99.0]])]);
        assert_eq!(report.steepest(), Some((3.0, [12, 16])));
    }
}
