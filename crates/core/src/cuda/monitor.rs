//! Watching kernels from outside.
//!
//! A call returns once it is launched, and the application may never ask for errors, so one thread
//! in each process looks at what all its ranks' kernels report. It makes no CUDA call. It finds
//! ranks that disagree or have gone, and writes waits in the journal; the watchdog does the rest.

use crate::journal::{self, Journal};
use crate::method::{disagreement, plain};
use crate::rank::Terms;
use crate::{Error, Result};
use ferrule_base::{Channel, Collective, ErrorKind, Fingerprint, Rank};
use ferrule_kernels::cuda::{Status, Wait};
use ferrule_transport::gpu::{Connections, Health, Piece};
use ferrule_transport::process::{self, PerProcess, lock};
use ferrule_transport::{Mailbox, Tag};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(50);
/// When a stuck collective is described to the peer that it waits for.
const COMPARISON: Duration = Duration::from_secs(1);
/// How long a peer's last slices may still be on the network after it is known to have gone.
const NETWORK_LAG: Duration = Duration::from_millis(400);
/// A broken connection is often a peer's failure seen second-hand. Its own account is better.
const ACCOUNT_WAIT: Duration = Duration::from_millis(250);
/// A wait that has not been reported for this long has probably ended, and for this long surely.
const STALE: Duration = Duration::from_millis(300);
const FORGOTTEN: Duration = Duration::from_secs(10);
const TAG: Tag = Tag::Gpu(1);

/// The thread runs while this is not empty, and only the thread empties it.
static WATCHED: PerProcess<Mutex<Vec<Arc<Monitor>>>> = PerProcess::new();

/// What a monitor needs of its rank.
pub(super) struct Duty {
    mailbox: Mailbox,
    pub journal: Arc<Journal>,
}

impl Duty {
    pub(super) fn new(terms: &Terms) -> Self {
        Self { mailbox: terms.fabric.mailbox.clone(), journal: Journal::new(terms) }
    }
}

/// Reaches a rank's running kernels from any thread.
pub(crate) struct Monitor {
    /// `None` once the engine has gone: the last holder of pinned memory frees it, which may block.
    watch: Mutex<Option<Watch>>,
    failure: OnceLock<Error>,
    gpu_bytes: AtomicU64,
}

struct Watch {
    duty: Duty,
    status: Piece,
    proxy: Arc<Health>,
    /// When the proxy was first seen to have failed.
    broken: Option<Instant>,
    /// The ranks that are reached without the network.
    neighbours: Vec<Rank>,
    /// By the number of the block that reports them.
    stalls: HashMap<(usize, Wait), Stall>,
    /// The collective that each of some peers last said it was stuck in, waiting for this rank.
    complaints: HashMap<Rank, Fingerprint>,
}

struct Stall {
    first: Instant,
    latest: Instant,
    has_complained: bool,
    /// When the peer was first known to be gone, and the wait's reports since.
    gone: Option<(Instant, u32)>,
}

impl Monitor {
    /// `status` is zeroed, and as long as a [`Status`].
    pub(super) fn start(duty: Duty, status: Piece, connections: &Connections) -> Result<Arc<Self>> {
        let ranks = (0..duty.mailbox.members().len() as u32).map(Rank);
        let watch = Watch {
            neighbours: ranks.filter(|peer| connections.is_neighbour(*peer)).collect(),
            duty,
            status,
            proxy: connections.health(),
            broken: None,
            stalls: HashMap::new(),
            complaints: HashMap::new(),
        };
        let gpu_bytes = AtomicU64::new(connections.device_bytes() as u64);
        let monitor =
            Arc::new(Self { watch: Mutex::new(Some(watch)), failure: OnceLock::new(), gpu_bytes });
        let mut watched = lock(WATCHED.get());
        if watched.is_empty() {
            process::spawn("ferrule-gpu", keep_watch)?;
        }
        watched.push(monitor.clone());
        Ok(monitor)
    }

    /// Ends every kernel of the rank that has to wait, now or later.
    pub(crate) fn abort(&self) {
        if let Some(watch) = &*lock(&self.watch) {
            status(&watch.status).abort.store(1, Ordering::Release);
        }
    }

    /// A failure that a kernel or the proxy has found. Every call asks, so it is cheap.
    #[inline]
    pub(crate) fn error(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    pub(crate) fn gpu_bytes(&self) -> u64 {
        self.gpu_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn set_gpu_bytes(&self, bytes: usize) {
        self.gpu_bytes.store(bytes as u64, Ordering::Relaxed);
    }

    /// Aborts, and stops watching.
    pub(super) fn retire(&self) {
        self.abort();
        *lock(&self.watch) = None;
    }

    /// Makes `error` the rank's failure, unless it has one. The watchdog makes it known.
    pub(super) fn fail(&self, error: &Error) {
        self.failure.get_or_init(|| error.clone());
    }
}

fn status(memory: &Piece) -> &Status {
    // SAFETY: the piece holds a `Status`, all of whose live fields are atomic.
    unsafe { memory.pointer().cast().as_ref() }
}

fn keep_watch() {
    loop {
        std::thread::sleep(TICK);
        let mut watched = lock(WATCHED.get());
        watched.retain(|monitor| lock(&monitor.watch).is_some());
        if watched.is_empty() {
            return;
        }
        let monitors = watched.clone();
        drop(watched);
        for monitor in monitors.iter().filter(|monitor| monitor.failure.get().is_none()) {
            let found = lock(&monitor.watch).as_mut().map(Watch::look);
            if let Some(Err(error)) = found {
                monitor.fail(&error);
            }
        }
    }
}

/// A stall as the journal has it, unless it seems to have ended.
fn entry((&(block, wait), stall): (&(usize, Wait), &Stall), now: Instant) -> Option<journal::Wait> {
    let (call, waited) = (plain(wait.call), stall.latest - stall.first);
    let is_transfer = call.signature()?.collective == Collective::SendRecv;
    // One report alone may be torn.
    (now - stall.latest < STALE && !waited.is_zero()).then_some(journal::Wait {
        peer: Rank(wait.peer),
        channel: if is_transfer { Channel::POINT_TO_POINT } else { Channel(block as u32) },
        call,
        is_numbered: block == 0,
        steps: (wait.steps.into(), None),
        waited,
    })
}

impl Watch {
    fn look(&mut self) -> Result<()> {
        let (mailbox, memory) = (self.duty.mailbox.clone(), self.status.clone());
        if status(&memory).abort.load(Ordering::Relaxed) != 0 {
            return Ok(());
        }
        if let Some(failure) = mailbox.failure().cloned() {
            return Err(failure.into());
        }
        while let Some(letter) = mailbox.try_receive_any(TAG) {
            let (peer, bytes, call) = letter.value()?;
            self.complaints.insert(Rank(peer), Fingerprint { bytes, call });
        }
        let failed = |error: Error| {
            error.context(format_args!("{} failed", mailbox.describe(mailbox.rank())))
        };
        let now = Instant::now();
        for (block, report) in status(&memory).reports.iter().enumerate() {
            if let Some((peer, ours, theirs)) = report.mismatch() {
                return Err(disagreement(&mailbox, Rank(peer), [ours, theirs]));
            }
            for wait in report.take_waits() {
                self.examine(block, wait, now).map_err(failed)?;
            }
        }
        self.stalls.retain(|_, stall| now - stall.latest < FORGOTTEN);
        self.duty.journal.set_waits(self.stalls.iter().filter_map(|each| entry(each, now)));
        let Some(failure) = self.proxy.failure() else { return Ok(()) };
        let since = *self.broken.get_or_insert(now);
        match failure.kind() == ErrorKind::Remote && now - since < ACCOUNT_WAIT {
            true => Ok(()),
            false => Err(failed(failure.clone().into())),
        }
    }

    fn examine(&mut self, block: usize, wait: Wait, now: Instant) -> Result<()> {
        let (mailbox, peer, call) = (&self.duty.mailbox, Rank(wait.peer), wait.call);
        let named = plain(call);
        let fresh = Stall { first: now, latest: now, has_complained: false, gone: None };
        let stall = self.stalls.entry((block, wait)).or_insert(fresh);
        let waited = now - stall.first;
        stall.latest = now;

        // A peer that has done its part may leave. Only a later report proves that the kernel has
        // looked again since.
        if let Some(absence) = mailbox.absence(peer) {
            let (since, reports) = stall.gone.get_or_insert((now, 0));
            *reports += 1;
            if *reports > 2 && (self.neighbours.contains(&peer) || now - *since >= NETWORK_LAG) {
                return Err(Error::from(absence).context(format_args!("in {named}")));
            }
        }
        // Ranks that disagree may have chosen different algorithms, and never get a slice to compare.
        // Every collective runs on block 0, so only its numbers are the calls' own.
        if block == 0 && waited >= COMPARISON {
            if !std::mem::replace(&mut stall.has_complained, true) {
                mailbox.send_value(
                    peer,
                    TAG,
                    &(mailbox.rank().0, call.bytes, call.call),
                    Vec::new(),
                );
            }
            let differs =
                |theirs: &Fingerprint| theirs.sequence() == call.sequence() && *theirs != call;
            if let Some((&other, &theirs)) =
                self.complaints.iter().find(|(_, theirs)| differs(theirs))
            {
                return Err(disagreement(mailbox, other, [call, theirs]));
            }
        }
        Ok(())
    }
}
