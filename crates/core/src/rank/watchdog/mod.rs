//! The watchdog: one thread a process, which looks at every rank ten times a second.
//!
//! A rank may be stuck in a call, on a GPU, or busy with anything else, so all that cannot wait for
//! the application happens here: ranks compare their calls ([`audit`]), long waits are explained and
//! ended ([`lateness`]), failures are printed, and `ferrule status` ([`server`]) and the dump
//! [`signal`] are answered. It makes no CUDA or plugin call, and ends with the last rank.

mod audit;
mod lateness;
mod server;
mod signal;

use super::{ABORTED, Membership, REVOKED, RankState};
use crate::journal::{Claim, trace};
use crate::status::Report;
use crate::{Error, Result};
use ferrule_base::{Rank, log};
use ferrule_transport::Tag;
use ferrule_transport::process::{self, PerProcess, lock};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub(super) use lateness::warning_time;

const TICK: Duration = Duration::from_millis(100);
/// How long other ranks' reports are kept.
const ANSWER_LIFE: Duration = Duration::from_secs(10);

/// The thread runs while this is not empty, and only the thread empties it.
static RANKS: PerProcess<Mutex<Vec<Weak<RankState>>>> = PerProcess::new();

/// What the watchdog keeps for one rank. Whoever holds it never waits for the rank's own lock.
#[derive(Default)]
pub(super) struct Ward {
    audit: audit::Audit,
    lateness: lateness::Lateness,
    answers: Answers,
}

/// Other ranks' latest reports, and when each came.
type Answers = HashMap<Rank, (Instant, Report)>;

/// What watchdogs write to each other, after the sender's rank.
#[derive(Serialize, Deserialize)]
enum Note {
    /// My latest collectives: compare them with yours.
    Calls(Vec<Claim>),
    /// Send me your report, with this many calls.
    Question(u32),
    Answer(Box<Report>),
}

impl Note {
    fn send(&self, member: &Membership, peer: Rank) {
        member.mailbox.send_value(peer, Tag::Watchdog, &(member.rank.0, self), Vec::new());
    }
}

/// Watches `rank` from now on.
pub(super) fn enrol(rank: Arc<RankState>) -> Result<Arc<RankState>> {
    log::set_device(rank.gpu_number().unwrap_or(0));
    rank.settings.trace_file.as_deref().map_or(Ok(()), trace::open)?;
    rank.settings.dump_signal.map_or(Ok(()), signal::catch)?;
    let mut ranks = lock(RANKS.get());
    if ranks.is_empty() {
        let server = server::Server::new();
        process::spawn("ferrule-watch", || keep_watch(server))?;
    }
    ranks.push(Arc::downgrade(&rank));
    Ok(rank)
}

/// This process's ranks.
pub(super) fn ranks() -> Vec<Arc<RankState>> {
    let all: Vec<_> = lock(RANKS.get()).iter().filter_map(Weak::upgrade).collect();
    all.into_iter().filter(|rank| rank.flags.load(Acquire) & ABORTED == 0).collect()
}

fn keep_watch(mut server: server::Server) {
    loop {
        std::thread::sleep(TICK);
        let is_signalled = signal::has_come();
        for rank in ranks() {
            let looked = catch_unwind(AssertUnwindSafe(|| {
                log::set_device(rank.gpu_number().unwrap_or(0));
                if is_signalled {
                    // One whose init has failed has nothing to show.
                    let _ = rank.dump("on FERRULE_DUMP_SIGNAL");
                }
                rank.look()
            }));
            let looked = looked.unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
            if let Some(error) = looked.err().filter(|_| !rank.is_given_up()) {
                rank.notice(error);
            }
        }
        server.poll();
        trace::flush();
        let mut ranks = lock(RANKS.get());
        ranks.retain(|rank| rank.strong_count() > 0);
        if ranks.is_empty() {
            return;
        }
    }
}

impl RankState {
    fn is_given_up(&self) -> bool {
        self.flags.load(Acquire) & (ABORTED | REVOKED) != 0
    }

    /// Gives the failure that the rank should have.
    fn look(&self) -> Result<()> {
        let Some((member, journal)) = self.joined().filter(|_| !self.is_given_up()) else {
            return Ok(());
        };
        // A rank that has failed still answers questions.
        let compared = self.read_notes();
        if self.failure.get().is_some() {
            return Ok(());
        }
        self.news().map_or(compared, Err)?;
        let (waits, now) = (journal.waits(), Instant::now());
        let Ward { audit, lateness, answers } = &mut *lock(&self.ward);
        answers.retain(|_, (came, _)| now - *came < ANSWER_LIFE);
        audit.tell(member, journal, &waits, now);
        lateness.examine(member, &self.settings, &waits, answers, now)
    }

    /// Deals with what other watchdogs have sent. An error if it shows that ranks disagree.
    pub(super) fn read_notes(&self) -> Result<()> {
        let Some((member, journal)) = self.joined() else { return Ok(()) };
        let mut ward = lock(&self.ward);
        while let Some(letter) = member.mailbox.try_receive_any(Tag::Watchdog) {
            let (peer, note): (u32, Note) = letter.value()?;
            match note {
                Note::Calls(claims) => ward.audit.hear(Rank(peer), claims),
                Note::Question(calls) => {
                    Note::Answer(Box::new(self.report(calls)?)).send(member, Rank(peer));
                }
                Note::Answer(report) => {
                    ward.answers.insert(Rank(peer), (Instant::now(), *report));
                }
            }
        }
        ward.audit.compare(member, journal)
    }

    /// Compares what has not been compared yet, as far as it can without waiting, before the rank leaves.
    pub(super) fn last_audit(&self) {
        let is_sound = !self.is_given_up() && self.failure.get().is_none();
        let Some((member, journal)) = self.joined().filter(|_| is_sound) else { return };
        if lock(&self.ward).audit.tell_neighbours(member, journal) {
            // So that of two ranks that leave together, one hears the other.
            member.mailbox.flush();
        }
        if let Err(disagreement) = self.read_notes() {
            self.notice(disagreement);
        }
    }
}
