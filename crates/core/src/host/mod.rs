//! The host executor: one thread walks a rank's schedules, with SIMD on ordinary memory.
//!
//! Groups run one after another. Within a group, all sends and receives run at once, beside the
//! collectives, which go in *waves*: a large one alone, or several small ones that share no
//! buffer, so that their slices go out together.

mod express;
mod lane;
mod planner;
mod ports;
mod stage;
mod stores;

pub(crate) use express::Attempt;

use crate::Result;
use crate::call::{Call, Route};
use crate::journal::{Journal, Wait};
use crate::rank::Terms;
use ferrule_graph::CostModel;
use ferrule_transport::Mailbox;
use planner::Planner;
use ports::Ports;
use stage::Stage;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// The most collectives in a wave, and the most bytes in each of several.
const WAVE_CALLS: usize = 16;
const WAVE_BYTES: u64 = 32 << 10;

/// What one poll came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Stuck,
    Moved,
    /// The oldest group has ended.
    Finished,
}

/// A connection that holds work up.
pub(crate) struct Obstacle {
    pub wait: Wait,
    /// How long the peer's last slices may take to arrive once it has gone.
    pub lag: Duration,
}

pub(crate) struct Engine {
    planner: Planner,
    ports: Ports,
    /// The calls that have not started, and how many of them each group has.
    queue: VecDeque<Call>,
    groups: VecDeque<usize>,
    /// The calls at the head of `queue` that belong to the running group, if one is running.
    remaining: Option<usize>,
    wave: Stage,
    transfers: Stage,
}

impl Engine {
    pub(crate) fn new(terms: &Terms) -> Result<Self> {
        Ok(Self {
            planner: Planner::new(terms)?,
            ports: Ports::new(terms),
            queue: VecDeque::new(),
            groups: VecDeque::new(),
            remaining: None,
            wave: Stage::default(),
            transfers: Stage::default(),
        })
    }

    pub(crate) fn model(&self) -> &CostModel {
        self.planner.model()
    }

    pub(crate) fn mailbox(&self) -> &Mailbox {
        self.ports.mailbox()
    }

    pub(crate) fn journal(&self) -> &Arc<Journal> {
        &self.ports.journal
    }

    /// Queues one group's calls.
    ///
    /// # Safety
    /// Their buffers stay valid, and otherwise unused, until the group has finished or the engine
    /// is dropped.
    #[inline]
    pub(crate) unsafe fn submit(&mut self, calls: &[Call]) {
        self.queue.extend(calls);
        self.groups.push_back(calls.len());
    }

    /// Moves the oldest group along. There is one.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<Progress> {
        let mut remaining = self.remaining.unwrap_or_else(|| self.begin_group());
        let mut moved = false;
        if remaining > 0 && self.wave.is_empty() {
            remaining = self.begin_wave(remaining);
            moved = true;
        }
        for stage in [&mut self.wave, &mut self.transfers] {
            if !stage.is_empty() {
                moved |= stage.poll(&self.planner, &mut self.ports)?;
            }
        }
        let is_over = remaining == 0 && self.wave.is_empty() && self.transfers.is_empty();
        self.remaining = (!is_over).then_some(remaining);
        Ok(match (is_over, moved) {
            (true, _) => Progress::Finished,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Stuck,
        })
    }

    /// Starts the next group's sends and receives, and gives its number of calls.
    #[inline]
    fn begin_group(&mut self) -> usize {
        let calls = self.groups.pop_front().unwrap_or_default();
        for call in self.queue.range(..calls).filter(|call| call.route != Route::Collective) {
            self.transfers.add(call, None, &mut self.planner, &mut self.ports);
        }
        calls
    }

    /// Starts the next wave from the first `remaining` calls, and gives the number then left.
    #[inline]
    fn begin_wave(&mut self, remaining: usize) -> usize {
        let is_small = |call: &Call| call.signature.bytes <= WAVE_BYTES;
        let (mut taken, mut started) = (0, 0);
        for call in self.queue.range(..remaining) {
            if call.route == Route::Collective {
                let mut wave =
                    self.queue.range(..taken).filter(|call| call.route == Route::Collective);
                if started == WAVE_CALLS
                    || wave.any(|other| {
                        !is_small(other) || !is_small(call) || other.conflicts_with(call)
                    })
                {
                    break;
                }
                self.wave.add(call, None, &mut self.planner, &mut self.ports);
                started += 1;
            }
            taken += 1;
        }
        self.queue.drain(..taken);
        remaining - taken
    }

    /// What the running work waits for.
    pub(crate) fn obstacles(&mut self) -> Result<Vec<Obstacle>> {
        let mut obstacles = self.wave.obstacles(&self.planner, &mut self.ports)?;
        obstacles.extend(self.transfers.obstacles(&self.planner, &mut self.ports)?);
        Ok(obstacles)
    }
}
