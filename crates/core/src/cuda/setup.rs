//! From the ranks' cards to a connected engine.

use super::device::{Card, Device};
use super::engine::{self, Engine, Launcher};
use super::monitor::Duty;
use super::planner::Plan;
use crate::rank::{Survey, Terms};
use crate::strategy::Strategy;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{Channel, Protocol, Rank, info};
use ferrule_graph::{ChannelLimits, Machine};
use ferrule_kernels::cuda::{MAX_OPERANDS, PROVE};
use ferrule_transport::gpu::{Demand, Meeting, Policy, Sizes, trim};
use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

/// GB/s of link for which there is one channel: well under what a block can move.
const CHANNEL_BANDWIDTH: f32 = 6.0;

/// A rank that is connecting its GPU. It may be polled from any thread.
pub(crate) struct Setup {
    meeting: Meeting,
    rest: Option<(Plan, Launcher, Duty)>,
}

impl Setup {
    pub(crate) fn new(
        device: &Device,
        terms: &Terms,
        settings: &Settings,
        survey: &Survey,
    ) -> Result<Self> {
        engine::free_remains();
        let cards = terms.gpus.iter().map(|card| Card::read(card)).collect::<Result<Vec<_>>>()?;
        let machine = terms.limit(survey.machine());
        let mut atlas = survey.atlas(terms);
        let sizes = Sizes::new(demand(terms, &cards, &machine, atlas.is_direct())?);
        atlas.channels = sizes.channels;
        atlas.explain(terms.rank, device.properties.multicast);

        // PTX does not promise what LL128 needs. NVLink between like GPUs gives it; elsewhere the
        // user must insist, by allowing nothing else.
        let alike = cards.iter().all(|card| card.capability == cards[0].capability);
        let insists = settings.protocols.contains(&(1 << Protocol::LowLatency128 as u8));
        let ll128 = (survey.all_nvlink() && alike) || insists;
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
        info!(
            Init,
            "{} channels, {} for each send; {:?}", sizes.channels, sizes.stripes, sizes.fifo
        );

        let near = |peer: &Rank| *peer != terms.rank && !survey.uses_network(terms.rank, *peer);
        let near: Vec<_> = (0..terms.size).map(Rank).filter(near).collect();
        let allowed = near
            .iter()
            .filter(|peer| terms.fabric.direct_reads && survey.p2p_allowed(terms.rank, **peer));
        let policy = Policy {
            p2p: accessible(device, allowed.map(|peer| (*peer, &cards[peer.index()])))?,
            shm: if terms.fabric.shared_memory { near } else { Vec::new() },
            ll128,
            mappable: settings.cumem_enable && device.properties.mappable_memory,
            // Across PCIe, writing into a FIFO is faster than reading in place.
            readers: if settings.local_register { atlas.nvlinked(terms.rank) } else { Vec::new() },
            legacy_loans: settings.legacy_register,
            clients: atlas.clients(terms.rank),
            dma_buf: settings.dmabuf_enable,
            salt: terms.id,
        };
        let module = device.module()?;
        let launcher = Launcher::new(&device.context, &module, terms, settings)?;
        let plan = Plan {
            strategy: Strategy::new(terms, survey.layout(), machine),
            sizes,
            salt: terms.id,
            groups: terms.groups.clone(),
        };
        let (prove, fence) = (module.function(PROVE)?, launcher.fence()?);
        let (context, routes) = (&device.context, Box::new(atlas));
        let meeting = Meeting::new(&terms.fabric, context, prove, sizes, policy, routes, fence)?;
        // Only now, so that this communicator has had its pick of what others left.
        trim(Some(context), Duration::ZERO);
        Ok(Self { meeting, rest: Some((plan, launcher, Duty::new(terms))) })
    }

    pub(crate) fn poll(&mut self) -> Result<Option<Engine>> {
        let Some(connections) = self.meeting.poll()? else { return Ok(None) };
        let (plan, launcher, duty) = self.rest.take().expect("connections come once");
        Engine::new(plan, connections, launcher, duty).map(Some)
    }
}

fn demand(terms: &Terms, cards: &[Card], machine: &Machine, direct: bool) -> Result<Demand> {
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
    let local_ranks = most_frequent(terms.hosts.iter());
    let inside = if local_ranks > 1 { machine.inside.bandwidth } else { 0.0 };
    let between = if machine.hosts > 1 { machine.between.bandwidth } else { 0.0 };
    let filling = (inside.max(between) / CHANNEL_BANDWIDTH) as u32;
    // With more peers, more channels would only cut the same memory into smaller slots.
    let wanted = filling.clamp(4, if local_ranks <= 4 { 32 } else { 16 }).next_power_of_two();
    // Ranks that are all on one GPU have its memory for a link, which takes all of it to fill.
    let wanted = if sharing == terms.size && sharing > 1 { Channel::LIMIT } else { wanted };
    let channels =
        wanted.max(machine.ring_period).max(machine.channels.min).min(machine.channels.max);
    Ok(Demand {
        channels,
        local_ranks,
        blocks: multiprocessors / sharing,
        direct,
        buffer_bytes: terms.buffer_bytes,
    })
}

fn most_frequent<T: Eq + Hash>(values: impl Iterator<Item = T>) -> u32 {
    let mut counts = HashMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_values().max().unwrap_or(0)
}

/// Those of `peers` whose GPUs the driver does not rule out.
fn accessible<'a>(
    device: &Device,
    peers: impl Iterator<Item = (Rank, &'a Card)>,
) -> Result<Vec<Rank>> {
    let (ours, mut candidates) = (device.context.device(), Vec::new());
    for (peer, card) in peers {
        // The driver cannot be asked about a GPU that CUDA_VISIBLE_DEVICES hides: the proof decides.
        match ours.driver().find_device(card.uuid)? {
            Some(theirs) if !ours.can_access(theirs)? => info!(P2p, "no P2P to {}", card.bus_id),
            _ => candidates.push(peer),
        }
    }
    Ok(candidates)
}
