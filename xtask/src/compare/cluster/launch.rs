//! Starting a contender's ranks in the cluster's hosts, and the aggregators beside them.

use super::{Args, MPI};
use crate::compare::contenders::{Contender, RUN_LIMIT_SECONDS};
use crate::compare::{Job, times};
use crate::shell;
use anyhow::{Context, Result};
use ferrule_testbed::{Cluster, Host};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

/// The cluster's network reaches nothing else.
const SECRET: (&str, &str) = ("FERRULE_AGGREGATOR_SECRET", "benchmark");
/// Batches must be long beside the 128 KiB that an idle link passes at once.
const BATCH_SECONDS: &str = "0.025";

pub(super) struct Launcher<'a> {
    /// Those that run ranks.
    hosts: &'a [Host],
    args: &'a Args,
    aggregators: Vec<String>,
    folder: PathBuf,
}

impl<'a> Launcher<'a> {
    /// Starts the aggregators, which end with the cluster.
    pub(super) fn new(cluster: &'a Cluster, args: &'a Args, dist: &Path) -> Result<Self> {
        let (hosts, spare) = cluster.hosts().split_at(args.hosts as usize);
        let start = |host: &Host| {
            let (address, mut command) = (host.address(), host.command(dist.join("bin/ferrule")));
            command.args(["aggregator", "--listen", &address.to_string()]).envs([SECRET]);
            command.env("FERRULE_NET_SPEED", args.rate.to_string());
            let started = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            let line = started.stdout.map(BufReader::new).and_then(|out| out.lines().next());
            line.context("an aggregator did not start")??;
            Ok(address.to_string())
        };
        let aggregators = spare.iter().map(start).collect::<Result<_>>()?;
        let folder = shell::empty_folder(shell::target_dir().join("compare/cluster"))?;
        Ok(Self { hosts, args, aggregators, folder })
    }

    pub(super) fn collnet_settings(&self) -> [(&'static str, String); 3] {
        [
            ("NCCL_COLLNET_ENABLE", "1".into()),
            ("FERRULE_AGGREGATORS", self.aggregators.join(",")),
            (SECRET.0, SECRET.1.into()),
        ]
    }

    /// One run's microseconds for each size.
    pub(super) fn time(&self, contender: &Contender, job: &Job) -> Result<Vec<f64>> {
        let run = if contender.name == MPI { Self::run_mpi } else { Self::run_ours };
        times(&run(self, contender, job)?, job)
    }

    fn command(host: &Host, contender: &Contender) -> Command {
        let mut command = host.command("timeout");
        command.args(["--foreground", "--kill-after=5", &RUN_LIMIT_SECONDS.to_string()]);
        command.envs(contender.settings.clone()).env("COMPARE_BATCH_SECONDS", BATCH_SECONDS);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Gives the output of the first rank that fails, or else rank 0's.
    fn run_ours(&self, contender: &Contender, job: &Job) -> Result<Output> {
        let id = self.folder.join("id");
        let _ = fs::remove_file(&id);
        let start = |rank: u32| {
            let host = &self.hosts[(rank / self.args.ranks_per_host) as usize];
            let mut command = Self::command(host, contender);
            command.args(&contender.words).args(contender.arguments(job));
            command.env_remove("NCCL_SOCKET_IFNAME").env("COMPARE_ID_FILE", &id);
            command.env("FERRULE_NET_SPEED", self.args.rate.to_string());
            command.env("COMPARE_RANK", rank.to_string()).spawn()
        };
        let ranks = (0..job.ranks).map(start).collect::<Result<Vec<_>, _>>()?;
        let outputs = ranks.into_iter().map(|rank| rank.wait_with_output());
        let mut outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        eprint!("{}", String::from_utf8_lossy(&outputs[0].stderr));
        let failed = outputs.iter().position(|output| !output.status.success());
        Ok(outputs.swap_remove(failed.unwrap_or(0)))
    }

    /// `mpirun` starts its daemons through a script that stands in for ssh.
    fn run_mpi(&self, contender: &Contender, job: &Job) -> Result<Output> {
        let agent = self.folder.join("enter");
        let enter = |host: &Host| {
            format!("{}) exec '{}' sh -c \"$*\";;\n", host.address(), host.prefix().join("' '"))
        };
        let cases: String = self.hosts.iter().map(enter).collect();
        shell::write_program(
            &agent,
            &format!("#!/bin/sh\nto=$1\nshift\ncase $to in\n{cases}esac\n"),
        )?;
        let slots = |host: &Host| format!("{}:{}", host.address(), self.args.ranks_per_host);
        let slots: Vec<_> = self.hosts.iter().map(slots).collect();
        let nics: Vec<_> = self.hosts[0].nics().map(|nic| nic.name()).collect();

        let mut command = Self::command(&self.hosts[0], contender);
        command.arg(&contender.words[0]).args(["--host", &slots.join(",")]);
        command.args(["--mca", "plm_rsh_agent"]).arg(agent);
        // Linux schedules sessions as groups, and a rank could not yield to one in another session.
        command.args(["--leave-session-attached", "-x", "COMPARE_BATCH_SECONDS"]);
        command.env("OMPI_MCA_btl", "self,vader,tcp");
        command.env("OMPI_MCA_btl_tcp_if_include", nics.join(","));
        Ok(command.args(&contender.words[1..]).args(contender.arguments(job)).output()?)
    }
}
