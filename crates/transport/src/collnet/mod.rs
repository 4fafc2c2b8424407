//! Links to a network that reduces: what such a link receives is the reduction of what all members
//! of its group sent.
//!
//! A rank [applies](Applications::new) for a seat in some groups, ships each [`Offer`] to that
//! group's other members by other means, and then [joins](Applications::join) them all.

mod ballot;
mod link;

pub(crate) use link::CollNetLink;

use crate::link::Kind;
use crate::net::{host, net_error, plugin_folder};
use crate::process::{self, PerProcess, lock};
use crate::{Error, Link, Result};
use ballot::Ballot;
use ferrule_base::settings::Settings;
use ferrule_base::{DataType, ErrorKind, OpKind};
use ferrule_net::Handle;
use ferrule_net::collnet::{self, Applicant, CollNet};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

/// A plugin may wait for ever for a member whose own join has failed.
const JOIN_LIMIT: Duration = Duration::from_secs(60);

/// The back ends that have been started, by the variables that they saw.
type Started = HashMap<Vec<(String, String)>, &'static dyn CollNet>;
static STARTED: PerProcess<Mutex<Started>> = PerProcess::new();

/// What the other members of a group must know of one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// The device that it uses.
    pub device: usize,
    /// That device's speed.
    pub speed_mbps: u64,
    handle: Vec<u8>,
}

/// What a rank's groups can do.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Abilities {
    /// For each [`DataType`], bit `n` stands for the [`OpKind`] numbered `n`.
    pub operators: [u8; DataType::ALL.len()],
    /// The most that the network reduces for each host, whatever its devices' speed.
    pub speed_mbps: u32,
    /// The most payload in a slice.
    pub slot_bytes: usize,
}

impl Abilities {
    /// No limit but that on slices.
    pub fn any(slot_bytes: usize) -> Self {
        Self { operators: [u8::MAX; _], speed_mbps: u32::MAX, slot_bytes }
    }

    /// What both can do.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            operators: std::array::from_fn(|data| self.operators[data] & other.operators[data]),
            speed_mbps: self.speed_mbps.min(other.speed_mbps),
            slot_bytes: self.slot_bytes.min(other.slot_bytes),
        }
    }
}

/// A rank's seats in groups that have not been formed yet.
pub struct Applications {
    net: &'static dyn CollNet,
    applicants: Vec<Box<dyn Applicant>>,
}

/// The groups that a thread is joining.
pub struct Forming {
    outcome: mpsc::Receiver<Result<(Vec<Link>, Abilities)>>,
    name: &'static str,
    since: Instant,
}

impl Applications {
    /// Applies for a seat through each of `devices`, modulo their number. The network must have
    /// been started. This may block, as plugins may.
    pub fn new(settings: &Settings, devices: &[usize]) -> Result<(Self, Vec<Offer>)> {
        let net = start(settings)?;
        let apply = |device: &usize| {
            let device = device % net.devices().len();
            let (handle, applicant) = net.listen(device).map_err(net_error)?;
            let speed_mbps = settings.net_speed.unwrap_or(net.devices()[device].speed_mbps.into());
            Ok((applicant, Offer { device, speed_mbps, handle: handle.0.into() }))
        };
        let (applicants, offers) = devices.iter().map(apply).collect::<Result<_>>()?;
        Ok((Self { net, applicants }, offers))
    }

    /// Starts to join, in order, as number `member` of each group of `offers`.
    pub fn join(
        self,
        offers: Vec<Vec<Offer>>,
        member: usize,
        slot_bytes: usize,
    ) -> Result<Forming> {
        let (done, outcome) = mpsc::channel();
        let name = self.net.name();
        let join = move || drop(done.send(self.join_all(&offers, member, slot_bytes)));
        process::spawn("ferrule-collnet", join)?;
        Ok(Forming { outcome, name, since: Instant::now() })
    }

    fn join_all(
        self,
        groups: &[Vec<Offer>],
        member: usize,
        slot_bytes: usize,
    ) -> Result<(Vec<Link>, Abilities)> {
        let (mut links, mut abilities) = (Vec::new(), Abilities::any(slot_bytes));
        let join = |(applicant, offers): (Box<dyn Applicant>, &Vec<Offer>)| {
            let handle = |offer: &Offer| Handle(offer.handle[..].try_into().unwrap_or([0; _]));
            let handles: Vec<_> = offers.iter().map(handle).collect();
            applicant.join(&handles, member).map_err(net_error)
        };
        // Past a failure too, since the members of later groups may be waiting for this one.
        let joined: Vec<_> = self.applicants.into_iter().zip(groups).map(join).collect();
        for (group, offers) in joined.into_iter().zip(groups) {
            let group = group?;
            let largest = self.net.devices()[offers[member].device].max_message;
            abilities.slot_bytes = abilities.slot_bytes.min(largest / 64 * 64);
            abilities.speed_mbps = abilities.speed_mbps.min(group.speed_mbps().unwrap_or(u32::MAX));
            let is_switch = group.speed_mbps().is_none();
            let ballot = is_switch.then(|| Ballot::new(self.net, offers.len())).transpose()?;
            links.push(Link(Kind::CollNet(Box::new(CollNetLink::new(group, ballot, slot_bytes)?))));
        }
        abilities.operators = DataType::ALL.map(|data| {
            let does = |op: &OpKind| op.combining() == *op && self.net.supports((data, *op));
            OpKind::ALL.into_iter().filter(does).map(|op| 1 << op as u8).sum()
        });
        Ok((links, abilities))
    }
}

impl Forming {
    /// A link for each group, once all have been joined.
    pub fn poll(&self) -> Option<Result<(Vec<Link>, Abilities)>> {
        let name = self.name;
        match self.outcome.try_recv() {
            Ok(outcome) => Some(outcome),
            Err(mpsc::TryRecvError::Empty) if self.since.elapsed() < JOIN_LIMIT => None,
            Err(_) => Some(Err(Error::new(
                ErrorKind::System,
                format_args!("{name} did not connect within {JOIN_LIMIT:?}"),
            ))),
        }
    }
}

fn start(settings: &Settings) -> Result<&'static dyn CollNet> {
    let variables = settings.variables().iter();
    let key = variables.map(|(name, variable)| (name.into(), variable.value.clone())).collect();
    let mut started = lock(STARTED.get());
    if let Some(&net) = started.get(&key) {
        return Ok(net);
    }
    let net = collnet::select(&host(settings), plugin_folder().as_deref()).map_err(net_error)?;
    Ok(*started.entry(key).or_insert(Box::leak(net)))
}
