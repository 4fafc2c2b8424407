//! `ferrule plugin check`: the conformance checks, then latency and bandwidth.
//!
//! Each ABI is tried in a worker process of its own, so a plugin starts afresh each time, and one
//! that crashes is reported like any other fault.

mod args;
mod gpu;
mod meeting;
mod report;
mod worker;

use crate::bench::Failed;
use anyhow::{Context, Result, bail, ensure};
use args::{Action, Check, Role};
use ferrule_base::settings::Variables;
use ferrule_net::Abi;
use report::Report;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use worker::Event;

pub(crate) use args::Args;

pub(crate) fn run(Args { action: Action::Check(mut check) }: Args) -> Result<()> {
    // `dlopen` looks neither in the current folder, nor in ours.
    let ours = crate::library_folder().filter(|_| check.path.parent() == Some("".as_ref()));
    let mut places = [".".into()].into_iter().chain(ours).map(|folder| folder.join(&check.path));
    if let Some(path) = places.find(|path| path.exists()) {
        check.path = path.components().collect();
    }
    if let Some(role) = check.role {
        return worker::serve(&check, role);
    }
    let abis = check.abis(&ferrule_net::exported(&check.path)?)?;
    let peer = meeting::meet(&check, &abis)?;
    let mut report = Report::new(&check, peer.as_ref().map(TcpStream::peer_addr).transpose()?);
    for abi in abis {
        // After a halt, two hosts are out of step.
        if !try_abi(&check, abi, peer.as_ref(), &mut report)? && peer.is_some() {
            break;
        }
    }
    let failures = report.close()?;
    ensure!(failures.is_empty(), Failed(format!("the plugin failed: {}", failures.join(", "))));
    Ok(())
}

/// Reports what a worker finds, and says whether it ran to its end.
fn try_abi(check: &Check, abi: Abi, peer: Option<&TcpStream>, report: &mut Report) -> Result<bool> {
    let [program, arguments @ ..] = &check.command(Role::Worker, abi)?[..] else { unreachable!() };
    let mut command = Command::new(program);
    // Entries of nccl.conf reach a plugin through its environment, as they do in a job.
    command.envs(Variables::load().iter().map(|(name, variable)| (name, &variable.value)));
    let line = peer.map(TcpStream::try_clone).transpose()?.map(OwnedFd::from);
    command.args(arguments).stdin(line.map_or(Stdio::null(), Stdio::from)).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot start a worker")?;

    report.begin(abi);
    let (mut running, mut halted) = (Some("init".to_owned()), false);
    for line in BufReader::new(child.stdout.take().expect("it is piped")).lines() {
        // A library may print as it is loaded.
        let Ok(event) = serde_json::from_str(&line?) else { continue };
        match event {
            Event::Refused(why) => {
                child.wait()?;
                bail!(why);
            }
            Event::Started(plugin) => report.describe(plugin)?,
            Event::Running(name) => running = Some(name),
            Event::Found(finding) => report.add(finding)?,
            Event::Measured(speeds) => report.add_speeds(speeds)?,
            Event::Ended { early } => (running, halted) = (None, early),
        }
    }
    let status = child.wait()?;
    if let Some(name) = running {
        report.add(report::Finding::failed(&name, format!("the process ended with {status}")))?;
        return Ok(false);
    }
    Ok(!halted)
}
