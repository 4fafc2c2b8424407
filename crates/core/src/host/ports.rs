//! A rank's links, each made when first needed.

use super::stores::Stores;
use crate::Error;
use crate::journal::{CHECKS, Journal, Traffic};
use crate::method::disagreement;
use crate::rank::{Patience, Rails, Terms, collnet};
use ferrule_base::{Channel, Fingerprint, Rank};
use ferrule_transport::{Fabric, Link, Mailbox};
use std::collections::HashMap;
use std::sync::Arc;

/// Indices of a port's two directions.
pub(super) const IN: usize = 0;
pub(super) const OUT: usize = 1;

/// A link, and whose turn it is to use it.
pub(super) struct Port {
    pub link: Link,
    pub peer: Rank,
    pub channel: Channel,
    pub traffic: Arc<Traffic>,
    /// Whether ranks share cores, but the peer cannot be on ours.
    pub is_elsewhere: bool,
    pub stores: Stores,
    /// Slices that lanes have passed in each direction.
    pub passed: [u64; 2],
    /// Slices that will have, once all started calls have ended. A call's turn comes when `passed`
    /// reaches what this was as it started.
    pub promised: [u64; 2],
    /// Receives and sends that have been started: their sequence numbers.
    pub transfers: [u64; 2],
    /// Whether the running step lends its result to this port's peer, rather than copying it.
    pub is_lending: bool,
    /// The latest running call that uses it, if any.
    pub user: Option<Fingerprint>,
}

impl Port {
    /// Whether the next slice to go out is the last of all started calls.
    #[inline]
    pub(super) fn is_at_last_slice(&self) -> bool {
        self.passed[OUT] + 1 == self.promised[OUT]
    }

    /// Takes the slice that has arrived, if it is `bytes` of this call.
    #[inline(always)]
    pub(super) fn take(&mut self, call: Fingerprint, bytes: usize) -> Result<*const u8, Fault> {
        let slice = self.link.take().map_err(Fault::Link)?;
        self.traffic.received.add(bytes as u64);
        let is_ours = !CHECKS || slice.fingerprint == call && slice.bytes == bytes;
        if is_ours { Ok(slice.data) } else { Err(Fault::Mismatch([call, slice.fingerprint])) }
    }
}

pub(super) struct Ports {
    fabric: Fabric,
    rails: Rails,
    groups: collnet::Groups,
    /// For each rank.
    is_elsewhere: Vec<bool>,
    pub patience: Patience,
    numbers: HashMap<(Rank, Channel), u32>,
    pub all: Vec<Port>,
    pub journal: Arc<Journal>,
}

impl Ports {
    pub(super) fn new(terms: &Terms) -> Self {
        let Terms { fabric, rails, groups, .. } = terms;
        let is_crowded = terms.ranks_per_core > 1.0;
        Self {
            fabric: fabric.clone(),
            rails: rails.clone(),
            groups: groups.clone(),
            is_elsewhere: terms.rivals.iter().map(|&is_rival| is_crowded && !is_rival).collect(),
            patience: Patience::new(is_crowded),
            numbers: HashMap::new(),
            all: Vec::new(),
            journal: Journal::new(terms),
        }
    }

    pub(super) fn mailbox(&self) -> &Mailbox {
        &self.fabric.mailbox
    }

    /// The index in `all` of the port to `peer` on `channel`.
    pub(super) fn number(&mut self, peer: Rank, channel: Channel) -> u32 {
        *self.numbers.entry((peer, channel)).or_insert_with(|| {
            let (peer, link) = if peer == Rank::COLLNET {
                (self.groups.spokesman(channel), self.groups.take(channel))
            } else {
                let device = self.rails.device([self.fabric.mailbox.rank(), peer], channel);
                (peer, self.fabric.link_via(peer, channel, device))
            };
            self.all.push(Port {
                link,
                peer,
                channel,
                traffic: self.journal.traffic((channel, peer)),
                is_elsewhere: self.is_elsewhere[peer.index()],
                stores: Stores::default(),
                passed: [0; 2],
                promised: [0; 2],
                transfers: [0; 2],
                is_lending: false,
                user: None,
            });
            self.all.len() as u32 - 1
        })
    }

    /// Puts a fault of port `number` in words.
    #[cold]
    pub(super) fn blame(&self, number: u32, call: Fingerprint, fault: Fault) -> Error {
        let Port { peer: rank, ref link, .. } = self.all[number as usize];
        let peer = self.mailbox().describe(rank);
        match fault {
            Fault::Link(error) if link.is_collnet() || error.to_string().starts_with(&peer) => {
                Error::from(error).context(format_args!("in {call}"))
            }
            Fault::Link(error) => Error::from(error).context(format_args!("in {call} with {peer}")),
            Fault::Mismatch(calls) => disagreement(self.mailbox(), rank, calls),
        }
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.all.iter_mut().for_each(|port| port.link.abandon());
    }
}

/// A fault comes with the number of its port.
pub(super) type Blamed<T> = Result<T, (u32, Fault)>;

/// What can go wrong at a port.
pub(super) enum Fault {
    Link(ferrule_transport::Error),
    /// Our call, and that of a slice which is another call's or has another length.
    Mismatch([Fingerprint; 2]),
}
