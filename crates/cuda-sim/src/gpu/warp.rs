//! A warp: up to 32 threads that run together while they are at the same address.
//!
//! Threads that have diverged form separate paths. The path with the lowest address runs, so paths
//! meet again where their branches do. One that spins gives way to the others, as from Volta on.

use super::bus::{BlockMemory, Bus, WarpMemory};
use super::{Launch, System};
use crate::error::{Result, ensure};
use crate::isa::{ALL, Barrier, LANES, Lanes, Mask, Op, Reduction, Registers, Source, lanes_of};
use crate::ptx::Program;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    /// Has had its turn.
    Stalled,
    /// Waits for other threads of the warp.
    Meeting,
    AtBarrier(Arrival),
}

/// A warp's part in a barrier of its block.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Arrival {
    pub id: u32,
    pub expected: Option<u32>,
    pub waits: bool,
    /// The threads, and those of them whose predicate is true.
    pub voters: u32,
    pub ayes: u32,
}

#[derive(Clone, Copy)]
struct Path {
    pc: u32,
    lanes: Mask,
    state: State,
}

pub(super) struct Warp {
    registers: Registers,
    memory: WarpMemory,
    paths: Paths,
    /// The barrier at which the block has counted this warp.
    pub waits_at: Option<u32>,
}

/// What a warp did in its turn.
#[derive(Default)]
pub(super) struct Outcome {
    pub instructions: u64,
    pub progressed: bool,
    pub stalled: bool,
    pub arrival: Option<Arrival>,
}

impl Warp {
    pub(super) fn new(launch: &Launch, index: usize) -> Warp {
        let live = ALL >> (LANES - (launch.block.volume() - index * LANES).min(LANES));
        let all = vec![Path { pc: launch.kernel().entry, lanes: live, state: State::Ready }];
        Warp {
            registers: Registers::new(launch.kernel().needs),
            memory: WarpMemory::new(launch, index),
            paths: Paths { all, live, instructions: 0, quantum: 0, deadline: 0 },
            waits_at: None,
        }
    }

    pub(super) fn has_exited(&self) -> bool {
        self.paths.live == 0
    }

    pub(super) fn is_ready(&self) -> bool {
        self.paths.all.iter().any(|path| path.state == State::Ready)
    }

    /// Starts a new turn. Says whether the warp can do anything without the others.
    pub(super) fn wake(&mut self) -> bool {
        self.paths.wake(State::Stalled);
        self.is_ready()
    }

    /// The line of PTX at which the warp stands.
    pub(super) fn line(&self, program: &Program) -> Option<u32> {
        self.paths.all.first().map(|path| program.lines[path.pc as usize])
    }

    /// Runs until each path waits, or has run for `quantum` instructions.
    pub(super) fn run(
        &mut self,
        launch: &Launch,
        block: &mut BlockMemory,
        system: &mut System,
        quantum: u64,
    ) -> Result<Outcome> {
        let (program, paths) = (&*launch.program, &mut self.paths);
        let warp = &mut self.memory;
        let bus = Bus { launch, block, warp, system, stalled: false, progressed: false };
        let (registers, constants) = (&mut self.registers, &program.constants[..]);
        let lanes = &mut Lanes { registers, constants, active: 0, pc: 0, bus };
        let (live, mut stalled) = (paths.live, false);
        (paths.instructions, paths.quantum, paths.deadline) = (0, quantum, quantum);
        while let Some(path) = paths.take_next() {
            paths.follow(path, program, lanes).map_err(|error| {
                error.within(format_args!("PTX line {}", program.lines[lanes.pc as usize]))
            })?;
            stalled |= std::mem::take(&mut lanes.bus.stalled);
        }
        let progressed = lanes.bus.progressed || paths.live != live;
        let instructions = paths.instructions;
        Ok(Outcome { instructions, progressed, stalled, arrival: paths.arrival() })
    }

    /// Moves on from a barrier at which `ayes` of `voters` threads had a true predicate.
    pub(super) fn pass_barrier(&mut self, program: &Program, ayes: u32, voters: u32) {
        self.waits_at = None;
        for path in &mut self.paths.all {
            if let Op::Barrier(barrier) = &program.instructions[path.pc as usize].op {
                let (registers, lanes) = (&mut self.registers, path.lanes);
                let all = |holds: bool| if holds { ALL } else { 0 };
                match barrier.reduction {
                    Some(Reduction::Count { register, .. }) => {
                        registers.set(register, lanes, &[ayes.into(); LANES]);
                    }
                    Some(Reduction::All { predicate, .. }) => {
                        registers.set_predicate(predicate, lanes, all(ayes == voters));
                    }
                    Some(Reduction::Any { predicate, .. }) => {
                        registers.set_predicate(predicate, lanes, all(ayes > 0));
                    }
                    None => {}
                }
            }
            (path.pc, path.state) = (path.pc + 1, State::Ready);
        }
    }
}

struct Paths {
    all: Vec<Path>,
    /// The threads that have not exited.
    live: Mask,
    /// Counted from the start of the turn; at `deadline` the running path stalls.
    instructions: u64,
    deadline: u64,
    quantum: u64,
}

impl Paths {
    fn wake(&mut self, state: State) {
        self.all.iter_mut().filter(|p| p.state == state).for_each(|p| p.state = State::Ready);
    }

    fn add(&mut self, pc: u32, lanes: Mask, state: State) {
        if lanes != 0 {
            self.all.push(Path { pc, lanes, state });
        }
    }

    fn first_ready(&self) -> Option<u32> {
        self.all.iter().filter(|path| path.state == State::Ready).map(|path| path.pc).min()
    }

    /// Removes the ready path with the lowest address, merged with all that can go on from there.
    fn take_next(&mut self) -> Option<Path> {
        let mut next = Path { pc: self.first_ready()?, lanes: 0, state: State::Ready };
        self.all.retain(|path| {
            let joins = path.pc == next.pc && matches!(path.state, State::Ready | State::Meeting);
            next.lanes |= if joins { path.lanes } else { 0 };
            !joins
        });
        Some(next)
    }

    /// A warp arrives at a barrier once all its threads have.
    fn arrival(&self) -> Option<Arrival> {
        let State::AtBarrier(first) = self.all.first()?.state else { return None };
        self.all[1..].iter().try_fold(first, |sum, path| match path.state {
            State::AtBarrier(Arrival { id, voters, ayes, .. }) if id == sum.id => {
                Some(Arrival { voters: sum.voters + voters, ayes: sum.ayes + ayes, ..sum })
            }
            _ => None,
        })
    }

    /// Runs one path until it splits, waits or catches up with another, and puts it back.
    fn follow(&mut self, path: Path, program: &Program, lanes: &mut Lanes) -> Result {
        let (mut pc, threads) = (path.pc, path.lanes);
        let next_path = self.first_ready().unwrap_or(u32::MAX);
        let state = loop {
            if lanes.bus.stalled || self.instructions >= self.deadline {
                self.deadline = self.instructions + self.quantum;
                break State::Stalled;
            }
            if pc >= next_path {
                break State::Ready;
            }
            let instruction = &program.instructions[pc as usize];
            let active = threads & lanes.flag(instruction.guard);
            (lanes.active, lanes.pc) = (active, pc);
            self.instructions += 1;
            pc = match &instruction.op {
                _ if active == 0 => pc + 1,
                Op::Compute(action) => action(lanes).map(|()| pc + 1)?,
                Op::Branch(target) if active == threads => *target,
                op => {
                    self.add(pc + 1, threads & !active, State::Ready);
                    return self.divert(op, program, lanes);
                }
            };
        };
        self.add(pc, threads, state);
        Ok(())
    }

    /// Sends the active threads where an instruction that may split or hold them says.
    fn divert(&mut self, op: &Op, program: &Program, lanes: &mut Lanes) -> Result {
        let (pc, active) = (lanes.pc, lanes.active);
        match op {
            Op::Compute(_) => unreachable!("it runs in line"),
            Op::Branch(target) => self.add(*target, active, State::Ready),
            Op::Jump(targets) => {
                let targets = targets(lanes)?;
                lanes_of(active).for_each(|l| self.add(targets[l] as u32, 1 << l, State::Ready));
            }
            Op::Exit => {
                self.live &= !active;
                self.wake(State::Meeting);
            }
            Op::Together { members, action } => {
                if self.members(*members, lanes)? & !active == 0 {
                    action(lanes)?;
                    self.add(pc + 1, active, State::Ready);
                } else {
                    // Threads that wait here already may be the missing ones: merge and try again.
                    let merges = self.all.iter().any(|p| p.pc == pc && p.state == State::Meeting);
                    self.add(pc, active, if merges { State::Ready } else { State::Meeting });
                }
            }
            Op::WarpBarrier { members } => {
                let members = self.members(*members, lanes)?;
                self.add(pc, active, State::Meeting);
                let attends = |path: &Path| {
                    let op = &program.instructions[path.pc as usize].op;
                    let waits =
                        path.state == State::Meeting && matches!(op, Op::WarpBarrier { .. });
                    waits && path.lanes & members != 0
                };
                let present =
                    self.all.iter().filter(|p| attends(p)).fold(0, |all, p| all | p.lanes);
                for path in self.all.iter_mut().filter(|p| members & !present == 0 && attends(p)) {
                    (path.pc, path.state) = (path.pc + 1, State::Ready);
                }
            }
            Op::Barrier(barrier) => self.add(pc, active, State::AtBarrier(arrive(barrier, lanes)?)),
        }
        Ok(())
    }

    /// The live threads that the active ones must wait for.
    fn members(&self, masks: Source, lanes: &Lanes) -> Result<Mask> {
        let mut members = 0;
        for lane in lanes_of(lanes.active) {
            let mask = lanes.row(masks)[lane] as Mask;
            ensure!(mask >> lane & 1 == 1, ILLEGAL_INSTRUCTION, "mask {mask:#x} lacks lane {lane}");
            members |= mask;
        }
        Ok(members & self.live)
    }
}

fn arrive(barrier: &Barrier, lanes: &Lanes) -> Result<Arrival> {
    let value = |source| lanes.row(source)[lanes.active.trailing_zeros() as usize] as u32;
    let (id, expected) = (value(barrier.id), barrier.threads.map(value));
    ensure!(id < 16, ILLEGAL_INSTRUCTION, "there is no barrier {id}");
    if let Some(threads) = expected {
        let is_whole = threads > 0 && threads % 32 == 0;
        ensure!(is_whole, ILLEGAL_INSTRUCTION, "a barrier of {threads} threads is not whole warps");
    }
    let ayes = match barrier.reduction {
        Some(
            Reduction::Count { vote, .. }
            | Reduction::All { vote, .. }
            | Reduction::Any { vote, .. },
        ) => (lanes.flag(vote) & lanes.active).count_ones(),
        None => 0,
    };
    Ok(Arrival { id, expected, waits: barrier.waits, voters: lanes.active.count_ones(), ayes })
}
