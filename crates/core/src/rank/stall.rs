//! The watchdog: why work is stuck, and when to say so or give up.

use super::{Engine, RankState};
use crate::host::{self, Wait};
use crate::{Error, Result};
use ferrule_base::{ErrorKind, Rank, warn};
use ferrule_transport::Mailbox;
use std::time::{Duration, Instant};

/// The first warning; each further one comes after twice as long.
const FIRST_WARNING: Duration = Duration::from_secs(60);
/// How often a stuck rank tells those that it waits for which call it is in.
const NOTE_INTERVAL: Duration = Duration::from_millis(500);
const INIT_TIMEOUT: Duration = Duration::from_secs(1800);

/// What is known of the present lack of progress.
#[derive(Default)]
pub(super) struct Stall {
    since: Option<Instant>,
    warnings: u32,
    notes: u32,
    /// An awaited peer that has gone, and when that was first seen.
    gone: Option<(Rank, Instant)>,
}

impl Stall {
    #[inline]
    pub(super) fn clear(&mut self) {
        if self.since.is_some() {
            *self = Self::default();
        }
    }

    /// Called between polls that came to nothing.
    #[cold]
    pub(super) fn examine(&mut self, rank: &RankState, engine: &mut Engine) -> Result<()> {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        let limit = match (rank.settings.timeout, &*engine) {
            (None, Engine::Init(_)) => Some(INIT_TIMEOUT),
            (limit, _) => limit.filter(|limit| !limit.is_zero()),
        };
        if let Engine::Host(engine) = engine {
            let waits = engine.waits()?;
            self.compare_notes(engine, &waits, waited)?;
            self.look_for_the_gone(engine.mailbox(), &waits, now)?;
        }
        let seconds = waited.as_secs_f32();
        if limit.is_some_and(|limit| waited >= limit) {
            let words = format_args!(
                "timed out after {seconds:.1} s (NCCL_TIMEOUT) waiting for {}",
                awaited(engine)?
            );
            return Err(Error::new(ErrorKind::Timeout, words));
        }
        if waited >= FIRST_WARNING * (1 << self.warnings.min(20)) {
            self.warnings += 1;
            warn!("{} has waited {seconds:.0} s for {}", rank.name(engine), awaited(engine)?);
        }
        Ok(())
    }

    /// Ranks that disagree on a call may choose different algorithms, and then never read a slice of
    /// each other's. They do end up waiting for each other, so that is when they compare calls.
    fn compare_notes(
        &mut self,
        engine: &host::Engine,
        waits: &[Wait],
        waited: Duration,
    ) -> Result<()> {
        if waited >= NOTE_INTERVAL * (self.notes + 1) {
            self.notes += 1;
            waits.iter().for_each(|wait| engine.send_note(wait));
        }
        engine.read_notes()
    }

    /// A peer that has done its part may leave, so its absence is an error only if we still wait
    /// for it after another poll, and after its last slices have had time to arrive.
    fn look_for_the_gone(&mut self, mailbox: &Mailbox, waits: &[Wait], now: Instant) -> Result<()> {
        let mut absent = waits.iter().filter_map(|wait| Some((wait, mailbox.absence(wait.peer)?)));
        self.gone = match (absent.next(), self.gone) {
            (None, _) => None,
            (Some((wait, absence)), Some((peer, seen))) if peer == wait.peer => {
                if now - seen >= wait.lag {
                    return Err(Error::from(absence).context(format_args!("in {}", wait.call)));
                }
                self.gone
            }
            (Some((wait, _)), _) => Some((wait.peer, now)),
        };
        Ok(())
    }
}

/// Whom the engine waits for, in words.
fn awaited(engine: &mut Engine) -> Result<String> {
    Ok(match engine {
        Engine::Init(init) => init.awaited(),
        Engine::Host(engine) => {
            let waits = engine.waits()?;
            let words = waits
                .iter()
                .take(4)
                .map(|wait| format!("{} in {}", engine.mailbox().describe(wait.peer), wait.call));
            let more = if waits.len() > 4 { ", and more" } else { "" };
            words.collect::<Vec<_>>().join(", and ") + more
        }
        Engine::Cuda(_) | Engine::None => "its kernels to finish".into(),
    })
}
