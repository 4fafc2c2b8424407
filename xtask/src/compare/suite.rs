//! The jobs that docs/performance.md reports, and their ratios as a table and a plot.

use super::report::{Report, bytes};
use super::{Args, Job, Transport, race};
use anyhow::{Context, Result};
use plotters::prelude::*;
use serde_json::Value;
use std::path::Path;

pub(super) fn run(dist: &Path, args: &Args) -> Result<()> {
    let mut rows = Vec::new();
    for (label, job) in jobs(&args.job) {
        let report = race(dist, job, &args.peers)?;
        if !args.json {
            println!("{report}");
        }
        rows.push((label, report));
    }
    if args.json {
        println!("{:#}", Value::from_iter(rows.iter().map(|(_, report)| report.json())));
    } else {
        print!("{}", table(&args.job.sizes.0, &rows));
    }
    args.svg.as_ref().map_or(Ok(()), |file| {
        plot(file, &args.job.sizes.0, &rows).with_context(|| format!("writing {}", file.display()))
    })
}

fn jobs(usual: &Job) -> [(&'static str, Job); 9] {
    let other = |collective: &str| Job { collective: collective.into(), ..usual.clone() };
    [
        ("all-reduce", usual.clone()),
        ("all-reduce, ncclMemAlloc", Job { mem_alloc: true, ..usual.clone() }),
        ("all-gather", other("all_gather")),
        ("reduce-scatter", other("reduce_scatter")),
        ("broadcast", other("broadcast")),
        ("all-to-all", other("alltoall")),
        ("all-reduce, 4 ranks", Job { ranks: 4, ..usual.clone() }),
        ("all-reduce, 8 ranks", Job { ranks: 8, ..usual.clone() }),
        ("all-reduce, TCP", Job { transport: Transport::Tcp, ..usual.clone() }),
    ]
}

/// In Markdown.
fn table(sizes: &[u64], rows: &[(&str, Report)]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let heads = sizes.iter().copied().map(bytes).chain(["geometric mean".into()]);
    let mut text = line(["best peer's time over ours".into()].into_iter().chain(heads).collect());
    text += &format!("|---|{}\n", "---:|".repeat(sizes.len() + 1));
    for (label, report) in rows {
        let ratios =
            (0..sizes.len()).map(|size| report.ratio(size)).chain([report.geometric_mean()]);
        let cells = ratios.map(|ratio| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")));
        text += &line([label.to_string()].into_iter().chain(cells).collect());
    }
    text
}

/// A small chart of bars for each job. They rise from 1, or hang from it where a peer is faster.
fn plot(file: &Path, sizes: &[u64], rows: &[(&str, Report)]) -> Result<()> {
    const WIN: RGBColor = RGBColor(0x1f, 0x6f, 0xb4);
    const LOSS: RGBColor = RGBColor(0xc8, 0x3c, 0x28);
    let ratios = |report: &Report| {
        Vec::from_iter((0..sizes.len()).filter_map(|size| Some((size, report.ratio(size)?))))
    };
    let all = rows.iter().flat_map(|(_, report)| ratios(report)).map(|(_, ratio)| ratio.log2());
    let (least, most) = all.fold((-0.5, 2.0), |(least, most), one| (one.min(least), one.max(most)));

    let page = SVGBackend::new(file, (1140, 660)).into_drawing_area();
    page.fill(&WHITE)?;
    let page = page.titled("The best peer's time over Ferrule's", ("sans-serif", 22))?;
    for (area, (label, report)) in page.split_evenly((3, 3)).iter().zip(rows) {
        let mut chart = ChartBuilder::on(area)
            .caption(label, ("sans-serif", 18))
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
        chart.draw_series(ratios(report).into_iter().map(|(size, ratio)| {
            let corners = [(size as f64 - 0.3, 0.0), (size as f64 + 0.3, ratio.log2())];
            Rectangle::new(corners, if ratio < 1.0 { LOSS } else { WIN }.filled())
        }))?;
    }
    Ok(page.present()?)
}
