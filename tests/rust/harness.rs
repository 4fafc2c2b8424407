//! Finding what a test needs, and running programs against a deadline.

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Completion, Trial};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

/// Something that a test needs is not on this machine.
#[derive(Debug)]
pub(crate) struct Missing(pub &'static str);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Missing {}

/// A test that skips, saying why, when something is [`Missing`]; in CI it fails instead.
pub(crate) fn test(name: &str, body: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    let in_ci = env::var_os("CI").is_some_and(|value| !value.is_empty());
    Trial::ignorable_test(name, move || match body() {
        Ok(()) => Ok(Completion::Completed),
        Err(error) if error.is::<Missing>() && !in_ci => Ok(Completion::ignored_with(error)),
        Err(error) => Err(format!("{error:#}").into()),
    })
}

/// Tests named after their functions.
macro_rules! named {
    ($group:literal: $($function:ident),* $(,)?) => {
        vec![$($crate::harness::test(concat!($group, "::", stringify!($function)), $function)),*]
    };
}
pub(crate) use named;

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ sits in the workspace")
}

/// A file or folder in `dist/`.
pub(crate) fn dist(place: &str) -> Result<PathBuf> {
    let dist = root().join("dist");
    ensure!(dist.join("lib/libnccl.so.2").exists(), Missing("needs `cargo xtask dist`"));
    Ok(dist.join(place))
}

/// A file or folder from NVIDIA's wheels, which hold `nccl/` and `cu13/`.
pub(crate) fn nvidia(place: &str) -> Result<PathBuf> {
    let missing = Missing("needs NVIDIA's wheels, which `cargo xtask test` provides");
    Ok(Path::new(&env::var_os("FERRULE_TEST_NVIDIA").ok_or(missing)?).join("nvidia").join(place))
}

/// The `PYTHONPATH` that holds CuPy and nccl4py.
pub(crate) fn python_clients() -> Result<PathBuf> {
    let missing = Missing("needs CuPy and nccl4py, which `cargo xtask test` provides");
    Ok(env::var_os("FERRULE_TEST_CLIENTS").ok_or(missing)?.into())
}

/// A folder for one test's files.
pub(crate) fn scratch(name: &str) -> Result<PathBuf> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside").join(name);
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

pub(crate) const DEADLINE_SECONDS: u32 = 120;

/// A command that is killed, with its children, after `seconds`.
pub(crate) fn within(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", &seconds.to_string()]).arg(program).stdin(Stdio::null());
    command
}

/// A build tool or the like.
pub(crate) fn tool(program: &str) -> Command {
    let mut command = within(DEADLINE_SECONDS, program);
    command.env("LC_ALL", "C");
    command
}

/// A program that finds our library in `lib`, with host ranks on loopback and no other settings.
pub(crate) fn client(seconds: u32, program: impl AsRef<OsStr>, lib: &Path) -> Command {
    as_client(within(seconds, program), lib)
}

/// As [`client`], for a command that its owner ends.
pub(crate) fn as_client(mut command: Command, lib: &Path) -> Command {
    for (name, _) in env::vars_os() {
        if ["NCCL_", "FERRULE_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [lib.to_owned()].into_iter().chain(env::split_paths(&inherited));
    let folders = folders.filter(|folder| !folder.as_os_str().is_empty());
    command.env("LD_LIBRARY_PATH", env::join_paths(folders).expect("no colon in a folder's name"));
    command.env("NCCL_CONF_FILE", "/dev/null").env("NCCL_SOCKET_IFNAME", "lo");
    command.env("FERRULE_DEVICE", "host").env("NCCL_IB_DISABLE", "1");
    command
}

/// Runs a command, which must succeed, and returns its standard output and then its errors.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() {
        return Ok(text);
    }
    let lines: Vec<_> = text.lines().collect();
    let tail = lines[lines.len().saturating_sub(30)..].join("\n");
    match output.status.code() {
        Some(124 | 137) => bail!("{command:?} passed its deadline\n{tail}"),
        _ => bail!("{command:?} ended with {}\n{tail}", output.status),
    }
}
