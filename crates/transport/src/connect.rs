//! Making a link: shared memory where it can be proved, else the network.
//!
//! The lower rank offers a segment with a token in it. The higher one accepts by answering through
//! the segment itself, or declines by letter. A network link then connects by itself.

use crate::link::Kind;
use crate::net::{NetLink, Network, Route};
use crate::process::Descriptor;
use crate::shm::{Segment, ShmLink};
use crate::{Error, Link, Mailbox, Result, Tag};
use ferrule_base::{Channel, ErrorKind, Rank, info, warn};
use serde::{Deserialize, Serialize};

/// All that a rank needs to make links. But for `mailbox`, its ranks have agreed on it.
#[derive(Clone)]
pub struct Fabric {
    /// For setting links up.
    pub mailbox: Mailbox,
    /// For links that do not go through shared memory.
    pub network: Network,
    /// The most payload in one slice, a multiple of 64.
    pub slot_bytes: usize,
    /// Whether ranks on one host may use shared memory.
    pub shared_memory: bool,
    /// Whether they may read each other's buffers in place.
    pub direct_reads: bool,
}

impl Fabric {
    /// Starts a link to `peer`, which must do the same. [`Link::flush`] completes it.
    pub fn link(&self, peer: Rank, channel: Channel) -> Link {
        self.link_via(peer, channel, 0)
    }

    /// As [`Self::link`], through this `device` of the network, modulo their number. The peer may
    /// give another.
    pub fn link_via(&self, peer: Rank, channel: Channel, device: usize) -> Link {
        let shared = self.shared_memory && self.mailbox.shares_host(peer);
        let stage = if shared { Stage::Sharing } else { Stage::Network };
        self.start(peer, channel, ("host", device), stage)
    }

    /// As [`Self::link`], but for a GPU's proxy: always over the network, through its `device`.
    pub(crate) fn net_link(&self, peer: Rank, channel: Channel, device: usize) -> Link {
        self.start(peer, channel, ("gpu", device), Stage::Network)
    }

    fn start(
        &self,
        peer: Rank,
        channel: Channel,
        (user, device): (&'static str, usize),
        stage: Stage,
    ) -> Link {
        Link(Kind::Connecting(Box::new(Connecting {
            fabric: self.clone(),
            peer,
            channel,
            user,
            device,
            stage,
        })))
    }
}

#[derive(Serialize, Deserialize)]
enum Setup {
    /// The segment's token, or why there is no segment.
    Offer(Result<u64>),
    Decline(Error),
}

enum Stage {
    Sharing,
    Offered(Segment),
    Network,
}

pub(crate) struct Connecting {
    fabric: Fabric,
    peer: Rank,
    channel: Channel,
    /// The kind of rank, for the log.
    user: &'static str,
    device: usize,
    stage: Stage,
}

impl Connecting {
    #[cold]
    pub(crate) fn poll(&mut self) -> Result<Option<Kind>> {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Network) {
            Stage::Sharing if self.is_lower() => self.offer(),
            Stage::Sharing => match self.receive()? {
                None => Stage::Sharing,
                Some((Setup::Offer(Err(why)), _)) => self.fall_back(&why),
                Some((Setup::Offer(Ok(token)), descriptors)) => {
                    match Segment::accept(descriptors.first(), token, self.fabric.slot_bytes) {
                        Ok(segment) => return Ok(Some(self.shared(segment))),
                        Err(why) => {
                            self.send(&Setup::Decline(why.clone()), Vec::new());
                            self.fall_back(&why)
                        }
                    }
                }
                Some(_) => return Err(out_of_turn()),
            },
            // The mailbox first: a peer that has gone may have accepted just before.
            Stage::Offered(segment) => match self.receive() {
                _ if segment.is_accepted() => return Ok(Some(self.shared(segment))),
                Ok(None) => Stage::Offered(segment),
                Ok(Some((Setup::Decline(why), _))) => self.fall_back(&why),
                Ok(Some(_)) => return Err(out_of_turn()),
                Err(gone) => return Err(gone),
            },
            Stage::Network => return self.networked().map(Some),
        };
        Ok(None)
    }

    fn offer(&self) -> Stage {
        match Segment::create(self.fabric.slot_bytes) {
            Ok((segment, file)) => {
                self.send(&Setup::Offer(Ok(segment.token())), vec![file]);
                Stage::Offered(segment)
            }
            Err(why) => {
                self.send(&Setup::Offer(Err(why.clone())), Vec::new());
                self.fall_back(&why)
            }
        }
    }

    fn fall_back(&self, why: &Error) -> Stage {
        if self.is_lower() {
            let (rank, peer) = (self.fabric.mailbox.rank(), self.peer);
            warn!("ranks {rank} and {peer} share a host but will use the network: {why}");
        }
        Stage::Network
    }

    fn shared(&self, segment: Segment) -> Kind {
        info!(Init, "{} via SHM", self.label());
        Kind::Shm(ShmLink::new(segment, self.is_lower(), &self.fabric, self.peer, self.channel))
    }

    fn networked(&self) -> Result<Kind> {
        let Fabric { mailbox, network, slot_bytes, .. } = &self.fabric;
        let net = network.get()?;
        let route = Route {
            mailbox: mailbox.clone(),
            net,
            peer: self.peer,
            channel: self.channel,
            device: self.device % net.devices().len(),
            timeout: network.timeout(),
            label: self.label(),
        };
        NetLink::new(route, *slot_bytes).map(Kind::Net)
    }

    fn label(&self) -> String {
        // NCCL's form: the channel, then 0 for collectives or 1 for sends and receives.
        let (channel, set) = (self.channel.0 % Channel::LIMIT, self.channel.0 / Channel::LIMIT);
        let (rank, peer, user) = (self.fabric.mailbox.rank(), self.peer, self.user);
        format!("Channel {channel:02}/{set} : {rank}[{user}] -> {peer}[{user}]")
    }

    fn is_lower(&self) -> bool {
        self.fabric.mailbox.rank() < self.peer
    }

    fn send(&self, setup: &Setup, descriptors: Vec<Descriptor>) {
        self.fabric.mailbox.send_value(self.peer, Tag::Link(self.channel.0), setup, descriptors);
    }

    fn receive(&self) -> Result<Option<(Setup, Vec<Descriptor>)>> {
        let letter = self.fabric.mailbox.try_receive(self.peer, Tag::Link(self.channel.0))?;
        letter.map(|letter| Ok((letter.value()?, letter.descriptors))).transpose()
    }
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Internal, "a peer spoke out of turn while setting up a link")
}
