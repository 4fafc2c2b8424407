//! Walking one lane of a schedule: the host executor's inner loop.

mod lending;
mod operands;
mod turnaround;

use super::planner::{Part, Program};
use super::ports::{Blamed, Fault, IN, OUT, Port, Ports};
use crate::Result;
use ferrule_base::step::{self, Operand, Place, Step};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_kernels::host::Reducer;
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
    /// Whether the buffers are too large to be in the caches.
    pub is_cold: bool,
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

    /// Whether the operator's pre- or post-step changes what the step moves.
    #[inline]
    fn scales(&self, at: &Position<'_>) -> bool {
        let reducer = &self.task.reducer;
        at.step.pre && reducer.has_pre() || at.step.post && reducer.has_post()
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
                    let (loan, is_last) =
                        (ptr::with_exposed_provenance(loan), port.is_at_last_slice());
                    port.link.lend(fingerprint, loan, at.bytes, is_last)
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
