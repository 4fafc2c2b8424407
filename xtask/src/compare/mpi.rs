//! The MPIs: where each comes from, and the settings under which it is fastest.

use super::contenders::{Contender, compile};
use super::{Job, Transport};
use crate::shell::{self, on_path};
use crate::tools;
use anyhow::{Context, Result, ensure};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mpi {
    Open,
    OpenOverUcx,
    OpenWithUcc,
    Mpich,
    Intel,
}

impl Mpi {
    pub(super) fn prepare(self, job: &Job) -> Result<Contender> {
        let open = |name, component| {
            let contender = OPEN_MPI.prepare(name, component, OPEN_MPI_OPTIONS, job);
            contender.map(|contender| contender.with(self.open_mpi_settings(job)))
        };
        let contender = match self {
            Self::Open => open("Open MPI", None)?,
            Self::OpenOverUcx => open("Open MPI+UCX", Some("pml:ucx"))?,
            Self::OpenWithUcc => open("Open MPI+UCC", Some("coll:ucc"))?,
            Self::Mpich => {
                MPICH.prepare("MPICH", None, MPICH_OPTIONS, job)?.with(mpich_settings(job))
            }
            Self::Intel => intel(job)?,
        };
        // They allocate scratch in each large call. Kept by malloc, it is not faulted in again.
        Ok(contender.with([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "68719476736")]))
    }

    fn open_mpi_settings(self, job: &Job) -> Vec<(&'static str, &'static str)> {
        let tcp = job.transport == Transport::Tcp;
        let mut settings = vec![
            // We are root in our own namespace, and often in containers.
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_btl", if tcp { "self,tcp" } else { "self,vader" }),
            ("OMPI_MCA_pml", if self == Self::Open { "ob1" } else { "ucx" }),
            ("OMPI_MCA_pml_ucx_tls", "any"),
            ("OMPI_MCA_pml_ucx_devices", "any"),
            ("OMPI_MCA_coll_ucc_enable", if self == Self::OpenWithUcc { "1" } else { "0" }),
            ("OMPI_MCA_coll_ucc_priority", "100"),
            ("OMPI_MCA_mpi_yield_when_idle", if job.is_crowded() { "1" } else { "0" }),
        ];
        settings.extend(ucx_settings(job));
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

fn ucx_settings(job: &Job) -> [(&'static str, &'static str); 2] {
    let layers = if job.transport == Transport::Tcp { "self,tcp" } else { "self,sm" };
    [("UCX_TLS", layers), ("UCX_NET_DEVICES", "lo")]
}

/// MPICH may be built on libfabric or on UCX.
fn mpich_settings(job: &Job) -> Vec<(&'static str, &'static str)> {
    let mut settings = vec![("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")];
    settings.extend(ucx_settings(job));
    if job.transport == Transport::Tcp {
        // The UCX that it comes with finds no route over the loopback interface.
        settings.extend([("MPIR_CVAR_NOLOCAL", "1"), ("MPIR_CVAR_CH4_NETMOD", "ofi")]);
    }
    settings
}

/// Intel MPI, from its makers' packages on PyPI.
fn intel(job: &Job) -> Result<Contender> {
    const VERSION: &str = "2021.19";
    const PACKAGES: &[&str] =
        &["impi-rt==2021.19.3", "impi-devel==2021.19.0", "modified-libfabric"];
    let root = tools::pip_prefix("intel-mpi", PACKAGES)?;
    let lib = root.join("lib");
    let (include, library) = (root.join("include"), lib.join("libmpi.so"));
    let flags = [Path::new("-I"), &include, &library];
    let program = compile(Command::new("cc"), "intel", "mpi.c", flags)?;
    let words = launch(
        root.join("bin/mpiexec.hydra"),
        job,
        &["-launcher", "fork", "-iface", "lo"],
        program,
    );
    let tcp = job.transport == Transport::Tcp;
    Ok(Contender::new("Intel MPI", VERSION, words)
        .with([
            ("FI_PROVIDER_PATH", lib.join("libfabric")),
            ("LD_LIBRARY_PATH", lib),
            ("I_MPI_ROOT", root),
        ])
        .with([
            ("I_MPI_PIN", "0"),
            ("I_MPI_FABRICS", if tcp { "ofi" } else { "shm" }),
            ("FI_PROVIDER", "tcp"),
            ("FI_TCP_IFACE", "lo"),
        ])
        // Or it would keep small collectives in shared memory.
        .with(tcp.then_some(("I_MPI_COLL_INTRANODE", "pt2pt")))
        .with(job.is_crowded().then_some(("I_MPI_THREAD_YIELD", "2"))))
}

fn launch(launcher: PathBuf, job: &Job, options: &[&str], program: PathBuf) -> Vec<OsString> {
    let mut words = vec![launcher.into(), "-n".into(), job.ranks.to_string().into()];
    words.extend(options.iter().map(OsString::from));
    words.push(program.into());
    words
}

/// An MPI implementation that conda-forge and Debian have.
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
    fn prepare(
        &self,
        name: &str,
        component: Option<&str>,
        options: &[&str],
        job: &Job,
    ) -> Result<Contender> {
        let mpi = self.find()?;
        // Open MPI runs on without a word when asked for a component that it was built without.
        if let Some(component) = component {
            let mut info = Command::new(mpi.launcher.with_file_name("ompi_info"));
            let built = shell::output(info.arg("--parsable"))?;
            ensure!(built.contains(&format!("mca:{component}:")), "Open MPI lacks {component}");
        }
        let mut compiler = Command::new(&mpi.compiler);
        compiler.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        let program = compile(compiler, self.name, "mpi.c", None::<&str>)?;
        Ok(Contender::new(name, &mpi.version, launch(mpi.launcher, job, options, program)))
    }

    /// Our pinned version from conda-forge if it can be had, else what is on `PATH`.
    fn find(&self) -> Result<Installation> {
        let why_not = match tools::conda(self.name, self.conda_packages) {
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
