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
mod stamp;

use crate::Result;
use crate::call::{Call, Route};
use crate::journal::{Journal, Wait};
use crate::rank::Terms;
use express::Journey;
use ferrule_base::Fingerprint;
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

/// How a call that was offered the express way fared.
pub(crate) enum Attempt {
    /// It has not started.
    Unsuited,
    /// It is now the running group.
    Started,
    Finished,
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

    /// Tries to run a call right away, polling each connection at most `spins` times.
    ///
    /// # Safety
    /// As [`Self::submit`].
    #[inline(always)]
    pub(crate) unsafe fn attempt(&mut self, call: &Call, spins: u32) -> Result<Attempt> {
        let is_idle = self.groups.is_empty() && self.remaining.is_none();
        let express = self.planner.recall(call).filter(|(_, way)| is_idle && !way.is_empty());
        let Some((plan, itinerary)) = express else {
            return Ok(Attempt::Unsuited);
        };
        let (program, ports) =
            (&self.planner.programs[plan.first.program as usize], &mut self.ports.all);
        let is_near =
            program.ports.iter().all(|&(number, _)| ports[number as usize].link.is_shared_memory());
        if !is_near || self.ports.journal.is_narrating() {
            return Ok(Attempt::Unsuited);
        }
        let sequence = self.ports.journal.record_collective(call, (&plan.choice).into());
        let fingerprint = Fingerprint::new(&call.signature, sequence);
        let (reducer, protocol) = (&plan.reducer, plan.choice.protocol);
        // SAFETY: the caller's promise.
        match unsafe {
            itinerary.run(
                &Journey {
                    call,
                    fingerprint: plan.stamp.on(fingerprint),
                    reducer,
                    protocol,
                    spins,
                },
                ports,
            )
        } {
            Ok(None) => Ok(Attempt::Finished),
            Ok(Some(position)) => {
                self.wave.add(call, Some(sequence), &mut self.planner, &mut self.ports);
                self.wave.skip_to(position);
                self.remaining = Some(0);
                Ok(Attempt::Started)
            }
            Err((port, fault)) => Err(self.ports.blame(port, fingerprint, fault)),
        }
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
