//! The process that loads the plugin through one ABI, and tells its parent what happens.

use super::args::{Check, Memory, Role, SPEED};
use super::gpu::Gpu;
use super::report::{Finding, Plugin, Speed};
use anyhow::{Context, Result, bail, ensure};
use ferrule_net::conformance::{self, Options, Outcome, Peer};
use ferrule_net::{Abi, Host, Level, Net};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One line of JSON from a worker.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// The plugin cannot start, or cannot do what was asked.
    Refused(String),
    Started(Plugin),
    Running(String),
    Found(Finding),
    Measured(Vec<Speed>),
    Ended {
        early: bool,
    },
}

/// Some checks provoke errors, so a sound plugin warns too.
static CHECKING: AtomicBool = AtomicBool::new(false);

pub(super) fn serve(check: &Check, role: Role) -> Result<()> {
    let abi = check.through.context("--role needs --through")?;
    if let Role::Victim = role {
        CHECKING.store(true, Relaxed);
        let (net, options) = start(check, abi)?;
        if let Outcome::Failed(why) = conformance::act_as_victim(net, &options) {
            bail!("the sender that was to be killed failed first: {why}");
        }
        return Ok(());
    }
    let mut parent = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // SAFETY: neither takes a pointer. What the plugin prints now goes to standard error, and this
    // process ends with its parent.
    unsafe {
        libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
    }
    let mut tell = |event: Event| Ok(writeln!(parent, "\n{}", serde_json::to_string(&event)?)?);
    let (net, mut options) = match start(check, abi) {
        Ok(started) => started,
        Err(error) => return tell(Event::Refused(format!("{error:#}"))),
    };
    options.victim = check.command(Role::Victim, abi)?;
    if check.listen.is_some() || check.connect.is_some() {
        let line = io::stdin().as_fd().try_clone_to_owned()?;
        options.peer = Some(Peer::new(line.into(), check.listen.is_some())?);
    }
    tell(Event::Started(Plugin::new(&*net, check.device)))?;

    CHECKING.store(true, Relaxed);
    let mut early = false;
    for name in check.steps() {
        tell(Event::Running(name.into()))?;
        tell(if name == SPEED {
            match conformance::measure(net.clone(), &options) {
                Ok(speeds) => Event::Measured(speeds.into_iter().map(Speed::from).collect()),
                Err(error) => Event::Found(Finding::failed(SPEED, error.to_string())),
            }
        } else {
            options.only = vec![name.into()];
            let finding = conformance::run(net.clone(), &options).findings.remove(0);
            early = finding.halts;
            Event::Found(finding.into())
        })?;
        if early {
            break;
        }
    }
    if !early {
        tell(Event::Running("finalize".into()))?;
        drop(net);
    }
    tell(Event::Ended { early })?;
    // SAFETY: nothing is left to do, and a thread may be stuck in the plugin.
    unsafe { libc::_exit(0) }
}

fn start(check: &Check, abi: Abi) -> Result<(Arc<dyn Net>, Options)> {
    let mut options = Options::default();
    (options.device, options.peer_device) = (check.device, check.peer_device);
    (options.patience, options.max_message) = (check.timeout, check.max_bytes);
    if check.memory != Memory::Host {
        options.memory = Some(Arc::new(Gpu::open(check.gpu, check.memory == Memory::DmaBuf)?));
    }
    let verbose = check.verbose;
    let log = move |level, line: &str| {
        if verbose || level == Level::Warn && !CHECKING.load(Relaxed) {
            eprintln!("plugin: {line}");
        }
    };
    let host = Host::new(log, |name| std::env::var(name).ok());
    let net = ferrule_net::load_through(&check.path, abi, &host)?;
    let (name, devices) = (net.name(), net.devices());
    for index in [check.device].into_iter().chain(check.peer_device) {
        let Some(device) = devices.get(index) else {
            bail!("{name} has no device {index}: it found {}", devices.len());
        };
        let takes_memory = device.gpu_memory || check.memory == Memory::Host;
        ensure!(takes_memory, "{name}'s device {} takes only host memory", device.name);
        let takes_file = device.dmabuf || check.memory != Memory::DmaBuf;
        ensure!(takes_file, "{name}'s device {} takes no dma-buf; try --memory gpu", device.name);
    }
    Ok((net.into(), options))
}
