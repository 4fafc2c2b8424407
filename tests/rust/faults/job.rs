//! A job of processes that each run `tests/puppet`, and do as a test tells them.

#[path = "../../../crates/cuda-sim/src/install.rs"]
mod simulator;

use crate::harness::{self, DEADLINE_SECONDS, Missing, dist, run, tool};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

pub(super) const DEADLINE: Duration = Duration::from_secs(DEADLINE_SECONDS as u64);

/// Values of `ncclResult_t`.
pub(super) mod code {
    pub(in super::super) const SYSTEM: i32 = 2;
    pub(in super::super) const USAGE: i32 = 5;
    pub(in super::super) const REMOTE: i32 = 6;
    pub(in super::super) const IN_PROGRESS: i32 = 7;
    pub(in super::super) const TIMEOUT: i32 = 8;
    /// The puppet's own, for a call that succeeded with a wrong result.
    pub(in super::super) const WRONG: i32 = 99;
}

/// The kind of ranks, and what joins them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fabric {
    HostShm,
    /// Ranks read each other's buffers in place.
    HostP2p,
    HostNet,
    GpuShm,
    GpuP2p,
    GpuNet,
}

impl Fabric {
    pub(super) const ALL: [Self; 6] =
        [Self::HostShm, Self::HostP2p, Self::HostNet, Self::GpuShm, Self::GpuP2p, Self::GpuNet];

    pub(super) fn name(self) -> &'static str {
        ["host_shm", "host_p2p", "host_net", "gpu_shm", "gpu_p2p", "gpu_net"][self as usize]
    }

    pub(super) fn is_gpu(self) -> bool {
        self >= Self::GpuShm
    }

    fn arrange(self, command: &mut Command, rank: usize) -> Result<()> {
        match self {
            Self::HostShm | Self::GpuShm => command.env("NCCL_P2P_DISABLE", "1"),
            Self::HostP2p => command.env("PUPPET_MAPPED", "1"),
            Self::GpuP2p => command,
            Self::HostNet | Self::GpuNet => command.env("NCCL_HOSTID", format!("host{rank}")),
        };
        if self.is_gpu() {
            let exe = env::current_exe()?;
            let variables = simulator::environment(exe.ancestors().nth(2))
                .map_err(|_| Missing("needs `cargo build -p ferrule-cuda-sim`"))?;
            let folders = env::split_paths(&variables[0].1).chain([dist("lib")?]);
            command.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
            command.env("FERRULE_DEVICE", "cuda").env("PUPPET_GPU", rank.to_string());
            command.env("FERRULE_SIM_GPUS", "4").env("NCCL_MAX_NCHANNELS", "2");
        }
        Ok(())
    }
}

/// What a command came to, and when.
#[derive(Debug)]
pub(super) struct Answer {
    pub code: i32,
    pub text: String,
    pub at: Instant,
}

impl Answer {
    pub(super) fn ok(self) -> Result<String> {
        ensure!(self.code == 0, "a command failed with {}: {}", self.code, self.text);
        Ok(self.text)
    }

    pub(super) fn is(&self, code: i32, words: &[&str]) -> Result<()> {
        ensure!(self.code == code, "expected code {code}, not {}: {}", self.code, self.text);
        holds(&self.text, words)
    }
}

pub(super) fn holds(text: &str, words: &[&str]) -> Result<()> {
    let missing = words.iter().find(|word| !text.contains(**word));
    missing.map_or(Ok(()), |word| Err(anyhow!("no {word:?} in: {text}")))
}

/// Waits until `check` passes. At the deadline, gives its last error.
pub(super) fn eventually<T>(mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match check() {
            Err(_) if start.elapsed() < DEADLINE => thread::sleep(Duration::from_millis(10)),
            outcome => return outcome,
        }
    }
}

pub(super) struct Puppet {
    child: Child,
    /// The answers to commands, and to those that were given with `& `.
    answers: [mpsc::Receiver<Answer>; 2],
    log: PathBuf,
}

/// What a process has that Ferrule might have left.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Holdings {
    descriptors: usize,
    shared_mappings: usize,
    threads: Vec<String>,
}

impl Puppet {
    fn start(mut command: Command, log: PathBuf) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log)?);
        let mut child = command.spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let ((direct, first), (aside, second)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let (to, line) = line.strip_prefix("& ").map_or((&direct, &*line), |l| (&aside, l));
                let (code, text) = line.split_once(' ').unwrap_or_default();
                let (code, at) = (code.parse().unwrap_or(-1), Instant::now());
                let _ = to.send(Answer { code, text: text.into(), at });
            }
        });
        Ok(Self { child, answers: [first, second], log })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Gives a command, without waiting for its answer.
    pub(super) fn tell(&self, command: &str) -> Result<()> {
        let mut input = self.child.stdin.as_ref().expect("it is piped");
        input.write_all(format!("{command}\n").as_bytes()).with_context(|| self.log())
    }

    fn receive(&self, aside: bool) -> Result<Answer> {
        let answer = self.answers[usize::from(aside)].recv_timeout(DEADLINE);
        let answer = answer.map_err(|why| anyhow!("pid {}: {why}\n{}", self.pid(), self.log()))?;
        ensure!(answer.code != code::WRONG, "a wrong result passed for right: {}", answer.text);
        Ok(answer)
    }

    pub(super) fn answer(&self) -> Result<Answer> {
        self.receive(false)
    }

    /// The answer to a command that was given with `& `.
    pub(super) fn answer_aside(&self) -> Result<Answer> {
        self.receive(true)
    }

    pub(super) fn ask(&self, command: &str) -> Result<Answer> {
        self.tell(command)?;
        self.answer().with_context(|| format!("after `{command}`"))
    }

    /// Gives a command, which must succeed.
    pub(super) fn must(&self, command: &str) -> Result<String> {
        self.ask(command)?.ok().with_context(|| format!("in `{command}`"))
    }

    /// All that it has printed.
    pub(super) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub(super) fn signal(&self, signal: i32) {
        // SAFETY: it is our child, whose id is not free for another process before we wait for it.
        unsafe { libc::kill(self.pid() as i32, signal) };
    }

    /// Stops the process, and waits until it has stopped.
    pub(super) fn freeze(&self) -> Result<()> {
        self.signal(libc::SIGSTOP);
        eventually(|| holds(&fs::read_to_string(self.file("status"))?, &["(stopped)"]))
    }

    /// The status with which it exits by itself.
    pub(super) fn exit_status(&mut self) -> Result<Option<i32>> {
        eventually(|| Ok(self.child.try_wait()?.context("it has not exited")?.code()))
    }

    /// One of its files in `/proc`.
    pub(super) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid()).into()
    }

    /// What it holds, if no thread that serves a communicator is left.
    fn holdings(&self) -> Result<Holdings> {
        let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
        let threads = fs::read_dir(self.file("task"))?.flatten().filter_map(name);
        let threads: Vec<_> = threads.filter(|name| name.starts_with("ferrule")).collect();
        ensure!(threads.len() <= 1, "only the control thread should be left: {threads:?}");
        Ok(Holdings {
            descriptors: fs::read_dir(self.file("fd"))?.count(),
            shared_mappings: fs::read_to_string(self.file("maps"))?.matches("memfd:").count(),
            threads,
        })
    }

    /// What it holds between communicators, once it has had one.
    pub(super) fn settle(&self) -> Result<Holdings> {
        // That also frees what aborted GPU ranks have put off freeing.
        self.must(&format!("init {} 0 1", self.must("id")?))?;
        self.must("destroy")?;
        eventually(|| self.holdings())
    }

    /// Waits until it holds no more than `before`.
    pub(super) fn holds_only(&self, before: &Holdings) -> Result<()> {
        self.settle()?;
        eventually(|| {
            let now = self.holdings()?;
            let is_more = now.descriptors > before.descriptors
                || now.shared_mappings > before.shared_mappings;
            ensure!(!is_more, "it held {before:?}, and now {now:?}");
            Ok(())
        })
    }

    /// `ferrule status` with these arguments, asking this process alone.
    pub(super) fn status_command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = harness::within(DEADLINE_SECONDS, dist("bin/ferrule")?);
        command.args(["status", "--pid", &self.pid().to_string()]).args(arguments);
        Ok(command)
    }

    pub(super) fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&run(&mut self.status_command(&["--json", "--all"])?)?)?)
    }

    /// Waits until the process is in an init, and its meeting knows of it.
    pub(super) fn await_joining(&self) -> Result<Value> {
        eventually(|| {
            let joiner = self.status()?["joining"][0].take();
            holds(joiner["waits_for"].as_str().unwrap_or_default(), &["to join"]).map(|()| joiner)
        })
    }

    /// Waits until its rank waits for a peer.
    pub(super) fn await_stall(&self) -> Result<()> {
        eventually(|| {
            let before = self.log().len();
            self.must("dump")?;
            holds(&self.log()[before..], &["of waiting for rank"])
        })
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub(super) struct Job {
    pub ranks: Vec<Puppet>,
    /// For its files. It goes with the job.
    pub folder: PathBuf,
}

impl Job {
    /// Processes with no communicator yet. `{}` in a setting stands for the job's folder.
    pub(super) fn start(fabric: Fabric, size: usize, settings: &[(&str, &str)]) -> Result<Self> {
        Self::launch(fabric, vec![Command::new; size], settings)
    }

    /// As [`Self::start`], with each rank's way to run a program.
    pub(super) fn launch(
        fabric: Fabric,
        launchers: impl IntoIterator<Item = impl FnOnce(&'static Path) -> Command>,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        static JOBS: AtomicU32 = AtomicU32::new(0);
        let name = format!("job-{}-{}", std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed));
        let mut job = Self { ranks: Vec::new(), folder: harness::scratch(&name)? };
        for (rank, launcher) in launchers.into_iter().enumerate() {
            let mut command = harness::as_client(launcher(program()?), &dist("lib")?);
            fabric.arrange(&mut command, rank)?;
            for (name, value) in settings {
                command.env(name, value.replace("{}", &job.folder.to_string_lossy()));
            }
            job.ranks.push(Puppet::start(command, job.folder.join(format!("{rank}.log")))?);
        }
        Ok(job)
    }

    /// As [`Self::start`], then [`Self::init`].
    pub(super) fn new(fabric: Fabric, size: usize, settings: &[(&str, &str)]) -> Result<Self> {
        let job = Self::start(fabric, size, settings)?;
        job.init().map(|()| job)
    }

    /// The command with which each rank joins a new communicator, whose id `maker` has made.
    pub(super) fn invitations(&self, maker: usize) -> Result<Vec<String>> {
        let (id, size) = (self.ranks[maker].must("id")?, self.ranks.len());
        Ok((0..size).map(|rank| format!("init {id} {rank} {size}")).collect())
    }

    pub(super) fn init(&self) -> Result<()> {
        let answers = ask_each(self.ranks.iter().zip(self.invitations(0)?))?;
        answers.into_iter().try_for_each(|answer| answer.ok().map(drop))
    }

    /// Has all ranks run a command at once, which must succeed.
    pub(super) fn all(&self, command: &str) -> Result<()> {
        must_all(&self.ranks, command)
    }

    pub(super) fn all_but(&self, rank: usize) -> Vec<&Puppet> {
        self.ranks[..rank].iter().chain(&self.ranks[rank + 1..]).collect()
    }

    /// How messages name a rank.
    pub(super) fn name(&self, fabric: Fabric, rank: usize) -> Result<String> {
        let host = match fabric {
            Fabric::HostNet | Fabric::GpuNet => format!("host{rank}"),
            _ => fs::read_to_string("/proc/sys/kernel/hostname")?,
        };
        let host = host.trim().split('.').next().unwrap_or_default();
        Ok(format!("rank {rank} (host {host}, pid {})", self.ranks[rank].pid()))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.ranks.clear();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Gives each rank its command, then takes all their answers.
pub(super) fn ask_each<'a>(
    commands: impl IntoIterator<Item = (&'a Puppet, impl AsRef<str>)>,
) -> Result<Vec<Answer>> {
    let tell = |(rank, command): (&'a Puppet, _)| rank.tell(AsRef::as_ref(&command)).map(|()| rank);
    let told = commands.into_iter().map(tell).collect::<Result<Vec<_>>>()?;
    told.into_iter().map(Puppet::answer).collect()
}

pub(super) fn ask_all<'a>(
    ranks: impl IntoIterator<Item = &'a Puppet>,
    command: &str,
) -> Result<Vec<Answer>> {
    ask_each(ranks.into_iter().map(|rank| (rank, command)))
        .with_context(|| format!("after `{command}`"))
}

pub(super) fn must_all<'a>(
    ranks: impl IntoIterator<Item = &'a Puppet>,
    command: &str,
) -> Result<()> {
    match ask_all(ranks, command)?.into_iter().find(|answer| answer.code != 0) {
        Some(Answer { code, text, .. }) => bail!("`{command}` failed with {code}: {text}"),
        None => Ok(()),
    }
}

fn program() -> Result<&'static Path> {
    static PROGRAM: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    let (include, lib) = (dist("include")?, dist("lib")?);
    let compile = || {
        let program = harness::scratch("c")?.join("puppet");
        let draft = program.with_extension(std::process::id().to_string());
        let mut cc = tool("cc");
        cc.args(["-std=gnu11", "-O2", "-pthread", "-Wall"]).arg("-I").arg(include);
        cc.arg(harness::root().join("tests/puppet/puppet.c")).arg("-o").arg(&draft);
        run(cc.arg("-L").arg(lib).args(["-lnccl", "-ldl"]))?;
        fs::rename(draft, &program)?;
        anyhow::Ok(program)
    };
    let built = PROGRAM.get_or_init(|| compile().map_err(|error| format!("{error:#}")));
    built.as_deref().map_err(|error| anyhow!("{error}"))
}
