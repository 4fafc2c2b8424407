//! What each rank brings to init, and the terms that all then derive alike.

use super::Rails;
use super::collnet::Groups;
use super::hardware::Processor;
use crate::tuner::{self, Tuner};
use crate::{Error, Result, cuda};
use ferrule_base::log::{self, Level, Subsystem};
use ferrule_base::settings::Settings;
use ferrule_base::{Allowed, Channel, Rank, info};
use ferrule_graph::{ChannelLimits, CollNet, Layout, Machine};
use ferrule_transport::{Fabric, Mailbox, Member, Network, SLOTS};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The payload of a slot on host and network links, unless `NCCL_BUFFSIZE` is set.
const SLOT_BYTES: u64 = 256 << 10;
/// Up to this many ranks that meet only on the network have slots of twice that, within the memory
/// that eight ranks take.
const FEW_RANKS: usize = 4;

/// Every rank reads every card, so reading one allocates nothing.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub(super) struct Card<'a> {
    /// In a split, the colour and the key. It comes first, so that it can be read alone.
    choice: Choice,
    /// The GPU's bus id and description; `None` for a host rank.
    gpu: Option<(&'a str, &'a [u8])>,
    /// Settings that must be equal: each one's meaning, and its text for messages.
    fixed: [(&'a [u8], Option<&'a str>); FIXED.len()],
    tuner: Option<&'a str>,
    buffer_bytes: Option<u64>,
    min_channels: Option<u32>,
    max_channels: Option<u32>,
    shm_disable: bool,
    p2p_disable: bool,
    /// `NCCL_COLLNET_NODE_THRESHOLD`, if the rank asks for a CollNet.
    collnet_threshold: Option<u64>,
    /// Equal for ranks under one kernel, whatever `NCCL_HOSTID` says.
    kernel: u64,
    /// A bit for each CPU that the rank may use.
    cpus: &'a [u8],
    /// The cores' worth of time that the rank's cgroup grants.
    quota: Option<f64>,
    l2_bytes: u64,
    /// The size of a last-level cache, and the CPUs that share it.
    last_level: (u64, u32),
}

const FIXED: [&str; 3] = ["NCCL_ALGO", "NCCL_PROTO", "FERRULE_DETERMINISTIC"];

/// Ranks of one colour make a communicator, in the order of their keys.
pub(super) type Choice = (Option<u32>, i32);

impl<'a> Card<'a> {
    /// This rank's card.
    pub(super) fn write(
        settings: &Settings,
        gpu: Option<&cuda::Device>,
        choice: Choice,
    ) -> Vec<u8> {
        let meanings: [&[u8]; _] =
            [&settings.algorithms, &settings.protocols, &[settings.deterministic.into()]];
        let (gpu, tuner) = (gpu.map(|gpu| (gpu.bus_id(), gpu.card())), tuner::identity(settings));
        let Processor { cpu, kernel } = Processor::current();
        let mut cpus = vec![0; cpu.allowed.iter().max().map_or(0, |last| last / 8 + 1) as usize];
        cpu.allowed.iter().for_each(|&number| cpus[number as usize / 8] |= 1 << (number % 8));
        let card = Card {
            choice,
            gpu: gpu.as_ref().map(|(bus_id, card)| (&bus_id[..], &card[..])),
            fixed: std::array::from_fn(|it| (meanings[it], settings.variables().get(FIXED[it]))),
            tuner: tuner.as_deref(),
            buffer_bytes: settings.buffer_bytes,
            min_channels: settings.min_channels.max(settings.min_ctas),
            max_channels: settings.max_channels.into_iter().chain(settings.max_ctas).min(),
            shm_disable: settings.shm_disable,
            p2p_disable: settings.p2p_disable,
            collnet_threshold: settings.asks_for_collnet().then_some(settings.collnet_threshold),
            kernel,
            cpus: &cpus,
            quota: cpu.quota,
            l2_bytes: cpu.l2_bytes.unwrap_or(512 << 10) as u64,
            last_level: (
                cpu.last_level_bytes.unwrap_or(32 << 20) as u64,
                cpu.last_level_cpus.map_or(u32::MAX, |cpus| cpus as u32),
            ),
        };
        postcard::to_stdvec(&card).expect("a vector takes any card")
    }

    fn may_share_core(&self, other: &Self) -> bool {
        let overlap = || self.cpus.iter().zip(other.cpus).any(|(own, theirs)| own & theirs != 0);
        self.kernel == other.kernel && (self.cpus.is_empty() || overlap())
    }

    /// Ranks are taken to fill one cache's CPUs before the next, as launchers place them.
    fn cache_share(&self, cards: &[Self], ranks_per_core: f32) -> u64 {
        let (bytes, cpus) = self.last_level;
        let neighbours = cards.iter().filter(|card| card.kernel == self.kernel).count() as f32;
        (bytes as f32 / neighbours.min(cpus as f32 * ranks_per_core.max(1.0))) as u64
    }

    /// The choice on a `card`, unless that is unreadable.
    pub(super) fn choice(card: &[u8]) -> Option<Choice> {
        postcard::from_bytes(card).ok()
    }

    fn of(member: &'a Member) -> Result<Self> {
        postcard::from_bytes(&member.card).map_err(|_| {
            Error::usage(format_args!("the rank at {member} runs another version of Ferrule"))
        })
    }
}

/// What all ranks of a communicator agree on. Differing limits take the minimum.
#[derive(Clone)]
pub(crate) struct Terms {
    pub rank: Rank,
    pub size: u32,
    /// The same on all ranks, and different for every communicator.
    pub id: u64,
    pub fabric: Fabric,
    pub tuner: Option<Arc<Tuner>>,
    /// Each rank's host, numbered from 0 in order of appearance.
    pub hosts: Vec<u32>,
    /// Each rank's [`cuda::Device::card`]; none on host ranks.
    pub gpus: Vec<Vec<u8>>,
    pub(super) bus_ids: Vec<String>,
    /// `NCCL_BUFFSIZE`, if any rank has set it.
    pub buffer_bytes: Option<u64>,
    /// Ranks for each core that they may use, on the most crowded machine.
    pub ranks_per_core: f32,
    /// For each rank, whether it may run on a core of this one's.
    pub rivals: Vec<bool>,
    /// This rank's share of its last-level cache.
    pub cache_bytes: u64,
    /// The network, for host ranks.
    pub rails: Rails,
    /// The fewest hosts for a CollNet, if any rank asks for one.
    pub(super) collnet_threshold: Option<u64>,
    /// The CollNet that all hosts have joined, and this rank's links to it.
    pub(super) collnet: Option<CollNet>,
    pub groups: Groups,
    l2_bytes: u64,
    channels: ChannelLimits,
    allowed: Allowed,
    deterministic: bool,
}

impl Terms {
    pub(super) fn new(mailbox: &Mailbox, id: u64, settings: &Settings) -> Result<Self> {
        let mut cards = Vec::with_capacity(mailbox.members().len());
        for member in mailbox.members() {
            cards.push(Card::of(member)?);
        }
        let describe = |rank: usize| mailbox.describe(Rank(rank as u32));
        for (rank, card) in cards.iter().enumerate() {
            if card.gpu.is_some() != cards[0].gpu.is_some() {
                let (gpu, host) = if card.gpu.is_some() { (rank, 0) } else { (0, rank) };
                return Err(Error::usage(format_args!(
                    "{} is on a GPU but {} is a host rank; check FERRULE_DEVICE and CUDA_VISIBLE_DEVICES",
                    describe(gpu),
                    describe(host)
                )));
            }
            for (name, (first, this)) in FIXED.iter().zip(cards[0].fixed.iter().zip(&card.fixed)) {
                if first.0 != this.0 {
                    let [one, other] =
                        [(0, first.1), (rank, this.1)].map(|(rank, text)| match text {
                            Some(text) => format!("{} has {name}={text}", describe(rank)),
                            None => format!("{} has it unset", describe(rank)),
                        });
                    return Err(Error::usage(format_args!(
                        "ranks disagree on {name}: {one}, and {other}"
                    )));
                }
            }
        }

        let mut numbers = BTreeMap::new();
        let mut number = |member: &Member| {
            let next = numbers.len() as u32;
            *numbers.entry(member.host).or_insert(next)
        };
        let hosts = mailbox.members().iter().map(&mut number).collect();
        let buffer_bytes = cards.iter().filter_map(|card| card.buffer_bytes).min();
        let least = |limit: fn(&Card) -> Option<u32>, unset| {
            cards.iter().map(|card| limit(card).unwrap_or(unset)).min().unwrap_or(unset)
        };
        let own = &cards[mailbox.rank().index()];
        let gpus = cards.iter().filter_map(|card| card.gpu);
        let (bus_ids, gpus) = gpus.map(|(bus_id, card)| (bus_id.to_owned(), card.to_vec())).unzip();
        let shared_memory = !cards.iter().any(|card| card.shm_disable);
        let is_roomy = cards.len() <= FEW_RANKS && (!shared_memory || numbers.len() == cards.len());
        let usual_slot = if is_roomy { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let ranks_per_core = ranks_per_core(&cards);
        let mut terms = Self {
            tuner: None,
            rank: mailbox.rank(),
            size: cards.len() as u32,
            id,
            fabric: Fabric {
                mailbox: mailbox.clone(),
                network: Network::new(settings),
                slot_bytes: buffer_bytes.map_or(usual_slot, |bytes| bytes / SLOTS / 64 * 64)
                    as usize,
                shared_memory,
                direct_reads: !cards.iter().any(|card| card.p2p_disable),
            },
            hosts,
            buffer_bytes,
            ranks_per_core,
            rivals: cards.iter().map(|card| card.may_share_core(own)).collect(),
            l2_bytes: cards.iter().map(|card| card.l2_bytes).min().unwrap_or_default(),
            cache_bytes: own.cache_share(&cards, ranks_per_core),
            channels: ChannelLimits {
                min: least(|card| card.min_channels, 1),
                max: least(|card| card.max_channels, Channel::LIMIT),
            },
            rails: Rails::default(),
            collnet_threshold: cards.iter().filter_map(|card| card.collnet_threshold).max(),
            collnet: None,
            groups: Groups::default(),
            allowed: settings.allowed(),
            deterministic: settings.deterministic,
            gpus,
            bus_ids,
        };
        let tuners: Vec<_> = cards.iter().map(|card| card.tuner).collect();
        terms.tuner = Tuner::start(&terms, &tuners)?.map(Arc::new);
        Ok(terms)
    }

    pub(crate) fn host_count(&self) -> u32 {
        self.hosts.iter().max().map_or(0, |last| last + 1)
    }

    /// The ranks of each host, in order.
    pub(crate) fn ranks_by_host(&self) -> Vec<Vec<Rank>> {
        let mut ranks = vec![Vec::new(); self.host_count() as usize];
        (0..).zip(&self.hosts).for_each(|(rank, &host)| ranks[host as usize].push(Rank(rank)));
        ranks
    }

    /// Logs the rings, from rank 0, and each rank's place in the trees, as NCCL does.
    pub(crate) fn log_channels(&self, layout: &Layout, channels: u32) {
        if !log::enabled(Level::Info, Subsystem::Init) {
            return;
        }
        for channel in (0..channels).filter(|_| self.rank == Rank(0)) {
            let ring: Vec<_> = layout.ring(Channel(channel)).iter().map(Rank::to_string).collect();
            info!(Init, "Channel {channel:02}/{channels:02} : {}", ring.join(" "));
        }
        let tree = |channel| {
            let node = layout.tree(Channel(channel), self.rank);
            let name = |rank: Option<&Rank>| rank.map_or("-1".into(), Rank::to_string);
            let children = [0, 1, 2].map(|child| name(node.children.get(child))).join("/");
            format!("[{channel}] {children}->{}->{}", self.rank, name(node.parent.as_ref()))
        };
        info!(Init, "Trees {}", (0..channels.max(2)).map(tree).collect::<Vec<_>>().join(" "));
    }

    /// `machine`, within what the ranks have and allow.
    pub(crate) fn limit(&self, machine: Machine) -> Machine {
        let Self { ranks_per_core, l2_bytes, channels, allowed, deterministic, collnet, .. } =
            *self;
        let channels =
            ChannelLimits { min: channels.min, max: channels.max.min(machine.channels.max) };
        Machine { ranks_per_core, l2_bytes, channels, allowed, deterministic, collnet, ..machine }
    }
}

/// Launchers pin each rank to its own cores, so only all ranks' sets together tell. A quota may be
/// one rank's or shared by all; it is taken to be shared, since yielding needlessly costs little.
fn ranks_per_core(cards: &[Card]) -> f32 {
    let mut machines = BTreeMap::<u64, Vec<&Card>>::new();
    cards.iter().for_each(|card| machines.entry(card.kernel).or_default().push(card));
    let crowding = |cards: &Vec<&Card>| {
        let mut cpus = vec![0; cards.iter().map(|card| card.cpus.len()).max().unwrap_or(0)];
        for card in cards {
            cpus.iter_mut().zip(card.cpus).for_each(|(all, own): (&mut u8, _)| *all |= own);
        }
        let cpus: u32 = cpus.iter().map(|byte| byte.count_ones()).sum();
        let cores = if cpus == 0 { cards.len() as f64 } else { cpus.into() };
        let quotas = cards.iter().filter_map(|card| card.quota);
        (cards.len() as f64 / quotas.fold(cores, f64::min).max(1.0)) as f32
    };
    machines.values().map(crowding).fold(0.0, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_is_shared_among_the_ranks_that_its_cpus_can_run() {
        let share = |kernels: &[u64], ranks_per_core| {
            let card = |&kernel| Card { kernel, last_level: (32, 4), ..Card::default() };
            let cards = Vec::from_iter(kernels.iter().map(card));
            cards[0].cache_share(&cards, ranks_per_core)
        };
        assert_eq!(share(&[0, 0, 1, 1], 0.5), 16);
        assert_eq!([0.25, 2.0].map(|crowding| share(&[0; 16], crowding)), [8, 4]);
    }

    #[test]
    fn crowding_follows_the_cores_and_the_quota_of_the_fullest_machine() {
        let card = |kernel, cpus, quota| Card { kernel, cpus, quota, ..Card::default() };
        let (first, second, sixteen): (&[u8], &[u8], &[u8]) = (&[1], &[0, 1], &[0xff, 0xff]);
        assert_eq!(ranks_per_core(&[card(0, first, None), card(0, second, None)]), 1.0);
        assert_eq!(ranks_per_core(&[card(0, first, None), card(1, first, None)]), 1.0);
        assert_eq!(ranks_per_core(&[0, 0, 1].map(|kernel| card(kernel, first, None))), 2.0);
        assert_eq!(ranks_per_core(&[0; 4].map(|kernel| card(kernel, sixteen, None))), 0.25);
        assert_eq!(ranks_per_core(&[0; 4].map(|kernel| card(kernel, sixteen, Some(2.0)))), 2.0);
    }
}
