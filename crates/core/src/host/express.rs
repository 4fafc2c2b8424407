//! The short way for a small call that runs alone.
//!
//! The smallest take about as long as one cache miss, so queues, turns and tickets would double their
//! time. This walks the same schedule and sends the same slices with none of them, spinning right
//! at each connection. If a peer is late, the call carries on as an ordinary lane.

use super::planner::{Plan, Program};
use super::ports::{Blamed, Fault, Port};
use crate::call::Call;
use ferrule_base::Fingerprint;
use ferrule_base::step::{Geometry, Operand, Place, Schedule};
use ferrule_kernels::host::Pass;
use std::mem::MaybeUninit;
use std::ptr;

/// The most bytes in a slice. Beyond it, lending a buffer gains more than the short way does.
const LONGEST: u64 = 32 << 10;
/// The most sources, and the most sinks, in a step.
const WIDEST: usize = 16;

/// Whether one channel's part of a call is small and simple enough.
pub(super) fn suits(schedule: &Schedule, geometry: &Geometry) -> bool {
    let is_narrow = schedule
        .steps
        .iter()
        .all(|step| step.sources.max(step.sinks) as usize <= WIDEST && step.span == 1);
    let is_small = geometry.rounds == 1 && geometry.chunk <= LONGEST;
    is_narrow && is_small && schedule.lanes.len() == 1 && schedule.scratch == 0
}

/// Runs `call`, whose plan [`suits`], over ports that are idle and in shared memory. If a wait
/// outlasts `spins` polls, gives the step and repetition at which to carry on.
///
/// # Safety
/// The call's buffers are valid and otherwise unused.
#[inline(always)]
pub(super) unsafe fn run(
    call: &Call,
    fingerprint: Fingerprint,
    plan: &Plan,
    program: &Program,
    ports: &mut [Port],
    spins: u32,
) -> Blamed<Option<(u32, u32)>> {
    let (schedule, geometry, protocol) =
        (&program.schedule, &plan.first.geometry, plan.choice.protocol);
    let port_of = |operand: &Operand| program.ports[operand.index as usize].0;
    let is_peer = |operand: &&Operand| operand.place == Place::Peer;
    for (step, index) in schedule.steps.iter().zip(0..) {
        let (sources, sinks) = schedule.operands_of(step);
        for repetition in 0..step.repeat {
            let block = schedule.order[(step.first_block + repetition) as usize];
            let bytes = geometry.chunk(block, 0).1 as usize;
            let local = |place| match place {
                Place::Input => {
                    call.input.address.wrapping_add(block as usize * geometry.input_stride as usize)
                }
                _ => call
                    .output
                    .address
                    .wrapping_add(block as usize * geometry.output_stride as usize),
            };

            // Room first: it is rarely lacking, and this way nothing stands between the last
            // slice's arrival and its use. Only loans fail here, and a lane will find that.
            for number in sinks.iter().filter(is_peer).map(port_of) {
                if !spin(spins, || ports[number as usize].link.reserve(bytes) == Ok(true)) {
                    return Ok(Some((index, repetition)));
                }
            }
            for number in sources.iter().filter(is_peer).map(port_of) {
                let link = &mut ports[number as usize].link;
                if !spin(spins, || link.has_slice(bytes, protocol) == Ok(true)) {
                    return Ok(Some((index, repetition)));
                }
            }

            let (mut from, mut to, mut pre) =
                ([MaybeUninit::uninit(); WIDEST], [MaybeUninit::uninit(); WIDEST], None);
            for (place, (source, pointer)) in sources.iter().zip(&mut from).enumerate() {
                pointer.write(match source.place {
                    Place::Peer => {
                        let number = port_of(source);
                        ports[number as usize]
                            .take(fingerprint, bytes)
                            .map_err(|fault| (number, fault))?
                    }
                    own => {
                        pre = pre.or((step.pre && own == Place::Input).then_some(place));
                        ptr::with_exposed_provenance::<u8>(local(own))
                    }
                });
            }
            for (sink, pointer) in sinks.iter().zip(&mut to) {
                pointer.write(match sink.place {
                    Place::Peer => ports[port_of(sink) as usize].link.slot(bytes, protocol),
                    own => ptr::with_exposed_provenance_mut(local(own)),
                });
            }
            // SAFETY: that many pointers were written. Each chunk lies within its slot or its
            // buffer, which the caller vouches for, and the checker proves the rest.
            unsafe {
                let sources = std::slice::from_raw_parts(from.as_ptr().cast(), sources.len());
                let sinks = std::slice::from_raw_parts(to.as_ptr().cast(), sinks.len());
                plan.reducer.run(&Pass {
                    sources,
                    sinks,
                    bytes,
                    pre,
                    post: step.post,
                    stream: None,
                });
            }

            for number in sinks.iter().filter(is_peer).map(port_of) {
                let port = &mut ports[number as usize];
                port.link.publish(fingerprint, bytes, protocol);
                port.traffic.sent.add(bytes as u64);
            }
            for number in sources.iter().filter(is_peer).map(port_of) {
                ports[number as usize]
                    .link
                    .release()
                    .map_err(|error| (number, Fault::Link(error)))?;
            }
        }
    }
    Ok(None)
}

#[inline(always)]
fn spin(mut spins: u32, mut is_ready: impl FnMut() -> bool) -> bool {
    while !is_ready() {
        if spins == 0 {
            return false;
        }
        spins -= 1;
        std::hint::spin_loop();
    }
    true
}
