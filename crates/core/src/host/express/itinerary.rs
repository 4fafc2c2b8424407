//! A schedule unrolled for one size of call, and how each of its legs runs.

use crate::call::Call;
use crate::host::planner::Program;
use crate::host::ports::{Blamed, Fault, Port};
use crate::host::stores::LEAST_STREAMED;
use crate::rank::Patience;
use ferrule_base::step::{Geometry, Place, Schedule};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_graph::LinkKind;
use ferrule_kernels::host::{Pass, Reducer, copy_bytes};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

/// The most bytes in a slice. Beyond them, lending a buffer gains more than the short way does.
const LONGEST: u64 = 32 << 10;
const LONGEST_ON_NETWORK: u64 = (128 << 10) - 1;
/// The most sources, and the most sinks, in a step.
const WIDEST: usize = 16;
/// The longest slice for which spinning beats letting another rank have a shared core.
const LONGEST_SPUN_FOR: usize = 4 << 10;

/// Whether `$poll` gives `Ok(true)` within the journey's patience. A closure would not be inlined.
macro_rules! wait {
    ($journey:expr, $poll:expr) => {{
        let Journey { mut patience, flushes, .. } = $journey;
        loop {
            let is_ready = matches!($poll, Ok(true));
            if is_ready || !patience.pause(flushes) {
                break is_ready;
            }
        }
    }};
}

/// A schedule, unrolled for one size of call. It is empty where the call does not suit.
#[derive(Default)]
pub(in crate::host) struct Itinerary {
    legs: Vec<Leg>,
    /// Each leg's sources, then its sinks.
    ends: Vec<End>,
}

/// One repetition of a step.
struct Leg {
    shape: Shape,
    /// The step and the repetition.
    position: (u32, u32),
    bytes: usize,
    pre: Option<usize>,
    post: bool,
}

/// A leg's ends. The commonest get code of their own, with no loops left in it.
enum Shape {
    Send {
        from: usize,
        to: u32,
    },
    Receive {
        from: u32,
        to: usize,
    },
    Keep {
        from: usize,
        to: usize,
    },
    /// Our input and a peer's slice, or the other way round, into the output.
    Combine {
        own: usize,
        peer: u32,
        is_own_first: bool,
        to: usize,
    },
    /// These of the itinerary's ends, of which that many are sources.
    Any {
        ends: Range<usize>,
        sources: usize,
    },
}

/// A port's number, or an offset into one of the user's buffers.
#[derive(Clone, Copy)]
enum End {
    Port(u32),
    Input(usize),
    Output(usize),
}

/// What all legs of a running call share.
#[derive(Clone, Copy)]
pub(super) struct Journey<'a> {
    pub call: &'a Call,
    pub fingerprint: Fingerprint,
    pub reducer: &'a Reducer,
    pub protocol: Protocol,
    pub patience: Patience,
    /// Whether some link holds slices back until it is flushed.
    pub flushes: bool,
}

/// Whether one channel's part of a call is small and simple enough.
fn suits(schedule: &Schedule, geometry: &Geometry, link: LinkKind) -> bool {
    let is_narrow = schedule
        .steps
        .iter()
        .all(|step| step.sources.max(step.sinks) as usize <= WIDEST && step.span == 1);
    let longest = if link == LinkKind::Net { LONGEST_ON_NETWORK } else { LONGEST };
    let is_small = geometry.rounds == 1 && geometry.chunk <= longest;
    is_narrow && is_small && schedule.lanes.len() == 1 && schedule.scratch == 0
}

impl Itinerary {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    pub(in crate::host) fn clear(&mut self) {
        self.legs.clear();
        self.ends.clear();
    }

    /// Fills an empty itinerary with the call's only part, if that suits.
    pub(in crate::host) fn unroll(
        &mut self,
        program: &Program,
        geometry: &Geometry,
        reducer: &Reducer,
        link: LinkKind,
    ) {
        let schedule = &program.schedule;
        if !suits(schedule, geometry, link) {
            return;
        }
        for (step, index) in schedule.steps.iter().zip(0..) {
            let (sources, sinks) = schedule.operands_of(step);
            let input = sources.iter().position(|source| source.place == Place::Input);
            let pre = input.filter(|_| step.pre && reducer.has_pre());
            let post = step.post && reducer.has_post();
            for repetition in 0..step.repeat {
                let block = schedule.blocks_of(step, repetition)[0];
                let offset = |stride: u64| (u64::from(block) * stride) as usize;
                let first = self.ends.len();
                self.ends.extend(sources.iter().chain(sinks).map(|operand| match operand.place {
                    Place::Peer => End::Port(program.ports[operand.index as usize].0),
                    Place::Input => End::Input(offset(geometry.input_stride)),
                    Place::Output => End::Output(offset(geometry.output_stride)),
                    Place::Scratch => unreachable!("the schedule has no scratch"),
                }));
                let copies = pre.is_none() && !post;
                let shape = match self.ends[first..].split_at(sources.len()) {
                    (&[End::Input(from)], &[End::Port(to)]) if copies => Shape::Send { from, to },
                    (&[End::Port(from)], &[End::Output(to)]) if copies => {
                        Shape::Receive { from, to }
                    }
                    (&[End::Input(from)], &[End::Output(to)]) if copies => Shape::Keep { from, to },
                    (
                        &[End::Input(own), End::Port(peer)] | &[End::Port(peer), End::Input(own)],
                        &[End::Output(to)],
                    ) => Shape::Combine { own, peer, is_own_first: input == Some(0), to },
                    _ => Shape::Any { ends: first..self.ends.len(), sources: sources.len() },
                };
                let bytes = geometry.chunk(block, 0).1 as usize;
                self.legs.push(Leg { shape, position: (index, repetition), bytes, pre, post });
            }
        }
    }

    /// Runs the call over ports that are idle. If a wait lasts too long, gives the step and
    /// repetition at which to carry on.
    ///
    /// # Safety
    /// The call is the one that this was unrolled for, and its buffers are valid and otherwise unused.
    #[inline(always)]
    pub(super) unsafe fn run(
        &self,
        journey: Journey,
        ports: &mut [Port],
    ) -> Blamed<Option<(u32, u32)>> {
        for leg in &self.legs {
            // SAFETY: the caller's promise.
            if !unsafe { leg.run(&self.ends, journey, ports) }? {
                return Ok(Some(leg.position));
            }
        }
        Ok(None)
    }
}

impl Journey<'_> {
    #[inline(always)]
    fn input(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.call.input.address.wrapping_add(offset))
    }

    #[inline(always)]
    fn output(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.call.output.address.wrapping_add(offset))
    }

    #[inline(always)]
    fn publish(&self, port: &mut Port, bytes: usize) {
        port.link.publish(self.fingerprint, bytes, self.protocol);
        port.traffic.sent.add(bytes as u64);
        if self.flushes {
            // The last flush reports a failure.
            let _ = port.link.flush();
        }
    }
}

impl Leg {
    /// Runs the leg if its connections get ready in time, and says whether they did. One that fails
    /// meanwhile is left for a lane to find.
    #[inline(always)]
    unsafe fn run(&self, ends: &[End], journey: Journey, ports: &mut [Port]) -> Blamed<bool> {
        let (Self { bytes, pre, post, .. }, Journey { fingerprint, protocol, .. }) =
            (self, journey);
        let bytes = *bytes;
        // SAFETY: each chunk lies within its slot or its buffer, which the caller vouches for, and
        // the checker proves the rest.
        unsafe {
            match self.shape {
                Shape::Send { from, to } => {
                    let port = &mut ports[to as usize];
                    if !wait!(journey, port.link.reserve(bytes)) {
                        return Ok(false);
                    }
                    let (from, slot) = (journey.input(from), port.link.slot(bytes, protocol));
                    if bytes >= LEAST_STREAMED && port.link.has_cold_slot() {
                        port.stores.fill(&Reducer::COPY, &Pass::new(&[from], &[slot], bytes), 0);
                    } else {
                        copy_bytes(from, slot, bytes);
                    }
                    journey.publish(port, bytes);
                }
                Shape::Receive { from, to } => {
                    let port = &mut ports[from as usize];
                    if !wait!(journey, port.link.has_slice(bytes, protocol)) {
                        return Ok(false);
                    }
                    let slice = port.take(fingerprint, bytes).map_err(|fault| (from, fault))?;
                    copy_bytes(slice, journey.output(to), bytes);
                    port.link.release().map_err(|error| (from, Fault::Link(error)))?;
                }
                Shape::Keep { from, to } => {
                    copy_bytes(journey.input(from), journey.output(to), bytes)
                }
                Shape::Combine { own, peer, is_own_first, to } => {
                    let port = &mut ports[peer as usize];
                    if !wait!(journey, port.link.has_slice(bytes, protocol)) {
                        return Ok(false);
                    }
                    let slice = port.take(fingerprint, bytes).map_err(|fault| (peer, fault))?;
                    let own = journey.input(own).cast_const();
                    let sources = &if is_own_first { [own, slice] } else { [slice, own] };
                    let sinks = &[journey.output(to)];
                    journey.reducer.run(&Pass {
                        pre: *pre,
                        post: *post,
                        ..Pass::new(sources, sinks, bytes)
                    });
                    port.link.release().map_err(|error| (peer, Fault::Link(error)))?;
                }
                Shape::Any { ends: ref range, sources } => {
                    let (sources, sinks) = ends[range.clone()].split_at(sources);
                    return self.run_any(sources, sinks, &{ journey }, ports);
                }
            }
        }
        Ok(true)
    }

    #[inline(never)]
    unsafe fn run_any(
        &self,
        sources: &[End],
        sinks: &[End],
        journey: &Journey,
        ports: &mut [Port],
    ) -> Blamed<bool> {
        let (Self { bytes, pre, post, .. }, Journey { fingerprint, protocol, .. }) =
            (self, *journey);
        let bytes = *bytes;
        // Room first: it is rarely lacking, and this way nothing stands between the last slice's
        // arrival and its use.
        for number in numbers(sinks) {
            let port = &mut ports[number as usize];
            if !wait!(*journey, port.link.reserve(bytes)) {
                return Ok(false);
            }
        }
        // Peers that need our core come first, or they would wait while we spin for the others.
        let brief = if bytes <= LONGEST_SPUN_FOR && sources.len() > 2 {
            Patience::FOR_ANOTHER_CORE
        } else {
            journey.patience
        };
        for (is_elsewhere, patience) in [(false, journey.patience), (true, brief)] {
            for number in numbers(sources) {
                let port = &mut ports[number as usize];
                if port.is_elsewhere == is_elsewhere
                    && !wait!(
                        Journey { patience, ..*journey },
                        port.link.has_slice(bytes, protocol)
                    )
                {
                    return Ok(false);
                }
            }
        }

        let (mut from, mut to) = ([MaybeUninit::uninit(); WIDEST], [MaybeUninit::uninit(); WIDEST]);
        for (&source, pointer) in sources.iter().zip(&mut from) {
            pointer.write(match source {
                End::Port(number) => {
                    let slice = ports[number as usize].take(fingerprint, bytes);
                    slice.map_err(|fault| (number, fault))?
                }
                End::Input(offset) => journey.input(offset),
                End::Output(offset) => journey.output(offset),
            });
        }
        for (&sink, pointer) in sinks.iter().zip(&mut to) {
            pointer.write(match sink {
                End::Port(number) => ports[number as usize].link.slot(bytes, protocol),
                End::Input(offset) => journey.input(offset),
                End::Output(offset) => journey.output(offset),
            });
        }
        // SAFETY: that many pointers were written, and the rest is as in `run`.
        unsafe {
            let sources = std::slice::from_raw_parts(from.as_ptr().cast(), sources.len());
            let sinks = std::slice::from_raw_parts(to.as_ptr().cast(), sinks.len());
            journey.reducer.run(&Pass {
                pre: *pre,
                post: *post,
                ..Pass::new(sources, sinks, bytes)
            });
        }

        for number in numbers(sinks) {
            journey.publish(&mut ports[number as usize], bytes);
        }
        for number in numbers(sources) {
            let released = ports[number as usize].link.release();
            released.map_err(|error| (number, Fault::Link(error)))?;
        }
        Ok(true)
    }
}

/// The ports among `ends`.
#[inline(always)]
fn numbers(ends: &[End]) -> impl Iterator<Item = u32> {
    ends.iter().filter_map(|end| if let End::Port(number) = *end { Some(number) } else { None })
}
