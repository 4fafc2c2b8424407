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

use crate::Result;
use crate::call::{Call, Route};
use crate::journal::{Journal, Wait};
use crate::rank::Terms;
use express::{Itinerary, Journey};
use ferrule_base::Fingerprint;
use ferrule_graph::CostModel;
use ferrule_transport::Mailbox;
use planner::{Plan, Planner};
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

    /// Tries to run a call right away, with only short waits.
    ///
    /// # Safety
    /// As [`Self::submit`].
    #[inline(always)]
    pub(crate) unsafe fn attempt(&mut self, call: &Call) -> Result<Attempt> {
        let is_idle = self.groups.is_empty() && self.remaining.is_none();
        if !is_idle || call.route != Route::Collective || self.ports.journal.is_narrating() {
            return Ok(Attempt::Unsuited);
        }
        let Some((plan, itinerary)) = self.planner.recall(call).filter(|(_, way)| !way.is_empty())
        else {
            return Ok(Attempt::Unsuited);
        };
        if !self.planner.programs[plan.first.program as usize].is_in_memory {
            // SAFETY: the caller's promise.
            return unsafe { self.attempt_over_network(call) };
        }
        // SAFETY: the caller's promise.
        let journey = unsafe { travel::<false>(call, plan, itinerary, &mut self.ports) }?;
        self.carry_on(call, journey)
    }

    #[inline(never)]
    unsafe fn attempt_over_network(&mut self, call: &Call) -> Result<Attempt> {
        let (plan, _) = self.planner.recall(call).expect("it has just been recalled");
        let program = plan.first.program as usize;
        let program = &mut self.planner.programs[program];
        let mut links =
            program.ports.iter().map(|&(number, _)| &self.ports.all[number as usize].link);
        program.is_in_memory = links.clone().all(|link| link.is_shared_memory());
        if !links.all(|link| link.is_shared_memory() || link.is_network()) {
            return Ok(Attempt::Unsuited);
        }
        let (plan, itinerary) = self.planner.recall(call).expect("it has just been recalled");
        // SAFETY: the caller's promise.
        let journey = unsafe { travel::<true>(call, plan, itinerary, &mut self.ports) }?;
        let (sequence, None) = journey else { return self.carry_on(call, journey) };
        for &(number, _) in &self.planner.programs[plan.first.program as usize].ports {
            if self.ports.all[number as usize].link.flush() != Ok(true) {
                let fingerprint = Fingerprint::new(&call.signature, sequence);
                self.wave.await_port(number, fingerprint, &mut self.ports);
                self.remaining = Some(0);
            }
        }
        Ok(if self.remaining.is_some() { Attempt::Started } else { Attempt::Finished })
    }

    /// Leaves what the express way has not done to a lane.
    #[inline(always)]
    fn carry_on(&mut self, call: &Call, (sequence, position): Travelled) -> Result<Attempt> {
        let Some(position) = position else { return Ok(Attempt::Finished) };
        self.wave.add(call, Some(sequence), &mut self.planner, &mut self.ports);
        self.wave.skip_to(position);
        self.remaining = Some(0);
        Ok(Attempt::Started)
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

/// A call's sequence number, and the step and repetition at which it left the express way.
type Travelled = (u64, Option<(u32, u32)>);

/// Records `call` and runs it the express way.
///
/// # Safety
/// As [`Engine::submit`].
#[inline(always)]
unsafe fn travel<const FLUSHES: bool>(
    call: &Call,
    plan: &Plan,
    itinerary: &Itinerary,
    ports: &mut Ports,
) -> Result<Travelled> {
    let sequence = ports.journal.record_collective(call, plan.method);
    let plain = plan.fingerprint(sequence);
    let (fingerprint, reducer, protocol) =
        (plan.method.stamp(plain), &plan.reducer, plan.choice.protocol);
    let journey = Journey {
        call,
        fingerprint,
        reducer,
        protocol,
        patience: ports.patience,
        flushes: FLUSHES,
    };
    // SAFETY: the caller's promise.
    match unsafe { itinerary.run(journey, &mut ports.all) } {
        Ok(position) => Ok((sequence, position)),
        Err((port, fault)) => Err(ports.blame(port, plain, fault)),
    }
}
