//! What the thread that polls a rank does while the work is stuck: it writes down whom it waits
//! for, and looks for peers that have gone. The [`watchdog`](super::watchdog) judges how long that
//! may last, except in init, when ranks cannot yet ask each other.

use super::watchdog::warning_time;
use super::{Engine, RankState};
use crate::host::Obstacle;
use crate::journal::Wait;
use crate::{Error, Result};
use ferrule_base::{ErrorKind, Rank, warn};
use ferrule_transport::Mailbox;
use std::time::{Duration, Instant};

const INIT_TIMEOUT: Duration = Duration::from_secs(1800);

/// What is known of the present lack of progress.
#[derive(Default)]
pub(super) struct Stall {
    since: Option<Instant>,
    warnings: u32,
    /// An awaited peer that has gone, and when that was first seen.
    gone: Option<(Rank, Instant)>,
}

impl Stall {
    #[inline]
    pub(super) fn clear(&mut self, rank: &RankState) {
        if self.since.is_some() {
            self.end(rank);
        }
    }

    #[cold]
    fn end(&mut self, rank: &RankState) {
        *self = Self::default();
        // A GPU rank's waits are its monitor's to write.
        rank.journal.get().filter(|_| rank.is_host()).inspect(|journal| journal.set_waits([]));
    }

    /// Called between polls that came to nothing.
    #[cold]
    pub(super) fn examine(&mut self, rank: &RankState, engine: &mut Engine) -> Result<()> {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        match engine {
            Engine::Host(engine) => {
                let obstacles = engine.obstacles()?;
                let waits = obstacles.iter().map(|obstacle| Wait { waited, ..obstacle.wait });
                engine.journal().set_waits(waits);
                self.look_for_the_gone(engine.mailbox(), &obstacles, now)
            }
            Engine::Init(init) => self.keep_time(rank, &init.name(), waited, || init.awaited()),
            // A kernel that waits for a peer is the watchdog's case, which has more to say.
            Engine::Cuda(engine) if !engine.journal().waits().is_empty() => {
                self.since = Some(now);
                Ok(())
            }
            Engine::Cuda(_) | Engine::None => {
                let name = rank.name(engine);
                self.keep_time(rank, &name, waited, || "its kernels to finish".into())
            }
        }
    }

    fn keep_time(
        &mut self,
        rank: &RankState,
        name: &str,
        waited: Duration,
        awaited: impl Fn() -> String,
    ) -> Result<()> {
        let unset = rank.membership.get().is_none().then_some(INIT_TIMEOUT);
        let limit = rank.settings.timeout.or(unset).filter(|limit| !limit.is_zero());
        let seconds = waited.as_secs_f32();
        if limit.is_some_and(|limit| waited >= limit) {
            let words = format_args!(
                "timed out after {seconds:.1} s (NCCL_TIMEOUT) waiting for {}",
                awaited()
            );
            return Err(Error::new(ErrorKind::Timeout, words));
        }
        if warning_time(&rank.settings, self.warnings).is_some_and(|time| waited >= time) {
            self.warnings += 1;
            warn!("{name} has waited {seconds:.0} s for {}", awaited());
        }
        Ok(())
    }

    /// A peer that has done its part may leave, so its absence is an error only if we still wait
    /// for it after another poll, and after its last slices have had time to arrive.
    fn look_for_the_gone(
        &mut self,
        mailbox: &Mailbox,
        obstacles: &[Obstacle],
        now: Instant,
    ) -> Result<()> {
        let absences =
            obstacles.iter().filter_map(|each| Some((each, mailbox.absence(each.wait.peer)?)));
        let first = absences.min_by_key(|(obstacle, _)| (obstacle.lag, obstacle.wait.peer));
        self.gone = match (first, self.gone) {
            (None, _) => None,
            (Some((Obstacle { wait, lag }, absence)), Some((peer, seen))) if peer == wait.peer => {
                if now - seen >= *lag {
                    return Err(Error::from(absence).context(format_args!("in {}", wait.call)));
                }
                self.gone
            }
            (Some((obstacle, _)), _) => Some((obstacle.wait.peer, now)),
        };
        Ok(())
    }
}
