//! A communicator as `nccl.h` has it.

use super::{Request, Status, group};
use crate::call::Call;
use crate::rank::{RankState, Ticket};
use crate::{Communicator, Config, Error, Result, UniqueId};
use std::sync::Arc;

/// An `ncclComm_t`: a rank that may still be joining, and that lives until it is destroyed or
/// aborted. The calls that make one only start its init; [`Handle::finish_init`] does the rest.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<RankState>);

/// What a rank is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// Its number.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// Whether its buffers are in host memory.
    pub is_host: bool,
    /// Its GPU, or the number that a host rank was given in place of one.
    pub device: Option<u32>,
    /// The same on all ranks, and different for every communicator.
    pub id: u64,
    /// The GPU memory that it holds.
    pub gpu_bytes: u64,
    /// Whether it is suspended.
    pub is_suspended: bool,
}

impl Communicator {
    /// The same rank, for calls over pointers. Dropping the communicator still destroys it.
    pub fn as_raw(&self) -> Handle {
        Handle(self.state.clone())
    }
}

impl Handle {
    /// `ncclCommInitRank`, and given several ids, `ncclCommInitRankScalable`.
    pub fn join(ids: &[UniqueId], rank: i64, size: i64, config: &Config) -> Result<Self> {
        let (first, spare) =
            ids.split_first().ok_or_else(|| Error::argument("nId must be at least 1"))?;
        let state = RankState::join(first, rank, size, config)?;
        spare
            .iter()
            .filter(|id| id.0.number() != first.0.number())
            .for_each(|id| id.0.withdraw("it is a spare"));
        Ok(Self(state))
    }

    /// `ncclCommInitAll`, with each rank's config.
    pub fn join_all(size: i64, config: impl Fn(u32) -> Config) -> Result<Vec<Self>> {
        Ok(RankState::join_all(size, config)?.into_iter().map(Self).collect())
    }

    /// `ncclCommSplit`. Without a colour, the result only serves [`Self::finish_init`].
    pub fn split(&self, color: Option<u32>, key: i32, config: Option<&Config>) -> Result<Self> {
        self.0.split(color, key, config).map(Self)
    }

    /// `ncclCommShrink`. With `revoke`, this communicator's running operations are ended first.
    pub fn shrink(&self, excluded: &[i64], revoke: bool, config: Option<&Config>) -> Result<Self> {
        if revoke {
            self.0.excluded(excluded)?;
            self.0.revoke();
        }
        self.0.shrink(excluded, config).map(Self)
    }

    /// `ncclCommGetUniqueId`.
    pub fn grow_id(&self) -> Result<UniqueId> {
        self.0.grow_id()
    }

    /// `ncclCommGrow` on a present rank. New ranks [`join`](Self::join).
    pub fn grow(&self, size: i64, id: Option<&UniqueId>, config: Option<&Config>) -> Result<Self> {
        self.0.grow(size, id, config).map(Self)
    }

    /// Sees the init of some ranks through: at the end of the open group, in the background if
    /// they are non-blocking, or else now.
    pub fn finish_init(ranks: &[Self]) -> Result<Status> {
        group::finish(&ranks.iter().map(|rank| Ticket::init(&rank.0)).collect::<Vec<_>>())
    }

    /// Makes a call: it joins the thread's group if one is open, and else runs.
    ///
    /// # Safety
    /// The request's buffers are on this rank's device, as long as `nccl.h` says, and stay valid
    /// and otherwise unused until the call has ended or the rank has been aborted.
    #[inline(always)]
    pub unsafe fn submit(&self, request: &Request) -> Result<Status> {
        let member = self.0.usable().inspect_err(group::fail_group)?;
        // By reference from here on: moving a call about costs as much as checking it.
        let checked = Call::new(request, member.rank, member.size);
        let call = checked.as_ref().map_err(Error::clone).inspect_err(group::fail_group)?;
        if call.is_empty() {
            return Ok(Status::Done);
        }
        if !group::is_open() && self.0.is_blocking() {
            // SAFETY: the caller's promise.
            return unsafe { self.0.run(member, call) }.map(|()| Status::Done);
        }
        group::submit(&self.0, call)
    }

    /// `ncclCommGetAsyncError`.
    pub fn status(&self) -> Result<Status> {
        self.0.status()
    }

    /// What the rank is, once it has joined.
    pub fn properties(&self) -> Result<Properties> {
        let (state, member) = (&self.0, self.0.membership()?);
        Ok(Properties {
            rank: member.rank.0,
            size: member.size,
            is_host: state.is_host(),
            device: state.device_number(),
            id: member.id,
            gpu_bytes: state.gpu_bytes()?,
            is_suspended: state.is_suspended(),
        })
    }

    /// What the rank runs on, once it has joined.
    pub fn hardware(&self) -> Result<super::Hardware> {
        self.0.hardware()
    }

    /// `ferruleCommDump`.
    pub fn dump(&self) -> Result<()> {
        self.0.dump("on request")
    }

    /// `ncclCommSuspend`.
    pub fn suspend(&self) -> Result<()> {
        self.0.suspend()
    }

    /// `ncclCommResume`.
    pub fn resume(&self) -> Result<()> {
        self.0.resume()
    }

    /// `ncclCommFinalize`.
    pub fn finalize(&self) -> Result<Status> {
        group::finish(&[self.0.finalize()?])
    }

    /// `ncclCommRevoke`.
    pub fn revoke(&self) -> Result<()> {
        self.0.membership()?;
        self.0.revoke();
        Ok(())
    }

    /// `ncclCommDestroy`.
    pub fn destroy(&self) {
        group::destroy(&self.0);
    }

    /// `ncclCommAbort`.
    pub fn abort(&self) {
        self.0.abort();
    }
}
