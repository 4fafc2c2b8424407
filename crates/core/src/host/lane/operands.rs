//! Finding where a ready step's operands lie, and sweeping over them.

use super::{Lane, Position, Workspace};
use crate::host::ports::{Blamed, Port};
use crate::host::stores::LEAST_STREAMED;
use ferrule_base::step::{Operand, Place};
use ferrule_kernels::host::Pass;
use std::ptr;

impl Lane {
    /// The address of a local operand's chunk for piece `piece` of the step.
    #[inline]
    pub(super) fn address(
        &self,
        at: &Position<'_>,
        operand: &Operand,
        piece: usize,
        workspace: &mut Workspace,
    ) -> usize {
        let (geometry, block) = (&self.part.geometry, u64::from(at.blocks[piece]));
        let offset = geometry.start + self.round * geometry.chunk;
        match operand.place {
            Place::Input => {
                self.task.input.wrapping_add((block * geometry.input_stride + offset) as usize)
            }
            Place::Output => {
                self.task.output.wrapping_add((block * geometry.output_stride + offset) as usize)
            }
            Place::Scratch => {
                let chunk = (operand.index + self.repetition * at.step.span) as usize + piece;
                let start = self.scratch + chunk * geometry.chunk as usize;
                workspace.scratch.as_mut_ptr().expose_provenance() + start
            }
            Place::Peer => unreachable!("a connection has no address of its own"),
        }
    }

    /// Finds the first piece of each operand, checking that each slice belongs to this call.
    #[inline]
    pub(super) fn open(
        &self,
        at: &Position<'_>,
        loan: Option<usize>,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Blamed<()> {
        workspace.sources.clear();
        for source in at.sources {
            let address = if source.place == Place::Peer {
                let number = at.program.ports[source.index as usize].0;
                let slice = ports[number as usize].take(self.task.stamp, at.bytes);
                slice.map_err(|fault| (number, fault))?.expose_provenance()
            } else {
                self.address(at, source, 0, workspace)
            };
            workspace.sources.push(address);
        }
        workspace.sinks.clear();
        workspace.cold = None;
        for sink in at.sinks {
            let address = if sink.place == Place::Peer {
                let number = at.program.ports[sink.index as usize].0;
                let port = &mut ports[number as usize];
                port.is_lending = self.lends_to(port, at, loan);
                if port.is_lending {
                    continue;
                }
                if at.bytes >= LEAST_STREAMED && port.link.has_cold_slot() {
                    workspace.cold = Some((workspace.sinks.len(), number));
                }
                port.link.slot(at.bytes, self.task.protocol).expose_provenance()
            } else {
                let address = self.address(at, sink, 0, workspace);
                // The slice has arrived where it belongs.
                if workspace.sources == [address] && at.sources[0].place == Place::Peer {
                    continue;
                }
                address
            };
            workspace.sinks.push(address);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn reduce(&self, at: &Position<'_>, ports: &mut [Port], workspace: &mut Workspace) {
        let find = |operands: &[Operand], place| {
            operands.iter().position(|operand| operand.place == place)
        };
        let pre = if at.step.pre && self.task.reducer.has_pre() {
            find(at.sources, Place::Input)
        } else {
            None
        };
        for (piece, &block) in at.blocks.iter().enumerate() {
            if piece > 0 {
                self.next_piece(at, piece, workspace);
            }
            let (_, bytes) = self.part.geometry.chunk(block, self.round);
            if bytes == 0 || workspace.sinks.is_empty() {
                continue;
            }
            // Not where a peer is about to read it back.
            let has_all_sinks = workspace.sinks.len() == at.sinks.len();
            let stream = if self.task.streams && has_all_sinks {
                find(at.sinks, Place::Output)
            } else {
                None
            };
            // SAFETY: addresses and pointers have one layout. The geometry keeps each chunk within
            // its buffer, which the submitter vouched for, or within its slot or scratch; and the
            // checker proves that no two operands overlap in part or race.
            unsafe {
                let sources = &*(ptr::from_ref(&workspace.sources[..]) as *const [*const u8]);
                let sinks = &*(ptr::from_ref(&workspace.sinks[..]) as *const [*mut u8]);
                let pass = Pass {
                    sources,
                    sinks,
                    bytes: bytes as usize,
                    pre,
                    post: at.step.post,
                    stream,
                    is_cold: self.task.is_cold,
                    refill: self.refill(at, ports, workspace),
                };
                match workspace.cold.filter(|_| stream.is_none()) {
                    Some((slot, number)) => {
                        ports[number as usize].stores.fill(&self.task.reducer, &pass, slot)
                    }
                    None => self.task.reducer.run(&pass),
                }
            }
        }
    }

    /// Moves each operand on to piece `piece`. Steps with several pieces lend nothing.
    fn next_piece(&self, at: &Position<'_>, piece: usize, workspace: &mut Workspace) {
        let next = |operand: &Operand, last: usize, workspace: &mut Workspace| match operand.place {
            Place::Peer => last + self.part.geometry.chunk as usize,
            _ => self.address(at, operand, piece, workspace),
        };
        for (index, source) in at.sources.iter().enumerate() {
            workspace.sources[index] = next(source, workspace.sources[index], workspace);
        }
        for (index, sink) in at.sinks.iter().enumerate() {
            workspace.sinks[index] = next(sink, workspace.sinks[index], workspace);
        }
    }
}
