//! Outside tools, installed on first use into a cache folder of our own.

use crate::shell;
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// `FERRULE_CACHE_DIR`, else `ferrule` in the user's cache folder.
pub(crate) fn cache_dir() -> Result<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    path("FERRULE_CACHE_DIR")
        .or_else(|| Some(path("XDG_CACHE_HOME")?.join("ferrule")))
        .or_else(|| Some(path("HOME")?.join(".cache/ferrule")))
        .context("no cache folder: set FERRULE_CACHE_DIR or HOME")
}

/// The cache's folder `name`, filled by `install` unless it already holds exactly `contents`.
pub(crate) fn cached(
    name: &str,
    contents: &[&str],
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache = cache_dir()?;
    fs::create_dir_all(&cache)?;
    let lock = fs::File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (folder, contents) = (cache.join(name), contents.join(" "));
    // Written last, so that an interrupted install is done again.
    let receipt = folder.join(".installed");
    if fs::read_to_string(&receipt).ok().as_ref() != Some(&contents) {
        eprintln!("installing {contents} into {}", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        install(&folder)?;
        fs::write(receipt, contents)?;
    }
    Ok(folder)
}

/// A folder, fit for `PYTHONPATH`, holding what `pip install ARGUMENTS` gives.
pub(crate) fn pip(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    cached(name, arguments, |folder| {
        let install = ["-m", "pip", "install", "--target"];
        let mut pip = Command::new("python3");
        shell::run(pip.args(install).arg(folder).args(arguments).args(shell::quiet()))
    })
}

/// A prefix with the `bin`, `include` and `lib` of wheels that hold C libraries.
pub(crate) fn pip_prefix(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = cached(name, packages, |folder| {
        let install = ["-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed"];
        shell::run(Command::new("python3").args(install).arg("--prefix").arg(folder).args(packages))
    })?;
    // Debian's Python adds this to any prefix.
    Ok(Some(folder.join("local")).filter(|local| local.is_dir()).unwrap_or(folder))
}

/// For the names of folders with compiled modules, which serve one version of Python only.
pub(crate) fn python_tag() -> Result<String> {
    let print_tag = ["-c", "import sys; print(sys.implementation.cache_tag, end='')"];
    shell::output(Command::new("python3").args(print_tag))
}

/// A conda environment that holds `packages` from conda-forge.
pub(crate) fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(name, packages, |folder| {
        let conda = ["micromamba", "mamba", "conda"].into_iter().find_map(shell::on_path);
        let mut create = Command::new(conda.context("no micromamba, mamba or conda on PATH")?);
        create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
        shell::output(create.arg("--prefix").arg(folder).args(packages)).map(drop)
    })
}
