//! Findings, and how they are printed.

use crate::env::printable;
use crate::topo::counted;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

/// In the order that they are printed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Area {
    Driver,
    P2p,
    Pcie,
    Limits,
    Container,
    Interfaces,
    Rdma,
    Plugins,
    Settings,
    Library,
    Hosts,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Ok,
    /// It may be meant, or could not be checked.
    Note,
    /// Jobs may be slow, or fail when they are large.
    Warning,
    /// Jobs will fail.
    Error,
}

/// The name that an area or severity has in JSON.
pub(super) fn word(value: impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|it| it.as_str().map(String::from))
        .unwrap_or_default()
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    area: Area,
    severity: Severity,
    summary: String,
    /// All that is not ok has one.
    remedy: Option<String>,
}

/// All that was learnt of one host.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Host {
    pub(super) name: String,
    /// What should be the same on all hosts of a job.
    pub(super) facts: BTreeMap<String, String>,
    pub(super) findings: Vec<Finding>,
}

/// Adds a host's findings in one area.
pub(super) struct Notes<'a>(Area, &'a mut Vec<Finding>);

impl Host {
    pub(super) fn new(name: String) -> Self {
        Self { name, ..Self::default() }
    }

    /// An empty value is no fact.
    pub(super) fn fact(&mut self, name: &str, value: impl Display) {
        let value = Some(value.to_string()).filter(|value| !value.is_empty());
        self.facts.extend(value.map(|value| (name.into(), value)));
    }

    pub(super) fn on(&mut self, area: Area) -> Notes<'_> {
        Notes(area, &mut self.findings)
    }
}

impl Notes<'_> {
    fn add(&mut self, severity: Severity, summary: impl Display, remedy: Option<String>) {
        self.1.push(Finding { area: self.0, severity, summary: summary.to_string(), remedy });
    }

    pub(super) fn ok(&mut self, summary: impl Display) {
        self.add(Severity::Ok, summary, None);
    }

    pub(super) fn note(&mut self, summary: impl Display, remedy: impl Display) {
        self.add(Severity::Note, summary, Some(remedy.to_string()));
    }

    pub(super) fn warning(&mut self, summary: impl Display, remedy: impl Display) {
        self.add(Severity::Warning, summary, Some(remedy.to_string()));
    }

    pub(super) fn error(&mut self, summary: impl Display, remedy: impl Display) {
        self.add(Severity::Error, summary, Some(remedy.to_string()));
    }

    /// [`ok`](Self::ok), unless something has been said in this area already.
    pub(super) fn else_ok(&mut self, summary: impl Display) {
        if self.1.iter().all(|finding| finding.area != self.0) {
            self.ok(summary);
        }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    hosts: Vec<Facts>,
    findings: Vec<Shared>,
}

#[derive(Serialize)]
struct Facts {
    name: String,
    facts: BTreeMap<String, String>,
}

/// A finding, and the hosts that have it: none if it is about the job.
#[derive(Serialize)]
struct Shared {
    #[serde(flatten)]
    finding: Finding,
    hosts: Vec<String>,
}

impl Report {
    pub(super) fn new(all: Vec<Host>, of_the_job: Vec<Finding>) -> Self {
        let (mut hosts, mut findings) = (Vec::new(), Vec::<Shared>::new());
        for Host { name, facts, findings: own } in all {
            for finding in own {
                match findings.iter_mut().find(|shared| shared.finding == finding) {
                    Some(shared) if shared.hosts.last() == Some(&name) => {}
                    Some(shared) => shared.hosts.push(name.clone()),
                    None => findings.push(Shared { finding, hosts: vec![name.clone()] }),
                }
            }
            hosts.push(Facts { name, facts });
        }
        findings.extend(of_the_job.into_iter().map(|finding| Shared { finding, hosts: vec![] }));
        findings.sort_by_key(|shared| shared.finding.area);
        Self { hosts, findings }
    }

    pub(super) fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|shared| shared.finding.severity == severity).count()
    }

    pub(super) fn print(&self, json: bool) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        if json {
            return writeln!(out, "{}", serde_json::to_string_pretty(self)?);
        }
        for Shared { finding: Finding { area, severity, summary, remedy }, hosts } in &self.findings
        {
            let is_partial = !hosts.is_empty() && hosts.len() < self.hosts.len();
            // Each host's own addresses and the like would bury the rest.
            if is_partial && *severity == Severity::Ok {
                continue;
            }
            let place = if is_partial { format!("on {}: ", some_of(hosts)) } else { String::new() };
            let (severity, area) = (word(severity), word(area));
            writeln!(out, "{severity:<8} {area:<11} {}", printable(&(place + summary)))?;
            if let Some(remedy) = remedy {
                writeln!(out, "{:<20} -> {}", "", printable(remedy))?;
            }
        }
        let counts = [Severity::Error, Severity::Warning, Severity::Note];
        let counts = counts.map(|severity| counted(self.count(severity), &word(severity)));
        writeln!(out, "\n{} on {}", counts.join(", "), counted(self.hosts.len(), "host"))
    }
}

/// A list that stays short.
pub(super) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<_> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Such as `7 at x16, 1 at x8`, given the word `at`. The order of the values does not matter.
pub(super) fn tally(joint: &str, values: impl IntoIterator<Item = impl Display>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    values.into_iter().for_each(|value| *counts.entry(value.to_string()).or_default() += 1);
    let parts = counts.iter().map(|(value, count)| format!("{count} {joint} {value}"));
    parts.collect::<Vec<_>>().join(", ")
}
