//! Init: meet the other ranks, agree on terms, and set an executor up.

use super::family::Parent;
use super::planning::Planning;
use super::terms::{Card, Choice, Terms};
use super::{Engine, Membership, RankState, Work, watchdog};
use crate::{Config, Device, Error, Launch, Result, UniqueId, cuda, host};
use ferrule_base::settings::{DeviceKind, Settings};
use ferrule_base::{Rank, info, stable_hash};
use ferrule_graph::CostModel;
use ferrule_transport::process::Generation;
use ferrule_transport::{Joining, Latch, Mailbox, Member, Venue};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A caller sleeps through the start of its meeting. Most are over by then, and sooner so, since
/// polling would take the cores from the control threads.
const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// Where and as whom a rank joins.
pub(super) struct Invitation {
    pub place: Place,
    pub rank: Rank,
    pub size: u32,
    pub choice: Choice,
    pub parent: Option<Parent>,
}

pub(super) enum Place {
    Known(Venue),
    /// That of the id which some rank of this parent has made. Its ranks first meet at the `venue`,
    /// each bringing the id if it has it.
    Announced {
        parent: Mailbox,
        venue: Venue,
        id: Option<UniqueId>,
    },
}

pub(super) struct Init {
    invitation: Invitation,
    stage: Stage,
    start: Instant,
}

enum Stage {
    Asking(Joining),
    Joining(Joining),
    Planning(Box<Planning>),
    Gpu(Box<cuda::Setup>, Arc<Terms>),
}

impl RankState {
    /// Starts to join as `rank` of `size`. [`Ticket::init`](super::Ticket::init) sees it through.
    pub(crate) fn join(id: &UniqueId, rank: i64, size: i64, config: &Config) -> Result<Arc<Self>> {
        Self::join_at((&id.0).into(), rank, size, config)
    }

    /// As [`Self::join`], where and as whom a launcher says.
    pub(crate) fn join_launched(launch: &Launch, config: &Config) -> Result<Arc<Self>> {
        let settings = config.settings()?;
        let venue = Venue::at_rank_zero(launch.rendezvous(&settings)?, &settings);
        Self::join_at(venue, launch.rank.into(), launch.size.into(), config)
    }

    fn join_at(venue: Venue, rank: i64, size: i64, config: &Config) -> Result<Arc<Self>> {
        let size = checked_size("nranks", size)?;
        let rank =
            u32::try_from(rank).ok().filter(|&rank| rank < size).map(Rank).ok_or_else(|| {
                Error::argument(format_args!(
                    "rank {rank} is out of range: ranks go from 0 to {}",
                    size - 1
                ))
            })?;
        Self::new(
            Invitation {
                place: Place::Known(venue),
                rank,
                size,
                choice: (Some(0), 0),
                parent: None,
            },
            config.clone(),
        )
    }

    /// Starts all ranks of a new communicator in this process.
    pub(crate) fn join_all(size: i64, config: impl Fn(u32) -> Config) -> Result<Vec<Arc<Self>>> {
        let ranks = 0..checked_size("ndev", size)?;
        let id = UniqueId(ferrule_transport::UniqueId::new(&config(0).settings()?)?);
        let joined: Result<_> =
            ranks.map(|rank| Self::join(&id, rank.into(), size, &config(rank))).collect();
        joined.inspect_err(|error| id.0.withdraw(error))
    }

    fn admit(&self, terms: &Terms, model: &CostModel, monitor: Option<Arc<cuda::Monitor>>) {
        let Terms { rank, size, id, .. } = *terms;
        let device =
            self.gpu.as_ref().map_or("host".into(), |gpu| format!("cudaDev {}", gpu.ordinal()));
        info!(Init, "comm {id:#x} rank {rank} nranks {size} {device} - Init COMPLETE");
        let (mailbox, is_crowded) = (terms.fabric.mailbox.clone(), terms.ranks_per_core > 1.0);
        self.membership.get_or_init(|| Membership {
            rank,
            size,
            id,
            mailbox,
            model: model.clone(),
            tuner: terms.tuner.clone(),
            is_crowded,
            monitor,
        });
    }

    pub(super) fn new(invitation: Invitation, config: Config) -> Result<Arc<Self>> {
        let settings = config.settings()?;
        let gpu = open_gpu(config.device, invitation.rank, &settings)?;
        let label = match config.device {
            Device::AutoNumbered(number) => Some(number),
            _ => invitation.parent.as_ref().and_then(Parent::device_number),
        };
        let device_number = gpu.as_ref().map(cuda::Device::ordinal).or(label);
        let init_blocks = invitation
            .parent
            .as_ref()
            .map_or(settings.blocking != Some(false), Parent::is_blocking);
        let stage = match &invitation.place {
            Place::Known(venue) => invitation.arrive(venue.clone(), &settings, gpu.as_ref())?,
            Place::Announced { parent, venue, id } => {
                let card = id.map_or(Vec::new(), |id| id.to_bytes().into());
                let size = parent.members().len() as u32;
                Stage::Asking(Joining::new(venue.clone(), parent.rank(), size, card, &settings)?)
            }
        };
        let init = Init { invitation, stage, start: Instant::now() };
        watchdog::enrol(Arc::new(Self {
            settings,
            config,
            gpu,
            device_number,
            generation: Generation::current(),
            init_blocks,
            membership: Default::default(),
            journal: Default::default(),
            ward: Default::default(),
            work: Latch::new(Work {
                engine: Engine::Init(Box::new(init)),
                stall: Default::default(),
            }),
            issued: 1.into(),
            completed: 0.into(),
            flags: 0.into(),
            failure: Default::default(),
            stop: Default::default(),
            children_joining: 0.into(),
            revocations: 0.into(),
            family: Default::default(),
            resources: Default::default(),
        }))
    }
}

pub(super) fn checked_size(name: &str, size: i64) -> Result<u32> {
    u32::try_from(size).ok().filter(|size| (1..=Rank::LIMIT).contains(size)).ok_or_else(|| {
        Error::argument(format_args!(
            "{name} {size} is out of range: a communicator has 1 to {} ranks",
            Rank::LIMIT
        ))
    })
}

/// The GPU that `device` stands for on `rank`, or `None` for the host.
pub(crate) fn open_gpu(
    device: Device,
    rank: Rank,
    settings: &Settings,
) -> Result<Option<cuda::Device>> {
    let (kind, ordinal) = match device {
        Device::Auto => (settings.device, None),
        Device::AutoNumbered(number) => (settings.device, Some(number)),
        Device::AutoByRank => (settings.device, Some(rank.0)),
        Device::Host => (DeviceKind::Host, None),
        Device::Cuda(ordinal) => (DeviceKind::Cuda, Some(ordinal)),
    };
    if kind == DeviceKind::Host {
        return Ok(None);
    }
    match cuda::Device::open(ordinal, settings)? {
        None if kind == DeviceKind::Cuda => Err(Error::usage(
            "a GPU is required (as by FERRULE_DEVICE=cuda), but there is no NVIDIA driver or device",
        )),
        gpu => Ok(gpu),
    }
}

impl Invitation {
    fn arrive(
        &self,
        venue: Venue,
        settings: &Settings,
        gpu: Option<&cuda::Device>,
    ) -> Result<Stage> {
        let card = Card::write(settings, gpu, self.choice);
        Ok(Stage::Joining(Joining::new(venue, self.rank, self.size, card, settings)?))
    }

    /// The id to grow by, once the parent's ranks have met. If they cannot, the new ranks are told.
    fn announced(&self, asking: &Joining) -> Result<Option<UniqueId>> {
        let own = if let Place::Announced { id, .. } = self.place { id } else { None };
        let roster =
            asking.poll().inspect_err(|error| own.iter().for_each(|id| id.0.withdraw(error)));
        let Some(roster) = roster? else { return Ok(None) };
        let brought = roster
            .iter()
            .find_map(|member| UniqueId::from_bytes(member.card[..].try_into().ok()?).ok());
        let none = || {
            Error::usage("no rank has an id to grow by: one must call ncclCommGetUniqueId first")
        };
        own.or(brought).map(Some).ok_or_else(none)
    }
}

impl Init {
    /// The rank's number at the meeting.
    pub(super) fn rank(&self) -> Rank {
        self.invitation.rank
    }

    /// For messages.
    pub(super) fn name(&self) -> String {
        format!("the init of rank {}", self.rank())
    }

    /// Whom init waits for, in words.
    pub(super) fn awaited(&self) -> String {
        match &self.stage {
            Stage::Asking(joining) | Stage::Joining(joining) => joining.absent(),
            Stage::Planning(planning) => planning.awaited(),
            Stage::Gpu(..) => "the other ranks to connect their GPUs".into(),
        }
    }

    /// Gives the engine, and sets `state`'s membership, once init is done.
    pub(super) fn poll(&mut self, state: &RankState) -> Result<Option<Engine>> {
        self.invitation.parent.as_ref().map_or(Ok(()), Parent::check)?;
        match &mut self.stage {
            Stage::Asking(asking) => {
                let Some(id) = self.invitation.announced(asking)? else { return Ok(None) };
                self.stage =
                    self.invitation.arrive((&id.0).into(), &state.settings, state.gpu.as_ref())?;
            }
            Stage::Joining(joining) => {
                // Until a rank of the parent has come, only the parent's other ranks can miss it.
                if let Place::Announced { parent, venue, .. } = &self.invitation.place
                    && let Some(loss) = parent.any_loss()
                {
                    joining.cancel(loss.context("in the parent communicator"));
                    self.invitation.place = Place::Known(venue.clone());
                }
                if state.init_blocks {
                    joining.pause(FIRST_PAUSE.saturating_sub(self.start.elapsed()));
                }
                let color = self.invitation.choice.0;
                // A card that cannot be read is kept, for the terms to complain of.
                let is_ours = |card: &[u8]| Card::choice(card).is_none_or(|it| it.0 == color);
                let Some(chosen) = joining.poll_for(is_ours)? else { return Ok(None) };
                let Some(color) = color else { return Ok(Some(Engine::None)) };
                let (rank, members) = line_up(chosen, self.invitation.rank);
                let id = stable_hash(
                    [joining.number().to_le_bytes(), u64::from(color).to_le_bytes()].as_flattened(),
                );
                let terms = Terms::new(&joining.mailbox(rank, members), id, &state.settings)?;
                self.stage = Stage::Planning(Box::new(Planning::new(terms, &state.settings)?));
                return self.poll(state);
            }
            Stage::Planning(planning) => {
                if !planning.poll(&state.settings)? {
                    return Ok(None);
                }
                let Planning { terms, survey, .. } = &**planning;
                let (Some(survey), Some(gpu)) = (survey, &state.gpu) else {
                    let engine = host::Engine::new(terms)?;
                    state.admit(terms, engine.model(), None);
                    return Ok(Some(Engine::Host(Box::new(engine))));
                };
                let setup = cuda::Setup::new(gpu, terms, &state.settings, survey)?;
                self.stage = Stage::Gpu(Box::new(setup), Arc::new(terms.clone()));
            }
            Stage::Gpu(setup, terms) => {
                let Some(engine) = setup.poll()? else { return Ok(None) };
                state.resources.loans.get_or_init(|| engine.loans());
                state.admit(terms, engine.model(), Some(engine.monitor()));
                return Ok(Some(Engine::Cuda(Box::new(engine))));
            }
        }
        Ok(None)
    }
}

/// The place of `me` among the `chosen` in the order of their keys, and all of them in that order.
fn line_up(mut chosen: Vec<(Rank, Member)>, me: Rank) -> (Rank, Vec<Member>) {
    let key = |(_, member): &(Rank, Member)| Card::choice(&member.card);
    if !chosen.is_sorted_by_key(key) {
        chosen.sort_by_cached_key(key);
    }
    let rank = chosen.iter().position(|(rank, _)| *rank == me).expect("we have our own colour");
    (Rank(rank as u32), chosen.into_iter().map(|(_, member)| member).collect())
}
