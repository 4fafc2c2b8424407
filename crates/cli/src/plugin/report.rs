//! The findings: a table as they come, or JSON at the end.

use super::args::{Check, Memory};
use anyhow::Result;
use ferrule_net::{Abi, Net, conformance};
use serde::{Deserialize, Serialize};
use std::fmt::Arguments;
use std::io::{self, Write};
use std::net::SocketAddr;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(skip)]
    json: bool,
    path: String,
    memory: Memory,
    peer: Option<SocketAddr>,
    passed: bool,
    runs: Vec<Run>,
}

/// What was found through one ABI.
#[derive(Serialize)]
struct Run {
    abi: String,
    #[serde(flatten)]
    plugin: Option<Plugin>,
    checks: Vec<Finding>,
    speeds: Vec<Speed>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plugin {
    name: String,
    device: String,
    speed_mbps: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    check: String,
    outcome: Outcome,
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Passed,
    Noted,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Speed {
    bytes: usize,
    latency_us: f64,
    /// In GB/s.
    bandwidth: f64,
}

impl Plugin {
    pub(super) fn new(net: &dyn Net, device: usize) -> Self {
        let device = &net.devices()[device];
        Self { name: net.name().into(), device: device.name.clone(), speed_mbps: device.speed_mbps }
    }
}

impl Finding {
    pub(super) fn failed(check: &str, why: String) -> Self {
        Self { check: check.into(), outcome: Outcome::Failed, reason: Some(why) }
    }
}

impl From<conformance::Finding> for Finding {
    fn from(finding: conformance::Finding) -> Self {
        let (outcome, reason) = match finding.outcome {
            conformance::Outcome::Failed(why) => (Outcome::Failed, Some(why)),
            conformance::Outcome::Noted(note) => (Outcome::Noted, Some(note)),
            _ => (Outcome::Passed, None),
        };
        Self { check: finding.check.into(), outcome, reason }
    }
}

impl From<conformance::Speed> for Speed {
    fn from(conformance::Speed { bytes, latency_us, bandwidth, .. }: conformance::Speed) -> Self {
        Self { bytes, latency_us, bandwidth }
    }
}

impl Report {
    pub(super) fn new(check: &Check, peer: Option<SocketAddr>) -> Self {
        let (path, memory) = (check.path.display().to_string(), check.memory);
        Self { json: check.json, path, memory, peer, passed: false, runs: Vec::new() }
    }

    pub(super) fn begin(&mut self, abi: Abi) {
        let abi = abi.to_string();
        self.runs.push(Run { abi, plugin: None, checks: Vec::new(), speeds: Vec::new() });
    }

    pub(super) fn describe(&mut self, plugin: Plugin) -> Result<()> {
        let (Plugin { name, device, speed_mbps }, abi) = (&plugin, self.run().abi.clone());
        let memory = match self.memory {
            Memory::Host => "host",
            Memory::Gpu => "GPU",
            Memory::DmaBuf => "dma-buf",
        };
        let ends = self.peer.map_or("on one host".into(), |peer| format!("with {}", peer.ip()));
        self.print(format_args!(
            "{}{name} through {abi}: {device} ({speed_mbps} Mb/s), {memory} memory, {ends}",
            if self.runs.len() > 1 { "\n" } else { "" }
        ))?;
        self.run().plugin = Some(plugin);
        Ok(())
    }

    pub(super) fn add(&mut self, finding: Finding) -> Result<()> {
        let verdict = match finding.outcome {
            Outcome::Passed => "ok",
            Outcome::Noted => "ok, but ",
            Outcome::Failed => "FAILED: ",
        };
        let reason = finding.reason.as_deref().unwrap_or_default();
        self.print(format_args!("  {:<22}{verdict}{reason}", finding.check))?;
        self.run().checks.push(finding);
        Ok(())
    }

    pub(super) fn add_speeds(&mut self, speeds: Vec<Speed>) -> Result<()> {
        self.print(format_args!("\n  {:>10}{:>14}{:>10}", "bytes", "latency, µs", "GB/s"))?;
        for Speed { bytes, latency_us, bandwidth } in &speeds {
            self.print(format_args!("  {bytes:>10}{latency_us:>14.2}{bandwidth:>10.3}"))?;
        }
        self.run().speeds = speeds;
        Ok(())
    }

    /// Ends the report, and gives the names of the checks that failed.
    pub(super) fn close(mut self) -> Result<Vec<String>> {
        let mut failures = Vec::new();
        for finding in self.runs.iter().flat_map(|run| &run.checks) {
            if finding.outcome == Outcome::Failed && !failures.contains(&finding.check) {
                failures.push(finding.check.clone());
            }
        }
        self.passed = failures.is_empty();
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&self)?)?;
        }
        Ok(failures)
    }

    fn run(&mut self) -> &mut Run {
        self.runs.last_mut().expect("a run has begun")
    }

    fn print(&self, line: Arguments<'_>) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(io::stdout(), "{line}") }
    }
}
