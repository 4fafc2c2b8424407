//! An open adapter, which its ports share, and its events.
//!
//! Events wait in the kernel until a connection is made, stalls or fails, so they need no thread.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrule_net::Host;

use super::memory::Registration;
use crate::cache::Cache;
use crate::lock;
use crate::verbs::Context;
use crate::words::Event;

pub(super) struct Adapter {
    pub(super) name: String,
    pub(super) host: Host,
    pub(super) context: Arc<Context>,
    pub(super) registrations: Cache<Registration>,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    is_lost: bool,
    ports: HashMap<u8, Health>,
}

/// What events have told of a port.
#[derive(Clone, Copy, Default)]
pub(super) struct Health {
    /// The whole adapter has failed.
    pub(super) is_lost: bool,
    pub(super) down_since: Option<Instant>,
    /// How often its table of GIDs has changed.
    pub(super) gid_changes: u64,
}

impl Adapter {
    pub(super) fn open(host: &Host, name: &str) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            name: name.into(),
            host: host.clone(),
            context: Arc::new(Context::open(name)?),
            registrations: Cache::new(),
            news: Mutex::default(),
        }))
    }

    /// Takes in and logs the events so far, and gives what they say of `port`.
    pub(super) fn health(&self, port: u8) -> Health {
        let (Self { name, host, .. }, mut news) = (self, lock(&self.news));
        while let Some((kind, port)) = self.context.next_event() {
            match Event::new(kind) {
                Event::PortDown => {
                    let since = &mut news.ports.entry(port).or_default().down_since;
                    if since.is_none() {
                        *since = Some(Instant::now());
                        host.warn(format_args!("IB: port {name}:{port} went down"));
                    }
                }
                Event::PortUp => {
                    if news.ports.entry(port).or_default().down_since.take().is_some() {
                        host.warn(format_args!("IB: port {name}:{port} is active again"));
                    }
                }
                Event::GidsChanged => news.ports.entry(port).or_default().gid_changes += 1,
                Event::Managed(what) => host.info(format_args!("IB: port {name}:{port} {what}")),
                Event::Queue(what) => host.warn(format_args!("IB: on {name}, {what}")),
                Event::Fatal => {
                    news.is_lost = true;
                    host.warn(format_args!("IB: {name} has had a fatal error; see dmesg"));
                }
                Event::Harmless => {}
            }
        }
        Health { is_lost: news.is_lost, ..news.ports.get(&port).copied().unwrap_or_default() }
    }
}
