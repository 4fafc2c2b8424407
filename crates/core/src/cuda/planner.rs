//! From calls to tasks, with what is worth keeping between calls.

use super::logbook::{Load, Logbook, Meter};
use crate::Result;
use crate::call::{Call, Route, Span};
use crate::method::Method;
use crate::rank::collnet::Groups;
use crate::raw::{Scalar, Tuning};
use crate::strategy::{Role, Strategy};
use ferrule_base::step::Schedule;
use ferrule_base::{Algorithm, Channel, Collective, Fingerprint, Protocol, Rank, Signature};
use ferrule_cuda::Capture;
use ferrule_graph::{Choice, Machine, geometry};
use ferrule_kernels::cuda::{Breadth, Factor, Surroundings, Task, WorkList, assemble};
use ferrule_kernels::host::Scaling;
use ferrule_transport::gpu::{Connections, Sizes};
use std::collections::HashMap;
use std::ops::Range;

/// Kinds of call whose tasks are kept. A program with ever-changing sizes starts afresh at this many.
const REMEMBERED: usize = 512;

/// What all ranks have agreed on.
pub(super) struct Plan {
    pub strategy: Strategy,
    pub sizes: Sizes,
    pub salt: u64,
    pub groups: Groups,
}

/// The programs of one role on a run of channels.
struct Programs {
    /// The schedule without its tables: all that cutting a call into chunks needs.
    outline: Schedule,
    /// A task with only the programs' fields set.
    task: Task,
    breadth: Breadth,
    /// For each channel.
    meters: Vec<Meter>,
}

/// A task that lacks only its call's buffers and scalar, and where it runs.
struct Part {
    task: Task,
    /// A stripe's block and queue.
    queue: Option<(u32, u32)>,
    channels: u32,
    threads: u32,
    method: Method,
    loads: Vec<Load>,
}

pub(super) struct Planner {
    pub plan: Plan,
    pub connections: Connections,
    pub logbook: Logbook,
    status: u64,
    programs: HashMap<(Role, Range<u32>), Programs>,
    /// The count of calls and the scratch of each collective channel that has been used.
    channels: HashMap<u32, (u64, u64)>,
    parts: HashMap<(Signature, Route), Vec<Part>>,
    /// Those of the latest call that had choices of its own.
    tuned: Vec<Part>,
}

impl Planner {
    /// `status` is the address of the rank's `Status`.
    pub(super) fn new(plan: Plan, connections: Connections, status: u64, logbook: Logbook) -> Self {
        let (programs, channels, parts, tuned) = Default::default();
        Self { plan, connections, logbook, status, programs, channels, parts, tuned }
    }

    fn parts_of(&mut self, call: &Call) -> Result<(&[Part], &mut Logbook)> {
        let key = (call.signature, call.route);
        if call.tuning != Tuning::default() {
            self.tuned = self.cut(call)?;
            return Ok((&self.tuned, &mut self.logbook));
        }
        if !self.parts.contains_key(&key) {
            if self.parts.len() == REMEMBERED {
                self.parts.clear();
            }
            let parts = self.cut(call)?;
            self.parts.insert(key, parts);
        }
        Ok((&self.parts[&key], &mut self.logbook))
    }

    /// Adds `call` to `list`, as the launch's rank number `seat`. Gives the threads that it wants.
    pub(super) fn add(
        &mut self,
        call: &Call,
        seat: u32,
        list: &mut WorkList,
        capture: Option<Capture>,
    ) -> Result<u32> {
        let Machine { ranks, deterministic, .. } = *self.plan.strategy.model.machine();
        let loans = self.connections.loans.clone();
        let (parts, logbook) = self.parts_of(call)?;
        logbook.record(call, parts[0].method, parts.iter().flat_map(|part| &part.loads));
        let (bits, factor) = match call.scalar {
            Scalar::Bits(bits) => (bits, Factor::Given),
            Scalar::At(address) => (0, Factor::At(address as u64)),
        };
        let scale = if deterministic { Scaling::deterministic } else { Scaling::new };
        // Each block of an all-to-all in place is overwritten while its peer may still be reading.
        let swaps = call.signature.collective == Collective::AllToAll && call.is_in_place();
        let lends = !swaps && parts.iter().any(|part| part.task.lends);
        let row = |Span { address, bytes }| match &loans {
            Some(loans) if lends && bytes > 0 => {
                loans.row(address as u64..(address + bytes) as u64, capture)
            }
            _ => Ok(0),
        };
        let rows = [row(call.input)?, row(call.output)?];
        for &Part { mut task, queue, channels, .. } in parts {
            task.input += call.input.address as u64;
            task.output += call.output.address as u64;
            (task.lends, task.loans) = (task.lends && lends, rows);
            if let Some((data, op)) = call.signature.reduction {
                task.set_reduction(data, op, scale(data, op, bits, ranks), factor);
            }
            match queue {
                Some((block, queue)) => list.push_stripe(seat, block, queue, task),
                None => list.push_collective(seat, channels, task),
            }
        }
        Ok(parts.iter().map(|part| part.threads).max().unwrap_or(0))
    }

    #[cold]
    fn cut(&mut self, call: &Call) -> Result<Vec<Part>> {
        let (signature, choice) = (&call.signature, &self.plan.strategy.choose(call));
        let role = Role::new(call, choice);
        match call.route {
            Route::Collective => {
                Ok(vec![self.part(signature, role, choice, 0..choice.channels)?])
            }
            _ => self.cut_transfer(signature, role, choice),
        }
    }

    /// A send or a receive is cut into stripes, each with a connection and so a queue of its own.
    fn cut_transfer(
        &mut self,
        signature: &Signature,
        role: Role,
        choice: &Choice,
    ) -> Result<Vec<Part>> {
        let Plan { strategy: Strategy { rank, ref layout, .. }, sizes, .. } = self.plan;
        let (ranks, slot) = (layout.ranks(), u64::from(sizes.fifo.slot_bytes));
        // Numbered by distance, so that an all-to-all spreads evenly over the blocks.
        let (peer, lane) = match role {
            Role::Send(peer) => (peer, 2 * ((peer.0 + ranks - rank.0) % ranks)),
            Role::Receive(peer) => (peer, 2 * ((rank.0 + ranks - peer.0) % ranks) + 1),
            _ => (rank, 0),
        };
        let most =
            if peer == rank || self.connections.is_neighbour(peer) { sizes.stripes } else { 1 };
        let stripes = signature.bytes.div_ceil(slot).min(most.into());
        let share = signature.bytes.div_ceil(stripes).next_multiple_of(256);

        let mut parts = Vec::new();
        for (stripe, start) in (0..).zip((0..signature.bytes).step_by(share as usize)) {
            let own = Signature { bytes: share.min(signature.bytes - start), ..*signature };
            let channel = sizes.stripe(stripe);
            let mut part = self.part(&own, role, choice, channel..channel + 1)?;
            part.task.fingerprint = Fingerprint::new(signature, 0);
            (part.task.input, part.task.output) = (start, start);
            // Lending makes a send wait for its receive, which one that fits its FIFO need not.
            part.task.lends &= own.bytes > slot;
            let block = sizes.first_transfer_block + (lane + stripe * 2) % sizes.transfer_blocks;
            part.queue = Some((block, lane * sizes.stripes + stripe));
            parts.push(part);
        }
        Ok(parts)
    }

    fn part(
        &mut self,
        signature: &Signature,
        role: Role,
        choice: &Choice,
        channels: Range<u32>,
    ) -> Result<Part> {
        let key = (role, channels.clone());
        if !self.programs.contains_key(&key) {
            let programs = self.programs(role, channels.clone())?;
            self.programs.insert(key.clone(), programs);
        }
        let Programs { ref outline, mut task, breadth, ref meters } = self.programs[&key];
        let cut = |channel| geometry(signature, outline, choice, Channel(channel));
        task.geometry = cut(channels.start);
        task.fingerprint = Method::from(choice).stamp(Fingerprint::new(signature, 0));
        task.lends = choice.protocol == Protocol::Simple;
        task.set_protocol(choice.protocol);
        let (rank, ranks) = (self.plan.strategy.rank, self.plan.strategy.layout.ranks());
        if matches!(role, Role::Collective(Collective::AllReduce, Algorithm::OneShot, _))
            && (0..ranks).map(Rank).all(|peer| peer == rank || self.connections.is_neighbour(peer))
        {
            task.set_one_shot(rank, ranks);
        }
        // A thread for each 16 bytes of a chunk, with LL128's eighth to spare; one for each operand.
        let threads = (task.geometry.chunk.div_ceil(14) as u32).next_multiple_of(32) * breadth.fan;
        let loads = channels.clone().zip(meters).map(|(channel, meter)| meter.load(&cut(channel)));
        Ok(Part {
            task,
            queue: None,
            channels: channels.len() as u32,
            threads: threads.saturating_add(breadth.operands),
            method: choice.into(),
            loads: loads.collect(),
        })
    }

    /// Assembles a program for each channel, and lays them out at equal distances.
    fn programs(&mut self, role: Role, channels: Range<u32>) -> Result<Programs> {
        let (mut all, mut meters, mut breadth) = (Vec::new(), Vec::new(), Breadth::default());
        let mut outline = Schedule::default();
        for channel in channels {
            let (schedule, words) = self.program(role, channel)?;
            meters.push(self.logbook.meter(&schedule, role.channel(Channel(channel))));
            breadth.cover(&schedule);
            (outline.blocks, outline.max_span) = (schedule.blocks, schedule.max_span);
            all.push(words);
        }
        // In whole cache lines, since each block writes its own.
        let stride = all.iter().map(Vec::len).max().unwrap_or(0).next_multiple_of(16);
        let bytes = all.len() * stride * size_of::<u64>();
        let original = self.connections.host_pool.take(bytes)?;
        for (number, words) in all.iter().enumerate() {
            // SAFETY: the piece is new and aligned, and has `stride` words for each program.
            unsafe {
                let place = original.pointer().cast::<u64>().add(number * stride);
                words.as_ptr().copy_to_nonoverlapping(place.as_ptr(), words.len());
            }
        }
        let mut task = Task::default();
        (task.original, task.cache) = (original.address(), self.zeros(bytes)?);
        task.program_words = stride as u32;
        Ok(Programs { outline, task, breadth, meters })
    }

    fn program(&mut self, role: Role, channel: u32) -> Result<(Schedule, Vec<u64>)> {
        let Plan { ref strategy, sizes, salt, .. } = self.plan;
        let mut schedule = strategy.schedule(role, Channel(channel));
        let (calls, scratch) = match (role, self.channels.get(&channel)) {
            (Role::Collective(..), Some(&shared)) => shared,
            (Role::Collective(..), None) => {
                let scratch = if strategy.layout.ranks() > 1 { sizes.scratch_bytes() } else { 0 };
                let shared = (self.zeros(size_of::<u64>())?, self.zeros(scratch)?);
                *self.channels.entry(channel).or_insert(shared)
            }
            _ => (self.zeros(size_of::<u64>())?, 0),
        };
        let surroundings =
            Surroundings { status: self.status, calls, scratch, salt, shape: sizes.fifo };
        // The spokesman is on another host, and so no other peer in a CollNet's schedule.
        let groups = &self.plan.groups;
        let spokesman =
            schedule.peers.last_mut().filter(|peer| **peer == Rank::COLLNET).map(|peer| {
                *peer = groups.spokesman(Channel(channel));
                *peer
            });
        let connect = |peer, direction| match spokesman == Some(peer) {
            true => {
                self.connections.collnet_link(channel, direction, || groups.take(Channel(channel)))
            }
            false => self.connections.link(peer, channel, direction),
        };
        let words = assemble(&schedule, &surroundings, connect)?;
        Ok((schedule, words))
    }

    /// Memory for this rank's kernels. A lone rank seldom launches one, and holds no device memory.
    fn zeros(&mut self, bytes: usize) -> Result<u64> {
        Ok(match self.plan.strategy.layout.ranks() {
            1 => self.connections.host_pool.take(bytes)?.address(),
            _ => self.connections.device_pool.take(bytes)?,
        })
    }
}
