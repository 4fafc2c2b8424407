//! Examining an area in a process of its own, against a deadline.

use super::report::{Area, Host, word};
use super::system::System;
use super::{Args, driver, library, network};
use anyhow::{Context, Result, anyhow, bail};
use ferrule_base::settings::Variables;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

pub(super) fn serve(area: Area, system: &System, args: &Args) -> Result<()> {
    let mut host = Host::default();
    match area {
        Area::Driver => driver::examine_library(system, &mut host),
        Area::Plugins => network::examine_plugins(system, &mut host),
        Area::Library => library::examine(args.program.as_deref(), &mut host),
        _ => bail!("no worker examines {}", word(area)),
    }
    // A library may have printed part of a line.
    println!("\n{}", serde_json::to_string(&host)?);
    Ok(())
}

pub(super) fn delegate(area: Area, args: &Args, host: &mut Host) {
    match ask(area, args) {
        Ok(Host { facts, findings, .. }) => {
            host.facts.extend(facts);
            host.findings.extend(findings);
        }
        Err(error) => {
            let (doing, remedy) = match area {
                Area::Driver => (
                    "starting the CUDA driver",
                    "look for Xid errors in `dmesg`; a GPU may need a reset, or the host a reboot",
                ),
                Area::Plugins => (
                    "starting the network plugins",
                    "find the one at fault with `ferrule plugin check PATH`, or do without: NCCL_NET_PLUGIN=none",
                ),
                _ => (
                    "loading libnccl",
                    "see which file is at fault with LD_DEBUG=libs, and replace it",
                ),
            };
            host.on(area).error(format!("{doing} {error:#}"), remedy);
        }
    }
}

fn ask(area: Area, args: &Args) -> Result<Host> {
    let mut command = Command::new(env::current_exe().context("needs our own path")?);
    command.args(["doctor", "--worker", &word(area), "--root"]).arg(&args.root);
    if let Some(program) = &args.program {
        command.arg("--program").arg(program);
    }
    // Entries of nccl.conf reach a plugin through its environment, as they do in a job.
    command.envs(Variables::load().iter().map(|(name, variable)| (name, &variable.value)));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().context("needs a process")?;
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
    let (reply, answer) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = lines.map_while(Result::ok);
        lines.find_map(|line| serde_json::from_slice(&line).ok()).map(|host| reply.send(host))
    });
    let outcome = answer.recv_timeout(Duration::from_secs(args.timeout.into()));
    if outcome.as_ref().is_err_and(|&error| error == RecvTimeoutError::Disconnected) {
        bail!("ended the process with {}", child.wait()?);
    }
    // It is not waited for: one that is stuck in a driver may never end.
    let _ = child.kill();
    outcome.map_err(|_| anyhow!("did not end within {} s", args.timeout))
}
