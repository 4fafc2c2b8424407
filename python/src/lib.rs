//! `ferrule.lib._native`: host communicators over raw addresses, whose calls run without the GIL.
//!
//! It knows nothing of tensors. It is private to the package, since it trusts the addresses that it
//! is given; `_native.pyi` has its types.

mod call;
mod queue;

use call::Call;
use ferrule::raw::Handle;
use ferrule::{Config, UniqueId};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use queue::{Job, Queue};
use std::sync::Arc;
use std::time::{Duration, Instant};

pyo3::create_exception!(ferrule, Error, PyRuntimeError, "A failure, with its whole message.");

fn raised(error: ferrule::Error) -> PyErr {
    Error::new_err(error.to_string())
}

/// Host ranks, whose `NCCL_TIMEOUT` is `timeout` seconds; if it `yields`, unless it is set already.
fn config(timeout: f64, yields: bool) -> Config {
    let config = Config::host().setting("NCCL_COMM_BLOCKING", "1");
    let set = if yields { Config::default_setting } else { Config::setting };
    set(config, "NCCL_TIMEOUT", &timeout.to_string())
}

/// A new id, for one communicator.
#[pyfunction]
fn unique_id(py: Python<'_>) -> PyResult<[u8; 128]> {
    py.detach(|| Config::host().unique_id()).map(|id| id.to_bytes()).map_err(raised)
}

/// A host rank. Its groups of calls run in the order given.
#[pyclass(frozen, module = "ferrule.lib._native")]
struct Communicator(Arc<Queue>);

#[pymethods]
impl Communicator {
    /// Joins, and waits for the other ranks.
    #[new]
    fn new(
        py: Python<'_>,
        id: [u8; 128],
        rank: i64,
        size: i64,
        timeout: f64,
        timeout_yields: bool,
    ) -> PyResult<Self> {
        let join = || {
            let (id, config) = (UniqueId::from_bytes(&id)?, config(timeout, timeout_yields));
            let queue = Queue::new(Handle::join(&[id], rank, size, &config)?);
            queue.run(Job::Join(vec![queue.handle().clone()])).map(|()| Self(queue))
        };
        py.detach(join).map_err(raised)
    }

    /// Two communicators of this rank and `peer`, which must ask likewise. They join in the
    /// background, and neither runs a call until both have.
    fn pairs(&self, py: Python<'_>, peer: u32) -> PyResult<(Self, Self)> {
        let pairs = || {
            let (parent, own) = (self.0.handle(), self.0.handle().properties()?);
            let others = (0..own.size).filter(|&rank| rank != own.rank && rank != peer);
            let others = Vec::from_iter(others.map(i64::from));
            let pair = || parent.shrink(&others, false, None).map(Queue::new);
            let (first, second) = (pair()?, pair()?);
            for queue in [&first, &second] {
                let both = vec![first.handle().clone(), second.handle().clone()];
                queue.start(Job::Join(both), Box::new(()))?;
            }
            Ok((Self(first), Self(second)))
        };
        py.detach(pairs).map_err(raised)
    }

    /// Runs a group of calls to its end, on this thread.
    fn run(&self, py: Python<'_>, calls: Vec<Call>) -> PyResult<()> {
        py.detach(|| self.0.run(Job::Calls(calls))).map_err(raised)
    }

    /// Starts a group of calls, and keeps `owner`, which owns their buffers, until they have ended.
    fn start(&self, calls: Vec<Call>, owner: Py<PyAny>) -> PyResult<Task> {
        self.0.start(Job::Calls(calls), Box::new(owner)).map(Task).map_err(raised)
    }

    /// Ends all calls, and leaves. Once it returns, nothing touches their buffers.
    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.0.handle().abort());
    }
}

/// A group of calls that has been started.
#[pyclass(frozen, module = "ferrule.lib._native")]
struct Task(queue::Task);

#[pymethods]
impl Task {
    /// Whether it has ended, well or not.
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    /// Waits for its end, and raises its error. False if `timeout` seconds pass first.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let timeout = timeout.map(Duration::try_from_secs_f64).transpose();
        let timeout = timeout.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let outcome = py.detach(|| self.0.wait(deadline));
        outcome.transpose().map(|ended| ended.is_some()).map_err(raised)
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Communicator, Error, Task, unique_id};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = ferrule::VERSION;
}
