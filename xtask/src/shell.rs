//! Running other programs from the workspace's root.

use anyhow::{Context, Result, ensure};
use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

/// Words that run a command in a network of its own, with only `lo`, where the system allows that.
/// Settings keep all data on `lo` anyway, but launchers listen on any other interface.
pub(crate) static ISOLATION: LazyLock<&[&str]> = LazyLock::new(|| {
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

/// The workspace's root.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask sits in the workspace")
}

/// Where cargo puts what it builds.
pub(crate) fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The cargo that started us, in the workspace's root.
pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root());
    command
}

/// For cargo and pip: minutes of work show their progress on a terminal, and stay out of a log.
pub(crate) fn quiet() -> Option<&'static str> {
    (!io::stdout().is_terminal() || !io::stderr().is_terminal()).then_some("--quiet")
}

/// Runs a command to its end; failure is an error that shows the command.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// As [`run`], returning what the command printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Has `cargo_test` build its tests, and gives the program that is made from the file `source`.
pub(crate) fn test_program(cargo_test: &mut Command, source: &str) -> Result<PathBuf> {
    let messages =
        output(cargo_test.args(["--no-run", "--message-format=json-render-diagnostics"]))?;
    let program = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let is_wanted = Path::new(message["target"]["src_path"].as_str()?).ends_with(source);
        message["executable"].as_str().filter(|_| is_wanted).map(PathBuf::from)
    });
    program.with_context(|| format!("{cargo_test:?} built no program from {source}"))
}

pub(crate) fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Makes `folder` anew, with nothing in it.
pub(crate) fn empty_folder(folder: PathBuf) -> Result<PathBuf> {
    let removed = if folder.exists() { fs::remove_dir_all(&folder) } else { Ok(()) };
    let made = removed.and_then(|()| fs::create_dir_all(&folder));
    made.with_context(|| format!("making {}", folder.display()))?;
    Ok(folder)
}

pub(crate) fn write_program(path: &Path, script: &str) -> Result<()> {
    fs::write(path, script)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}
