//! The thread that is all of a process's GPUs, and the one that runs host functions.

use super::call::{WORK, lock, thread_number};
use super::{Callback, Driver, TaskId};
use crate::error::{Code, Result};
use crate::gpu::{Block, Turn};
use parking_lot::MutexGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

pub(super) fn spawn(callbacks: Receiver<(Callback, Option<TaskId>)>) -> Result {
    let thread = |name: &str| std::thread::Builder::new().name(name.to_owned());
    thread("cuda-sim-host").spawn(|| run_callbacks(callbacks))?;
    // Without the worker every caller would hang, so its panic ends the process.
    let guarded =
        || catch_unwind(AssertUnwindSafe(|| lock().map(work))).map_err(|_| std::process::abort());
    thread("cuda-sim").spawn(move || guarded().is_ok())?;
    Ok(())
}

fn run_callbacks(callbacks: Receiver<(Callback, Option<TaskId>)>) -> Option<()> {
    lock()?.threads.entry(thread_number()).or_default().runs_callbacks = true;
    for (Callback(function, argument), task) in callbacks {
        // SAFETY: the application gave us this function to call with this argument.
        unsafe { function(argument as *mut _) };
        if let Some(task) = task {
            lock()?.finish(task);
        }
    }
    None
}

fn work(mut driver: MutexGuard<'static, Driver>) {
    let mut rest = Rest::new();
    // Consecutive turns in which nothing happened.
    let mut spun = 0;
    loop {
        if driver.step() {
            (spun, rest.idle) = (0, Duration::ZERO);
        } else if driver.scheduler.blocks.is_empty() {
            WORK.wait(&mut driver);
        } else {
            spun += 1;
            if spun % driver.scheduler.blocks.len() == 0 {
                rest.after_idle_round(&mut driver);
            }
        }
        MutexGuard::bump(&mut driver);
    }
}

/// Keeps the worker off the processor while every block only spins.
struct Rest {
    /// For how long nothing has happened, not counting any time that the process was stopped.
    idle: Duration,
    awake_since: Instant,
}

impl Rest {
    const SHORTEST: Duration = Duration::from_micros(20);
    /// A kernel polls once between two naps, and may look at the clock, or for an abort, only after
    /// dozens of polls.
    const LONGEST: Duration = Duration::from_millis(1);

    fn new() -> Rest {
        Rest { idle: Duration::ZERO, awake_since: Instant::now() }
    }

    /// Naps grow with the wait, until spinning takes a twentieth of the time or they are the longest.
    fn after_idle_round(&mut self, driver: &mut MutexGuard<Driver>) {
        if self.idle.is_zero() {
            (self.idle, self.awake_since) = (Rest::SHORTEST, Instant::now());
        }
        let awake = self.awake_since.elapsed().min(Rest::LONGEST);
        if awake < Rest::SHORTEST {
            return;
        }
        let nap = (self.idle / 8).min(awake * 20).clamp(Rest::SHORTEST, Rest::LONGEST);
        let asleep_since = Instant::now();
        WORK.wait_for(driver, nap);
        self.idle += awake + asleep_since.elapsed().min(nap * 4);
        self.awake_since = Instant::now();
        if self.idle >= driver.settings.patience {
            driver.report_deadlock();
            self.idle = Duration::ZERO;
        }
    }
}

impl Driver {
    /// Starts a task and gives a block its turn. Says whether anything came of it.
    fn step(&mut self) -> bool {
        let has_task = !self.scheduler.ready.is_empty();
        if has_task {
            // In weak mode a task may be late, and be overtaken by those of other streams.
            let ready = &mut self.scheduler.ready;
            let choice = self.system.weak.as_mut().map_or(0, |w| w.random.usize(..4 * ready.len()));
            if let Some(task) = ready.remove(choice) {
                self.start(task);
            }
        }
        self.admit_block() | self.run_block() | has_task
    }

    fn resident_blocks(&self, gpu: usize) -> usize {
        let grids = self.scheduler.grids.iter().filter(|grid| grid.launch.accessor.gpu == gpu);
        grids.map(|grid| grid.started_blocks - grid.finished_blocks).sum()
    }

    /// A multiprocessor holds one block, which is all that hardware promises.
    fn admit_block(&mut self) -> bool {
        let Some(index) = self.scheduler.grids.iter().position(|grid| {
            let accessor = grid.launch.accessor;
            grid.started_blocks < grid.launch.grid.volume()
                && self.resident_blocks(accessor.gpu) < self.multiprocessors(accessor)
        }) else {
            return false;
        };
        let grid = &mut self.scheduler.grids[index];
        let block = Block::new(grid.launch.clone(), grid.started_blocks, &mut self.system);
        grid.started_blocks += 1;
        // It runs at once, so that a grid of short blocks never holds the memory of many.
        self.scheduler.blocks.push_front((grid.task, block));
        true
    }

    fn run_block(&mut self) -> bool {
        let blocks = &mut self.scheduler.blocks;
        if let Some(weak) = &mut self.system.weak
            && blocks.len() > 1
        {
            blocks.swap(0, weak.random.usize(..blocks.len().min(4)));
        }
        let Some((task, mut block)) = blocks.pop_front() else { return false };
        match block.take_turn(&mut self.system) {
            Ok(Turn::Finished) => self.finish_block(task),
            Ok(turn) => {
                blocks.push_back((task, block));
                return turn == Turn::Progressed;
            }
            Err(error) => self.poison(block.launch.accessor.context, &error),
        }
        true
    }

    fn finish_block(&mut self, task: TaskId) {
        let grids = &mut self.scheduler.grids;
        let Some(index) = grids.iter().position(|grid| grid.task == task) else { return };
        grids[index].finished_blocks += 1;
        if grids[index].finished_blocks == grids[index].launch.grid.volume() {
            let grid = grids.remove(index);
            if let Some(weak) = &mut self.system.weak {
                weak.flush(grid.launch.accessor.gpu);
            }
            self.finish(task);
        }
    }

    /// Spinning is no fault by itself. It is one while it holds up what may be needed to end it.
    fn report_deadlock(&mut self) {
        let scheduler = &self.scheduler;
        let implicit = scheduler.implicit_waiters.iter().map(|&(_, context, call)| {
            (
                context,
                format!("deadlock from implicit synchronisation: {call} waits for the device"),
            )
        });
        let crowded = scheduler.grids.iter().filter(|g| g.started_blocks < g.launch.grid.volume());
        let crowded = crowded.map(|grid| {
            let (launch, all) = (&grid.launch, self.multiprocessors(grid.launch.accessor));
            let waiting = launch.grid.volume() - grid.started_blocks;
            let cause = format!("{waiting} blocks of {launch} wait for one of {all} SMs");
            (
                launch.accessor.context,
                format!("deadlock from more co-resident blocks than SMs: {cause}"),
            )
        });
        let queued =
            scheduler.tasks.values().filter(|task| task.is_falsely_blocked()).map(|task| {
                let queues = self.settings.hardware_queues;
                (task.context, format!("deadlock from streams sharing {queues} hardware queues"))
            });
        let Some((context, cause)) = implicit.chain(crowded).chain(queued).next() else { return };
        let mut blocks = scheduler.blocks.iter().map(|(_, block)| block);
        let first = blocks.clone().next();
        let Some(block) = blocks.find(|b| b.launch.accessor.context == context).or(first) else {
            return;
        };
        let (launch, lines, patience) = (&block.launch, block.lines(), self.settings.patience);
        let cause =
            format!("{cause}, while {launch} has spun for {patience:?} at PTX lines {lines:?}");
        self.poison(context, &Code::LAUNCH_TIMEOUT.because(cause));
    }
}
