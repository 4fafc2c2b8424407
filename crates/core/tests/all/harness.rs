//! Starts ranks, and sees that no test waits for ever.

use ferrule::{Communicator, Config, ErrorKind, Result};
use std::panic::resume_unwind;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

const DEADLINE: Duration = Duration::from_secs(120);

/// The ways for two ranks of one process to reach each other.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transport {
    /// Large slices are read in the sender's buffer.
    Lending,
    /// All go through shared-memory FIFOs.
    Copying,
    Tcp,
    /// Hosts of two ranks each.
    Mixed,
}

impl Transport {
    pub(crate) const ALL: [Self; 4] = [Self::Lending, Self::Copying, Self::Tcp, Self::Mixed];

    pub(crate) fn config(self, rank: u32) -> Config {
        match self {
            Self::Lending => config(),
            Self::Copying => config().setting("NCCL_P2P_DISABLE", "1"),
            Self::Tcp => config().setting("NCCL_SHM_DISABLE", "1"),
            Self::Mixed => config().setting("NCCL_HOSTID", &format!("host{}", rank / 2)),
        }
    }
}

/// Host ranks on loopback, which say what they wait for before the deadline has to.
pub(crate) fn config() -> Config {
    Config::host().setting("NCCL_SOCKET_IFNAME", "lo").setting("NCCL_TIMEOUT", "60")
}

/// Runs `test`, and ends the process if it hangs: a stuck thread cannot be unwound.
pub(crate) fn in_time<T>(test: impl FnOnce() -> T) -> T {
    let name = thread::current().name().unwrap_or("a test").to_owned();
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
            // Past the test runner's capture, which would die with us.
            let words = format!("{name} has not ended in {DEADLINE:?}\n");
            let _ = std::io::Write::write_all(&mut std::io::stderr(), words.as_bytes());
            std::process::abort();
        }
    });
    test()
}

/// Runs the calling test's `body` in a process of its own, which no other test touches.
pub(crate) fn alone(body: impl FnOnce()) {
    const MARK: &str = "TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = in_time(|| again.output()).unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains(" 1 passed"), "{printed}{}", String::from_utf8_lossy(&output.stderr));
}

/// Runs `body` on a thread for each item, and gives the results in order.
pub(crate) fn threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let body = &body;
    in_time(|| {
        thread::scope(|scope| {
            let all = Vec::from_iter(items.into_iter().map(|item| scope.spawn(move || body(item))));
            all.into_iter().map(|one| one.join().unwrap_or_else(|p| resume_unwind(p))).collect()
        })
    })
}

/// Each rank's outcome of init.
pub(crate) fn join(size: u32, of: impl Fn(u32) -> Config + Sync) -> Vec<Result<Communicator>> {
    let id = config().unique_id().unwrap();
    threads(0..size, |rank| Communicator::with_config(&id, rank, size, &of(rank)))
}

/// Runs `body` on a thread for each rank of a new communicator.
pub(crate) fn ranks<T: Send>(
    size: u32,
    config: impl Fn(u32) -> Config + Sync,
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    threads(join(size, config), |world| body(world.unwrap()))
}

/// Asserts that a call failed in this way, with a message that holds all of `words`.
#[track_caller]
pub(crate) fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome else { panic!("it succeeded, but should have said {words:?}") };
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not in: {message}");
}

/// Asserts that `world` can still run a collective.
#[track_caller]
pub(crate) fn assert_works(world: &Communicator) {
    let mut data = [world.rank() + 1; 100];
    world.all_reduce_in_place(&mut data, ferrule::Op::Sum).unwrap();
    assert_eq!(data, [world.size() * (world.size() + 1) / 2; 100]);
}
