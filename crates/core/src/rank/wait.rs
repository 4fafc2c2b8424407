//! Waiting for work: the one policy of spinning, then yielding, then sleeping.

use super::RankState;
use crate::Result;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Some microseconds, which covers a peer that is merely a bit late.
const SPINS: u32 = 256;
/// Enough for the other ranks on a core to have their turns.
const SHORT_YIELDS: u32 = 8;
/// Yielding costs a peer nothing and keeps our latency low, but burns a core.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// A nap is this share of the wait so far, so that sleeping lengthens a wait by little.
const NAP_SHARE: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(5);

/// A short wait for one peer, which needs no clock and ends too soon to need the abort flag.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    spins: u32,
    yields: u32,
}

impl Patience {
    /// Where ranks share cores, for a small slice from another core, once the peers on ours have
    /// sent theirs. Yielding at once would only hand the core to a rank that is waiting too.
    pub(crate) const FOR_ANOTHER_CORE: Self = Self { spins: SPINS / 2, yields: SHORT_YIELDS };

    pub(crate) fn new(is_crowded: bool) -> Self {
        Self { spins: if is_crowded { 0 } else { SPINS }, yields: SHORT_YIELDS }
    }

    /// Lets a moment pass, or says that the wait is no longer short. A poll that `is_slow` itself
    /// needs no pause.
    #[inline(always)]
    pub(crate) fn pause(&mut self, is_slow: bool) -> bool {
        match self {
            Self { spins: 0, yields: 0 } => return false,
            Self { spins: 0, yields } => {
                *yields -= 1;
                std::thread::yield_now();
            }
            Self { spins, .. } => {
                *spins -= 1;
                if !is_slow {
                    std::hint::spin_loop();
                }
            }
        }
        true
    }
}

/// What one poll of a rank came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    Idle,
    Stuck,
    Moved,
}

/// Naps need no wake-up call, so a sender pays nothing for them and they work with any plugin.
pub(super) struct Backoff {
    spins: u32,
    spin_limit: u32,
    yielding_since: Option<Instant>,
    is_napping: bool,
}

impl Backoff {
    #[inline]
    pub(super) fn new(is_crowded: bool) -> Self {
        let spin_limit = Patience::new(is_crowded).spins;
        Self { spins: 0, spin_limit, yielding_since: None, is_napping: false }
    }

    /// Whether the wait is long enough for clocks and locks not to matter.
    #[inline]
    pub(super) fn is_slow(&self) -> bool {
        self.is_napping
    }

    #[inline]
    pub(super) fn after(&mut self, poll: Poll) {
        if poll == Poll::Moved {
            (self.spins, self.yielding_since, self.is_napping) = (0, None, false);
        } else if self.spins < self.spin_limit {
            self.spins += 1;
            std::hint::spin_loop();
        } else {
            self.step_aside();
        }
    }

    fn step_aside(&mut self) {
        let now = Instant::now();
        let waited = now - *self.yielding_since.get_or_insert(now);
        self.is_napping = waited >= YIELD_FOR;
        if self.is_napping {
            std::thread::sleep((waited / NAP_SHARE).min(LONGEST_NAP));
        } else {
            std::thread::yield_now();
        }
    }
}

/// A piece of a rank's work.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub rank: Arc<RankState>,
    pub(super) number: u64,
}

impl Ticket {
    /// A rank's first work: joining.
    pub(crate) fn init(rank: &Arc<RankState>) -> Self {
        Self { rank: rank.clone(), number: 1 }
    }

    /// How the work ended, once it has. From then on its buffers are not touched.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.rank.outcome(self.number)
    }

    /// Whether the call that started the work waits for it.
    pub(crate) fn is_blocking(&self) -> bool {
        if self.number == 1 { self.rank.init_blocks } else { self.rank.is_blocking() }
    }

    /// Whether the work needs other threads of this machine to run: peers, or the control thread.
    fn is_crowded(&self) -> bool {
        self.rank.membership.get().is_none_or(|member| member.is_crowded)
    }

    /// Polls the rank, unless the work has ended or another thread is at it.
    pub(super) fn poll(&self, attentive: bool) -> Poll {
        if self.outcome().is_some() {
            return Poll::Idle;
        }
        let Some(mut work) = self.rank.work.try_lock() else { return Poll::Stuck };
        self.rank.poll(&mut work, attentive)
    }
}

/// Drives all the tickets' ranks until all their work has ended, and gives the first error.
pub(crate) fn wait_for(tickets: &[Ticket]) -> Result<()> {
    let mut backoff = Backoff::new(tickets.iter().any(Ticket::is_crowded));
    while tickets.iter().any(|ticket| ticket.outcome().is_none()) {
        let polls = tickets.iter().map(|ticket| ticket.poll(backoff.is_slow()));
        match polls.max() {
            Some(Poll::Idle) | None => {}
            Some(poll) => backoff.after(poll),
        }
    }
    tickets.iter().filter_map(Ticket::outcome).collect()
}
