//! The thread that looks after a process's network links, for as long as it has any.
//!
//! A rank's call may end while its last slices are still on their way. If the connection then
//! fails, they must be sent again while the rank computes, or waits on some other link.

use super::session::Session;
use crate::Result;
use crate::process::{self, PerProcess, lock};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Between rounds, while some link needs the thread and while none does.
const BUSY_NAP: Duration = Duration::from_millis(2);
const IDLE_NAP: Duration = Duration::from_millis(50);

/// A session that its user shares with the mender. `None` once the user has dropped it.
pub(super) type Shared = Arc<Mutex<Option<Session>>>;

#[derive(Default)]
struct Mender {
    sessions: Vec<Shared>,
    /// With the flag that ends it.
    thread: Option<(JoinHandle<()>, Arc<AtomicBool>)>,
}

static MENDER: PerProcess<Mutex<Mender>> = PerProcess::new();

pub(super) fn adopt(session: Session) -> Result<Shared> {
    let mut mender = lock(MENDER.get());
    if mender.thread.is_none() {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        mender.thread = Some((process::spawn("ferrule-mend", move || run(&stopped))?, stop));
    }
    let shared = Arc::new(Mutex::new(Some(session)));
    mender.sessions.push(shared.clone());
    Ok(shared)
}

/// Closes the session. The last takes the thread with it.
pub(super) fn dismiss(shared: &Shared) {
    drop(lock(shared).take());
    let mut mender = lock(MENDER.get());
    mender.sessions.retain(|other| !Arc::ptr_eq(other, shared));
    let is_last = mender.sessions.is_empty();
    if let Some((thread, stop)) = mender.thread.take_if(|_| is_last) {
        drop(mender);
        stop.store(true, Relaxed);
        thread.thread().unpark();
        let _ = thread.join();
    }
}

fn run(stop: &AtomicBool) {
    let (mut sessions, mut nap) = (Vec::with_capacity(64), IDLE_NAP);
    loop {
        thread::park_timeout(nap);
        if stop.load(Relaxed) {
            return;
        }
        sessions.extend_from_slice(&lock(MENDER.get()).sessions);
        nap = IDLE_NAP;
        for shared in sessions.drain(..) {
            // A user that keeps it locked is busy with it. One that is stuck soon takes naps.
            let Ok(mut session) = shared.try_lock() else { continue };
            if session.as_mut().is_some_and(|session| session.look_after(Instant::now())) {
                nap = BUSY_NAP;
            }
        }
    }
}
