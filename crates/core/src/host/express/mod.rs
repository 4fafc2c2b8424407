//! The short way for a small call that runs alone.
//!
//! The smallest take about as long as one cache miss, so queues, turns and tickets would double their
//! time. This sends the same slices as a lane would, from a copy of the schedule in which every
//! offset and port is worked out already, and waits right at each connection. If a peer is late, the
//! call carries on as an ordinary lane.

mod itinerary;

pub(super) use itinerary::Itinerary;

use super::Engine;
use super::planner::{Carrier, Plan};
use super::ports::Ports;
use crate::Result;
use crate::call::{Call, Route};
use itinerary::Journey;

/// How a call that was offered the express way fared.
pub(crate) enum Attempt {
    /// It has not started.
    Unsuited,
    /// It is now the running group.
    Started,
    Finished,
}

/// A call's sequence number, and the step and repetition at which it left the express way.
type Travelled = (u64, Option<(u32, u32)>);

impl Engine {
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
        let (program, ports) =
            (&self.planner.programs[plan.first.program as usize], &mut self.ports);
        let (sequence, position) = match program.carrier(ports) {
            // SAFETY: the caller's promise.
            Some(Carrier::Memory) => unsafe { travel(call, plan, itinerary, ports, false) }?,
            Some(Carrier::Network) => {
                // SAFETY: the caller's promise.
                let travelled = unsafe { travel_over_network(call, plan, itinerary, ports) }?;
                if let (sequence, None) = travelled {
                    self.wave.await_unsettled(program, plan.fingerprint(sequence), ports);
                }
                if !self.wave.is_empty() {
                    self.remaining = Some(0);
                    return Ok(Attempt::Started);
                }
                travelled
            }
            None => return Ok(Attempt::Unsuited),
        };
        let Some(position) = position else { return Ok(Attempt::Finished) };
        self.wave.add(call, Some(sequence), &mut self.planner, &mut self.ports);
        self.wave.skip_to(position);
        self.remaining = Some(0);
        Ok(Attempt::Started)
    }
}

/// Records `call` and runs it the express way.
///
/// # Safety
/// As [`Engine::submit`].
#[inline(always)]
unsafe fn travel(
    call: &Call,
    plan: &Plan,
    itinerary: &Itinerary,
    ports: &mut Ports,
    flushes: bool,
) -> Result<Travelled> {
    let sequence = ports.journal.record_collective(call, plan.method);
    let plain = plan.fingerprint(sequence);
    let journey = Journey {
        call,
        fingerprint: plan.method.stamp(plain),
        reducer: &plan.reducer,
        protocol: plan.choice.protocol,
        patience: ports.patience,
        flushes,
    };
    // SAFETY: the caller's promise.
    match unsafe { itinerary.run(journey, &mut ports.all) } {
        Ok(position) => Ok((sequence, position)),
        Err((port, fault)) => Err(ports.blame(port, plain, fault)),
    }
}

/// A second copy of [`travel`], so that the one for shared memory has no flushes in it.
#[inline(never)]
unsafe fn travel_over_network(
    call: &Call,
    plan: &Plan,
    itinerary: &Itinerary,
    ports: &mut Ports,
) -> Result<Travelled> {
    // SAFETY: the caller's promise.
    unsafe { travel(call, plan, itinerary, ports, true) }
}
