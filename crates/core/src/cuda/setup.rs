//! From the ranks' cards to a connected engine.

use super::device::{Card, Device};
use super::engine::{self, Engine, Launcher};
use super::monitor::Duty;
use super::planner::Plan;
use crate::rank::Terms;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{Protocol, Rank, info};
use ferrule_graph::{ChannelLimits, CostModel, Layout, Machine};
use ferrule_kernels::cuda::{MAX_OPERANDS, PROVE};
use ferrule_transport::gpu::{Demand, Meeting, Policy, Sizes};
use std::collections::HashMap;
use std::hash::Hash;

/// A rank that is connecting its GPU. It may be polled from any thread.
pub(crate) struct Setup {
    meeting: Meeting,
    rest: Option<(Plan, Launcher, Duty)>,
}

impl Setup {
    pub(crate) fn new(device: &Device, terms: &Terms, settings: &Settings) -> Result<Self> {
        engine::free_remains();
        let cards = terms.gpus.iter().map(|card| Card::read(card)).collect::<Result<Vec<_>>>()?;
        let layout = Layout::new(&terms.hosts);
        let machine = terms.limit(Machine::gpu(terms.size, terms.host_count()));
        let all_nvlink = false;
        let sizes = Sizes::new(demand(terms, &cards, machine.channels)?);

        // PTX does not promise what LL128 needs. NVLink between like GPUs gives it; elsewhere the
        // user must insist, by allowing nothing else.
        let alike = cards.iter().all(|card| card.capability == cards[0].capability);
        let insists = settings.protocols.contains(&(1 << Protocol::LowLatency128 as u8));
        let ll128 = (all_nvlink && alike) || insists;
        let usable = |protocol| ll128 || protocol != Protocol::LowLatency128;
        let machine = Machine {
            slot_bytes: Protocol::ALL
                .map(|each| if usable(each) { sizes.fifo.payload(each) } else { 0 }),
            channels: ChannelLimits { max: sizes.channels, ..machine.channels },
            max_sources: MAX_OPERANDS / 2,
            ..machine
        };
        if machine.deterministic && terms.size > machine.max_sources {
            return Err(Error::usage(format_args!(
                "FERRULE_DETERMINISTIC=1 supports at most {} GPU ranks, and this communicator has {}",
                machine.max_sources, terms.size
            )));
        }
        terms.log_channels(&layout, sizes.channels);
        info!(
            Init,
            "{} channels, {} for each send; {:?}", sizes.channels, sizes.stripes, sizes.fifo
        );

        let policy = Policy {
            p2p: p2p_candidates(device, terms, &cards)?,
            ll128,
            mappable: settings.cumem_enable && device.properties.mappable_memory,
            devices: vec![0],
            salt: terms.id,
        };
        let module = device.module()?;
        let launcher = Launcher::new(&device.context, &module, terms, settings)?;
        let plan = Plan {
            rank: terms.rank,
            layout,
            model: CostModel::new(machine),
            sizes,
            salt: terms.id,
        };
        let meeting =
            Meeting::new(&terms.fabric, &device.context, module.function(PROVE)?, sizes, policy)?;
        Ok(Self {
            meeting,
            rest: Some((plan, launcher, Duty::new(&terms.fabric.mailbox, settings))),
        })
    }

    pub(crate) fn poll(&mut self) -> Result<Option<Engine>> {
        let Some(connections) = self.meeting.poll()? else { return Ok(None) };
        let (plan, launcher, duty) = self.rest.take().expect("connections come once");
        Engine::new(plan, connections, launcher, duty).map(Some)
    }
}

fn demand(terms: &Terms, cards: &[Card], limits: ChannelLimits) -> Result<Demand> {
    // Kernels are never promised to run together, so all that share a GPU must fit on it at once.
    let gpus = terms.hosts.iter().zip(cards).map(|(host, card)| (*host, card.uuid));
    let sharing = most_frequent(gpus);
    let multiprocessors = cards.iter().map(|card| card.multiprocessors).min().unwrap_or(0);
    if multiprocessors < 2 * sharing {
        return Err(Error::usage(format_args!(
            "{sharing} ranks share a GPU, but one with {multiprocessors} multiprocessors supports at most {}",
            multiprocessors / 2
        )));
    }
    // With more peers, more channels would only cut the same memory into smaller slots.
    let local_ranks = most_frequent(terms.hosts.iter());
    let wanted = if local_ranks <= 4 { 32 } else { 16 };
    let channels = limits.min.max(wanted).min(limits.max);
    Ok(Demand {
        channels,
        local_ranks,
        blocks: multiprocessors / sharing,
        buffer_bytes: terms.buffer_bytes,
    })
}

fn most_frequent<T: Eq + Hash>(values: impl Iterator<Item = T>) -> u32 {
    let mut counts = HashMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_values().max().unwrap_or(0)
}

fn p2p_candidates(device: &Device, terms: &Terms, cards: &[Card]) -> Result<Vec<Rank>> {
    let (ours, mut candidates) = (device.context.device(), Vec::new());
    for (peer, card) in (0..).map(Rank).zip(cards) {
        if peer == terms.rank
            || !terms.fabric.direct_reads
            || !terms.fabric.mailbox.shares_host(peer)
        {
            continue;
        }
        // The driver cannot be asked about a GPU that CUDA_VISIBLE_DEVICES hides: the proof decides.
        match ours.driver().find_device(card.uuid)? {
            Some(theirs) if !ours.can_access(theirs)? => info!(P2p, "no P2P to {}", card.bus_id),
            _ => candidates.push(peer),
        }
    }
    Ok(candidates)
}
