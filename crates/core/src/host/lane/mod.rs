//! Walking one lane of a schedule: the host executor's inner loop.

mod turnaround;

use super::planner::{Part, Program};
use super::ports::{Blamed, Fault, IN, OUT, Port, Ports};
use super::stores::LEAST_STREAMED;
use crate::Result;
use ferrule_base::step::{self, Operand, Place, Step};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_kernels::host::{Pass, Reducer};
use std::ptr;

/// Steps that a lane may run before the others, and the abort flag, get a look in.
const STEPS_A_TURN: u32 = 64;

/// What all lanes of one call share.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub fingerprint: Fingerprint,
    /// The same, as its slices carry it.
    pub stamp: Fingerprint,
    pub input: usize,
    pub output: usize,
    pub reducer: Reducer,
    pub protocol: Protocol,
    pub is_in_place: bool,
    /// Whether peers may read the buffers where they lie.
    pub lends: bool,
    /// Whether the output is written past the caches.
    pub streams: bool,
    /// For a send or receive, its stage's queue of those to the same peer.
    pub queue: Option<usize>,
}

/// Memory that a stage's lanes share, kept from call to call.
#[derive(Default)]
pub(super) struct Workspace {
    /// For each peer of each running program, the slice numbers at which its turn comes.
    pub turns: Vec<[u64; 2]>,
    scratch: Vec<u8>,
    scratch_taken: usize,
    /// The running step's operands, as addresses, less the sinks that are lent to.
    sources: Vec<usize>,
    sinks: Vec<usize>,
    /// The place in `sinks`, and the port, of a slot that may be worth streaming to.
    cold: Option<(usize, u32)>,
}

impl Workspace {
    /// The offset of `bytes` of scratch that no other running call has.
    #[inline]
    pub(super) fn take_scratch(&mut self, bytes: u64) -> usize {
        let offset = self.scratch_taken;
        self.scratch_taken += bytes as usize;
        if self.scratch.len() < self.scratch_taken {
            self.scratch.resize(self.scratch_taken, 0);
        }
        offset
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.turns.clear();
        self.scratch_taken = 0;
    }
}

/// A lane of a running call, and how far it has got.
#[derive(Clone)]
pub(super) struct Lane {
    task: Task,
    part: Part,
    steps: step::Lane,
    first_turn: usize,
    scratch: usize,
    round: u64,
    step: u32,
    repetition: u32,
}

/// The step that a lane is at.
struct Position<'a> {
    program: &'a Program,
    step: &'a Step,
    sources: &'a [Operand],
    sinks: &'a [Operand],
    blocks: &'a [u32],
    /// The length of each slice that it moves.
    bytes: usize,
}

impl Position<'_> {
    /// The connections among `operands`: each one's place among the schedule's peers, and its port.
    #[inline]
    fn peers(&self, operands: &[Operand]) -> impl Iterator<Item = (usize, u32)> {
        let peers = operands.iter().filter(|operand| operand.place == Place::Peer);
        peers.map(|peer| (peer.index as usize, self.program.ports[peer.index as usize].0))
    }
}

impl Lane {
    #[inline]
    pub(super) fn new(
        task: Task,
        part: Part,
        steps: step::Lane,
        first_turn: usize,
        scratch: usize,
    ) -> Self {
        Self { task, part, steps, first_turn, scratch, round: 0, step: 0, repetition: 0 }
    }

    /// Passes over the steps that have been run already.
    pub(super) fn skip_to(&mut self, (step, repetition): (u32, u32)) {
        (self.step, self.repetition) = (step, repetition);
    }

    #[inline]
    pub(super) fn queue(&self) -> Option<usize> {
        self.task.queue
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.round == self.part.geometry.rounds
    }

    /// Runs steps until one has to wait, and says whether any ran.
    #[inline]
    pub(super) fn advance(
        &mut self,
        programs: &[Program],
        ports: &mut Ports,
        workspace: &mut Workspace,
    ) -> Result<bool> {
        for ran in 0..STEPS_A_TURN {
            let at = self.position(&programs[self.part.program as usize]);
            let has_run = match self.turnaround(&at, &mut ports.all, workspace) {
                Some(turnaround) => turnaround.try_run(self, &at, &mut ports.all, workspace),
                None => self.try_step(&at, &mut ports.all, workspace),
            };
            match has_run {
                Ok(true) => {}
                Ok(false) => return Ok(ran > 0),
                Err((port, fault)) => return Err(ports.blame(port, self.task.fingerprint, fault)),
            }
            if self.has_ended() {
                break;
            }
        }
        Ok(true)
    }

    /// The steps that it has run, and that it has in all.
    pub(super) fn progress(&self, programs: &[Program]) -> (u64, Option<u64>) {
        let steps = programs[self.part.program as usize].schedule.steps_of(self.steps);
        let runs = |steps: &[Step]| steps.iter().map(|step| u64::from(step.repeat)).sum::<u64>();
        let in_round = runs(&steps[..self.step as usize]) + u64::from(self.repetition);
        (self.round * runs(steps) + in_round, Some(self.part.geometry.rounds * runs(steps)))
    }

    /// Adds the ports whose peers keep this lane's step from running.
    pub(super) fn obstacles(
        &self,
        programs: &[Program],
        ports: &mut Ports,
        workspace: &Workspace,
        found: &mut Vec<(u32, Fingerprint)>,
    ) -> Result<()> {
        let at = self.position(&programs[self.part.program as usize]);
        for (operands, way) in [(at.sources, IN), (at.sinks, OUT)] {
            for (peer, number) in at.peers(operands) {
                let port = &mut ports.all[number as usize];
                if self.has_turn(port, peer, way, workspace) {
                    let blame = |error, ports: &Ports| {
                        ports.blame(number, self.task.fingerprint, Fault::Link(error))
                    };
                    if !self.is_ready(port, way, at.bytes).map_err(|error| blame(error, ports))? {
                        found.push((number, self.task.fingerprint));
                    }
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn position<'a>(&self, program: &'a Program) -> Position<'a> {
        let step = &program.schedule.steps[(self.steps.first_step + self.step) as usize];
        let (sources, sinks) = program.schedule.operands_of(step);
        let blocks = program.schedule.blocks_of(step, self.repetition);
        let geometry = &self.part.geometry;
        let (_, last) = geometry.chunk(blocks[blocks.len() - 1], self.round);
        let bytes = (blocks.len() as u64 - 1) * geometry.chunk + last;
        Position { program, step, sources, sinks, blocks, bytes: bytes as usize }
    }

    #[inline]
    fn move_on(&mut self, step: &Step) {
        self.repetition += 1;
        if self.repetition == step.repeat {
            (self.repetition, self.step) = (0, self.step + 1);
        }
        if self.step == self.steps.steps {
            (self.step, self.round) = (0, self.round + 1);
        }
    }

    #[inline]
    fn has_turn(&self, port: &Port, peer: usize, way: usize, workspace: &Workspace) -> bool {
        port.passed[way] >= workspace.turns[self.first_turn + peer][way]
    }

    #[inline]
    fn is_ready(
        &self,
        port: &mut Port,
        way: usize,
        bytes: usize,
    ) -> ferrule_transport::Result<bool> {
        if way == IN {
            port.link.has_slice(bytes, self.task.protocol)
        } else {
            port.link.reserve(bytes)
        }
    }

    /// Runs the step if all its connections are ready, and says whether they were.
    #[inline]
    fn try_step(
        &mut self,
        at: &Position<'_>,
        ports: &mut [Port],
        workspace: &mut Workspace,
    ) -> Blamed<bool> {
        if at.bytes >= ferrule_transport::LEAST_LOAN {
            self.wish(at, ports, workspace);
        }
        for (operands, way) in [(at.sources, IN), (at.sinks, OUT)] {
            for (peer, number) in at.peers(operands) {
                let port = &mut ports[number as usize];
                if !self.has_turn(port, peer, way, workspace)
                    || !self
                        .is_ready(port, way, at.bytes)
                        .map_err(|error| (number, Fault::Link(error)))?
                {
                    return Ok(false);
                }
            }
        }
        let loan = self.loan(at, workspace);
        self.open(at, loan, ports, workspace)?;
        self.reduce(at, ports, workspace);
        self.close(at, loan, ports).map(|()| true)
    }

    /// Has a slice that would only be copied to the output arrive there, where its link can do that.
    fn wish(&self, at: &Position<'_>, ports: &mut [Port], workspace: &mut Workspace) {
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

    /// The address of a local operand's chunk for piece `piece` of the step.
    #[inline]
    fn address(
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

    /// Whether the operator's pre- or post-step changes what the step moves.
    #[inline]
    fn scales(&self, at: &Position<'_>) -> bool {
        let reducer = &self.task.reducer;
        at.step.pre && reducer.has_pre() || at.step.post && reducer.has_post()
    }

    /// Where the step's result will lie for peers to read in place, if they may.
    #[inline]
    fn loan(&self, at: &Position<'_>, workspace: &mut Workspace) -> Option<usize> {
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
    fn lends_to(&self, port: &mut Port, at: &Position<'_>, loan: Option<usize>) -> bool {
        loan.is_some_and(|loan| {
            !(port.link.has_warm_slot() && self.would_rather_copy(at))
                && port.link.can_lend(ptr::with_exposed_provenance(loan), at.bytes)
        })
    }

    /// Whether the step's result lies in memory that the call writes, and goes to only one peer,
    /// who sends as much back.
    fn would_rather_copy(&self, at: &Position<'_>) -> bool {
        let is_input = matches!(at.sources, [Operand { place: Place::Input, .. }]);
        let is_exchange = at.program.ports.iter().all(|(_, slices)| slices[IN] == slices[OUT]);
        (self.task.is_in_place || !is_input) && is_exchange && at.peers(at.sinks).count() == 1
    }

    /// Finds the first piece of each operand, checking that each slice belongs to this call.
    #[inline]
    fn open(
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
    fn reduce(&self, at: &Position<'_>, ports: &mut [Port], workspace: &mut Workspace) {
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
                let pass =
                    Pass { sources, sinks, bytes: bytes as usize, pre, post: at.step.post, stream };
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

    /// Frees the slices that were read, first, so that those sent can carry the news, and moves on.
    #[inline]
    fn close(&mut self, at: &Position<'_>, loan: Option<usize>, ports: &mut [Port]) -> Blamed<()> {
        for (_, number) in at.peers(at.sources) {
            let port = &mut ports[number as usize];
            port.link.release().map_err(|error| (number, Fault::Link(error)))?;
            port.passed[IN] += 1;
        }
        let Task { stamp: fingerprint, protocol, .. } = self.task;
        for (_, number) in at.peers(at.sinks) {
            let port = &mut ports[number as usize];
            match loan.filter(|_| port.is_lending) {
                // SAFETY: the stage ends only once its ports are settled, and `loan` gives only
                // memory that nothing overwrites before the peer has read it.
                Some(loan) => unsafe {
                    port.link.lend(fingerprint, ptr::with_exposed_provenance(loan), at.bytes)
                },
                None => port.link.publish(fingerprint, at.bytes, protocol),
            }
            port.passed[OUT] += 1;
            port.traffic.sent.add(at.bytes as u64);
        }
        self.move_on(at.step);
        Ok(())
    }
}
