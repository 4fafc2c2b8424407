//! Communicators made from another: split, shrink and grow. Each is a new meeting, so none needs
//! the parent's connections to work.

use super::init::{Invitation, Place, checked_size};
use super::terms::Choice;
use super::{ABORTED, Membership, RankState};
use crate::{Config, Device, Error, Result, UniqueId};
use ferrule_base::{Rank, stable_hash};
use ferrule_transport::process::lock;
use ferrule_transport::{Mailbox, Venue};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

#[derive(Default)]
pub(super) struct Family {
    /// How often the ranks have met without each set of excluded ones.
    meetings: HashMap<Vec<u32>, u64>,
    growths: u64,
    /// The id for the next growth, if this rank made it.
    grow_id: Option<UniqueId>,
    /// Keeps a revoked rank in touch with the others, for later meetings.
    pub retired: Option<Mailbox>,
}

/// A child's hold on its parent, for as long as the child is joining.
/// It knows how often the parent had been revoked before.
pub(super) struct Parent(Arc<RankState>, u32);

impl Parent {
    pub(super) fn is_blocking(&self) -> bool {
        self.0.is_blocking()
    }

    pub(super) fn device_number(&self) -> Option<u32> {
        self.0.device_number
    }

    fn new(parent: &Arc<RankState>) -> Self {
        parent.children_joining.fetch_add(1, Release);
        Self(parent.clone(), parent.revocations.load(Acquire))
    }

    /// Aborting or revoking the parent interrupts a call that has not yet given a child.
    pub(super) fn check(&self) -> Result<()> {
        match self.0.flags.load(Acquire) & ABORTED {
            0 if self.0.revocations.load(Acquire) == self.1 => Ok(()),
            0 => Err(Error::usage("the parent communicator has been revoked")),
            _ => Err(Error::usage("the parent communicator has been aborted")),
        }
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.0.children_joining.fetch_sub(1, Release);
    }
}

impl Membership {
    /// Where all but the `excluded` ranks, which are in order, meet for this `time`.
    fn venue(&self, excluded: &[u32], time: u64) -> Venue {
        let words = [self.id, time].into_iter().chain(excluded.iter().copied().map(u64::from));
        let occasion = stable_hash(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
        self.mailbox.venue(excluded, occasion)
    }
}

impl RankState {
    pub(crate) fn split(
        self: &Arc<Self>,
        color: Option<u32>,
        key: i32,
        config: Option<&Config>,
    ) -> Result<Arc<Self>> {
        self.meet_again(Vec::new(), (color, key), config)
    }

    pub(crate) fn shrink(
        self: &Arc<Self>,
        excluded: &[i64],
        config: Option<&Config>,
    ) -> Result<Arc<Self>> {
        self.meet_again(self.excluded(excluded)?, (Some(0), 0), config)
    }

    /// The ranks to leave out, checked and in order.
    pub(crate) fn excluded(&self, excluded: &[i64]) -> Result<Vec<u32>> {
        let member = self.parent()?;
        let check = |&rank: &i64| match u32::try_from(rank) {
            Ok(rank) if rank == member.rank.0 => Err(Error::argument(format_args!(
                "rank {rank} is in excludeRanksList, so must not make this call"
            ))),
            Ok(rank) if rank < member.size => Ok(rank),
            _ => Err(Error::argument(format_args!(
                "rank {rank} in excludeRanksList is out of range: ranks go from 0 to {}",
                member.size - 1
            ))),
        };
        let mut excluded = excluded.iter().map(check).collect::<Result<Vec<_>>>()?;
        excluded.sort_unstable();
        excluded.dedup();
        Ok(excluded)
    }

    /// Meets all but the `excluded` ranks.
    fn meet_again(
        self: &Arc<Self>,
        excluded: Vec<u32>,
        choice: Choice,
        config: Option<&Config>,
    ) -> Result<Arc<Self>> {
        let member = self.parent()?;
        let rank =
            Rank(member.rank.0 - excluded.partition_point(|&rank| rank < member.rank.0) as u32);
        let size = member.size - excluded.len() as u32;

        let mut family = lock(&self.family);
        let times = family.meetings.entry(excluded.clone()).or_default();
        let place = Place::Known(member.venue(&excluded, *times));
        let child = self.child(Invitation { place, rank, size, choice, parent: None }, config)?;
        *times += 1;
        Ok(child)
    }

    /// Makes the id for the next growth.
    pub(crate) fn grow_id(&self) -> Result<UniqueId> {
        self.usable()?;
        let mut family = lock(&self.family);
        if family.grow_id.is_some() {
            return Err(Error::usage(
                "the last id from ncclCommGetUniqueId has not been used to grow yet",
            ));
        }
        let id = UniqueId(ferrule_transport::UniqueId::new(&self.settings)?);
        Ok(*family.grow_id.insert(id))
    }

    pub(crate) fn grow(
        self: &Arc<Self>,
        size: i64,
        id: Option<&UniqueId>,
        config: Option<&Config>,
    ) -> Result<Arc<Self>> {
        let (member, size) = (self.usable()?, checked_size("nRanks", size)?);
        if size <= member.size {
            return Err(Error::argument(format_args!(
                "nRanks {size} must be more than the present {}",
                member.size
            )));
        }
        let mut family = lock(&self.family);
        // Splits count upwards, so growths count down.
        let (parent, venue) = (member.mailbox.clone(), member.venue(&[], !family.growths));
        let place = Place::Announced { parent, venue, id: id.copied().or(family.grow_id) };
        let invitation =
            Invitation { place, rank: member.rank, size, choice: (Some(0), 0), parent: None };
        let child = self.child(invitation, config)?;
        (family.growths, family.grow_id) = (family.growths + 1, None);
        Ok(child)
    }

    /// The membership of a rank that can have children: a failed or revoked one can.
    fn parent(&self) -> Result<&Membership> {
        match self.flags.load(Acquire) & ABORTED {
            0 => self.membership(),
            _ => Err(Error::usage("the communicator has been aborted")),
        }
    }

    /// Starts a child on this rank's device.
    fn child(
        self: &Arc<Self>,
        invitation: Invitation,
        config: Option<&Config>,
    ) -> Result<Arc<Self>> {
        let device = self.gpu.as_ref().map_or(Device::Host, |gpu| Device::Cuda(gpu.ordinal()));
        let config = config.unwrap_or(&self.config).clone().device(device);
        Self::new(Invitation { parent: Some(Parent::new(self)), ..invitation }, config)
    }
}
