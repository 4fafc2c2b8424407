//! Finding each library, building the timing loop for it, and setting it up at its best.

use super::{Args, Transport};
use crate::{shell, tools};
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs, thread};

pub(super) const RUN_LIMIT_SECONDS: u32 = 120;

/// Words that run a command in a network of its own, with only `lo`, where the system allows that.
/// Settings keep all data on `lo` anyway, but Open MPI's launcher listens on any other interface.
static ISOLATION: LazyLock<&[&str]> = LazyLock::new(|| {
    const WORDS: &[&str] = &[
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        r#"ip link set lo up && exec "$@""#,
        "sh",
    ];
    let trial = Command::new(WORDS[0]).args(&WORDS[1..]).arg("true").output();
    if trial.is_ok_and(|trial| trial.status.success()) { WORDS } else { &[] }
});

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
}

/// A library that is ready to be timed.
pub(super) struct Contender {
    pub(super) name: &'static str,
    pub(super) version: String,
    /// The launcher and its arguments, if any, then the timing loop.
    words: Vec<OsString>,
    settings: Vec<(&'static str, &'static str)>,
}

impl Contender {
    /// Starts all ranks; the timing loop's arguments follow.
    pub(super) fn command(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--kill-after=5", &RUN_LIMIT_SECONDS.to_string()]);
        command
            .args(*ISOLATION)
            .args(&self.words)
            .envs(self.settings.iter().copied())
            .stdin(Stdio::null());
        command
    }
}

pub(super) fn ferrule(dist: &Path, args: &Args) -> Result<Contender> {
    let lib = dist.join("lib");
    // An RPATH, unlike a RUNPATH, wins over another libnccl on LD_LIBRARY_PATH.
    let mut flags = ["-lnccl", "-Wl,--disable-new-dtags"].map(OsString::from).to_vec();
    flags.extend(["-I".into(), dist.join("include").into(), "-L".into(), lib.clone().into()]);
    flags.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), lib.into()]);
    let program = compile(Command::new("cc"), "ferrule", &flags)?;
    let mut settings = vec![("FERRULE_DEVICE", "host"), ("NCCL_SOCKET_IFNAME", "lo")];
    if args.transport == Transport::Tcp {
        settings.extend([("NCCL_SHM_DISABLE", "1"), ("NCCL_NET", "Socket")]);
    }
    let version = env!("CARGO_PKG_VERSION").into();
    Ok(Contender { name: "Ferrule", version, words: vec![program.into()], settings })
}

impl Peer {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Openmpi => "Open MPI",
            Self::Ucx => "Open MPI+UCX",
            Self::Ucc => "Open MPI+UCC",
            Self::Mpich => "MPICH",
        }
    }

    pub(super) fn prepare(self, args: &Args) -> Result<Contender> {
        let (family, options, mut settings) = match self {
            Self::Mpich => (&MPICH, MPICH_OPTIONS, mpich_settings(args)),
            _ => (&OPEN_MPI, OPEN_MPI_OPTIONS, self.open_mpi_settings(args)),
        };
        // Peers allocate scratch in each large call. Kept by malloc, it is not faulted in again.
        settings.extend([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")]);
        let mpi = family.find()?;
        // Open MPI runs on without a word when asked for collectives that it was built without.
        let component = match self {
            Self::Ucx => Some("pml:ucx"),
            Self::Ucc => Some("coll:ucc"),
            _ => None,
        };
        if let Some(component) = component {
            let mut info = Command::new(mpi.launcher.with_file_name("ompi_info"));
            let built = shell::output(info.arg("--parsable"))?;
            ensure!(built.contains(&format!("mca:{component}:")), "Open MPI lacks {component}");
        }

        let mut compiler = Command::new(&mpi.compiler);
        compiler.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        let program = compile(compiler, family.name, &["-DWITH_MPI".into()])?;
        let mut words = vec![mpi.launcher.into(), "-n".into(), args.ranks.to_string().into()];
        words.extend(options.iter().map(OsString::from));
        words.push(program.into());
        Ok(Contender { name: self.name(), version: mpi.version, words, settings })
    }

    fn open_mpi_settings(self, args: &Args) -> Vec<(&'static str, &'static str)> {
        let tcp = args.transport == Transport::Tcp;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut settings = vec![
            // We are root in our own namespace, and often in containers.
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_btl", if tcp { "self,tcp" } else { "self,vader" }),
            ("OMPI_MCA_pml", if self == Self::Openmpi { "ob1" } else { "ucx" }),
            ("OMPI_MCA_pml_ucx_tls", "any"),
            ("OMPI_MCA_pml_ucx_devices", "any"),
            ("OMPI_MCA_coll_ucc_enable", if self == Self::Ucc { "1" } else { "0" }),
            ("OMPI_MCA_coll_ucc_priority", "100"),
            ("OMPI_MCA_mpi_yield_when_idle", if args.ranks as usize > cores { "1" } else { "0" }),
        ];
        settings.extend(ucx_settings(args));
        if tcp {
            // UCC's other layers would use shared memory.
            settings.push(("UCC_TLS", "ucp,self"));
        }
        settings
    }
}

/// The timing loop pins itself, alike for every library, so the launchers bind nothing.
const OPEN_MPI_OPTIONS: &[&str] = &["--oversubscribe", "--bind-to", "none"];
const MPICH_OPTIONS: &[&str] = &["-launcher", "fork", "-iface", "lo", "-bind-to", "none"];

fn ucx_settings(args: &Args) -> [(&'static str, &'static str); 2] {
    let layers = if args.transport == Transport::Tcp { "self,tcp" } else { "self,sm" };
    [("UCX_TLS", layers), ("UCX_NET_DEVICES", "lo")]
}

/// MPICH may be built on libfabric or on UCX.
fn mpich_settings(args: &Args) -> Vec<(&'static str, &'static str)> {
    let mut settings = vec![("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")];
    settings.extend(ucx_settings(args));
    if args.transport == Transport::Tcp {
        // The UCX that it comes with finds no route over the loopback interface.
        settings.extend([("MPIR_CVAR_NOLOCAL", "1"), ("MPIR_CVAR_CH4_NETMOD", "ofi")]);
    }
    settings
}

/// An MPI implementation.
struct Family {
    name: &'static str,
    conda_packages: &'static [&'static str],
    /// What its `mpirun --version` prints, and no other's does.
    mark: &'static str,
}

const OPEN_MPI: Family = Family {
    name: "openmpi",
    conda_packages: &["openmpi=5.0.11", "ucx=1.22", "ucc=1.8"],
    mark: "(Open",
};
const MPICH: Family = Family { name: "mpich", conda_packages: &["mpich=4.3.2"], mark: "HYDRA" };

struct Installation {
    compiler: PathBuf,
    launcher: PathBuf,
    version: String,
}

impl Family {
    /// Our pinned version from conda-forge if it can be had, else what is on `PATH`.
    fn find(&self) -> Result<Installation> {
        let conda = ["micromamba", "mamba", "conda"].into_iter().find_map(on_path);
        let pinned = tools::cached(self.name, self.conda_packages, |folder| {
            let mut create = Command::new(conda.context("no micromamba, mamba or conda on PATH")?);
            create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
            shell::output(create.arg("--prefix").arg(folder).args(self.conda_packages)).map(drop)
        });
        let why_not = match pinned {
            Ok(folder) => {
                let found = self.identify(folder.join("bin/mpicc"), folder.join("bin/mpirun"));
                return found.with_context(|| format!("{} is damaged", folder.display()));
            }
            Err(error) => error,
        };
        // Debian tells implementations apart by a suffix.
        let installed = [format!(".{}", self.name), String::new()].into_iter().find_map(|suffix| {
            self.identify(on_path(&format!("mpicc{suffix}"))?, on_path(&format!("mpirun{suffix}"))?)
        });
        installed.with_context(|| format!("{why_not:#}, and no mpicc and mpirun of {}", self.name))
    }

    fn identify(&self, compiler: PathBuf, launcher: PathBuf) -> Option<Installation> {
        let banner = shell::output(Command::new(&launcher).arg("--version")).ok()?;
        let (_, rest) = banner.split_once(self.mark)?;
        let version = rest.split_whitespace().find(|word| word.starts_with(char::is_numeric))?;
        Some(Installation { compiler, launcher, version: version.into() })
    }
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

fn compile(mut compiler: Command, name: &str, flags: &[OsString]) -> Result<PathBuf> {
    let folder = shell::target_dir().join("compare");
    fs::create_dir_all(&folder)?;
    let program = folder.join(name);
    compiler.args(["-O3", "-Wall", "-o"]).arg(&program);
    shell::run(compiler.arg(shell::root().join("xtask/c/compare.c")).args(flags).arg("-lm"))?;
    Ok(program)
}
