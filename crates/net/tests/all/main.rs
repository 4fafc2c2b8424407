//! Plugins as a host meets them: real libraries, loaded through each ABI.

mod allocation;
mod c_plugins;
mod rust_plugins;
mod selection;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs};

use ferrule_net::conformance::{Options, Outcome, Report};
use ferrule_net::{Host, Level, Net, Receiver, Result, Sender};

/// A plugin that cargo has built as a dev-dependency, which puts it beside this program.
fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(format!("libnccl_net_{name}.so"))
}

/// An empty folder for one test.
fn folder(test: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("net").join(test.replace(' ', "-"));
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Compiles `source`, relative to this crate, into the shared library `output`.
fn compile(source: &str, output: PathBuf, flags: &[&str]) -> PathBuf {
    let mut cc = Command::new(env::var("CC").unwrap_or("cc".into()));
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-shared", "-fPIC", "-Wall", "-Werror"]);
    cc.args(["-I../../plugins/example-c", source, "-o"]).arg(&output).args(flags);
    assert!(cc.status().unwrap().success(), "{cc:?} failed");
    output
}

/// Builds `tests/c/quirky.c` as `libnccl-net-<name>.so` in `folder`.
fn quirky(folder: &Path, name: &str, version: u32, quirk: &str) -> PathBuf {
    let flags = [format!("-DV={version}"), format!("-DQUIRK=\"{quirk}\"")];
    let output = folder.join(format!("libnccl-net-{name}.so"));
    compile("tests/c/quirky.c", output, &[&flags[0], &flags[1]])
}

/// C plugins share one logger, so tests that load them take turns.
fn c_logger() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<(Level, String)>>>);

impl Log {
    /// A host that logs here, and keeps TCP on loopback.
    fn host(&self, settings: &[(&str, &str)]) -> Host {
        let settings = Host::with_settings(&[&[("NCCL_SOCKET_IFNAME", "=lo")], settings].concat());
        let lines = self.0.clone();
        Host::new(
            move |level, line| lines.lock().unwrap().push((level, line.into())),
            move |name| settings.setting(name),
        )
    }

    fn at(&self, level: Level) -> String {
        let lines = self.0.lock().unwrap();
        lines.iter().filter(|line| line.0 == level).map(|line| format!("{}\n", line.1)).collect()
    }
}

fn host(settings: &[(&str, &str)]) -> Host {
    Log::default().host(settings)
}

fn options() -> Options {
    let mut options = Options::default();
    options.max_message = 5 << 20;
    options
}

fn check(net: Box<dyn Net>) -> Report {
    ferrule_net::conformance::run(net.into(), &options())
}

#[track_caller]
fn assert_conforms(net: Box<dyn Net>) {
    let report = check(net);
    assert!(report.findings.len() > 10, "{report}");
    assert!(report.findings.iter().all(|finding| finding.outcome == Outcome::Passed), "{report}");
}

#[track_caller]
fn assert_holds(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

fn wait<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(answer) = poll()? {
            return Ok(answer);
        }
        assert!(Instant::now() < deadline, "no answer in 60 s");
        std::thread::yield_now();
    }
}

fn pair(net: &dyn Net) -> (Box<dyn Sender>, Box<dyn Receiver>) {
    let (handle, mut listener) = net.listen(0).unwrap();
    let mut connector = net.connect(0, &handle).unwrap();
    let (mut sender, mut receiver) = (None, None);
    let both = wait(|| {
        sender = sender.take().map_or_else(|| connector.poll(), |it| Ok(Some(it)))?;
        receiver = receiver.take().map_or_else(|| listener.accept(), |it| Ok(Some(it)))?;
        Ok((sender.is_some() && receiver.is_some()).then_some(()))
    });
    both.map(|()| sender.zip(receiver).unwrap()).unwrap()
}
