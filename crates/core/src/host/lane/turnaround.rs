//! Running a round's last step and the next round's first in one sweep.
//!
//! Where one receives from a peer and the other sends to it, both use the same spare. Refilling each
//! of its lines as it is emptied overlaps the two steps' cache misses. A copy of the rank's own
//! share that follows them runs in the shadow of those misses.

use super::{Lane, Position, Workspace};
use crate::host::ports::{Blamed, Fault, IN, OUT, Port};
use ferrule_base::step::{Operand, Place, Step};
use ferrule_kernels::host::Refill;
use std::ptr;

/// The send that follows a lane's receive, and is ready to run.
pub(super) struct Turnaround<'a> {
    /// The lane, once it has received.
    next: Lane,
    send: Position<'a>,
    port: u32,
}

impl Lane {
    /// The send that can run along with the step `at`, if there is one.
    #[inline]
    pub(super) fn turnaround<'a>(
        &self,
        at: &Position<'a>,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Option<Turnaround<'a>> {
        let is_last = self.step + 1 == self.steps.steps && self.repetition + 1 == at.step.repeat;
        // In another round, the two cannot touch the same part of a buffer.
        if !is_last || self.round + 1 == self.part.geometry.rounds {
            return None;
        }
        let ([from], [Operand { place: Place::Output, .. }]) = (at.sources, at.sinks) else {
            return None;
        };
        let mut next = self.clone();
        next.move_on(at.step);
        let send = next.position(at.program);
        let ([Operand { place: Place::Input, .. }], [to]) = (send.sources, send.sinks) else {
            return None;
        };
        if from != to
            || to.place != Place::Peer
            || send.bytes != at.bytes
            || !self.is_plain(at)
            || !self.is_plain(&send)
        {
            return None;
        }
        let (peer, number) = send.peers(send.sinks).next()?;
        let port = &mut ports[number as usize];
        let is_ready = port.link.is_shared_memory()
            && [IN, OUT].into_iter().all(|way| self.has_turn(port, peer, way, workspace))
            && port.link.reserve(send.bytes) == Ok(true)
            && !next.lends_to(port, &send, next.loan(&send, workspace));
        is_ready.then_some(Turnaround { next, send, port: number })
    }

    /// The step after `send`, with its two addresses, if it copies this rank's own share within the
    /// caches. Two streams to memory in one sweep gain nothing.
    fn own_copy<'a>(
        &self,
        send: &Position<'a>,
        workspace: &mut Workspace,
    ) -> Option<(&'a Step, usize, usize)> {
        let mut next = self.clone();
        next.move_on(send.step);
        let at = next.position(send.program);
        let ([from], [to]) = (at.sources, at.sinks) else { return None };
        let suits = (from.place, to.place) == (Place::Input, Place::Output)
            && at.bytes == send.bytes
            && self.is_plain(&at)
            && !self.task.streams
            && !self.task.is_in_place;
        suits.then(|| {
            (at.step, next.address(&at, from, 0, workspace), next.address(&at, to, 0, workspace))
        })
    }

    fn is_plain(&self, at: &Position<'_>) -> bool {
        at.step.span == 1 && !self.scales(at)
    }
}

impl Turnaround<'_> {
    /// Runs both steps if the slice has arrived, and says whether it had.
    pub(super) fn try_run(
        self,
        lane: &mut Lane,
        receive: &Position<'_>,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Blamed<bool> {
        let Self { next, send, port: number } = self;
        let (port, bytes) = (&mut ports[number as usize], send.bytes);
        if !lane.is_ready(port, IN, bytes).map_err(|error| (number, Fault::Link(error)))? {
            return Ok(false);
        }
        let output = lane.address(receive, &receive.sinks[0], 0, workspace);
        let input = next.address(&send, &send.sources[0], 0, workspace);
        let slice = port.take(lane.task.stamp, bytes).map_err(|fault| (number, fault))?;
        let own = next.own_copy(&send, workspace);
        let refill = Refill {
            empty: (slice, ptr::with_exposed_provenance_mut(output)),
            fill: (ptr::with_exposed_provenance(input), port.link.slot(bytes, lane.task.protocol)),
            beside: own.map(|(_, from, to)| {
                (ptr::with_exposed_provenance(from), ptr::with_exposed_provenance_mut(to))
            }),
            bytes,
            streams: lane.task.streams,
            is_cold: lane.task.is_cold,
        };
        // SAFETY: as in `Lane::reduce`. The chunks are of different rounds, so do not overlap.
        unsafe { refill.run() };
        lane.close(receive, None, ports)?;
        lane.close(&send, None, ports)?;
        own.inspect(|(step, ..)| lane.move_on(step));
        Ok(true)
    }
}
