//! Putting a group's calls on their streams.
//!
//! Each communicator gets one kernel. Ranks of it that share a context and a group share that
//! kernel, since two kernels are never promised to run together. Channels do not wait for each
//! other, so a collective that depends on an earlier one of its group starts a further kernel.

use super::engine::{Engine, Parts};
use super::logbook::Logbook;
use crate::call::{Call, Route};
use crate::{Error, Result};
use ferrule_base::OpKind;
use ferrule_cuda::{Capture, Context, Profiler, StreamHandle};
use ferrule_kernels::cuda::{MAX_QUEUES, WorkList};
use std::cell::RefCell;
use std::ops::Range;

/// Enough for one to each word of a task, and a warp to spare.
const LEAST_THREADS: u32 = 64;

/// The most collectives in one kernel, which bounds the search for those that depend on each other.
const WAVE: usize = 256;

thread_local! {
    /// Kept for their memory.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    list: WorkList,
    streams: Vec<StreamHandle>,
    /// For each rank of the group that is still to launch, its place in the group and its capture.
    waiting: Vec<(usize, Option<Capture>)>,
    /// The places of the ranks of the present launch.
    seats: Vec<usize>,
}

/// Puts one group's calls, for all its GPU ranks, on their streams.
///
/// # Safety
/// The calls' buffers stay valid until their streams have run them.
pub(crate) unsafe fn launch(work: &mut [(&mut Engine, &[Call])]) -> Result<()> {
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
fn title(work: &[(&mut Engine, &[Call])]) -> String {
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
    unsafe fn launch_all(&mut self, work: &mut [(&mut Engine, &[Call])]) -> Result<()> {
        self.waiting.clear();
        for (place, (engine, calls)) in work.iter().enumerate() {
            self.waiting.push((place, capture_of(&engine.parts.launcher.context, calls)?));
        }
        // Planning may allocate, which must not come between the kernels of two ranks.
        if work.len() > 1 {
            for (engine, calls) in work.iter_mut() {
                calls.iter().try_for_each(|call| engine.parts.planner.prepare(call))?;
            }
        }
        while let Some(&(first, capture)) = self.waiting.first() {
            let kind = |&(place, capture): &(usize, Option<Capture>)| {
                let launcher = &work[place].0.parts.launcher;
                (launcher.id, launcher.context, id_of(capture))
            };
            let together = kind(&(first, capture));
            self.seats.clear();
            let alike = self.waiting.extract_if(.., |rank| kind(rank) == together);
            self.seats.extend(alike.map(|(place, _)| place));
            // SAFETY: the caller's promise.
            let launched = together.1.enter(|| Ok(unsafe { self.launch_seats(work, capture) }));
            if let Err(error) = launched.unwrap_or_else(|error| Err(error.into())) {
                // Peers will wait for what was not launched, so these ranks cannot go on.
                let left = self.waiting.iter().map(|(place, _)| place).chain(&self.seats);
                left.for_each(|&place| work[place].0.monitor.fail(&error));
                return Err(error);
            }
        }
        Ok(())
    }

    unsafe fn launch_seats(
        &mut self,
        work: &mut [(&mut Engine, &[Call])],
        capture: Option<Capture>,
    ) -> Result<()> {
        let context = work[self.seats[0]].0.parts.launcher.context;
        for call in self.seats.iter().flat_map(|&place| work[place].1) {
            if call.stream.launch_event != 0 {
                // SAFETY: the caller vouches for the event.
                unsafe { context.record(call.stream.launch_event, stream_of(call)) }?;
            }
        }
        let note =
            |work: &mut [(&mut Engine, &[Call])], seats: &[usize], what: &dyn Fn(&mut Logbook)| {
                seats.iter().for_each(|&place| what(&mut work[place].0.parts.planner.logbook));
            };
        note(work, &self.seats, &|logbook| logbook.is_capturing = capture.is_some());
        let mut start = 0;
        while start < usize::MAX {
            let ends = self.seats.iter().filter_map(|&place| wave_end(work[place].1, start));
            let end = ends.min().unwrap_or(usize::MAX);
            // SAFETY: the caller's promise.
            unsafe { self.launch_wave(work, start..end, capture) }?;
            start = end;
        }
        note(work, &self.seats, &Logbook::launched);
        Ok(())
    }

    /// Launches the collectives numbered `wave`; with the first of them, all sends and receives.
    unsafe fn launch_wave(
        &mut self,
        work: &mut [(&mut Engine, &[Call])],
        wave: Range<usize>,
        capture: Option<Capture>,
    ) -> Result<()> {
        let Self { list, streams, seats, .. } = self;
        list.clear();
        streams.clear();
        let mut threads = LEAST_THREADS;
        for (seat, &place) in (0..).zip(&*seats) {
            let (engine, calls) = &mut work[place];
            let transfers =
                calls.iter().filter(|call| wave.start == 0 && call.route != Route::Collective);
            for call in collectives(calls).take(wave.end).skip(wave.start).chain(transfers) {
                // SAFETY: the caller's promise.
                if !unsafe { copy_alone(engine, call) }? {
                    threads = threads.max(engine.parts.planner.add(call, seat, list, capture)?);
                    if !streams.contains(&stream_of(call)) {
                        streams.push(stream_of(call));
                    }
                }
            }
        }
        let Some((&main, others)) = streams.split_first() else { return Ok(()) };
        let blocks = list.finish().ok_or_else(|| {
            Error::usage(format_args!(
                "a group with sends and receives on so many connections is not supported on GPUs: \
                 each block takes {MAX_QUEUES}"
            ))
        })?;

        for &place in &*seats {
            work[place].0.before_launch(main, capture)?;
        }
        let Parts { planner, launcher, spills } = &mut *work[seats[0]].0.parts;
        let parameter = match list.inline() {
            Some(parameter) => parameter,
            None => spills.store(list, &mut planner.connections.host_pool, capture)?,
        };
        for &other in others {
            launcher.bridge.record(other)?;
            launcher.bridge.hold(main)?;
        }
        let threads = threads.next_multiple_of(32).min(launcher.most_threads);
        // SAFETY: the parameter is the kernel's, and names the caller's buffers and ours.
        unsafe { launcher.walk.launch(blocks, threads, main, &parameter) }?;
        if !others.is_empty() {
            launcher.bridge.record(main)?;
            others.iter().try_for_each(|&other| launcher.bridge.hold(other))?;
        }
        seats.iter().try_for_each(|&place| work[place].0.after_launch(main, capture))
    }
}

/// Leaves a lone rank's call to the copy engine, unless it changes the data. Says whether it did.
unsafe fn copy_alone(engine: &mut Engine, call: &Call) -> Result<bool> {
    let scales = matches!(call.signature.reduction, Some((_, OpKind::PreMulSum | OpKind::Avg)));
    if engine.model().machine().ranks > 1 || scales {
        return Ok(false);
    }
    debug_assert!(matches!(call.route, Route::Collective | Route::Copy));
    let method = (&call.choice(engine.model(), None)).into();
    engine.parts.planner.logbook.record(call, method, std::iter::empty());
    if !call.is_in_place() {
        let (to, from) = (call.output.address as u64, call.input.address as u64);
        // SAFETY: the caller's promise.
        unsafe { engine.parts.launcher.context.copy(to, from, call.input.bytes, stream_of(call)) }?;
    }
    Ok(true)
}
