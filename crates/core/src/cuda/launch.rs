//! Putting a group's calls on their streams.
//!
//! Each communicator gets one kernel. Ranks of it that share a context and a group share that
//! kernel, since two kernels are never promised to run together. Channels do not wait for each
//! other, so a collective that depends on an earlier one of its group starts a further kernel.

use super::engine::{Engine, Parts};
use crate::call::{Call, Route};
use crate::{Error, Result};
use ferrule_base::OpKind;
use ferrule_cuda::{Capture, Context, Profiler, StreamHandle};
use ferrule_kernels::cuda::{Launch, MAX_QUEUES, WorkList};
use std::cell::RefCell;
use std::ops::Range;

/// Enough to load a small program at one go.
const LEAST_THREADS: u32 = 128;

/// The most collectives in one kernel, which bounds the search for those that depend on each other.
const WAVE: usize = 256;

thread_local! {
    /// Kept for their memory.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    list: WorkList,
    staged: Vec<Staged>,
    /// The streams of all kernels.
    streams: Vec<StreamHandle>,
    /// For each rank of the group that is still to stage, its place in the group and its capture.
    waiting: Vec<(usize, Option<Capture>)>,
    /// The places of the ranks of all parties.
    seats: Vec<usize>,
}

/// The GPU ranks of a group, each with its calls.
type Work<'a, 'b> = [(&'a mut Engine, &'b [Call])];

/// Ranks that share their kernels.
#[derive(Clone)]
struct Party {
    seats: Range<usize>,
    capture: Option<Capture>,
}

/// Something that is ready to go on a stream.
struct Staged {
    /// By communicator, then by wave, then as staged.
    order: (u64, usize, usize),
    party: Party,
    what: What,
}

#[expect(clippy::large_enum_variant, reason = "a box would be an allocation for each launch")]
enum What {
    Kernel(Kernel),
    Copy(Call),
}

struct Kernel {
    /// It runs on the first, and is ordered on the rest.
    streams: Range<usize>,
    blocks: u32,
    threads: u32,
    is_express: bool,
    parameter: Launch,
}

/// Puts one group's calls, for all its GPU ranks, on their streams.
///
/// # Safety
/// The calls' buffers stay valid until their streams have run them.
pub(crate) unsafe fn launch(work: &mut Work) -> Result<()> {
    let _range = Profiler::attached().map(|profiler| profiler.range(title(work)));
    // One order on all ranks, since kernels on one stream run one after the other.
    work.sort_unstable_by_key(|(engine, _)| engine.parts.launcher.id);
    // SAFETY: the caller's promise.
    let mut run = |scratch: &mut Scratch| unsafe { scratch.launch_all(work) };
    // A thread that is exiting may have lost its own.
    SCRATCH
        .try_with(|kept| run(&mut kept.borrow_mut()))
        .unwrap_or_else(|_| run(&mut Scratch::default()))
}

/// What a profiler shows for a launch.
#[cold]
fn title(work: &Work) -> String {
    let mut calls = work.iter().flat_map(|(_, calls)| *calls);
    match calls.next() {
        Some(first)
            if work.iter().all(|(_, calls)| calls.len() == 1)
                && calls.all(|call| call.signature == first.signature) =>
        {
            format!("nccl{}", first.signature)
        }
        _ => format!(
            "ncclGroupEnd({} calls)",
            work.iter().map(|(_, calls)| calls.len()).sum::<usize>()
        ),
    }
}

fn stream_of(call: &Call) -> StreamHandle {
    // SAFETY: the caller of a GPU call vouches for its stream.
    unsafe { StreamHandle::from_raw(call.stream.handle) }
}

fn id_of(capture: Option<Capture>) -> Option<u64> {
    capture.map(|capture| capture.id())
}

/// The capture that all of one rank's calls are in.
fn capture_of(context: &Context, calls: &[Call]) -> Result<Option<Capture>> {
    let mut streams =
        calls.chunk_by(|a, b| stream_of(a) == stream_of(b)).map(|run| stream_of(&run[0]));
    let Some(first) = streams.next() else { return Ok(None) };
    let capture = Capture::of(context, first)?;
    for stream in streams {
        if id_of(Capture::of(context, stream)?) != id_of(capture) {
            return Err(Error::usage(
                "the streams of one communicator in one group must all be in the same graph capture, or all in none",
            ));
        }
    }
    Ok(capture)
}

fn collectives(calls: &[Call]) -> impl Iterator<Item = &Call> + Clone {
    calls.iter().filter(|call| call.route == Route::Collective)
}

/// The number of the first collective, if any, that cannot run with all those from `start` on.
fn wave_end(calls: &[Call], start: usize) -> Option<usize> {
    let wave = collectives(calls).skip(start);
    let ends = |(count, call): (usize, &Call)| {
        count == WAVE || wave.clone().take(count).any(|earlier| earlier.conflicts_with(call))
    };
    wave.clone().enumerate().position(ends).map(|count| start + count)
}

impl Scratch {
    unsafe fn launch_all(&mut self, work: &mut Work) -> Result<()> {
        self.waiting.clear();
        for (place, (engine, calls)) in work.iter().enumerate() {
            self.waiting.push((place, capture_of(&engine.parts.launcher.context, calls)?));
        }
        // SAFETY: the caller's promise.
        let launched = self.stage_all(work).and_then(|()| unsafe { self.launch_staged(work) });
        for (engine, _) in work {
            engine.parts.planner.logbook.launched();
            // Peers will wait for what was not launched, so these ranks cannot go on.
            let _ = launched.as_ref().inspect_err(|error| engine.monitor.fail(error));
        }
        launched
    }

    /// Makes everything ready before anything is launched. Staging may allocate, and the driver then
    /// waits for running kernels: one of this group's would be waiting for a rank yet to launch.
    fn stage_all(&mut self, work: &mut Work) -> Result<()> {
        self.staged.clear();
        self.seats.clear();
        self.streams.clear();
        while let Some(&(first, capture)) = self.waiting.first() {
            let kind = |&(place, capture): &(usize, Option<Capture>)| {
                let launcher = &work[place].0.parts.launcher;
                (launcher.id, launcher.context, id_of(capture))
            };
            let (together, start) = (kind(&(first, capture)), self.seats.len());
            let alike = self.waiting.extract_if(.., |rank| kind(rank) == together);
            self.seats.extend(alike.map(|(place, _)| place));
            let party = Party { seats: start..self.seats.len(), capture };
            together.1.enter(|| Ok(self.stage_party(work, &party)))??;
        }
        // A communicator's ranks take turns, or the first could fill its stream's queue and block.
        self.staged.sort_unstable_by_key(|staged| staged.order);
        Ok(())
    }

    fn stage_party(&mut self, work: &mut Work, party: &Party) -> Result<()> {
        for &place in &self.seats[party.seats.clone()] {
            let (engine, calls) = &mut work[place];
            engine.parts.planner.logbook.is_capturing = party.capture.is_some();
            for call in calls.iter().filter(|call| call.stream.launch_event != 0) {
                let context = engine.parts.launcher.context;
                // SAFETY: whoever made the call vouches for the event.
                unsafe { context.record(call.stream.launch_event, stream_of(call)) }?;
            }
        }
        let mut start = 0;
        while start < usize::MAX {
            let seats = self.seats[party.seats.clone()].iter();
            let end = seats.filter_map(|&place| wave_end(work[place].1, start)).min();
            let wave = start..end.unwrap_or(usize::MAX);
            start = wave.end;
            self.stage_wave(work, party, wave)?;
        }
        Ok(())
    }

    /// Stages the collectives numbered `wave`; with the last of them, all sends and receives.
    fn stage_wave(&mut self, work: &mut Work, party: &Party, wave: Range<usize>) -> Result<()> {
        let Self { list, streams, seats, staged, .. } = self;
        let (seats, first_stream) = (&seats[party.seats.clone()], streams.len());
        let id = work[seats[0]].0.parts.launcher.id;
        let mut stage = |what| {
            staged.push(Staged {
                order: (id, wave.start, staged.len()),
                party: party.clone(),
                what,
            })
        };
        list.clear();
        let mut threads = LEAST_THREADS;
        for (seat, &place) in (0..).zip(seats) {
            let (engine, calls) = &mut work[place];
            let transfers = calls
                .iter()
                .filter(|call| wave.end == usize::MAX && call.route != Route::Collective);
            for call in collectives(calls).take(wave.end).skip(wave.start).chain(transfers) {
                if is_plain_copy(engine, call) {
                    let method = (&call.choice(engine.model(), None)).into();
                    engine.parts.planner.logbook.record(call, method, std::iter::empty());
                    if !call.is_in_place() {
                        stage(What::Copy(*call));
                    }
                    continue;
                }
                threads = threads.max(engine.parts.planner.add(call, seat, list, party.capture)?);
                if !streams[first_stream..].contains(&stream_of(call)) {
                    streams.push(stream_of(call));
                }
            }
        }
        if streams.len() == first_stream {
            return Ok(());
        }
        let blocks = list.finish().ok_or_else(|| {
            Error::usage(format_args!(
                "a group with so many sends and receives is not supported on GPUs: each block takes \
                 {MAX_QUEUES} connections, and a kernel about 800,000 calls"
            ))
        })?;
        let Parts { planner, launcher, spills } = &mut *work[seats[0]].0.parts;
        let parameter = match list.inline() {
            Some(parameter) => parameter,
            None => spills.store(list, &mut planner.connections.host_pool, party.capture)?,
        };
        let threads = threads.next_multiple_of(32).min(launcher.most_threads);
        stage(What::Kernel(Kernel {
            streams: first_stream..streams.len(),
            blocks,
            threads,
            is_express: list.is_express(threads),
            parameter,
        }));
        Ok(())
    }

    unsafe fn launch_staged(&self, work: &mut Work) -> Result<()> {
        for Staged { party, what, .. } in &self.staged {
            let context = work[self.seats[party.seats.start]].0.parts.launcher.context;
            // SAFETY: the caller's promise.
            context.enter(|| unsafe {
                match what {
                    What::Kernel(kernel) => Ok(self.launch_kernel(work, party, kernel)),
                    What::Copy(call) => {
                        let (to, from) = (call.output.address as u64, call.input.address as u64);
                        context.copy(to, from, call.input.bytes, stream_of(call)).map(Ok)
                    }
                }
            })??;
        }
        Ok(())
    }

    unsafe fn launch_kernel(&self, work: &mut Work, party: &Party, kernel: &Kernel) -> Result<()> {
        let (seats, capture) = (&self.seats[party.seats.clone()], party.capture);
        let (&main, others) =
            self.streams[kernel.streams.clone()].split_first().expect("a kernel has a stream");
        for &place in seats {
            work[place].0.before_launch(main, capture)?;
        }
        let launcher = &work[seats[0]].0.parts.launcher;
        for &other in others {
            launcher.bridge.record(other)?;
            launcher.bridge.hold(main)?;
        }
        let function = if kernel.is_express { &launcher.express } else { &launcher.walk };
        // SAFETY: the parameter is the kernel's, and names the caller's buffers and ours.
        unsafe { function.launch(kernel.blocks, kernel.threads, main, &kernel.parameter) }?;
        if capture.is_none() && !others.is_empty() {
            launcher.bridge.record(main)?;
            others.iter().try_for_each(|&other| launcher.bridge.hold(other))?;
        }
        seats.iter().try_for_each(|&place| work[place].0.after_launch(main, capture))?;
        let Some(capture) = capture else { return Ok(()) };
        Ok(others.iter().try_for_each(|&other| capture.follow(other, main))?)
    }
}

/// Whether the call is a lone rank's and leaves the data as it is, so the copy engine can have it.
fn is_plain_copy(engine: &Engine, call: &Call) -> bool {
    let scales = matches!(call.signature.reduction, Some((_, OpKind::PreMulSum | OpKind::Avg)));
    engine.model().machine().ranks == 1 && !scales
}
