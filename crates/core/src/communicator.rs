//! The safe face of a rank.

use crate::call::Call;
use crate::rank::{RankState, Ticket, wait_for};
use crate::status::Report;
use crate::{Config, Element, Error, Launch, Op, Operation, Pending, Result, UniqueId};
use std::fmt;
use std::sync::Arc;

/// One rank of a set of ranks that run collectives together.
///
/// All ranks make the same collective calls in the same order. An
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) error leaves the communicator usable.
/// After a failure among ranks, every call gives that error, and survivors can
/// [`shrink`](Self::shrink). Dropping it finishes what was started, and needs no more of its peers.
pub struct Communicator {
    pub(crate) state: Arc<RankState>,
}

impl Communicator {
    /// Joins as `rank` of `size` host ranks, and waits for the others.
    pub fn new(id: &UniqueId, rank: u32, size: u32) -> Result<Self> {
        Self::with_config(id, rank, size, &Config::host())
    }

    /// As [`Self::new`], on the device and with the settings of `config`.
    pub fn with_config(id: &UniqueId, rank: u32, size: u32, config: &Config) -> Result<Self> {
        Self::joined(RankState::join(id, rank.into(), size.into(), config)?)
    }

    /// Joins the other processes that mpirun, srun or torchrun has started, as host ranks. With no
    /// [launcher](Launch), this process is the only rank.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::host())
    }

    /// As [`Self::from_env`], on the device and with the settings of `config`.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        match Launch::detect()?.filter(|launch| launch.size > 1) {
            Some(launch) => Self::joined(RankState::join_launched(&launch, config)?),
            None => Ok(Self::all(1, config)?.remove(0)),
        }
    }

    /// All `size` ranks of a new communicator, for this process's threads or for one [`Group`].
    ///
    /// [`Group`]: crate::Group
    pub fn all(size: u32, config: &Config) -> Result<Vec<Self>> {
        let states = RankState::join_all(size.into(), |_| config.clone())?;
        let ranks: Vec<_> = states.into_iter().map(|state| Self { state }).collect();
        wait_for(&ranks.iter().map(|rank| Ticket::init(&rank.state)).collect::<Vec<_>>())?;
        Ok(ranks)
    }

    fn joined(state: Arc<RankState>) -> Result<Self> {
        let communicator = Self { state };
        wait_for(&[Ticket::init(&communicator.state)])?;
        Ok(communicator)
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.state.membership().expect("init has finished").rank.0
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.state.membership().expect("init has finished").size
    }

    /// The GPU that this rank is on; `None` for a host rank.
    pub fn gpu(&self) -> Option<u32> {
        self.state.gpu_number()
    }

    /// What the rank is doing, with its last 256 calls. Any thread may ask, even while a call is
    /// stuck.
    ///
    /// # Panics
    /// In a forked child, whose rank it is not.
    pub fn report(&self) -> Report {
        self.state.report(u32::MAX).expect("the rank is this process's, and has joined")
    }

    /// Runs one operation to its end.
    pub fn run(&self, operation: Operation<'_>) -> Result<()> {
        let Some(call) = &self.call(operation)? else { return Ok(()) };
        // SAFETY: the operation borrows its buffers until this returns.
        unsafe { self.state.run(self.state.membership()?, call) }
    }

    #[inline]
    pub(crate) fn call(&self, operation: Operation<'_>) -> Result<Option<Call>> {
        let member = self.state.usable()?;
        if !self.state.is_host() {
            return Err(Error::usage(
                "slices are host memory, but this rank is on a GPU: use ferrule::raw",
            ));
        }
        let call =
            Call::new(&operation.request(member.rank, member.size)?, member.rank, member.size)?;
        Ok((!call.is_empty()).then_some(call))
    }

    /// Runs [`Operation::all_reduce`].
    pub fn all_reduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op<T>) -> Result<()> {
        self.run(Operation::all_reduce(input, output, op))
    }

    /// Runs [`Operation::all_reduce_in_place`].
    pub fn all_reduce_in_place<T: Element>(&self, data: &mut [T], op: Op<T>) -> Result<()> {
        self.run(Operation::all_reduce_in_place(data, op))
    }

    /// Starts [`Operation::all_reduce_in_place`] in the background. [`Pending::start`] starts any.
    pub fn start_all_reduce<T: Element>(&self, data: Vec<T>, op: Op<T>) -> Result<Pending<Vec<T>>> {
        Pending::start(data, |data, group| {
            group.add(self, Operation::all_reduce_in_place(data, op))
        })
    }

    /// Waits until all ranks have called this.
    pub fn barrier(&self) -> Result<()> {
        self.all_reduce_in_place(&mut [0u8], Op::Max)
    }

    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by
    /// rank. All ranks call it; those that give no colour get none.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        let child = Self::joined(self.state.split(color, key, None)?)?;
        Ok(color.map(|_| child))
    }

    /// Makes a communicator without the `excluded` ranks, which do not call it and may be dead.
    /// To end this one's running operations first, [`revoke`](Self::revoke) it.
    pub fn shrink(&self, excluded: &[u32]) -> Result<Self> {
        let excluded: Vec<i64> = excluded.iter().map(|&rank| rank.into()).collect();
        Self::joined(self.state.shrink(&excluded, None)?)
    }

    /// The id for the next [`grow`](Self::grow). One rank calls this, and hands the id to the new
    /// ranks, which join with [`Self::new`].
    pub fn grow_id(&self) -> Result<UniqueId> {
        self.state.grow_id()
    }

    /// Makes a communicator of `size` ranks, in which these keep their numbers. All call it.
    pub fn grow(&self, size: u32) -> Result<Self> {
        Self::joined(self.state.grow(size.into(), None, None)?)
    }

    /// The failure, if the communicator has failed on this rank or another.
    pub fn status(&self) -> Result<()> {
        self.state.status().map(drop)
    }

    /// Ends running operations, from any thread and without any peer's help. It can still be split
    /// or shrunk.
    pub fn revoke(&self) {
        self.state.revoke();
    }

    /// As [`Self::revoke`], and frees everything. Once it returns, nothing touches the operations'
    /// buffers.
    pub fn abort(&self) {
        self.state.abort();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // Peers of a panicking rank should hear of it, not wait with it.
        if std::thread::panicking() { self.state.abort() } else { self.state.destroy() }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
