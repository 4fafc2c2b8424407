//! Medians and ratios, as a table or as JSON.

use super::contenders::FLOOR;
use super::placement::{Batch, Placement};
use super::{Job, Transport};
use anyhow::Result;
use serde_json::{Value, json};
use std::fmt;
use std::ops::Range;

/// A peer that takes this many times as long as the best one, at every size, gets no more turns.
const OUTCLASSED: f64 = 4.0;
/// A placement counts at a size once each contender has this many batches in it.
const LEAST_BATCHES: usize = 3;
const COLUMNS: usize = 6;

/// All that was measured of one library.
pub(super) struct Timings {
    name: String,
    version: String,
    /// For each size, the batches of all turns.
    batches: Vec<Vec<Batch>>,
    /// Why it dropped out. None of its times count then.
    failure: Option<String>,
}

impl Timings {
    pub(super) fn new(name: &str, version: &str) -> Self {
        Self { name: name.into(), version: version.into(), batches: Vec::new(), failure: None }
    }

    /// Adds one turn's batches for each size.
    pub(super) fn add(&mut self, turn: impl IntoIterator<Item: IntoIterator<Item = Batch>>) {
        for (size, batches) in turn.into_iter().enumerate() {
            self.batches.resize_with(self.batches.len().max(size + 1), Vec::new);
            self.batches[size].extend(batches);
        }
    }

    fn batches(&self, size: usize) -> impl Iterator<Item = &Batch> {
        self.batches.get(size).filter(|_| self.failure.is_none()).into_iter().flatten()
    }

    /// The median of all batches, wherever the cores were.
    fn pooled(&self, size: usize) -> Option<f64> {
        median(self.batches(size).map(|batch| batch.call).collect())
    }
}

/// The round trip that a twentieth of all beat. The very quickest may be a freak.
fn quick_trip(timings: &[Timings]) -> f64 {
    let batches = timings.iter().flat_map(|timings| timings.batches.iter().flatten());
    let mut trips = Vec::from_iter(batches.flat_map(|batch| batch.round_trips));
    trips.sort_by(f64::total_cmp);
    trips.get(trips.len() / 20).copied().unwrap_or_default()
}

fn geometric_mean(values: impl ExactSizeIterator<Item = Option<f64>>) -> Option<f64> {
    let count = Some(values.len() as f64).filter(|&count| count > 0.0)?;
    Some((values.map(|value| value.map(f64::ln)).sum::<Option<f64>>()? / count).exp())
}

pub(super) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

pub(super) struct Report {
    pub(super) job: Job,
    /// Ferrule's come first.
    timings: Vec<Timings>,
    quick_trip: f64,
}

impl Report {
    pub(super) fn new(job: Job, timings: Vec<Timings>) -> Self {
        Self { job, quick_trip: quick_trip(&timings), timings }
    }

    /// Adds one turn of a contender's: its batches for each size, or why it failed.
    pub(super) fn add(&mut self, contender: usize, turn: Result<Vec<Vec<Batch>>>) {
        match turn {
            Ok(turn) => self.timings[contender].add(turn),
            Err(error) => self.timings[contender].failure = Some(format!("{error:#}")),
        }
        self.quick_trip = quick_trip(&self.timings);
    }

    fn sizes(&self) -> Range<usize> {
        0..self.job.sizes.0.len()
    }

    /// The batches of one size in `timings` that ran in `placement`.
    fn placed<'a>(
        &self,
        timings: &'a Timings,
        size: usize,
        placement: Placement,
    ) -> Vec<&'a Batch> {
        let is_there = |batch: &&Batch| batch.placement(self.quick_trip) == Some(placement);
        timings.batches(size).filter(is_there).collect()
    }

    /// The placements in which all contenders that are still in can be compared.
    fn placements(&self, size: usize) -> Vec<Placement> {
        let rivals = (0..self.timings.len()).filter(|&index| !self.is_out(index));
        let rivals = Vec::from_iter(rivals.map(|index| &self.timings[index]));
        let is_met = |&placement: &Placement| {
            rivals.iter().all(|one| self.placed(one, size, placement).len() >= LEAST_BATCHES)
        };
        Placement::ALL.into_iter().filter(is_met).collect()
    }

    /// A library's time: the geometric mean of its medians in `placements`, if it has them.
    fn time_in(&self, timings: &Timings, size: usize, placements: &[Placement]) -> Option<f64> {
        let calls = |&placement| {
            self.placed(timings, size, placement).iter().map(|batch| batch.call).collect()
        };
        geometric_mean(placements.iter().map(calls).map(median)).or_else(|| timings.pooled(size))
    }

    fn time(&self, timings: &Timings, size: usize) -> Option<f64> {
        self.time_in(timings, size, &self.placements(size))
    }

    fn transport(&self) -> &'static str {
        match self.job.transport {
            Transport::Shm => "shm",
            Transport::Tcp => "tcp",
        }
    }

    /// The peer with the least `time`, and that time.
    fn best(&self, time: impl Fn(&Timings) -> Option<f64>) -> Option<(&str, f64)> {
        let peers = self.timings[1..].iter().filter(|peer| peer.name != FLOOR);
        let times = peers.filter_map(|peer| Some((peer.name.as_str(), time(peer)?)));
        times.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The fastest peer's time over ours.
    fn ratio(&self, size: usize) -> Option<f64> {
        self.ratio_in(size, &self.placements(size))
    }

    fn ratio_in(&self, size: usize, placements: &[Placement]) -> Option<f64> {
        let time = |timings: &Timings| self.time_in(timings, size, placements);
        Some(self.best(time)?.1 / time(&self.timings[0])?)
    }

    /// The ratio in one placement, if that counts.
    fn placed_ratio(&self, size: usize, placement: Placement) -> Option<f64> {
        self.ratio_in(size, &[placement]).filter(|_| self.placements(size).contains(&placement))
    }

    /// The median microseconds of our round trips in `placement`, if any were measured.
    fn round_trip(&self, placement: Placement) -> Option<f64> {
        let batches = self.sizes().flat_map(|size| self.placed(&self.timings[0], size, placement));
        median(batches.map(|batch| batch.round_trips[0]).collect()).filter(|&trip| trip > 0.0)
    }

    fn geometric_mean(&self) -> Option<f64> {
        geometric_mean(self.sizes().map(|size| self.ratio(size)))
    }

    /// Whether a contender has failed, or is so slow that more turns could not make it the best.
    pub(super) fn is_out(&self, index: usize) -> bool {
        let timings = &self.timings[index];
        let lag = |size| Some(timings.pooled(size)? / self.best(|peer| peer.pooled(size))?.1);
        let is_slow = || self.sizes().all(|size| lag(size).is_some_and(|lag| lag > OUTCLASSED));
        timings.failure.is_some() || index > 0 && is_slow()
    }

    /// The most that our time grows from one size to another of up to twice as much, and the two.
    fn steepest(&self) -> Option<(f64, [u64; 2])> {
        let bytes = &self.job.sizes.0;
        let pairs = self.sizes().flat_map(|from| self.sizes().map(move |to| [from, to]));
        let growth = |[from, to]: [usize; 2]| {
            let mut placements = self.placements(from);
            placements.retain(|placement| self.placements(to).contains(placement));
            let time = |size| self.time_in(&self.timings[0], size, &placements);
            Some((time(to)? / time(from)?, [bytes[from], bytes[to]]))
        };
        pairs
            .filter(|&[from, to]| bytes[from] < bytes[to] && bytes[to] <= 2 * bytes[from])
            .filter_map(growth)
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    pub(super) fn print(&self, as_json: bool) {
        if as_json { println!("{:#}", self.json()) } else { print!("{self}") }
    }

    pub(super) fn json(&self) -> Value {
        let batch =
            |batch: &Batch| json!({"call_us": batch.call, "round_trips_us": batch.round_trips});
        let placed = |placement| {
            let ratios =
                Vec::from_iter(self.sizes().map(|size| self.placed_ratio(size, placement)));
            Some(json!({"round_trip_us": self.round_trip(placement)?, "ratio": ratios}))
        };
        let library = |timings: &Timings| {
            json!({
                "name": timings.name,
                "version": timings.version,
                "median_us": self.sizes().map(|size| self.time(timings, size)).collect::<Vec<_>>(),
                "batches": timings.batches.iter().map(|all| all.iter().map(batch).collect()).collect::<Vec<Value>>(),
                "failure": timings.failure,
            })
        };
        json!({
            "collective": self.job.collective,
            "ranks": self.job.ranks,
            "transport": self.transport(),
            "inputs": self.job.inputs,
            "buffers": self.job.buffers(),
            "offset": self.job.offset,
            "bytes": self.job.sizes.0,
            "libraries": self.timings.iter().map(library).collect::<Vec<_>>(),
            "best_peer": self.sizes().map(|size| Some(self.best(|peer| self.time(peer, size))?.0)).collect::<Vec<_>>(),
            "ratio": self.sizes().map(|size| self.ratio(size)).collect::<Vec<_>>(),
            "placements": Placement::ALL.into_iter().filter_map(placed).collect::<Vec<_>>(),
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
            row(&label, &|size| self.time(timings, size).map(microseconds))?;
        }
        if self.geometric_mean().is_some() {
            row("best peer / Ferrule", &|size| Some(format!("{:.2}", self.ratio(size)?)))?;
            for placement in Placement::ALL {
                if let Some(trip) = self.round_trip(placement) {
                    let ratio = |size| Some(format!("{:.2}", self.placed_ratio(size, placement)?));
                    row(&format!("  round trip {trip:.2} µs"), &ratio)?;
                }
            }
        }
        writeln!(f)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Job { collective, ranks, inputs, offset, repetitions, .. } = &self.job;
        let (transport, buffers) = (self.transport(), self.job.buffers());
        writeln!(
            f,
            "float32 {collective}, {ranks} ranks, {transport}, inputs {inputs}, {buffers}, offset {offset}"
        )?;
        writeln!(f, "µs a call, from {repetitions} interleaved runs, results checked")?;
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
        Report::new(Job::from_arg_matches(&words).unwrap(), timings)
    }

    fn timings<const N: usize>(name: &str, runs: &[[f64; N]]) -> Timings {
        let mut timings = Timings::new(name, "1");
        runs.iter().for_each(|run| timings.add(run.map(|call| [Batch::unplaced(call)])));
        timings
    }

    /// At one size, so many batches with such a time and such round trips.
    fn placed(name: &str, batches: &[(usize, f64, [f64; 2])]) -> Timings {
        let mut timings = Timings::new(name, "1");
        for &(count, call, round_trips) in batches {
            timings.add([vec![Batch { call, round_trips }; count]]);
        }
        timings
    }

    #[test]
    fn libraries_are_compared_only_in_placements_that_all_have_met() {
        let (near, far, moving) = ([0.1, 0.12], [0.4, 0.35], [0.1, 0.4]);
        let freak = (1, 1.0, [0.03, 0.1]);
        let ours = || placed("ours", &[freak, (20, 1.0, near), (3, 4.0, far), (9, 99.0, moving)]);
        let both = report("8", vec![ours(), placed("a", &[(3, 2.0, near), (20, 2.0, far)])]);
        assert_eq!(Placement::ALL.map(|one| both.placed_ratio(0, one)), [Some(2.0), Some(0.5)]);
        assert!((both.ratio(0).unwrap() - 1.0).abs() < 1e-9);

        let one = report("8", vec![ours(), placed("a", &[(2, 2.0, near), (20, 2.0, far)])]);
        assert_eq!(one.placed_ratio(0, Placement::Near), None);
        assert_eq!(one.ratio(0), Some(0.5));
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
