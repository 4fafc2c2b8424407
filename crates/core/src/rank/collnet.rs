//! Joining a network that reduces. It is all or nothing: if any rank cannot, all go without, and
//! rank 0 says why.
//!
//! Each channel has a group, whose members are the heads of its chains. The ranks meet once to
//! trade the heads' offers, and again to hear whether all have joined.

use super::Terms;
use super::rails::payload_rate;
use super::round::Round;
use crate::Result;
use crate::call::Call;
use ferrule_base::settings::Settings;
use ferrule_base::{Algorithm, Channel, Collective, Rank, info, warn};
use ferrule_graph::{CollNet, CostModel, Layout};
use ferrule_transport::Link;
use ferrule_transport::collnet::{Abilities, Applications, Forming, Offer};
use ferrule_transport::process::{PerProcess, lock};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::{Arc, Mutex};

/// A program may make thousands of communicators, so each reason is given once.
static SAID: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new();

fn fall_back(why: impl Display) {
    let words = format!("CollNet was asked for, but {why}; using other algorithms");
    if lock(SAID.get()).insert(words.clone()) {
        warn!("{words}");
    }
}

/// Says, from rank 0, why an all-reduce that may use a CollNet cannot.
pub(crate) fn explain(call: &Call, model: &CostModel, rank: Rank) {
    let Some((data, op)) = call.signature.reduction else { return };
    let (machine, collective) = (model.machine(), call.signature.collective);
    if rank != Rank(0)
        || collective != Collective::AllReduce
        || model.collnet_takes(&call.signature)
    {
        return;
    }
    let collnet = 1 << Algorithm::CollNetChain as u8 | 1 << Algorithm::CollNetDirect as u8;
    let own = call.tuning.algorithms;
    let allowed = if own == 0 { machine.allowed.algorithms[collective as usize] } else { own };
    if machine.collnet.is_some() && allowed & collnet != 0 {
        fall_back(format_args!("the network cannot do {op} on {data}"));
    } else if own != 0 && own & !collnet == 0 {
        fall_back("the communicator has none: set NCCL_COLLNET_ENABLE=1");
    }
}

/// The links of the groups that this rank is in, until its executor takes them.
#[derive(Clone, Default)]
pub(crate) struct Groups {
    links: Arc<Mutex<HashMap<Channel, Link>>>,
    /// For each channel, the next host's head.
    next: Vec<Rank>,
}

impl Groups {
    /// The link of `channel`, the first time that it is asked for.
    pub(crate) fn take(&self, channel: Channel) -> Link {
        lock(&self.links).remove(&channel).expect("a head has a link for each CollNet channel")
    }

    /// The member who stands for `channel`'s group where a peer must be named: this rank compares
    /// calls with it, and watches for its death.
    pub(crate) fn spokesman(&self, channel: Channel) -> Rank {
        self.next[channel.index()]
    }
}

/// A value, or why there is none.
type Outcome<T> = std::result::Result<T, String>;

/// A rank on its way into the groups.
pub(super) struct Enrolling {
    /// For each channel, each host's head.
    heads: Vec<Vec<Rank>>,
    /// What [`ports`] makes of the offers.
    ports: (u32, u64),
    links: Vec<Link>,
    stage: Stage,
}

enum Stage {
    Offering(Round<Outcome<Vec<Offer>>>, Option<Applications>),
    Joining(Forming),
    Agreeing(Round<Outcome<Abilities>>),
}

impl Enrolling {
    /// Starts on a group for each of `devices`, which are this rank's, channel by channel. `None`
    /// if the job is to have no CollNet, on which all ranks agree.
    pub(super) fn new(
        terms: &Terms,
        layout: &Layout,
        devices: &[usize],
        settings: &Settings,
    ) -> Result<Option<Self>> {
        let Some(threshold) = terms.collnet_threshold else { return Ok(None) };
        let hosts = layout.hosts();
        let obstacle = match hosts {
            1 => Some("all ranks are on one host".into()),
            _ if u64::from(hosts) < threshold => Some(format!(
                "the job has {hosts} hosts, and NCCL_COLLNET_NODE_THRESHOLD is {threshold}"
            )),
            _ => settings
                .deterministic
                .then(|| "FERRULE_DETERMINISTIC=1 needs all inputs reduced in one step".to_owned()),
        };
        if let Some(why) = obstacle {
            return Ok(give_up(terms, why));
        }
        let heads_of = |channel| {
            (0..hosts).map(|host| layout.collnet_chain(Channel(channel), host)[0]).collect()
        };
        let heads: Vec<Vec<Rank>> = (0..devices.len() as u32).map(heads_of).collect();
        let ours: Vec<_> =
            channels_of(&heads, terms.rank).map(|channel| devices[channel]).collect();
        let (applications, offers) = match settings.collnet_enable {
            Some(false) => (None, Err("NCCL_COLLNET_ENABLE is 0".into())),
            _ if ours.is_empty() => (None, Ok(Vec::new())),
            _ => match Applications::new(settings, &ours) {
                Ok((applications, offers)) => (Some(applications), Ok(offers)),
                Err(why) => (None, Err(why.to_string())),
            },
        };
        let round = Round::new(terms, "CollNet offers", &offers, settings)?;
        let stage = Stage::Offering(round, applications);
        Ok(Some(Self { heads, ports: (1, 0), links: Vec::new(), stage }))
    }

    pub(super) fn awaited(&self) -> String {
        match &self.stage {
            Stage::Offering(round, _) => round.awaited(),
            Stage::Joining(_) => "its CollNet to connect".into(),
            Stage::Agreeing(round) => round.awaited() + " the CollNet",
        }
    }

    /// Says whether it is over. If all have joined, `terms` then has the CollNet.
    pub(super) fn poll(&mut self, terms: &mut Terms, settings: &Settings) -> Result<bool> {
        let slot_bytes = terms.fabric.slot_bytes;
        let outcome = match &mut self.stage {
            Stage::Offering(round, applications) => {
                let Some(offers) = round.poll()? else { return Ok(false) };
                let Some(offers) = unanimous(terms, offers) else { return Ok(true) };
                let (applications, groups) = (applications.take(), self.by_channel(offers));
                self.ports = ports(&groups);
                let ours = channels_of(&self.heads, terms.rank).map(|it| groups[it].clone());
                let join =
                    |all: Applications| all.join(ours.collect(), self.member(terms), slot_bytes);
                match applications.map(join) {
                    None => Ok(Abilities::any(slot_bytes)),
                    Some(Err(why)) => Err(why),
                    Some(Ok(forming)) => {
                        self.stage = Stage::Joining(forming);
                        return Ok(false);
                    }
                }
            }
            Stage::Joining(forming) => {
                let Some(joined) = forming.poll() else { return Ok(false) };
                joined.map(|(links, abilities)| {
                    self.links = links;
                    abilities
                })
            }
            Stage::Agreeing(round) => {
                let Some(all) = round.poll()? else { return Ok(false) };
                if let Some(all) = unanimous(terms, all) {
                    self.adopt(
                        terms,
                        all.into_iter().fold(Abilities::any(slot_bytes), Abilities::and),
                    );
                }
                return Ok(true);
            }
        };
        let outcome = outcome.map_err(|why| why.to_string());
        self.stage = Stage::Agreeing(Round::new(terms, "CollNet outcome", &outcome, settings)?);
        Ok(false)
    }

    /// This rank's number in its groups, if it is in any.
    fn member(&self, terms: &Terms) -> usize {
        let mut places =
            self.heads.iter().map(|heads| heads.iter().position(|it| *it == terms.rank));
        places.find_map(|place| place).unwrap_or_default()
    }

    /// Each channel's offers, from each rank's.
    fn by_channel(&self, offers: Vec<Vec<Offer>>) -> Vec<Vec<Offer>> {
        let mut offers: Vec<_> = offers.into_iter().map(Vec::into_iter).collect();
        let group = |heads: &Vec<Rank>| {
            heads.iter().filter_map(|head| offers[head.index()].next()).collect()
        };
        self.heads.iter().map(group).collect()
    }

    fn adopt(&mut self, terms: &mut Terms, abilities: Abilities) {
        let Abilities { operators, speed_mbps, slot_bytes } = abilities;
        let (channels, (period, ports_mbps)) = (self.heads.len() as u32, self.ports);
        let bandwidth = payload_rate(ports_mbps.min(speed_mbps.into()));
        info!(Init, "CollNet: {channels} channels, {bandwidth:.3} GB/s for each host");
        let slot_bytes = slot_bytes as u64;
        // Only a server has a limit of its own.
        let is_server = speed_mbps < u32::MAX;
        terms.collnet =
            Some(CollNet { channels, period, bandwidth, operators, is_server, slot_bytes });

        let next = (self.member(terms) + 1) % self.heads[0].len();
        let channels = channels_of(&self.heads, terms.rank).map(|number| Channel(number as u32));
        terms.groups = Groups {
            links: Arc::new(Mutex::new(channels.zip(self.links.drain(..)).collect())),
            next: self.heads.iter().map(|heads| heads[next]).collect(),
        };
    }
}

/// The channels in which `rank` is a head.
fn channels_of(heads: &[Vec<Rank>], rank: Rank) -> impl Iterator<Item = usize> {
    (0..heads.len()).filter(move |&channel| heads[channel].contains(&rank))
}

/// The most ports that a host has in `groups`, and the Mb/s of the host whose ports are slowest.
fn ports(groups: &[Vec<Offer>]) -> (u32, u64) {
    let of_host = |host: usize| {
        let offers = groups.iter().map(|group| &group[host]);
        BTreeMap::from_iter(offers.map(|offer| (offer.device, offer.speed_mbps)))
    };
    let hosts = (0..groups[0].len()).map(of_host);
    hosts.fold((1, u64::MAX), |(most, slowest), ports| {
        (
            most.max(ports.len() as u32),
            slowest.min(ports.into_values().fold(0, u64::saturating_add)),
        )
    })
}

/// All ranks' values, unless one has none.
fn unanimous<T>(terms: &Terms, all: Vec<Outcome<T>>) -> Option<Vec<T>> {
    let place = |rank| terms.fabric.mailbox.describe(Rank(rank));
    let blame = |(rank, one): (u32, Outcome<T>)| one.map_err(|why| (rank, why));
    match (0..).zip(all).map(blame).collect() {
        Ok(all) => Some(all),
        Err((rank, why)) => give_up(terms, format_args!("on {}: {why}", place(rank))),
    }
}

fn give_up<T>(terms: &Terms, why: impl Display) -> Option<T> {
    if terms.rank == Rank(0) {
        fall_back(why);
    }
    None
}
