//! One call into the driver: the lock, the caller's context, and waiting.

use super::{Context, Driver, Handle, TaskId, Thread, worker};
use crate::error::{Code, Error, Result, bail, ensure, say};
use crate::memory::Accessor;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};

static DRIVER: OnceLock<Result<Mutex<Driver>, Code>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);
/// Signalled when a task is ready to start, and when one has finished.
pub(super) static WORK: Condvar = Condvar::new();
pub(super) static FINISHED: Condvar = Condvar::new();

pub(crate) fn initialise() -> Result {
    let driver = DRIVER.get_or_init(|| {
        start().map(Mutex::new).inspect_err(Error::print).map_err(|error| error.code)
    });
    driver.as_ref().map(drop).map_err(|code| code.quietly())
}

fn start() -> Result<Driver> {
    let (sender, receiver) = mpsc::channel();
    let driver = Driver::new(sender)?;
    worker::spawn(receiver)?;
    // SAFETY: both handlers are plain functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(note_fork));
        libc::atexit(print_counters);
    }
    Ok(driver)
}

extern "C" fn note_fork() {
    FORKED.store(true, Relaxed);
}

/// The driver's threads, and perhaps the holder of its lock, stayed in the parent.
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

extern "C" fn print_counters() {
    with_driver(|driver| {
        if driver.settings.print_counters {
            let counters = driver.system.counters.all();
            let counters: Vec<_> = counters.iter().map(|(name, n)| format!("{name}={n}")).collect();
            say(counters.join(" "));
        }
    });
}

/// Runs `f` if the driver is initialised.
pub(crate) fn with_driver<T>(f: impl FnOnce(&mut Driver) -> T) -> Option<T> {
    let driver = DRIVER.get()?.as_ref().ok().filter(|_| !is_forked())?;
    Some(f(&mut driver.lock()))
}

/// For the driver's own threads, which start while it is being initialised.
pub(super) fn lock() -> Option<MutexGuard<'static, Driver>> {
    DRIVER.wait().as_ref().ok().map(Mutex::lock)
}

/// Has no destructor, since exit handlers call the driver too.
pub(super) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Relaxed));
    }
    NUMBER.get()
}

pub(crate) struct Call {
    driver: MutexGuard<'static, Driver>,
    pub(super) name: &'static str,
    /// The null stream means the thread's own, not the legacy stream.
    pub(super) per_thread: bool,
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.driver
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.driver
    }
}

impl Call {
    pub(crate) fn enter(name: &'static str, per_thread: bool) -> Result<Call> {
        ensure!(!is_forked(), NOT_INITIALIZED, "this process was forked after cuInit");
        let Some(Ok(driver)) = DRIVER.get() else { return Err(Code::NOT_INITIALIZED.quietly()) };
        let mut call = Call { driver: driver.lock(), name, per_thread };
        *call.system.counters.calls.entry(name).or_default() += 1;
        ensure!(!call.thread().runs_callbacks, NOT_PERMITTED, "called from a host function");
        let unversioned = name.split('_').next().unwrap_or(name);
        match call.settings.failures.iter().find(|(call, _)| call == name || call == unversioned) {
            Some((_, code)) => Err(code.because("failing as FERRULE_SIM_FAIL asks")),
            None => Ok(call),
        }
    }

    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_number()).or_default()
    }

    /// The current context, which must be usable.
    pub(crate) fn current(&mut self) -> Result<Accessor> {
        let Some(&index) = self.thread().contexts.last() else {
            bail!(INVALID_CONTEXT, "this thread has no current context");
        };
        self.usable(index)
    }

    pub(crate) fn usable(&self, context: usize) -> Result<Accessor> {
        let context = &self.contexts[context];
        ensure!(context.references > 0, CONTEXT_IS_DESTROYED, "the context is destroyed");
        context.fault.map_or(Ok(context.accessor), |code| Err(code.quietly()))
    }

    pub(crate) fn context(&self, handle: Handle) -> Result<usize> {
        let index = Context::index(handle);
        ensure!(index < self.contexts.len(), INVALID_CONTEXT, "{handle:#x} is not a context");
        Ok(index)
    }

    /// Waits, without the lock, until a task has finished or the context has failed.
    pub(crate) fn wait(&mut self, context: usize, task: Option<TaskId>) -> Result {
        while self.usable(context).map(|_| self.is_pending(task))? {
            FINISHED.wait(&mut self.driver);
        }
        Ok(())
    }

    pub(crate) fn wait_for_context(&mut self, context: usize) -> Result {
        let tasks = self.tasks_of(context);
        tasks.into_iter().map(Some).chain([None]).try_for_each(|task| self.wait(context, task))
    }

    /// The worst case of a call that the documentation allows to synchronise: it waits for all the
    /// work in the context, and it is illegal during capture.
    pub(crate) fn synchronise_implicitly(&mut self, context: usize) -> Result {
        self.forbid_during_capture()?;
        let waiter = (thread_number(), context, self.name);
        self.scheduler.implicit_waiters.push(waiter);
        let result = self.wait_for_context(context);
        self.scheduler.implicit_waiters.retain(|other| *other != waiter);
        result
    }

    /// As [`Self::synchronise_implicitly`], in the current context.
    pub(crate) fn current_when_idle(&mut self) -> Result<Accessor> {
        let current = self.current()?;
        self.synchronise_implicitly(current.context).map(|()| current)
    }
}
