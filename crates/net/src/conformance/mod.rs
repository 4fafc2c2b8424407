//! Checks that a back end keeps the contract, and measures it. This is `ferrule plugin check`.
//!
//! By default both ends of each connection are in this process, on host memory, and one thread
//! drives them, so a back end that blocks is caught too.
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
mod link;
mod memory;
mod peer;
mod rig;
mod speed;
mod victim;

use std::ffi::OsString;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use crate::Net;
use rig::{Checked, Rig, Role};

pub use memory::{Allocator, Block};
pub use peer::Peer;
pub use speed::{Speed, measure};
pub use victim::act_as_victim;

/// How to run the checks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device to check.
    pub device: usize,
    /// With no [`peer`](Self::peer), the device that sends, if it is another.
    pub peer_device: Option<usize>,
    /// How long anything may go without progress.
    pub patience: Duration,
    /// The largest message to try, if the device takes it.
    pub max_message: usize,
    /// The names of the checks to run; all of them if empty.
    pub only: Vec<String>,
    /// Where messages lie, if not in host memory.
    pub memory: Option<Arc<dyn Allocator>>,
    /// The host that holds the other end of each connection. Each check then runs both ways.
    pub peer: Option<Peer>,
    /// A program that calls [`act_as_victim`], and its arguments. With none, no peer is killed.
    pub victim: Vec<OsString>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: 0,
            peer_device: None,
            patience: Duration::from_secs(20),
            max_message: 64 << 20,
            only: Vec::new(),
            memory: None,
            peer: None,
            victim: Vec::new(),
        }
    }
}

impl Options {
    /// The other end may run out of patience with the back end more than once before it speaks.
    fn patience_with_peer(&self) -> Duration {
        4 * self.patience
    }

    /// This end's part in a connection each way.
    fn roles(&self) -> [Role; 2] {
        match &self.peer {
            None => [Role::Both; 2],
            Some(peer) if peer.leads => [Role::Receiver, Role::Sender],
            Some(_) => [Role::Sender, Role::Receiver],
        }
    }
}

/// The names of all the checks, in order.
pub fn names() -> impl Iterator<Item = &'static str> {
    checks::ALL.iter().map(|&(name, _)| name)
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
    /// Whether nothing more can be run: a call has not returned, or the other host has gone.
    pub halts: bool,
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
        self.findings.iter().try_for_each(|Finding { check, outcome, .. }| match outcome {
            Outcome::Passed => writeln!(f, "{check:<22}ok"),
            Outcome::Noted(note) => writeln!(f, "{check:<22}ok, but {note}"),
            Outcome::Failed(why) => writeln!(f, "{check:<22}FAILED: {why}"),
        })
    }
}

/// Runs the checks, each on connections of its own. If a call never returns, its thread is left
/// behind and no more checks are run.
pub fn run(net: Arc<dyn Net>, options: &Options) -> Report {
    let is_wanted = |name: &str| {
        (options.only.is_empty() || options.only.iter().any(|wanted| wanted == name))
            && (name != checks::KILLED_PEER || !options.victim.is_empty())
    };
    let mut findings = Vec::new();
    for &(check, body) in checks::ALL.iter().filter(|(name, _)| is_wanted(name)) {
        let way = |role| supervise(Rig::new(net.clone(), options.clone(), role), body).0;
        let [there, back] = options.roles();
        let mut ending = way(there);
        if back != there && !matches!(ending.outcome, Outcome::Failed(_)) {
            ending = Some(way(back)).filter(|it| it.outcome != Outcome::Passed).unwrap_or(ending);
        }
        let Ending { outcome, halts } = ending;
        findings.push(Finding { check, outcome, halts });
        if halts {
            break;
        }
    }
    Report { findings }
}

/// A [`Finding`] that lacks its name.
struct Ending {
    outcome: Outcome,
    halts: bool,
}

impl Ending {
    fn halt(why: impl Into<String>) -> Self {
        Self { outcome: Outcome::Failed(why.into()), halts: true }
    }
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, halts: false }
    }
}

/// Runs `body` on its own thread. Gives how it ended at both ends, and its value.
fn supervise<T: Send + 'static>(rig: Rig, body: fn(&Rig) -> Checked<T>) -> (Ending, Option<T>) {
    let (pulse, options) = (rig.pulse(), rig.options.clone());
    let (reply, answer) = mpsc::channel();
    let started = thread::Builder::new().name("ferrule-check".into()).spawn(move || {
        let _ = reply.send(body(&rig));
    });
    let (ending, value) = loop {
        if let Err(error) = &started {
            break (Ending::halt(format!("no thread to run it on: {error}")), None);
        }
        let before = pulse();
        match answer.recv_timeout(options.patience) {
            Ok(Ok(value)) => break (Outcome::Passed.into(), Some(value)),
            Ok(Err(outcome)) => break (outcome.into(), None),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                break (Outcome::Failed("it panicked".into()).into(), None);
            }
            Err(mpsc::RecvTimeoutError::Timeout) if pulse() == before => {
                break (Ending::halt("a call has not returned: none may block"), None);
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {}
        }
    };
    match &options.peer {
        Some(peer) => (peer.conclude(ending, options.patience_with_peer()), value),
        None => (ending, value),
    }
}
