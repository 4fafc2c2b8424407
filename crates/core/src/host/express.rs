//! The short way for a small call that runs alone.
//!
//! The smallest take about as long as one cache miss, so queues, turns and tickets would double their
//! time. This sends the same slices as a lane would, from a copy of the schedule in which every
//! offset and port is worked out already, and spins right at each connection. If a peer is late, the
//! call carries on as an ordinary lane.

use super::planner::Program;
use super::ports::{Blamed, Fault, Port};
use crate::call::Call;
use ferrule_base::step::{Geometry, Place, Schedule};
use ferrule_base::{Fingerprint, Protocol};
use ferrule_kernels::host::{Pass, Reducer};
use std::mem::MaybeUninit;
use std::ptr;

/// The most bytes in a slice. Beyond it, lending a buffer gains more than the short way does.
const LONGEST: u64 = 32 << 10;
/// The most sources, and the most sinks, in a step.
const WIDEST: usize = 16;

/// Whether `$poll` gives `Ok(true)` within `$spins` more tries. A closure would not be inlined.
macro_rules! spin {
    ($spins:expr, $poll:expr) => {{
        let mut spins = $spins;
        loop {
            let is_ready = matches!($poll, Ok(true));
            if is_ready || spins == 0 {
                break is_ready;
            }
            spins -= 1;
            std::hint::spin_loop();
        }
    }};
}

/// A schedule, unrolled for one size of call. It is empty where the call does not suit.
#[derive(Default)]
pub(super) struct Itinerary {
    legs: Vec<Leg>,
    /// Each leg's sources, then its sinks.
    ends: Vec<End>,
}

/// One repetition of a step.
struct Leg {
    /// The step and the repetition.
    position: (u32, u32),
    sources: usize,
    sinks: usize,
    bytes: usize,
    pre: Option<usize>,
    post: bool,
}

/// A port's number, or an offset into one of the user's buffers.
#[derive(Clone, Copy)]
enum End {
    Port(u32),
    Input(usize),
    Output(usize),
}

/// What all legs of a running call share.
pub(super) struct Journey<'a> {
    pub call: &'a Call,
    pub fingerprint: Fingerprint,
    pub reducer: &'a Reducer,
    pub protocol: Protocol,
    /// Polls of a connection before the call gives up the short way.
    pub spins: u32,
    /// Whether some link holds slices back until it is flushed.
    pub flushes: bool,
}

/// Whether one channel's part of a call is small and simple enough.
fn suits(schedule: &Schedule, geometry: &Geometry) -> bool {
    let is_narrow = schedule
        .steps
        .iter()
        .all(|step| step.sources.max(step.sinks) as usize <= WIDEST && step.span == 1);
    let is_small = geometry.rounds == 1 && geometry.chunk <= LONGEST;
    is_narrow && is_small && schedule.lanes.len() == 1 && schedule.scratch == 0
}

impl Itinerary {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.legs.clear();
        self.ends.clear();
    }

    /// Fills an empty itinerary with the call's only part, if that suits.
    pub(super) fn unroll(&mut self, program: &Program, geometry: &Geometry, reducer: &Reducer) {
        let schedule = &program.schedule;
        if !suits(schedule, geometry) {
            return;
        }
        for (step, index) in schedule.steps.iter().zip(0..) {
            let (sources, sinks) = schedule.operands_of(step);
            let input = sources.iter().position(|source| source.place == Place::Input);
            for repetition in 0..step.repeat {
                let block = schedule.blocks_of(step, repetition)[0];
                let offset = |stride: u64| (u64::from(block) * stride) as usize;
                self.ends.extend(sources.iter().chain(sinks).map(|operand| match operand.place {
                    Place::Peer => End::Port(program.ports[operand.index as usize].0),
                    Place::Input => End::Input(offset(geometry.input_stride)),
                    Place::Output => End::Output(offset(geometry.output_stride)),
                    Place::Scratch => unreachable!("the schedule has no scratch"),
                }));
                self.legs.push(Leg {
                    position: (index, repetition),
                    sources: sources.len(),
                    sinks: sinks.len(),
                    bytes: geometry.chunk(block, 0).1 as usize,
                    pre: input.filter(|_| step.pre && reducer.has_pre()),
                    post: step.post && reducer.has_post(),
                });
            }
        }
    }

    /// Runs the call over ports that are idle, and in shared memory unless the journey `flushes`. If a
    /// wait lasts too long, gives the step and repetition at which to carry on.
    ///
    /// # Safety
    /// The call is the one that this was unrolled for, and its buffers are valid and otherwise unused.
    #[inline(always)]
    pub(super) unsafe fn run(
        &self,
        journey: &Journey,
        ports: &mut [Port],
    ) -> Blamed<Option<(u32, u32)>> {
        let mut rest = &self.ends[..];
        for leg in &self.legs {
            let ends;
            (ends, rest) = rest.split_at(leg.sources + leg.sinks);
            // SAFETY: the caller's promise.
            let has_run = unsafe {
                // The commonest shapes get code of their own, with no loops left in it.
                match *ends {
                    [End::Input(from), End::Port(to)] => {
                        leg.run(&[End::Input(from)], &[End::Port(to)], journey, ports)
                    }
                    [End::Port(from), End::Output(to)] => {
                        leg.run(&[End::Port(from)], &[End::Output(to)], journey, ports)
                    }
                    [End::Input(from), End::Output(to)] => {
                        leg.run(&[End::Input(from)], &[End::Output(to)], journey, ports)
                    }
                    [first, second, End::Output(to)] if leg.sources == 2 => {
                        leg.run(&[first, second], &[End::Output(to)], journey, ports)
                    }
                    _ => leg.run_any(ends, journey, ports),
                }
            };
            if !has_run? {
                return Ok(Some(leg.position));
            }
        }
        Ok(None)
    }
}

impl Leg {
    #[inline(never)]
    unsafe fn run_any(&self, ends: &[End], journey: &Journey, ports: &mut [Port]) -> Blamed<bool> {
        let (sources, sinks) = ends.split_at(self.sources);
        // SAFETY: the caller's promise.
        unsafe { self.run(sources, sinks, journey, ports) }
    }

    /// Runs the leg if its connections get ready in time, and says whether they did.
    #[inline(always)]
    unsafe fn run(
        &self,
        sources: &[End],
        sinks: &[End],
        journey: &Journey,
        ports: &mut [Port],
    ) -> Blamed<bool> {
        let (Self { bytes, pre, post, .. }, Journey { call, fingerprint, protocol, spins, .. }) =
            (self, journey);
        let (bytes, protocol) = (*bytes, *protocol);
        // Room first: it is rarely lacking, and this way nothing stands between the last slice's
        // arrival and its use. Only loans fail here, and a lane will find that.
        for &sink in sinks {
            if let End::Port(number) = sink {
                let link = &mut ports[number as usize].link;
                if !spin!(*spins, link.reserve(bytes)) {
                    return Ok(false);
                }
            }
        }
        for &source in sources {
            if let End::Port(number) = source {
                let link = &mut ports[number as usize].link;
                if !spin!(*spins, link.has_slice(bytes, protocol)) {
                    return Ok(false);
                }
            }
        }

        let at = |address: usize, offset| {
            ptr::with_exposed_provenance_mut::<u8>(address.wrapping_add(offset))
        };
        let (mut from, mut to) = ([MaybeUninit::uninit(); WIDEST], [MaybeUninit::uninit(); WIDEST]);
        for (&source, pointer) in sources.iter().zip(&mut from) {
            pointer.write(match source {
                End::Port(number) => {
                    let slice = ports[number as usize].take(*fingerprint, bytes);
                    slice.map_err(|fault| (number, fault))?
                }
                End::Input(offset) => at(call.input.address, offset),
                End::Output(offset) => at(call.output.address, offset),
            });
        }
        for (&sink, pointer) in sinks.iter().zip(&mut to) {
            pointer.write(match sink {
                End::Port(number) => ports[number as usize].link.slot(bytes, protocol),
                End::Input(offset) => at(call.input.address, offset),
                End::Output(offset) => at(call.output.address, offset),
            });
        }
        // SAFETY: that many pointers were written. Each chunk lies within its slot or its buffer,
        // which the caller vouches for, and the checker proves the rest.
        unsafe {
            let sources = std::slice::from_raw_parts(from.as_ptr().cast(), sources.len());
            let sinks = std::slice::from_raw_parts(to.as_ptr().cast(), sinks.len());
            journey.reducer.run(&Pass {
                sources,
                sinks,
                bytes,
                pre: *pre,
                post: *post,
                stream: None,
            });
        }

        for &sink in sinks {
            if let End::Port(number) = sink {
                let port = &mut ports[number as usize];
                port.link.publish(*fingerprint, bytes, protocol);
                port.traffic.sent.add(bytes as u64);
                if journey.flushes {
                    // The last flush reports a failure.
                    let _ = port.link.flush();
                }
            }
        }
        for &source in sources {
            if let End::Port(number) = source {
                let released = ports[number as usize].link.release();
                released.map_err(|error| (number, Fault::Link(error)))?;
            }
        }
        Ok(true)
    }
}
