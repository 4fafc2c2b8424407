//! The driver's state: one object behind one lock, and the threads that work on it.

mod call;
mod capture;
mod objects;
mod streams;
mod tasks;
mod worker;

pub(crate) use call::{Call, initialise, is_forked, with_driver};
pub(crate) use capture::{Capture, CaptureMode, Executable, Graph, Node, Step, UserObject};
pub(crate) use objects::{Allocation, Context, Function, Handle, Module, Table, Thread};
pub(crate) use streams::{Event, EventState, Stream};
pub(crate) use tasks::{Callback, End, TaskId, Work};

use crate::error::{Code, Error, Result};
use crate::gpu::{System, Weak};
use crate::machine::{Gpu, Machine};
use crate::memory::{Accessor, AddressSpace, Region, Usage};
use crate::ptx::Program;
use crate::settings::Settings;
use rustc_hash::FxHashMap;
use std::sync::{Arc, mpsc};
use tasks::Scheduler;

pub(crate) struct Driver {
    pub settings: Settings,
    pub machine: Machine,
    /// Each GPU's memory, by its place in the machine.
    pub usage: Vec<Arc<Usage>>,
    pub system: System,
    /// The first `devices` are the primary contexts, in the order of their ordinals.
    pub contexts: Vec<Context>,
    pub devices: usize,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub allocations: Table<Allocation>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    /// With the references that the application holds.
    pub user_objects: Table<(Arc<UserObject>, u32)>,
    /// By the handle of the graph being captured.
    pub captures: FxHashMap<Handle, Capture>,
    /// Programs that have no variables, by their text: every device can run the same one.
    pub programs: FxHashMap<String, Arc<Program>>,
    pub callbacks: mpsc::Sender<(Callback, Option<TaskId>)>,
    threads: FxHashMap<u64, Thread>,
    scheduler: Scheduler,
}

impl Driver {
    fn new(callbacks: mpsc::Sender<(Callback, Option<TaskId>)>) -> Result<Driver> {
        let settings = Settings::from_environment()?;
        let machine = Machine::new(&settings)?;
        let visible = machine.visible(std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())?;
        if visible.is_empty() {
            return Err(Code::NO_DEVICE.quietly());
        }
        let primary = |(device, &gpu)| Context::new(Accessor { context: device, device, gpu }, 0);
        Ok(Driver {
            usage: machine.gpus.iter().map(|_| Usage::new(settings.memory_bytes)).collect(),
            system: System {
                memory: AddressSpace::new()?,
                weak: settings.weak_seed.map(|seed| Weak::new(seed, machine.gpus.len())),
                counters: Default::default(),
                broken_p2p: settings.broken_p2p,
            },
            contexts: visible.iter().enumerate().map(primary).collect(),
            devices: visible.len(),
            modules: Table::new("module"),
            functions: Table::new("function"),
            streams: Table::new("stream"),
            events: Table::new("event"),
            allocations: Table::new("allocation"),
            graphs: Table::new("graph"),
            executables: Table::new("executable graph"),
            user_objects: Table::new("user object"),
            captures: FxHashMap::default(),
            programs: FxHashMap::default(),
            threads: FxHashMap::default(),
            scheduler: Scheduler::default(),
            callbacks,
            settings,
            machine,
        })
    }

    /// The primary context of a device.
    pub(crate) fn device(&self, ordinal: i32) -> Result<Accessor> {
        let primary = self.contexts[..self.devices].get(ordinal as usize);
        let absent = || Code::INVALID_DEVICE.because(format_args!("there is no device {ordinal}"));
        Ok(primary.ok_or_else(absent)?.accessor)
    }

    pub(crate) fn gpu(&self, of: Accessor) -> &Gpu {
        &self.machine.gpus[of.gpu]
    }

    pub(crate) fn multiprocessors(&self, of: Accessor) -> usize {
        self.settings.multiprocessors.unwrap_or(self.gpu(of).multiprocessors())
    }

    /// Reports a fault, ends the context's work, and fails every later call in it.
    pub(crate) fn poison(&mut self, context: usize, error: &Error) {
        error.print();
        self.contexts[context].fault.get_or_insert(error.code);
        self.cancel(context);
    }

    /// Takes memory out of the address space.
    pub(crate) fn unmap(&mut self, doomed: impl Fn(&Region) -> bool) {
        self.system.settle(&mut self.scheduler.blocks.iter_mut().map(|(_, block)| block));
        self.system.memory.regions.retain(|_, region| !doomed(region));
    }

    /// Destroys all that a context holds.
    pub(crate) fn reset(&mut self, context: usize) {
        self.cancel(context);
        self.unmap(|region| region.owner.is_some_and(|owner| owner.context == context));
        self.system.memory.peers.retain(|&(from, to)| from != context && to != context);
        self.modules.retain(|module| module.context != context);
        self.functions.retain(|function| function.context != context);
        self.streams.retain(|stream| stream.context != context);
        self.events.retain(|event| event.context != context);
        let streams = &self.streams;
        self.captures.retain(|_, capture| streams.get(capture.origin).is_ok());
        let Context { accessor, references, .. } = self.contexts[context];
        self.contexts[context] = Context::new(accessor, references);
    }
}
