//! Debian's packages, unpacked into a folder. This needs no root, and changes nothing else.

use crate::{shell, tools};
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// apt, with package lists of our own.
pub(crate) struct Apt {
    lists: PathBuf,
}

impl Apt {
    pub(crate) fn update() -> Result<Self> {
        let lists = tools::cache_dir()?.join("apt-lists");
        fs::create_dir_all(lists.join("partial"))?;
        let apt = Self { lists };
        shell::run(apt.command("apt-get").args(["-qq", "update"]))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("-o").arg(format!("Dir::State::Lists={}", self.lists.display()));
        // No cache of the system's is written, and root does not hand the download to a user who
        // cannot write to our folders.
        for option in
            ["Dir::Cache::pkgcache=", "Dir::Cache::srcpkgcache=", "APT::Sandbox::User=root"]
        {
            command.args(["-o", option]);
        }
        command.env("LC_ALL", "C");
        command
    }

    /// The package that `meta` stands for.
    pub(crate) fn resolve(&self, meta: &str) -> Result<String> {
        let depends = shell::output(self.command("apt-cache").args(["depends", meta]))?;
        let first = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        first.map(String::from).with_context(|| format!("apt has no {meta}"))
    }

    /// `package`, and those that it needs and the system lacks.
    pub(crate) fn with_missing_dependencies(&self, package: &str) -> Result<Vec<String>> {
        let simulate = ["-qq", "install", "--simulate", "--reinstall", "--no-install-recommends"];
        let plan = shell::output(self.command("apt-get").args(simulate).arg(package))?;
        let installs =
            plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(installs.map(String::from).collect())
    }

    pub(crate) fn unpack(&self, packages: &[String], folder: &Path) -> Result<()> {
        let downloads = folder.join("downloads");
        fs::create_dir_all(&downloads)?;
        let mut download = self.command("apt-get");
        shell::run(download.args(["-qq", "download"]).args(packages).current_dir(&downloads))?;
        for file in fs::read_dir(&downloads)? {
            shell::run(Command::new("dpkg-deb").arg("--extract").arg(file?.path()).arg(folder))?;
        }
        Ok(fs::remove_dir_all(downloads)?)
    }
}

/// The `LD_LIBRARY_PATH` for what has been unpacked into `folder`.
pub(crate) fn library_path(folder: &Path) -> String {
    let (folder, arch) = (folder.display(), std::env::consts::ARCH);
    format!("{folder}/usr/lib/{arch}-linux-gnu:{folder}/lib/{arch}-linux-gnu")
}
