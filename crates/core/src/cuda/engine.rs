//! A GPU rank's executor: the order of its launches, and the end of its life.

use super::logbook::Logbook;
use super::monitor::{Duty, Monitor};
use super::planner::{Plan, Planner};
use super::spill::Spills;
use crate::Result;
use crate::journal::Journal;
use crate::rank::Terms;
use ferrule_base::Rank;
use ferrule_base::settings::Settings;
use ferrule_cuda::{Capture, Context, Event, Function, Module, StreamHandle};
use ferrule_graph::CostModel;
use ferrule_kernels::cuda::{EXPRESS, MAX_OPERANDS, MAX_THREADS, Status, WALK};
use ferrule_transport::gpu::{Connections, Fence, Loans, trim};
use ferrule_transport::process::{Generation, PerProcess, lock};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// How long an abort waits for kernels to let go of the user's buffers. One that has not started by
/// then is behind the application's own work.
const ABORT_WAIT: Duration = Duration::from_millis(500);
/// How long the last destroy waits for peers to close their legacy handles of our memory.
const LEASE_WAIT: Duration = Duration::from_millis(200);

static CENSUS: PerProcess<Mutex<Census>> = PerProcess::new();

#[derive(Default)]
struct Census {
    living: usize,
    /// What ended engines held. Freeing waits for running kernels, which may be another thread's
    /// and be waiting for the very thread that frees.
    remains: Vec<Parts>,
}

/// Unmaps what ended engines have left, and returns their memory to the pool. It may wait for
/// running kernels.
pub(super) fn free_remains() {
    let is_idle = |parts: &mut Parts| !matches!(parts.launcher.last.is_reached(), Ok(false));
    let idle: Vec<_> = lock(CENSUS.get()).remains.extract_if(.., is_idle).collect();
    drop(idle);
}

/// Keeps a rank's kernels in the order of its calls, whichever streams they are on.
pub(super) struct Launcher {
    pub context: Context,
    /// The communicator's.
    pub id: u64,
    pub walk: Function,
    pub express: Function,
    pub most_threads: u32,
    /// For making one stream wait for another.
    pub bridge: Event,
    /// After the latest kernel, replayed or not.
    last: Arc<Event>,
    /// After the latest kernel of the latest capture, and that capture's id.
    last_captured: (Event, Option<u64>),
    graph_mixing: bool,
    /// Whether another rank of the communicator is in this process.
    has_company: bool,
}

impl Launcher {
    pub(super) fn new(
        context: &Context,
        module: &Arc<Module>,
        terms: &Terms,
        settings: &Settings,
    ) -> Result<Self> {
        let threads = settings
            .block_threads
            .unwrap_or(u64::MAX)
            .clamp(MAX_OPERANDS.into(), MAX_THREADS.into());
        let mut peers = (0..terms.size).map(Rank).filter(|peer| *peer != terms.rank);
        Ok(Self {
            context: *context,
            id: terms.id,
            walk: module.function(WALK)?,
            express: module.function(EXPRESS)?,
            most_threads: threads as u32 / 32 * 32,
            bridge: Event::new(context)?,
            last: Event::new(context)?.into(),
            last_captured: (Event::new(context)?, None),
            graph_mixing: settings.graph_mixing,
            has_company: peers.any(|peer| terms.fabric.mailbox.shares_process(peer)),
        })
    }

    pub(super) fn fence(&self) -> Result<Fence> {
        Ok(Fence::new(&self.context, self.last.clone())?)
    }
}

pub(super) struct Parts {
    pub planner: Planner,
    pub launcher: Launcher,
    pub spills: Spills,
}

/// A GPU rank's executor. It is dropped after [`Monitor::abort`].
pub(crate) struct Engine {
    pub(super) parts: ManuallyDrop<Parts>,
    pub(super) monitor: Arc<Monitor>,
    /// Whether the rank has waited for all its kernels, as it does when destroyed but not aborted.
    is_drained: bool,
    generation: Generation,
}

impl Engine {
    pub(super) fn new(
        plan: Plan,
        mut connections: Connections,
        launcher: Launcher,
        duty: Duty,
    ) -> Result<Self> {
        let status = connections.host_pool.take(size_of::<Status>())?;
        let (address, logbook) = (status.address(), Logbook::new(duty.journal.clone()));
        let monitor = Monitor::start(duty, status, &connections)?;
        let planner = Planner::new(plan, connections, address, logbook);
        let parts = ManuallyDrop::new(Parts { planner, launcher, spills: Spills::default() });
        lock(CENSUS.get()).living += 1;
        Ok(Self { parts, monitor, is_drained: false, generation: Generation::current() })
    }

    pub(crate) fn model(&self) -> &CostModel {
        &self.parts.planner.plan.strategy.model
    }

    pub(crate) fn journal(&self) -> &Arc<Journal> {
        &self.parts.planner.logbook.journal
    }

    /// What registered buffers are lent through, for as long as the engine lives.
    pub(crate) fn loans(&self) -> Weak<Loans> {
        self.parts.planner.connections.loans.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    pub(crate) fn monitor(&self) -> Arc<Monitor> {
        self.monitor.clone()
    }

    /// Whether all that was launched has ended.
    pub(crate) fn is_finished(&mut self) -> Result<bool> {
        self.is_drained = self.parts.launcher.last.is_reached()?;
        Ok(self.is_drained)
    }

    /// Makes the kernel that is about to go on `stream` wait for the rank's earlier ones.
    pub(super) fn before_launch(
        &mut self,
        stream: StreamHandle,
        capture: Option<Capture>,
    ) -> Result<()> {
        self.is_drained = false;
        let Parts { planner, launcher, .. } = &mut *self.parts;
        let Some(capture) = capture else { return Ok(launcher.last.hold(stream)?) };
        let (event, id) = &mut launcher.last_captured;
        if id.replace(capture.id()) == Some(capture.id()) {
            return Ok(event.hold(stream)?);
        }
        capture.keep(planner.connections.replay_token())?;
        if launcher.graph_mixing {
            launcher.last.hold_on_replay(stream)?;
        }
        Ok(())
    }

    /// Notes the kernel that has just gone on `stream`.
    pub(super) fn after_launch(
        &self,
        stream: StreamHandle,
        capture: Option<Capture>,
    ) -> Result<()> {
        let Parts { planner, launcher, .. } = &*self.parts;
        if capture.is_none() {
            planner.connections.wake();
            self.monitor.set_gpu_bytes(planner.connections.device_bytes());
            if let Some(loans) = &planner.connections.loans {
                loans.fence().after_launch(stream)?;
            }
            return Ok(launcher.last.record(stream)?);
        }
        if launcher.graph_mixing {
            launcher.last.record_on_replay(stream)?;
        }
        Ok(launcher.last_captured.0.record(stream)?)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A forked child has neither the kernels nor the threads.
        if self.generation.is_inherited() {
            return;
        }
        // SAFETY: taken once, here.
        let mut parts = unsafe { ManuallyDrop::take(&mut self.parts) };
        self.monitor.retire();
        let deadline = Instant::now() + ABORT_WAIT;
        while matches!(parts.launcher.last.is_reached(), Ok(false)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
        parts.planner.connections.disconnect();

        let mut census = lock(CENSUS.get());
        census.living -= 1;
        let is_last = census.living == 0;
        if !self.is_drained || (parts.launcher.has_company && !is_last) {
            return census.remains.push(parts);
        }
        drop(census);
        let context = parts.launcher.context;
        drop(parts);
        if is_last {
            free_remains();
            trim(None, LEASE_WAIT);
        } else {
            trim(Some(&context), Duration::ZERO);
        }
    }
}
