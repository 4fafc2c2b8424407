//! This process in the control plane: its listeners and its one control thread.

use super::id::{Secret, UniqueId};
use super::reactor::{Command, Reactor};
use super::stream::listen_locally;
use super::wire::{Endpoint, NodeId};
use crate::process::{self, Descriptor, Generation, PerProcess, lock, random};
use crate::{Error, Result};
use ferrule_base::info;
use ferrule_base::settings::Settings;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

static NODE: PerProcess<Mutex<Option<&'static Node>>> = PerProcess::new();

pub(super) struct Node {
    pub endpoint: Endpoint,
    commands: Sender<Command>,
    doorbell: Arc<Descriptor>,
    last_mailbox: AtomicU64,
    generation: Generation,
}

impl Node {
    /// The process's node. The first call starts it, on the interface that `settings` choose.
    pub(super) fn get(settings: &Settings) -> Result<&'static Self> {
        let mut node = lock(NODE.get());
        match *node {
            Some(node) => Ok(node),
            None => Ok(node.insert(Box::leak(Box::new(Self::start(settings)?)))),
        }
    }

    fn start(settings: &Settings) -> Result<Self> {
        // Connections to many ranks outgrow the usual soft limit of 1,024. NCCL lifts it too.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let node = NodeId(u64::from_le_bytes(random()?));
        let (tcp, address) = crate::net::listen_for_control(settings)?;
        let unix = listen_locally(node)
            .map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let failed = |cause: std::io::Error| Error::system("start the control thread", cause);
        let doorbell =
            Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        let doorbell = Arc::new(doorbell.map_err(|cause| failed(cause.into()))?);
        let reactor = Reactor::new(node, doorbell.clone(), [tcp, unix]).map_err(failed)?;
        let (commands, received) = mpsc::channel();
        process::spawn("ferrule-control", move || reactor.run(&received))?;
        info!(Bootstrap, "Bootstrap: listening on {address}");
        let (last_mailbox, generation) = (AtomicU64::new(0), Generation::current());
        Ok(Self {
            endpoint: Endpoint { node, address },
            commands,
            doorbell,
            last_mailbox,
            generation,
        })
    }

    pub(super) fn new_mailbox(&self) -> u64 {
        self.last_mailbox.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(super) fn submit(&self, command: Command) {
        // A child has neither the thread nor the doorbell.
        if !self.generation.is_inherited() && self.commands.send(command).is_ok() {
            // It fails only when it has been rung 2^64 times already.
            let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}

impl UniqueId {
    /// A new id, whose ranks will meet at this process.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (node, secret) = (Node::get(settings)?, Secret(random()?));
        node.submit(Command::Host(secret));
        Ok(Self { secret, root: node.endpoint })
    }

    /// Frees what this process holds for an id that it made and no rank will use.
    pub fn withdraw(&self) {
        if let Some(node) = *lock(NODE.get()) {
            node.submit(Command::Withdraw(self.secret.job()));
        }
    }
}
