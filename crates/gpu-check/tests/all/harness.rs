//! Running `ferrule-gpu-check`, which has its own deadline, or the test itself, on the simulator.

use std::process::{Command, Output};

pub(crate) const CHECKER: &str = env!("CARGO_BIN_EXE_ferrule-gpu-check");
/// Few channels with small slots, so that small calls still take several rounds.
pub(crate) const SMALL: &str = "NCCL_MAX_NCHANNELS=2 NCCL_BUFFSIZE=8192";

/// Runs `NAME=value … ARGUMENTS…` on four GPUs, unless it says otherwise.
fn run(mut command: Command, line: &str) -> (Output, String) {
    command.envs(ferrule_cuda_sim::environment().expect("the simulator is built"));
    command.envs([("FERRULE_SIM_GPUS", "4"), ("NCCL_SOCKET_IFNAME", "lo")]);
    // A busy machine must not pass for a deadlock.
    command.env("FERRULE_SIM_PATIENCE", "60");
    for word in line.split_whitespace() {
        match word.split_once('=') {
            Some((name, value)) => command.env(name, value),
            None => command.arg(word),
        };
    }
    if !line.contains("--bytes") {
        command.args(["--bytes", "20480"]);
    }
    let output = command.output().expect("the checker starts");
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    (output, text)
}

#[track_caller]
pub(crate) fn passes(line: &str) -> String {
    passes_with(Command::new(CHECKER), line)
}

/// For what a line cannot say: another copy of the checker, or paths with spaces.
#[track_caller]
pub(crate) fn passes_with(command: Command, line: &str) -> String {
    let (output, text) = run(command, line);
    assert!(output.status.success() && text.lines().all(is_no_report), "{line}\n{text}");
    text
}

#[track_caller]
pub(crate) fn fails(line: &str, words: &str) {
    let (output, text) = run(Command::new(CHECKER), line);
    assert!(output.status.code() == Some(1) && text.contains(words), "{line}\n{text}");
}

/// Passes, with every connection made in one of `ways`, and each of those used.
#[track_caller]
pub(crate) fn passes_by(line: &str, ways: &[&str]) -> String {
    let text = passes(&format!("NCCL_DEBUG=INFO {SMALL} {line}"));
    let used = text.lines().filter_map(|line| Some(line.split_once("[gpu] via ")?.1));
    let used: std::collections::BTreeSet<_> = used.collect();
    assert_eq!(used, ways.iter().copied().collect(), "{line}");
    text
}

fn is_no_report(line: &str) -> bool {
    !line.contains("cuda-sim[")
        || line.contains("as FERRULE_SIM_FAIL asks")
        || line.contains("]: kernels=")
}

/// The sum, over all processes, of the simulator's counters whose names are `wanted`.
pub(crate) fn counted(text: &str, wanted: impl Fn(&str) -> bool) -> u64 {
    let pairs = text.split_whitespace().filter_map(|word| word.split_once('='));
    pairs.filter(|(name, _)| wanted(name)).map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

/// Whether this process has the simulator. If not, it runs the calling test in one that has.
pub(crate) fn is_simulated(machine: &[(&str, &str)]) -> bool {
    if std::env::var_os("FERRULE_SIM_GPUS").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command.envs(ferrule_cuda_sim::environment().unwrap());
    command.envs([("FERRULE_SIM_GPUS", "6"), ("FERRULE_SIM_PATIENCE", "60")]);
    // The time-out is the deadline: it turns a hang into an error.
    command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_TIMEOUT", "60")]);
    let output = command.envs(machine.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let is_clean = text.lines().all(is_no_report);
    assert!(output.status.success() && text.contains("1 passed") && is_clean, "{text}");
    false
}

/// A new folder for one test's files.
pub(crate) fn folder(name: &str) -> std::path::PathBuf {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-check").join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}
