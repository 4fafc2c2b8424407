//! When a step's slice can do without a copy: the peer reads it in place, or it arrives in place.

use super::{Lane, Position, Task, Workspace};
use crate::host::ports::{IN, OUT, Port};
use ferrule_base::step::{Operand, Place};
use std::ptr::{self, NonNull};

impl Lane {
    /// Has a slice that would only be copied to the output arrive there, where its link can do that.
    pub(super) fn wish(&self, at: &Position<'_>, ports: &mut [Port], workspace: &mut Workspace) {
        if let [Operand { place: Place::Peer, index, .. }] = *at.sources
            && let port = &mut ports[at.program.ports[index as usize].0 as usize]
            && port.link.is_network()
            && self.has_turn(port, index as usize, IN, workspace)
            && at.step.span == 1
            && !(at.step.post && self.task.reducer.has_post())
            && let Some(output) = at.sinks.iter().find(|sink| sink.place == Place::Output)
        {
            let to = ptr::with_exposed_provenance_mut(self.address(at, output, 0, workspace));
            // SAFETY: the step is free to write that chunk as soon as the slice has come.
            unsafe { port.link.wish(self.task.stamp, to, at.bytes) };
        }
    }

    /// Where the step's result will lie for peers to read in place, if they may.
    #[inline]
    pub(super) fn loan(&self, at: &Position<'_>, workspace: &mut Workspace) -> Option<usize> {
        let Task { is_in_place, lends, .. } = &self.task;
        if at.bytes < ferrule_transport::LEAST_LOAN || at.step.span > 1 || !lends {
            return None;
        }
        let is_unchanged = !self.scales(at);
        let output = at.sinks.iter().find(|sink| sink.place == Place::Output);
        let place = match (at.sources, output) {
            // Nothing ever overwrites an input that is not also the output.
            ([input @ Operand { place: Place::Input, .. }], _) if is_unchanged && !is_in_place => {
                input
            }
            _ if !at.step.lend => return None,
            (_, Some(output)) => output,
            ([source], None) if is_unchanged => source,
            _ => return None,
        };
        Some(self.address(at, place, 0, workspace))
    }

    /// Whether the port's peer is to read the step's result at `loan`.
    #[inline]
    pub(super) fn lends_to(&self, port: &mut Port, at: &Position<'_>, loan: Option<usize>) -> bool {
        loan.is_some_and(|loan| {
            // A step that reduces can write that copy in the same sweep.
            let copies = port.link.has_warm_slot() && self.would_rather_copy(at)
                || at.sources.len() > 1 && port.is_at_last_slice() && port.link.copies_last_loan();
            !copies && port.link.can_lend(ptr::with_exposed_provenance(loan), at.bytes)
        })
    }

    /// A copy that a link wants of our last slice, and the slice from that peer for it to replace.
    ///
    /// # Safety
    /// The open step makes the copy.
    #[inline]
    pub(super) unsafe fn refill(
        &self,
        at: &Position<'_>,
        ports: &mut [Port],
        workspace: &Workspace,
    ) -> Option<(NonNull<u8>, *mut u8)> {
        if at.bytes < ferrule_transport::LEAST_LOAN || at.step.span > 1 {
            return None;
        }
        let sources = at.sources.iter().zip(&workspace.sources);
        sources.filter(|(it, _)| it.place == Place::Peer).find_map(|(peer, &slice)| {
            let port = &mut ports[at.program.ports[peer.index as usize].0 as usize];
            // SAFETY: as the caller promises.
            let loan = unsafe { port.link.refill(at.bytes) }?;
            Some((loan, ptr::with_exposed_provenance_mut(slice)))
        })
    }

    /// Whether the step's result lies in memory that the call writes, and goes to only one peer,
    /// who sends as much back.
    fn would_rather_copy(&self, at: &Position<'_>) -> bool {
        let is_input = matches!(at.sources, [Operand { place: Place::Input, .. }]);
        let is_exchange = at.program.ports.iter().all(|(_, slices)| slices[IN] == slices[OUT]);
        (self.task.is_in_place || !is_input) && is_exchange && at.peers(at.sinks).count() == 1
    }
}
