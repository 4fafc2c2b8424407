//! The jobs that docs/performance.md reports.

use super::summary::Summary;
use super::{Args, Job, Transport, race};
use anyhow::Result;
use serde_json::Value;
use std::path::Path;

pub(super) fn run(dist: &Path, args: &Args) -> Result<()> {
    let mut reports = Vec::new();
    for job in jobs(&args.job) {
        let report = race(dist, job, &args.peers)?;
        if !args.json {
            println!("{report}");
        }
        reports.push(report.json());
    }
    let summary = Summary::new(&reports)?;
    if args.json {
        println!("{:#}", Value::from(reports))
    } else {
        print!("{summary}")
    }
    args.svg.as_ref().map_or(Ok(()), |file| summary.plot(file))
}

fn jobs(usual: &Job) -> [Job; 9] {
    let other = |collective: &str| Job { collective: collective.into(), ..usual.clone() };
    [
        usual.clone(),
        Job { mem_alloc: true, ..usual.clone() },
        other("all_gather"),
        other("reduce_scatter"),
        other("broadcast"),
        other("alltoall"),
        Job { ranks: 4, ..usual.clone() },
        Job { ranks: 8, ..usual.clone() },
        Job { transport: Transport::Tcp, ..usual.clone() },
    ]
}
