//! From a call to the programs that carry it out, remembered so that a repeat costs a look-up.

use super::ports::{IN, OUT, Ports};
use crate::Result;
use crate::call::{Call, Route};
use crate::rank::Terms;
use crate::raw::Tuning;
use ferrule_base::step::{Geometry, Place, Schedule};
use ferrule_base::{Algorithm, Channel, Collective, Fingerprint, Rank, Signature, info};
use ferrule_graph::{self as graph, Choice, CostModel, Layout, Link, Machine};
use ferrule_transport::LOW_LATENCY_BYTES;
use std::collections::HashMap;

/// Plans that are remembered. A miss costs a few hundred nanoseconds and no allocation.
const CACHED_PLANS: usize = 256;

/// A schedule, bound to this rank's ports.
pub(super) struct Program {
    pub schedule: Schedule,
    /// For each of the schedule's peers: its port, and the slices of one round in each direction.
    pub ports: Vec<(u32, [u64; 2])>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ProgramKey {
    Collective(Collective, Algorithm, Rank, Channel),
    Send(Rank),
    Receive(Rank),
    Copy,
}

/// How a call is carried out, with its first channel's part ready.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    key: (Signature, Route, Option<Tuning>),
    pub choice: Choice,
    pub first: Part,
}

/// One channel's share of a call.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// Its index in [`Planner::programs`].
    pub program: u32,
    pub geometry: Geometry,
}

pub(super) struct Planner {
    rank: Rank,
    layout: Layout,
    model: CostModel,
    plans: Box<[Option<Plan>; CACHED_PLANS]>,
    numbers: HashMap<ProgramKey, u32>,
    pub programs: Vec<Program>,
}

impl Planner {
    pub(super) fn new(terms: &Terms) -> Result<Self> {
        let mut machine = terms.limit(Machine::host(terms.size, terms.host_count()));
        let slot = terms.fabric.slot_bytes as u64;
        machine.slot_bytes = [slot.min(LOW_LATENCY_BYTES as u64), 0, slot];
        if !terms.fabric.shared_memory {
            machine.inside = Link::TCP;
        }
        let layout = Layout::new(&terms.hosts);
        terms.log_channels(&layout, 1);
        Ok(Self {
            rank: terms.rank,
            layout,
            model: CostModel::new(machine),
            plans: Box::new([None; CACHED_PLANS]),
            numbers: HashMap::new(),
            programs: Vec::new(),
        })
    }

    pub(super) fn model(&self) -> &CostModel {
        &self.model
    }

    pub(super) fn forget(&mut self) {
        self.plans.fill(None);
        self.numbers.clear();
        self.programs.clear();
    }

    #[inline]
    pub(super) fn plan(&mut self, call: &Call, ports: &mut Ports) -> Plan {
        let peer = match call.route {
            Route::Send(peer) => 2 * u64::from(peer.0) + 1,
            Route::Receive(peer) => 2 * u64::from(peer.0) + 2,
            Route::Collective | Route::Copy => 0,
        };
        let words = Fingerprint::new(&call.signature, peer);
        let mixed = (words.bytes ^ words.call.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let place = (mixed >> (u64::BITS - CACHED_PLANS.ilog2())) as usize;
        match self.plans[place] {
            Some(plan) if plan.key == (call.signature, call.route, call.tuning) => plan,
            _ => {
                let plan = self.make_plan(call, ports);
                *self.plans[place].insert(plan)
            }
        }
    }

    #[cold]
    fn make_plan(&mut self, call: &Call, ports: &mut Ports) -> Plan {
        let choice = call.choice(&self.model);
        let Choice { algorithm, protocol, channels, microseconds, .. } = choice;
        info!(
            Tuning,
            "{}: Algo {algorithm} proto {protocol} channels {channels} time {microseconds:.2} us",
            call.signature
        );
        let first = self.part(call, &choice, Channel(0), ports);
        Plan { key: (call.signature, call.route, call.tuning), choice, first }
    }

    pub(super) fn part(
        &mut self,
        call: &Call,
        choice: &Choice,
        channel: Channel,
        ports: &mut Ports,
    ) -> Part {
        let Signature { collective, root, .. } = call.signature;
        let key = match call.route {
            Route::Collective => {
                ProgramKey::Collective(collective, choice.algorithm, root, channel)
            }
            Route::Send(peer) => ProgramKey::Send(peer),
            Route::Receive(peer) => ProgramKey::Receive(peer),
            Route::Copy => ProgramKey::Copy,
        };
        let program = *self.numbers.entry(key).or_insert_with(|| {
            let (schedule, channel) = match key {
                ProgramKey::Collective(collective, algorithm, root, channel) => (
                    graph::schedule(&self.layout, collective, algorithm, root, channel, self.rank),
                    channel,
                ),
                ProgramKey::Send(peer) => (graph::send_schedule(peer), Channel::POINT_TO_POINT),
                ProgramKey::Receive(peer) => {
                    (graph::receive_schedule(peer), Channel::POINT_TO_POINT)
                }
                ProgramKey::Copy => (graph::copy_schedule(), Channel::POINT_TO_POINT),
            };
            self.programs.push(Program::new(schedule, channel, ports));
            self.programs.len() as u32 - 1
        });
        let schedule = &self.programs[program as usize].schedule;
        Part { program, geometry: graph::geometry(&call.signature, schedule, choice, channel) }
    }
}

impl Program {
    fn new(schedule: Schedule, channel: Channel, ports: &mut Ports) -> Self {
        let mut bound: Vec<_> =
            schedule.peers.iter().map(|&peer| (ports.number(peer, channel), [0; 2])).collect();
        for step in &schedule.steps {
            let (sources, sinks) = schedule.operands_of(step);
            for (operands, direction) in [(sources, IN), (sinks, OUT)] {
                for operand in operands.iter().filter(|operand| operand.place == Place::Peer) {
                    bound[operand.index as usize].1[direction] += u64::from(step.repeat);
                }
            }
        }
        Self { schedule, ports: bound }
    }
}
