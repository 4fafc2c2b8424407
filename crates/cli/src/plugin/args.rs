//! The command line.

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use ferrule_net::{Abi, conformance};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  ferrule plugin check ./libnccl-net-mine.so
  ferrule plugin check libnccl-net-ib.so --memory gpu --listen 10.0.0.1:7000    # on one host
  ferrule plugin check libnccl-net-ib.so --memory gpu --connect 10.0.0.1:7000   # on another";

/// Work with network plugins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(super) action: Action,
}

#[derive(clap::Subcommand)]
pub(super) enum Action {
    Check(Check),
}

/// Check that a plugin keeps the contract, then measure its latency and bandwidth
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Check {
    /// The plugin's library: a path, or a name in Ferrule's lib or on the library path
    pub path: PathBuf,
    /// The ABIs to go through: ferrule, v6 to v12, or all [default: Ferrule's and NCCL's newest]
    #[arg(long, value_delimiter = ',')]
    abi: Vec<String>,
    /// The plugin's device
    #[arg(long, default_value_t = 0)]
    pub device: usize,
    /// On one host, the device at the other end [default: the same]
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["listen", "connect"])]
    pub peer_device: Option<usize>,
    /// Where this host's messages lie
    #[arg(long, value_enum, default_value_t = Memory::Host)]
    pub memory: Memory,
    /// The GPU whose memory is used
    #[arg(long, value_name = "ORDINAL", default_value_t = 0)]
    pub gpu: u32,
    /// Wait at this address for a second host, which runs the command with --connect
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "connect")]
    pub listen: Option<String>,
    /// Run with the host that listens there
    #[arg(long, value_name = "HOST:PORT")]
    pub connect: Option<String>,
    /// Run only these checks, as in order,lost-peer; `speed` is the measurement
    #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = step)]
    only: Vec<&'static str>,
    /// Leave these out
    #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = step)]
    skip: Vec<&'static str>,
    /// The largest message, 1K or more
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = largest)]
    pub max_bytes: usize,
    /// How long anything may go without progress
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    pub timeout: Duration,
    /// Show all that the plugin logs
    #[arg(short, long)]
    pub verbose: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Set in the processes that the command starts.
    #[arg(long, hide = true, value_enum, overrides_with = "role")]
    pub role: Option<Role>,
    #[arg(long, hide = true, value_parser = abi, overrides_with = "through")]
    pub through: Option<Abi>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Memory {
    Host,
    /// A GPU's, registered by address
    Gpu,
    /// A GPU's, registered as a dma-buf
    DmaBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Role {
    Worker,
    Victim,
}

pub(super) const SPEED: &str = "speed";

fn all_steps() -> impl Iterator<Item = &'static str> {
    conformance::names().chain([SPEED])
}

impl Check {
    /// The checks to run, in order, and last [`SPEED`].
    pub(super) fn steps(&self) -> Vec<&'static str> {
        let is_wanted = |name: &&str| self.only.is_empty() || self.only.contains(name);
        all_steps().filter(is_wanted).filter(|name| !self.skip.contains(name)).collect()
    }

    /// Those of the plugin's ABIs that were asked for.
    pub(super) fn abis(&self, exported: &[Abi]) -> Result<Vec<Abi>> {
        ensure!(!self.steps().is_empty(), "--skip leaves nothing to run");
        let mut abis = exported.to_vec();
        if self.abi.is_empty() {
            abis.dedup_by_key(|abi| std::mem::discriminant(abi));
        } else if !self.abi.iter().any(|name| name.eq_ignore_ascii_case("all")) {
            abis = self.abi.iter().map(|name| abi(name)).collect::<Result<_>>()?;
        }
        if let Some(missing) = abis.iter().find(|abi| !exported.contains(abi)) {
            let all: Vec<_> = exported.iter().map(Abi::to_string).collect();
            bail!("{} exports no {missing}, only {}", self.path.display(), all.join(", "));
        }
        Ok(abis)
    }

    /// This process's command line, for another in `role`.
    pub(super) fn command(&self, role: Role, abi: Abi) -> Result<Vec<OsString>> {
        let role = role.to_possible_value().expect("no role is skipped");
        let mut command: Vec<_> = std::env::args_os().collect();
        command[0] = std::env::current_exe()?.into();
        let end = command.iter().position(|word| word == "--").unwrap_or(command.len());
        let added = [format!("--role={}", role.get_name()), format!("--through={abi}")];
        command.splice(end..end, added.map(OsString::from));
        Ok(command)
    }
}

fn abi(text: &str) -> Result<Abi> {
    let is_named = |abi: &Abi| {
        let short = if let Abi::Nccl(version) = abi { &format!("v{version}") } else { "ferrule" };
        text.eq_ignore_ascii_case(short) || text == abi.to_string()
    };
    let Some(abi) = Abi::supported().find(is_named) else {
        bail!("--abi {text} is unknown: expected ferrule, v6 to v12, or all");
    };
    Ok(abi)
}

fn step(text: &str) -> Result<&'static str, String> {
    let text = text.trim().replace(['-', '_'], " ");
    all_steps().find(|name| name.eq_ignore_ascii_case(&text)).ok_or_else(|| {
        let names: Vec<_> = all_steps().map(|name| name.replace(' ', "-")).collect();
        format!("expected one of {}", names.join(", "))
    })
}

fn largest(text: &str) -> Result<usize, &'static str> {
    Some(crate::bench::size(text)?).filter(|&bytes| bytes >= 1024).ok_or("expected 1K or more")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 86400")
}
