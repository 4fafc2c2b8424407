//! `cargo xtask compare --torch`: our wheel beside Gloo, through `torch.distributed`.

use super::Job;
use super::placement::Batch;
use super::report::{Report, Timings};
use crate::release::Release;
use crate::torch::Torch;
use crate::{shell, wheel};
use anyhow::{Context, Result};
use serde_json::{Value, json};

pub(super) fn run(job: Job, as_json: bool) -> Result<()> {
    let torch = Torch::install()?;
    let site = torch.with_wheel(&wheel::build(&Release::portable()?)?)?;
    let mut python = site.python(&[])?;
    python.arg(shell::root().join("xtask/python/compare_torch.py"));
    python.args([job.ranks, job.repetitions].map(|number| number.to_string()));
    let printed = shell::output(python.args(job.sizes.0.iter().map(u64::to_string)))?;
    // Gloo greets on standard output.
    let times: Value = serde_json::from_str(printed.lines().last().context("no times")?)?;

    let timings = |name: &str, version| -> Result<Timings> {
        let mut timings = Timings::new(name, version);
        let runs = times["runs_us"][name.to_lowercase()].clone();
        for run in serde_json::from_value::<Vec<Vec<f64>>>(runs)? {
            timings.add(run.into_iter().map(|call| [Batch::unplaced(call)]));
        }
        Ok(timings)
    };
    let timings = vec![timings("Ferrule", env!("CARGO_PKG_VERSION"))?, timings("Gloo", "")?];
    let report = Report::new(job, timings);
    if as_json {
        let (torch, ddp) = (&times["torch"], &times["ddp_ms"]);
        println!("{:#}", json!({"torch": torch, "all_reduce": report.json(), "ddp_step_ms": ddp}));
        return Ok(());
    }
    let text = |name: &str| times[name].as_str().unwrap_or_default();
    let [ours, gloo, alone] =
        ["ferrule", "gloo", "alone"].map(|name| times["ddp_ms"][name].as_f64().unwrap_or(f64::NAN));
    println!(
        "through torch.distributed {}: in place, not pinned, Gloo over TCP\n{report}",
        text("torch")
    );
    println!("a DDP step of {}", text("model"));
    println!("Ferrule {ours:.1} ms, Gloo {gloo:.1} ms, without DDP {alone:.1} ms");
    println!("Gloo / Ferrule {:.2}", gloo / ours);
    Ok(())
}
