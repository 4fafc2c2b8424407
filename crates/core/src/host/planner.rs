//! From a call to the programs that carry it out, remembered so that a repeat costs a look-up.

use super::express::Itinerary;
use super::ports::{IN, OUT, Ports};
use crate::Result;
use crate::call::{Call, Route};
use crate::method::Method;
use crate::rank::Terms;
use crate::raw::Scalar;
use crate::strategy::{Role, Strategy};
use ferrule_base::step::{Geometry, Place, Schedule};
use ferrule_base::{Channel, Fingerprint, OpKind, Protocol, Rank, warn};
use ferrule_graph::{Choice, CostModel, Link, Machine, geometry};
use ferrule_kernels::host::Reducer;
use ferrule_transport::LOW_LATENCY_BYTES;
use std::cell::Cell;
use std::collections::HashMap;

/// Plans that are remembered. A miss costs a look at the cost model.
const CACHED_PLANS: usize = 256;

/// A schedule, bound to this rank's ports.
pub(super) struct Program {
    pub schedule: Schedule,
    /// For each of the schedule's peers: its port, and the slices of one round in each direction.
    pub ports: Vec<(u32, [u64; 2])>,
    carrier: Cell<Option<Carrier>>,
}

/// What a program's links go through.
#[derive(Clone, Copy)]
pub(super) enum Carrier {
    Memory,
    /// For some of them at least.
    Network,
}

/// How a call is carried out, with its first channel's part ready.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    key: Key,
    pub choice: Choice,
    pub first: Part,
    /// For any operator but one with a scalar.
    pub reducer: Reducer,
    pub method: Method,
}

impl Plan {
    /// That of the collective with this plan and this number.
    #[inline(always)]
    pub(super) fn fingerprint(&self, sequence: u64) -> Fingerprint {
        let (first, _) = self.key;
        Fingerprint { call: first.call | sequence << Fingerprint::SEQUENCE_SHIFT, ..first }
    }
}

/// A call's signature, with its route in place of a sequence number, and its tuning.
type Key = (Fingerprint, u32);

/// One channel's share of a call.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// Its index in [`Planner::programs`].
    pub program: u32,
    pub geometry: Geometry,
}

pub(super) struct Planner {
    strategy: Strategy,
    /// Each with its express way, whose memory the next plan in that place takes over. Empty until
    /// the first call, which many communicators never get.
    plans: Vec<(Option<Plan>, Itinerary)>,
    numbers: HashMap<(Role, Channel), u32>,
    pub programs: Vec<Program>,
    /// Buffers that are this large together are not in the caches, and would only push other data out.
    pub least_cold: usize,
}

impl Planner {
    pub(super) fn new(terms: &Terms) -> Result<Self> {
        let layout = terms.rails.layout(&terms.hosts);
        let mut machine = terms.rails.carry(terms.limit(Machine::host(terms.size, layout.hosts())));
        machine.fullest_host = layout.fullest_host();
        let slot = terms.fabric.slot_bytes as u64;
        machine.slot_bytes = [slot.min(LOW_LATENCY_BYTES as u64), 0, slot];
        if !terms.fabric.shared_memory {
            machine.inside = Link::TCP;
        }
        if terms.rank == Rank(0)
            && machine.allowed.protocols.contains(&(1 << Protocol::LowLatency128 as u8))
        {
            warn!("NCCL_PROTO asks for LL128, which only GPU ranks have; using another protocol");
        }
        terms.log_channels(&layout, machine.channels.min.min(machine.channels.max));
        Ok(Self {
            strategy: Strategy::new(terms, layout, machine),
            plans: Vec::new(),
            numbers: HashMap::new(),
            programs: Vec::new(),
            // Up to here enough of them stays cached to beat writing all of the output to memory.
            least_cold: 2 * terms.cache_bytes as usize,
        })
    }

    pub(super) fn model(&self) -> &CostModel {
        &self.strategy.model
    }

    /// The plan of `call`, if it is remembered.
    #[inline(always)]
    pub(super) fn recall(&self, call: &Call) -> Option<(&Plan, &Itinerary)> {
        let key = key(call);
        match self.plans.get(place(&key))? {
            (Some(plan), itinerary) if plan.key == key => Some((plan, itinerary)),
            _ => None,
        }
    }

    pub(super) fn plan(&mut self, call: &Call, ports: &mut Ports) -> Plan {
        if let Some((plan, _)) = self.recall(call) {
            return *plan;
        }
        let choice = self.strategy.choose(call);
        let first = self.part(call, &choice, Channel(0), ports);
        let plan = Plan {
            key: key(call),
            choice,
            first,
            reducer: self.reducer(call, 0),
            method: Method::from(&choice),
        };
        self.plans.resize_with(CACHED_PLANS, Default::default);
        let (kept, itinerary) = &mut self.plans[place(&plan.key)];
        itinerary.clear();
        let has_scalar = matches!(call.signature.reduction, Some((_, OpKind::PreMulSum)));
        if call.route == Route::Collective && choice.channels == 1 && !has_scalar {
            itinerary.unroll(
                &self.programs[first.program as usize],
                &first.geometry,
                &plan.reducer,
                self.strategy.model.machine().inside.kind,
            );
        }
        *kept.insert(plan)
    }

    /// The reducer of a call that is starting.
    ///
    /// # Safety
    /// A scalar that the call points to is readable.
    pub(super) unsafe fn starting_reducer(&self, call: &Call, plan: &Plan) -> Reducer {
        match (call.signature.reduction, call.scalar) {
            (Some((_, OpKind::PreMulSum)), Scalar::Bits(bits)) => self.reducer(call, bits),
            (Some((data, OpKind::PreMulSum)), Scalar::At(address)) => {
                // SAFETY: the caller's promise.
                self.reducer(call, unsafe {
                    Scalar::read(std::ptr::with_exposed_provenance(address), data)
                })
            }
            _ => plan.reducer,
        }
    }

    fn reducer(&self, call: &Call, scalar: u64) -> Reducer {
        let machine = self.strategy.model.machine();
        let new = if machine.deterministic { Reducer::deterministic } else { Reducer::new };
        call.signature
            .reduction
            .map_or(Reducer::COPY, |(data, op)| new(data, op, scalar, machine.ranks))
    }

    pub(super) fn part(
        &mut self,
        call: &Call,
        choice: &Choice,
        channel: Channel,
        ports: &mut Ports,
    ) -> Part {
        let role = Role::new(call, choice);
        let program = *self.numbers.entry((role, channel)).or_insert_with(|| {
            let schedule = self.strategy.schedule(role, channel);
            self.programs.push(Program::new(schedule, role.channel(channel), ports));
            self.programs.len() as u32 - 1
        });
        let schedule = &self.programs[program as usize].schedule;
        Part { program, geometry: geometry(&call.signature, schedule, choice, channel) }
    }
}

#[inline(always)]
fn key(call: &Call) -> Key {
    let route = match call.route {
        Route::Send(peer) => 2 * u64::from(peer.0) + 1,
        Route::Receive(peer) => 2 * u64::from(peer.0) + 2,
        Route::Collective | Route::Copy => 0,
    };
    (Fingerprint::new(&call.signature, route), call.tuning.word())
}

#[inline(always)]
fn place((words, _): &Key) -> usize {
    let mixed = (words.bytes ^ words.call.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed >> (u64::BITS - CACHED_PLANS.ilog2())) as usize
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
        Self { schedule, ports: bound, carrier: Cell::new(None) }
    }

    /// `None` while a link is being made, or if one leads to a CollNet.
    #[inline(always)]
    pub(super) fn carrier(&self, ports: &Ports) -> Option<Carrier> {
        self.carrier.get().or_else(|| self.find_carrier(ports))
    }

    #[cold]
    fn find_carrier(&self, ports: &Ports) -> Option<Carrier> {
        let mut links = self.ports.iter().map(|&(number, _)| &ports.all[number as usize].link);
        self.carrier.set(links.try_fold(Carrier::Memory, |so_far, link| match link.is_network() {
            true => Some(Carrier::Network),
            false => link.is_shared_memory().then_some(so_far),
        }));
        self.carrier.get()
    }
}
