//! The ratios of several reports, as a table and as a plot.

use super::report::bytes;
use anyhow::{Context, Result, ensure};
use plotters::prelude::*;
use serde_json::{Value, from_value};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

pub(super) struct Summary {
    sizes: Vec<u64>,
    rows: Vec<Row>,
}

struct Row {
    job: String,
    is_rewritten: bool,
    /// For each size.
    ratios: Vec<Option<f64>>,
    mean: Option<f64>,
}

impl Row {
    fn new(report: &Value) -> Result<Self> {
        let collective = report["collective"].as_str().context("no collective")?;
        let mut job = collective.replace("alltoall", "all_to_all").replace('_', "-");
        if report["ranks"] != 2 {
            job += &format!(", {} ranks", report["ranks"]);
        }
        if report["buffers"] == "ncclMemAlloc" {
            job += ", ncclMemAlloc";
        }
        if let Some(offset @ 1..) = report["offset"].as_u64() {
            job += &format!(", offset {offset}");
        }
        if report["transport"] == "tcp" {
            job += ", TCP";
        }
        Ok(Self {
            job,
            is_rewritten: report["inputs"] == "rewritten",
            ratios: from_value(report["ratio"].clone())?,
            mean: report["geometric_mean"].as_f64(),
        })
    }
}

impl Summary {
    /// From the JSON of some reports.
    pub(super) fn new(reports: &[Value]) -> Result<Self> {
        let sizes = &reports.first().context("there is no report")?["bytes"];
        ensure!(reports.iter().all(|one| one["bytes"] == *sizes), "the reports' sizes differ");
        let rows = reports.iter().map(Row::new).collect::<Result<_>>();
        Ok(Self { rows: rows.context("this is no report")?, sizes: from_value(sizes.clone())? })
    }

    /// From files that each hold a report or a suite's.
    pub(super) fn read(files: &[PathBuf]) -> Result<Self> {
        let mut reports = Vec::new();
        for file in files {
            let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
            match parse().with_context(|| format!("reading {}", file.display()))? {
                Value::Array(suite) => reports.extend(suite),
                report => reports.push(report),
            }
        }
        Self::new(&reports)
    }

    /// A small chart of bars for each job. They rise from 1, or hang from it where a peer is faster.
    pub(super) fn plot(&self, file: &Path) -> Result<()> {
        self.draw(file).with_context(|| format!("writing {}", file.display()))
    }

    fn draw(&self, file: &Path) -> Result<()> {
        const WIN: RGBColor = RGBColor(0x1f, 0x6f, 0xb4);
        const LOSS: RGBColor = RGBColor(0xc8, 0x3c, 0x28);
        const TITLE: &str = "The best peer's time over Ferrule's, with inputs unchanged (dark) and rewritten (light)";
        let Self { sizes, rows } = self;
        let powers = rows.iter().flat_map(|row| &row.ratios).flatten().map(|ratio| ratio.log2());
        let (least, most) =
            powers.fold((-0.5, 2.0), |(least, most), one| (one.min(least), one.max(most)));
        let mut jobs = Vec::new();
        for row in rows {
            if !jobs.contains(&&row.job) {
                jobs.push(&row.job);
            }
        }

        let lines = jobs.len().div_ceil(3);
        let page = SVGBackend::new(file, (1140, 30 + 210 * lines as u32)).into_drawing_area();
        page.fill(&WHITE)?;
        let page = page.titled(TITLE, ("sans-serif", 22))?;
        for (area, job) in page.split_evenly((lines, 3)).iter().zip(jobs) {
            let mut chart = ChartBuilder::on(area)
                .caption(job, ("sans-serif", 18))
                .margin(10)
                .x_label_area_size(22)
                .y_label_area_size(26)
                .build_cartesian_2d(-0.5..sizes.len() as f64 - 0.5, least..most + 0.2)?;
            chart
                .configure_mesh()
                .disable_x_mesh()
                .max_light_lines(0)
                .label_style(("sans-serif", 14))
                .x_labels(sizes.len())
                .x_label_formatter(&|&at| {
                    sizes.get(at as usize).map_or(String::new(), |&size| bytes(size))
                })
                .y_labels((most - least) as usize + 2)
                .y_label_formatter(&|power| format!("{}", power.exp2()))
                .draw()?;
            for row in rows.iter().filter(|row| row.job == *job) {
                let (side, opacity) = if row.is_rewritten { (0.35, 0.5) } else { (-0.35, 1.0) };
                chart.draw_series(row.ratios.iter().zip(0..).filter_map(|(&ratio, size)| {
                    let (at, power) = (f64::from(size), ratio?.log2());
                    let colour = if power < 0.0 { LOSS } else { WIN }.mix(opacity);
                    Some(Rectangle::new([(at, 0.0), (at + side, power)], colour.filled()))
                }))?;
            }
        }
        Ok(page.present()?)
    }
}

/// In Markdown, with losses in bold.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heads = Vec::from_iter(self.sizes.iter().copied().map(bytes));
        writeln!(f, "| job | inputs | {} | geometric mean |", heads.join(" | "))?;
        writeln!(f, "|---|---|{}", "---:|".repeat(heads.len() + 1))?;
        for Row { job, is_rewritten, ratios, mean } in &self.rows {
            write!(f, "| {job} | {} |", if *is_rewritten { "rewritten" } else { "unchanged" })?;
            for ratio in ratios.iter().chain([mean]) {
                match ratio {
                    Some(loss @ ..0.995) => write!(f, " **{loss:.2}** |")?,
                    Some(ratio) => write!(f, " {ratio:.2} |")?,
                    None => write!(f, " - |")?,
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_row_names_its_job_and_marks_its_losses_and_unlike_sizes_are_refused() {
        let report = |bytes: [u64; 3]| {
            json!({
                "collective": "alltoall", "ranks": 4, "transport": "tcp", "inputs": "rewritten",
                "buffers": "malloc", "bytes": bytes, "ratio": [2.0, 0.5, null],
            })
        };
        let table = Summary::new(&[report([8, 16, 32])]).unwrap().to_string();
        let row = "| all-to-all, 4 ranks, TCP | rewritten | 2.00 | **0.50** | - | - |";
        assert_eq!(table.lines().last(), Some(row));
        assert!(Summary::new(&[report([8, 16, 32]), report([8, 16, 64])]).is_err());
    }
}
