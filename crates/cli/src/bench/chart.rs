//! `--svg`: a sweep's bus bandwidth and time, against its size.

use super::output;
use super::report::{Row, Summary};
use crate::topo::svg::canvas::{Canvas, Curve, Point};
use crate::topo::svg::colours::{self, INK, QUIET};
use anyhow::{Context, Result};
use std::path::Path;

const PLOT: Point = (400.0, 260.0);
/// From the picture's corner to that of the first plot, and from one plot to the next.
const MARGIN: Point = (64.0, 74.0);
const GRID: &str = "#e4e8ee";
const LEGEND_LINE: f64 = 18.0;

/// Fails unless `file` can be written, and leaves it as it was.
pub(super) fn check(file: &Path) -> Result<()> {
    let is_new = std::fs::symlink_metadata(file).is_err();
    let opened = std::fs::OpenOptions::new().append(true).create(true).open(file);
    opened.with_context(|| format!("cannot write {}", file.display()))?;
    if is_new {
        std::fs::remove_file(file)?;
    }
    Ok(())
}

/// Marks along one side of a plot, of which the first and the last are its ends.
struct Axis {
    marks: Vec<f64>,
    is_logarithmic: bool,
}

impl Axis {
    /// Powers of `base`, from below all `values` to above them.
    fn powers(base: f64, values: impl Iterator<Item = f64> + Clone) -> Self {
        let exponents = values.map(|value| value.log(base)).filter(|exponent| exponent.is_finite());
        let low = exponents.clone().reduce(f64::min).map_or(0, |low| (low + 1e-9).floor() as i32);
        let high = exponents.map(|high| (high - 1e-9).ceil() as i32).fold(low + 1, i32::max);
        Self {
            marks: (low..=high).map(|exponent| base.powi(exponent)).collect(),
            is_logarithmic: true,
        }
    }

    /// Round steps from 0 to `most` or beyond.
    fn steps(most: f64) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let unit = 10_f64.powf((most / 6.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|step| step * unit * 6.0 >= most).unwrap_or(10.0)
                * unit;
        Self {
            marks: (0..=(most / step).ceil() as u32).map(|mark| f64::from(mark) * step).collect(),
            is_logarithmic: false,
        }
    }

    /// From 0 at one end to 1 at the other.
    fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let (low, high) = (scale(self.marks[0]), scale(self.marks[self.marks.len() - 1]));
        ((scale(value) - low) / (high - low)).clamp(0.0, 1.0)
    }
}

pub(super) fn draw(summary: &Summary) -> String {
    let rows = Vec::from_iter(summary.results.iter().filter(|row| row.size > 0));
    let series = Vec::from_iter(rows.chunk_by(|a, b| a.name() == b.name()));
    let (ranks, hosts) = (summary.ranks.len(), summary.hosts);
    let place = if hosts > 1 { format!(" on {hosts} hosts") } else { String::new() };
    let title = format!(
        "Ferrule {}: {ranks} {} ranks{place}, out of place",
        summary.version, summary.device
    );
    let mut canvas = Canvas::default();
    canvas.caption((MARGIN.0, 22.0), 16.0, INK, &title);

    let sizes = Axis::powers(4.0, rows.iter().map(|row| row.size as f64));
    let bandwidth: fn(&Row) -> f64 = |row| row.out_of_place.busbw;
    let time: fn(&Row) -> f64 = |row| row.out_of_place.time_us;
    let plots = [
        (
            "bus bandwidth (GB/s)",
            bandwidth,
            Axis::steps(rows.iter().map(|row| bandwidth(row)).fold(0.0, f64::max)),
        ),
        ("time (\u{b5}s)", time, Axis::powers(10.0, rows.iter().map(|row| time(row)))),
    ];
    for ((name, figure, axis), column) in plots.iter().zip([0.0, 1.0]) {
        let left = MARGIN.0 + column * (PLOT.0 + MARGIN.0 + 20.0);
        let at = |across: f64, up: f64| (left + across * PLOT.0, MARGIN.1 + (1.0 - up) * PLOT.1);
        canvas.caption((left, MARGIN.1 - 18.0), 13.0, INK, name);
        for &mark in &axis.marks {
            let (start, end) = (at(0.0, axis.place(mark)), at(1.0, axis.place(mark)));
            canvas.line(Curve::straight(start, end), GRID, 1.0, false);
            let number = (mark as f32).to_string();
            canvas.label(
                (start.0 - 8.0 - 3.0 * number.len() as f64, start.1),
                11.0,
                QUIET,
                &number,
            );
        }
        for &mark in sizes.marks.iter().rev().step_by(sizes.marks.len().div_ceil(9)) {
            let foot = at(sizes.place(mark), 0.0);
            canvas.line(Curve::straight(foot, at(sizes.place(mark), 1.0)), GRID, 1.0, false);
            canvas.label((foot.0, foot.1 + 14.0), 11.0, QUIET, &output::size(mark as usize));
        }
        canvas.label((at(0.5, 0.0).0, at(0.5, 0.0).1 + 34.0), 12.0, QUIET, "size (bytes)");
        for (index, rows) in series.iter().enumerate() {
            let points = Vec::from_iter(
                rows.iter().map(|row| at(sizes.place(row.size as f64), axis.place(figure(row)))),
            );
            trace(&mut canvas, index, &points);
        }
    }
    let top = MARGIN.1 + PLOT.1 + 58.0;
    for (index, rows) in series.iter().enumerate() {
        let y = top + LEGEND_LINE * index as f64;
        trace(&mut canvas, index, &[(MARGIN.0, y), (MARGIN.0 + 24.0, y)]);
        canvas.caption((MARGIN.0 + 34.0, y), 12.0, INK, &rows[0].name());
    }
    canvas.finish(
        &title,
        (2.0 * (PLOT.0 + MARGIN.0) + 50.0, top + LEGEND_LINE * series.len() as f64 + 4.0),
    )
}

/// The line of the series with this `index`. Once the colours are used up, lines are dashed.
fn trace(canvas: &mut Canvas, index: usize, points: &[Point]) {
    let colour = colours::ring(index);
    for pair in points.windows(2) {
        canvas.line(Curve::straight(pair[0], pair[1]), colour, 2.0, index / 8 % 2 == 1);
    }
    points.iter().for_each(|&point| canvas.frame(point, (5.0, 5.0), 2.5, (colour, "none")));
}
