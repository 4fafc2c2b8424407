//! All the ranks of a run. Under a launcher, each of its processes starts some of them, and those
//! processes pool the answers, so that every one of them takes the same decisions.

use super::Failed;
use super::launch::Ranks;
use super::wire::Order;
use anyhow::{Context, Result};
use ferrule::{Communicator, Config, ErrorKind, Launch, Operation};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The `ferrule bench` processes of a run: this one alone, or those that a launcher has started.
pub(super) struct Team(Option<Communicator>);

/// What keeps the team's own talk apart from whatever the user is trying out.
const PLAIN: [(&str, &str); 8] = [
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_TUNER_PLUGIN", "none"),
    ("NCCL_COLLNET_ENABLE", "0"),
    ("NCCL_ALGO", ""),
    ("NCCL_PROTO", ""),
    ("NCCL_DEBUG", ""),
    ("FERRULE_TRACE", ""),
];

impl Team {
    /// With `is_alone`, any launcher is ignored.
    pub(super) fn join(is_alone: bool) -> Result<Self> {
        if is_alone || Launch::detect()?.is_none_or(|launch| launch.size == 1) {
            return Ok(Self(None));
        }
        let config =
            PLAIN.iter().fold(Config::host(), |config, (name, value)| config.setting(name, value));
        Ok(Self(Some(Communicator::from_env_with(&config).map_err(judged)?)))
    }

    pub(super) fn is_launched(&self) -> bool {
        self.0.is_some()
    }

    /// This process's number. Process 0 prints.
    pub(super) fn number(&self) -> usize {
        self.0.as_ref().map_or(0, |world| world.rank() as usize)
    }

    /// Every process's `value`, in order.
    pub(super) fn pool<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some(world) = &self.0 else { return Ok(vec![value]) };
        let mut text = serde_json::to_vec(&value)?;
        let mut longest = [text.len() as u64];
        world.all_reduce_in_place(&mut longest, ferrule::Op::Max).map_err(judged)?;
        text.resize(longest[0] as usize, b' ');
        let mut all = vec![0; text.len() * world.size() as usize];
        world.run(Operation::all_gather(&text, &mut all)).map_err(judged)?;
        let read = all.chunks(text.len()).map(serde_json::from_slice);
        read.collect::<Result<_, _>>().context(Failed("the ranks' answers came damaged".into()))
    }
}

/// Only wrong usage is the user's input.
fn judged(error: ferrule::Error) -> anyhow::Error {
    if error.kind() == ErrorKind::InvalidUsage {
        error.into()
    } else {
        Failed(error.to_string()).into()
    }
}

pub(super) struct Crew<'a> {
    team: &'a Team,
    ranks: Ranks,
}

impl<'a> Crew<'a> {
    /// Starts this process's share, which is these `ranks`.
    pub(super) fn start(team: &'a Team, ranks: std::ops::Range<u32>) -> Result<Self> {
        Ok(Self { team, ranks: Ranks::start(ranks)? })
    }

    /// Gives each rank its order, and gives all ranks' answers.
    pub(super) fn ask<A: Serialize + DeserializeOwned>(
        &mut self,
        order: impl Fn(u32) -> Order,
    ) -> Result<Vec<A>> {
        let ours: Vec<A> = self.ranks.ask(order)?;
        Ok(self.team.pool(ours)?.into_iter().flatten().collect())
    }

    /// Has the ranks destroy their communicator and leave.
    pub(super) fn finish(self) -> Result<()> {
        self.ranks.finish()
    }
}
