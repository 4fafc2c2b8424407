//! Checks that a back end keeps the contract. Both ends of each connection are in this process, on
//! host memory, and one thread drives them, so a back end that blocks is caught too.
//!
//! ```no_run
//! use ferrule_net::{Host, conformance};
//!
//! let net = ferrule_net::load("./libnccl-net-mine.so", &Host::with_settings(&[]))?;
//! let report = conformance::run(net.into(), &conformance::Options::default());
//! assert!(report.passed(), "{report}");
//! # Ok::<(), ferrule_net::Error>(())
//! ```

mod checks;
mod rig;

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use crate::Net;

/// How to run the checks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device to check, at both ends.
    pub device: usize,
    /// How long anything may go without progress.
    pub patience: Duration,
    /// The largest message to try, if the device takes it.
    pub max_message: usize,
    /// The names of the checks to run; all of them if empty.
    pub only: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        let patience = Duration::from_secs(20);
        Self { device: 0, patience, max_message: 64 << 20, only: Vec::new() }
    }
}

/// How one check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The back end did what the contract asks.
    Passed,
    /// It kept the contract, but its author should know this.
    Noted(String),
    /// It broke the contract in this way.
    Failed(String),
}

/// One check and its outcome.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The check's name, such as `order`.
    pub check: &'static str,
    /// How it ended.
    pub outcome: Outcome,
}

/// The findings of a run. It prints as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// In the order they were made.
    pub findings: Vec<Finding>,
}

impl Report {
    /// Whether some check ran and none failed.
    pub fn passed(&self) -> bool {
        let failed = |finding: &Finding| matches!(finding.outcome, Outcome::Failed(_));
        !self.findings.is_empty() && !self.findings.iter().any(failed)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|Finding { check, outcome }| match outcome {
            Outcome::Passed => writeln!(f, "{check:<22}ok"),
            Outcome::Noted(note) => writeln!(f, "{check:<22}ok, but {note}"),
            Outcome::Failed(why) => writeln!(f, "{check:<22}FAILED: {why}"),
        })
    }
}

/// Runs the checks, each on connections of its own. If a call never returns, its thread is left
/// behind and no more checks are run.
pub fn run(net: Arc<dyn Net>, options: &Options) -> Report {
    let wanted = |name: &str| options.only.is_empty() || options.only.iter().any(|n| n == name);
    let mut findings = Vec::new();
    for &(check, body) in checks::ALL.iter().filter(|(name, _)| wanted(name)) {
        let outcome = supervise(rig::Rig::new(net.clone(), options.clone()), body);
        let is_stuck = outcome.is_none();
        let stuck = || Outcome::Failed("a call has not returned: none may block".into());
        findings.push(Finding { check, outcome: outcome.unwrap_or_else(stuck) });
        if is_stuck {
            break;
        }
    }
    Report { findings }
}

/// Runs a check on its own thread. `None` means that it is stuck in a call.
fn supervise(rig: rig::Rig, body: checks::Check) -> Option<Outcome> {
    let (pulse, patience) = (rig.pulse(), rig.options.patience);
    let (reply, answer) = mpsc::channel();
    let check = move || reply.send(body(&rig).err().unwrap_or(Outcome::Passed));
    if let Err(error) = thread::Builder::new().name("ferrule-check".into()).spawn(check) {
        return Some(Outcome::Failed(format!("no thread to run it on: {error}")));
    }
    loop {
        let before = pulse();
        match answer.recv_timeout(patience) {
            Ok(outcome) => return Some(outcome),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return Some(Outcome::Failed("it panicked".into()));
            }
            Err(mpsc::RecvTimeoutError::Timeout) if pulse() == before => return None,
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
    }
}
