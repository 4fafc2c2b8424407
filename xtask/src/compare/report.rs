//! Medians and ratios, as a table or as JSON.

use super::{Args, Transport};
use serde_json::{Value, json};
use std::fmt;

/// All that was measured of one library.
pub(super) struct Timings {
    name: &'static str,
    version: String,
    /// For each repetition, microseconds for each size.
    pub(super) runs: Vec<Vec<f64>>,
    /// Why it dropped out. None of its times count then.
    pub(super) failure: Option<String>,
}

impl Timings {
    pub(super) fn new(name: &'static str, version: &str) -> Self {
        Self { name, version: version.into(), runs: Vec::new(), failure: None }
    }

    fn median(&self, size: usize) -> Option<f64> {
        let mut times: Vec<f64> = self.runs.iter().map(|run| run[size]).collect();
        times.sort_by(f64::total_cmp);
        let last = times.len().checked_sub(1).filter(|_| self.failure.is_none())?;
        Some(times[last / 2].midpoint(times[last.div_ceil(2)]))
    }
}

pub(super) struct Report<'a> {
    pub(super) args: &'a Args,
    pub(super) ours: &'a Timings,
    pub(super) peers: &'a [Timings],
}

impl Report<'_> {
    fn all(&self) -> impl Iterator<Item = &Timings> {
        [self.ours].into_iter().chain(self.peers)
    }

    fn transport(&self) -> &'static str {
        match self.args.transport {
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
        }
    }

    /// The fastest peer at one size, and its time over ours.
    fn best(&self, size: usize) -> Option<(&'static str, f64)> {
        let medians = self.peers.iter().filter_map(|peer| Some((peer.name, peer.median(size)?)));
        let (name, time) = medians.min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((name, time / self.ours.median(size)?))
    }

    fn geometric_mean(&self) -> Option<f64> {
        let sizes = self.args.sizes.len();
        let logs: Option<f64> = (0..sizes).map(|size| Some(self.best(size)?.1.ln())).sum();
        Some((logs? / sizes as f64).exp())
    }

    pub(super) fn json(&self) -> Value {
        let sizes = || 0..self.args.sizes.len();
        let library = |timings: &Timings| {
            json!({
                "name": timings.name,
                "version": timings.version,
                "median_us": sizes().map(|size| timings.median(size)).collect::<Vec<_>>(),
                "runs_us": timings.runs,
                "failure": timings.failure,
            })
        };
        json!({
            "collective": self.args.collective,
            "ranks": self.args.ranks,
            "transport": self.transport(),
            "inputs": self.args.inputs,
            "buffers": self.args.buffers(),
            "bytes": self.args.sizes,
            "libraries": self.all().map(library).collect::<Vec<_>>(),
            "best_peer": sizes().map(|size| Some(self.best(size)?.0)).collect::<Vec<_>>(),
            "ratio": sizes().map(|size| Some(self.best(size)?.1)).collect::<Vec<_>>(),
            "geometric_mean": self.geometric_mean(),
        })
    }

    fn row(
        &self,
        f: &mut fmt::Formatter<'_>,
        label: &str,
        cell: impl Fn(usize) -> Option<String>,
    ) -> fmt::Result {
        write!(f, "{label:<22}")?;
        for size in 0..self.args.sizes.len() {
            write!(f, "{:>11}", cell(size).as_deref().unwrap_or("-"))?;
        }
        writeln!(f)
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Args { collective, ranks, inputs, repetitions, sizes, .. } = self.args;
        let (transport, buffers) = (self.transport(), self.args.buffers());
        writeln!(
            f,
            "float32 {collective}, {ranks} ranks, {transport}, inputs {inputs}, {buffers}"
        )?;
        writeln!(f, "µs a call, median of {repetitions} interleaved runs, results checked\n")?;
        self.row(f, "", |size| Some(bytes(sizes[size])))?;
        for timings in self.all() {
            let label = format!("{} {}", timings.name, timings.version);
            self.row(f, &label, |size| timings.median(size).map(microseconds))?;
        }
        if let Some(mean) = self.geometric_mean() {
            self.row(f, "best peer / Ferrule", |size| Some(format!("{:.2}", self.best(size)?.1)))?;
            writeln!(f, "\ngeometric mean {mean:.2}; above 1, Ferrule is faster")?;
        }
        for peer in self.peers {
            if let Some(failure) = &peer.failure {
                writeln!(f, "\n{} failed: {failure}", peer.name)?;
            }
        }
        Ok(())
    }
}

fn bytes(bytes: u64) -> String {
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

    #[test]
    fn ratios_take_the_best_median_at_each_size_among_peers_that_did_not_fail() {
        let words = Args::augment_args(Command::new("x")).get_matches_from(["x", "--sizes=8,1K"]);
        let args = Args::from_arg_matches(&words).unwrap();
        let timings = |name, runs: &[[f64; 2]]| Timings {
            runs: runs.iter().map(Vec::from).collect(),
            ..Timings::new(name, "1")
        };
        let ours = timings("ours", &[[1.0, 4.0], [90.0, 4.0], [0.5, 4.0]]);
        let peers = [
            timings("a", &[[7.0, 9.0], [9.0, 9.0]]),
            timings("b", &[[20.0, 2.0]]),
            Timings { failure: Some("wrong result".into()), ..timings("c", &[[0.1, 0.1]]) },
        ];
        let json = Report { args: &args, ours: &ours, peers: &peers }.json();
        assert_eq!(json["best_peer"], json!(["a", "b"]));
        assert_eq!(json["ratio"], json!([8.0, 0.5]));
        assert!((json["geometric_mean"].as_f64().unwrap() - 2.0).abs() < 1e-9);
    }
}
