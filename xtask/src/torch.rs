//! A Python that has torch, and our wheel installed for it.

use crate::shell::{self, ISOLATION};
use crate::tools;
use anyhow::Result;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::{env, fs};

const FROM_CONDA: &[&str] =
    &["python=3.12", "pytorch=2.13.0=cpu_generic*", "numpy", "pip", "pytest"];
/// Far larger, since it brings CUDA.
const FROM_PYPI: &[&str] = &["torch==2.13.0", "numpy", "pytest"];

pub(crate) struct Torch {
    python: PathBuf,
    /// The folder with torch in it, unless that is the interpreter's own.
    packages: Option<PathBuf>,
}

impl Torch {
    /// conda-forge's CPU build if it can be had, else PyPI's.
    pub(crate) fn install() -> Result<Self> {
        match tools::conda("torch", FROM_CONDA) {
            Ok(folder) => Ok(Self { python: folder.join("bin/python"), packages: None }),
            Err(why) => {
                eprintln!("taking torch from PyPI: {why:#}");
                let folder = tools::pip(&format!("torch-{}", tools::python_tag()?), FROM_PYPI)?;
                Ok(Self { python: "python3".into(), packages: Some(folder) })
            }
        }
    }

    /// Installs `wheel` into a temporary folder, away from the checkout.
    pub(crate) fn with_wheel(&self, wheel: &Path) -> Result<Site<'_>> {
        let folder = env::temp_dir().join(format!("ferrule-wheel-{}", process::id()));
        fs::create_dir(&folder)?;
        let site = Site { torch: self, folder };
        let mut pip = Command::new(&self.python);
        pip.args(["-m", "pip", "install", "--quiet", "--no-index", "--target"]);
        shell::run(pip.arg(site.packages()).arg(wheel).env("PIP_ROOT_USER_ACTION", "ignore"))?;
        Ok(site)
    }
}

/// An installed wheel. Dropping it removes it.
pub(crate) struct Site<'a> {
    torch: &'a Torch,
    pub(crate) folder: PathBuf,
}

impl Site<'_> {
    fn packages(&self) -> PathBuf {
        self.folder.join("site")
    }

    /// Python, kept to loopback, with `programs` and the wheel's command first on `PATH`.
    pub(crate) fn python(&self, programs: &[PathBuf]) -> Result<Command> {
        let mut words =
            ISOLATION.iter().map(OsString::from).chain([self.torch.python.clone().into()]);
        let mut command = Command::new(words.next().expect("there is a word"));
        command.args(words).current_dir(&self.folder).stdin(Stdio::null());
        let modules = [self.packages()].into_iter().chain(self.torch.packages.clone());
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [self.packages().join("bin")].into_iter().chain(programs.iter().cloned());
        command.env("PATH", env::join_paths(path.chain(env::split_paths(&inherited)))?);
        command.env("PYTHONPATH", env::join_paths(modules)?).env("OMP_NUM_THREADS", "1");
        command
            .env("NCCL_SOCKET_IFNAME", "lo")
            .env("NCCL_IB_DISABLE", "1")
            .env("GLOO_SOCKET_IFNAME", "lo");
        Ok(command)
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
