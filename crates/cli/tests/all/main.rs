//! The `ferrule` command, run as its users run it.

mod bench;
mod doctor;
mod env;
mod launched;
mod networks;
mod planned;
mod plugin;
mod topo;
mod tuner;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

/// The command with these space-separated arguments, on host ranks and with no settings of the
/// user's.
fn ferrule(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
    command.args(arguments.split_whitespace()).env_clear().env("HOME", "/nonexistent");
    command.env("NCCL_SOCKET_IFNAME", "lo").env("FERRULE_DEVICE", "host");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
struct Ended {
    /// `None` after a signal.
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Ended {
    /// What a run that succeeded has printed.
    #[track_caller]
    fn text(self) -> String {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.text()).unwrap()
    }
}

fn run(command: &mut Command) -> Ended {
    finish(command.spawn().unwrap())
}

fn finish(mut child: Child) -> Ended {
    fn drain(pipe: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
        thread::spawn(|| pipe.map_or(String::new(), |pipe| std::io::read_to_string(pipe).unwrap()))
    }
    let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
    if !eventually(|| child.try_wait().unwrap().is_some()) {
        child.kill().unwrap();
        panic!("timed out: {}{}", stdout.join().unwrap(), stderr.join().unwrap());
    }
    let status = child.wait().unwrap().code();
    Ended { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
}

/// The first line of a run's standard error, as a terminal gets it, with `end` after the run.
fn on_a_terminal(command: &mut Command) -> String {
    let (mut ends, none) = ([0; 2], std::ptr::null_mut());
    // SAFETY: it fills in two descriptors, which are then ours alone.
    let [screen, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut ends[0], &mut ends[1], none, none.cast(), none.cast()), 0);
        ends.map(|end| OwnedFd::from_raw_fd(end))
    };
    run(command.stderr(terminal.try_clone().unwrap())).json();
    fs::File::from(terminal).write_all(b"end\n").unwrap();
    let mut shown = String::new();
    BufReader::new(fs::File::from(screen)).read_line(&mut shown).unwrap();
    shown
}

/// Whether `condition` comes true before the tests' deadline.
fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

/// An empty folder for one test.
fn folder(test: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cli").join(test);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Compiles a file of `tests/c` into a shared library.
fn compile(source: &str, library: &Path, flags: &[&str]) {
    let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".into()));
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-shared", "-fPIC"]).args(flags);
    cc.args(["-I../../plugins/example-c", &format!("tests/c/{source}"), "-o"]).arg(library);
    assert!(cc.status().unwrap().success(), "{cc:?} failed");
}

#[test]
fn every_subcommand_has_help_with_an_example() {
    let help = run(&mut ferrule("--help")).text();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"bench") && names.contains(&"env"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let help = run(&mut ferrule(&format!("{name} --help"))).text();
        let (_, example) = help.split_once("Example").expect(name);
        assert!(example.contains(&format!("ferrule {name}")), "{help}");
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    for arguments in ["env --all", "env --json", "bench -g 2 -e 8", "bench -g 2 -e 8 --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ended = run(ferrule(arguments).stdout(writer));
        assert!(!ended.stderr.contains("panic") && !ended.stderr.contains("ferrule:"), "{ended:?}");
    }
}
