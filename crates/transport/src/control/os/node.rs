//! This process in the control plane: its listeners and its one control thread.

use super::folder::Folder;
use super::reactor::{Reactor, Shared};
use super::stream::{abstract_name, listen_locally};
use crate::control::id::{Job, Secret};
use crate::control::links::Site;
use crate::control::plane::Command;
use crate::control::wire::{Endpoint, Member, NodeId};
use crate::net::listen_for_control;
use crate::process::{self, Generation, PerProcess, lock, random};
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{info, log, stable_hash};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

static NODE: PerProcess<Mutex<Option<&'static Node>>> = PerProcess::new();

pub(in crate::control) struct Node {
    pub endpoint: Arc<Endpoint>,
    /// The host, where `NCCL_HOSTID` does not name it.
    host: u64,
    host_name: String,
    commands: Sender<(Job, Command)>,
    shared: Arc<Shared>,
    last_mailbox: AtomicU64,
    generation: Generation,
}

impl Node {
    /// The process's node. The first call starts it, on the interfaces that `settings` allow.
    pub(in crate::control) fn get(settings: &Settings) -> Result<&'static Self> {
        let mut node = lock(NODE.get());
        match *node {
            Some(node) => Ok(node),
            None => Ok(node.insert(Box::leak(Box::new(Self::start(settings)?)))),
        }
    }

    pub(in crate::control) fn running() -> Option<&'static Self> {
        *lock(NODE.get())
    }

    fn start(settings: &Settings) -> Result<Self> {
        // Links to many ranks outgrow the usual soft limit of 1,024. NCCL lifts it too.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let node = NodeId(u64::from_le_bytes(random()?));
        let folder = Folder::new(settings, node)?;
        let (host, network, folder_identity) = identities(settings, &folder);
        let (mut listeners, bound): (Vec<_>, Vec<_>) =
            listen_for_control(settings)?.into_iter().unzip();
        let (port, addresses) = (bound[0].port(), bound.iter().map(SocketAddr::ip).collect());
        let endpoint =
            Arc::new(Endpoint { node, network, folder: folder_identity, port, addresses });
        let unix = abstract_name(node).and_then(|name| listen_locally(&name));
        listeners.push(unix.map_err(|cause| Error::system("listen on a Unix socket", cause))?);

        let scope = |address: &SocketAddr| match address {
            SocketAddr::V6(address) => Some(address.scope_id()).filter(|&scope| scope != 0),
            SocketAddr::V4(_) => None,
        };
        let peer_timeout = Some(settings.peer_timeout).filter(|limit| !limit.is_zero());
        let site = Site {
            endpoint: endpoint.clone(),
            scopes: bound.iter().filter_map(scope).collect(),
            peer_timeout,
        };
        let (reactor, shared) = Reactor::new(site, Secret(random()?), listeners, folder)
            .map_err(|cause| Error::system("start the control thread", cause))?;
        let (commands, received) = mpsc::channel();
        process::spawn("ferrule-control", move || reactor.run(&received))?;
        info!(Bootstrap, "Bootstrap: listening on {endpoint}");
        let (last_mailbox, generation) = (AtomicU64::new(0), Generation::current());
        let host_name = log::host_name();
        Ok(Self { endpoint, host, host_name, commands, shared, last_mailbox, generation })
    }

    /// A rank of this process, with no mailbox yet.
    pub(in crate::control) fn member(&self, settings: &Settings, card: Vec<u8>) -> Member {
        Member {
            endpoint: self.endpoint.clone(),
            mailbox: 0,
            turn: 0,
            host: settings.host_id.as_ref().map_or(self.host, |id| stable_hash(id.as_bytes())),
            host_name: settings.host_id.as_ref().unwrap_or(&self.host_name).clone(),
            pid: std::process::id(),
            card,
        }
    }

    pub(in crate::control) fn new_mailbox(&self) -> u64 {
        self.last_mailbox.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Not so in a forked child, which has neither the thread nor the doorbell.
    pub(in crate::control) fn is_ours(&self) -> bool {
        !self.generation.is_inherited()
    }

    pub(in crate::control) fn submit(&self, job: Job, command: Command) {
        self.leave(job, command);
        self.wake();
    }

    /// Leaves a command for whenever the control thread next wakes, before all else that it does.
    pub(in crate::control) fn leave(&self, job: Job, command: Command) {
        if self.is_ours() {
            let _ = self.commands.send((job, command));
        }
    }

    pub(in crate::control) fn wake(&self) {
        if self.is_ours() {
            self.shared.ring();
        }
    }

    /// Why peers cannot be let in, if that has been so for a while.
    pub(in crate::control) fn shortage(&self) -> Option<Error> {
        self.shared.shortage()
    }
}

/// Numbers for this host, this network namespace and the socket folder.
///
/// A host is a kernel and a host name. But containers that were given one `FERRULE_SOCKET_DIR` are
/// one host, whatever they are called.
fn identities(settings: &Settings, folder: &Folder) -> (u64, u64, u64) {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let hash = |words: String| stable_hash((words + &kernel).as_bytes());
    let file = folder.file_identity().map(|file| format!("{file:?}"));
    let name =
        file.clone().filter(|_| settings.socket_folder.is_some()).unwrap_or_else(log::host_name);
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    let folder = file.map_or(0, |file| hash(file + settings.host_id.as_ref().unwrap_or(&name)));
    (hash(name), hash(namespace.display().to_string()), folder)
}
