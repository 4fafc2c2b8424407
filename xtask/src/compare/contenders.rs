//! Finding each library, building the timing loop for it, and setting it up at its best.

use super::mpi::Mpi;
use super::{Job, Transport};
use crate::shell::{self, ISOLATION};
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub(super) const RUN_LIMIT_SECONDS: u32 = 120;

/// What Ferrule can be timed beside.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Peer {
    /// Open MPI with its own transports
    Openmpi,
    /// Open MPI over UCX
    Ucx,
    /// Open MPI with UCC's collectives
    Ucc,
    /// MPICH
    Mpich,
    /// Intel MPI
    Intel,
    /// Gloo, which always uses TCP
    Gloo,
    /// No library, but the least copying that one must do
    Floor,
    /// Ferrule with each algorithm and protocol forced
    Forced,
    /// Ferrule on float16
    Float16,
    /// Ferrule on bfloat16
    Bfloat16,
}

/// A library that is ready to be timed.
#[derive(Clone)]
pub(super) struct Contender {
    pub(super) name: String,
    pub(super) version: String,
    /// The launcher and its arguments, if any, then the timing loop.
    pub(super) words: Vec<OsString>,
    pub(super) settings: Vec<(&'static str, OsString)>,
    data_type: &'static str,
}

pub(super) const FLOOR: &str = "floor";

impl Contender {
    pub(super) fn new(name: &str, version: &str, words: Vec<OsString>) -> Self {
        let (name, version) = (name.into(), version.into());
        Self { name, version, words, settings: Vec::new(), data_type: "float32" }
    }

    pub(super) fn with<V: Into<OsString>>(
        mut self,
        settings: impl IntoIterator<Item = (&'static str, V)>,
    ) -> Self {
        self.settings.extend(settings.into_iter().map(|(name, value)| (name, value.into())));
        self
    }

    pub(super) fn renamed(&self, name: &str) -> Self {
        Self { name: name.into(), version: String::new(), ..self.clone() }
    }

    /// Starts all ranks of `job`.
    pub(super) fn command(&self, job: &Job) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--kill-after=5", &RUN_LIMIT_SECONDS.to_string()]);
        command.args(*ISOLATION).args(&self.words).envs(self.settings.clone()).stdin(Stdio::null());
        command.args(self.arguments(job));
        command
    }

    /// The timing loop's arguments.
    pub(super) fn arguments(&self, job: &Job) -> Vec<String> {
        let call = [&job.collective, self.data_type, &job.inputs, job.buffers()].map(String::from);
        let sizes = job.sizes.0.iter().map(u64::to_string);
        [job.ranks.to_string()].into_iter().chain(call).chain(sizes).collect()
    }
}

pub(super) fn ferrule(dist: &Path, job: &Job) -> Result<Contender> {
    let lib = dist.join("lib");
    // An RPATH, unlike a RUNPATH, wins over another libnccl on LD_LIBRARY_PATH.
    let mut flags = ["-lnccl", "-Wl,--disable-new-dtags"].map(OsString::from).to_vec();
    flags.extend(["-I".into(), dist.join("include").into(), "-L".into(), lib.clone().into()]);
    flags.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), lib.into()]);
    let program = compile(Command::new("cc"), "ferrule", "nccl.c", flags)?;
    let ours = Contender::new("Ferrule", env!("CARGO_PKG_VERSION"), vec![program.into()]).with([
        ("FERRULE_DEVICE", "host"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
    ]);
    Ok(match job.transport {
        Transport::Shm => ours,
        Transport::Tcp => ours.with([("NCCL_SHM_DISABLE", "1"), ("NCCL_NET", "Socket")]),
    })
}

impl Peer {
    /// The other libraries, and the floor.
    pub(super) const USUAL: [Self; 7] =
        [Self::Openmpi, Self::Ucx, Self::Ucc, Self::Mpich, Self::Intel, Self::Gloo, Self::Floor];

    pub(super) fn prepare(self, job: &Job, ours: &Contender) -> Result<Vec<Contender>> {
        let typed = |data_type| Contender { data_type, ..ours.renamed(data_type) };
        Ok(vec![match self {
            Self::Openmpi => Mpi::Open.prepare(job)?,
            Self::Ucx => Mpi::OpenOverUcx.prepare(job)?,
            Self::Ucc => Mpi::OpenWithUcc.prepare(job)?,
            Self::Mpich => {
                ensure!(
                    !job.is_crowded(),
                    "it never yields, so takes minutes when ranks share cores"
                );
                Mpi::Mpich.prepare(job)?
            }
            Self::Intel => Mpi::Intel.prepare(job)?,
            Self::Gloo => gloo(job)?,
            Self::Floor => floor(job)?,
            Self::Forced => return Ok(forced(ours)),
            Self::Float16 => typed("float16"),
            Self::Bfloat16 => typed("bfloat16"),
        }])
    }
}

fn forced(ours: &Contender) -> Vec<Contender> {
    let methods = ["Ring", "Tree", "PAT", "OneShot", "TwoShot"]
        .into_iter()
        .flat_map(|algorithm| ["LL", "Simple"].map(|protocol| (algorithm, protocol)));
    let force = |(algorithm, protocol)| {
        let named = ours.renamed(&format!("{algorithm} {protocol}"));
        named.with([("NCCL_ALGO", algorithm), ("NCCL_PROTO", protocol)])
    };
    methods.map(force).collect()
}

fn gloo(job: &Job) -> Result<Contender> {
    ensure!(job.collective != "reduce_scatter", "it has that collective only in place");
    let program = compile(Command::new("cc"), "gloo", "gloo.cc", ["-lgloo", "-lstdc++"])
        .context("its headers and library are needed (Debian's libgloo-dev)")?;
    Ok(Contender::new("Gloo", "", vec![program.into()]))
}

fn floor(job: &Job) -> Result<Contender> {
    ensure!(job.ranks == 2, "it is known only for two ranks");
    let flags = (job.transport == Transport::Tcp).then_some("-DOVER_TCP");
    let program = compile(Command::new("cc"), FLOOR, "floor.c", flags)?;
    Ok(Contender::new(FLOOR, "", vec![program.into()]))
}

/// Links the timing loop with `library`, a file beside it, into a program called `name`.
pub(super) fn compile(
    mut compiler: Command,
    name: &str,
    library: &str,
    flags: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>,
) -> Result<PathBuf> {
    let folder = shell::target_dir().join("compare");
    fs::create_dir_all(&folder)?;
    let (program, sources) = (folder.join(name), shell::root().join("xtask/c/compare"));
    compiler.args(["-O3", "-Wall", "-o"]).arg(&program);
    compiler.args(["loop.c", "placement.c", library].map(|file| sources.join(file)));
    shell::run(compiler.args(flags).arg("-lm"))?;
    Ok(program)
}
