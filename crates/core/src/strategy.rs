//! All that both executors ask of `graph`: how to carry a call out, and this rank's steps in that.

use crate::call::{Call, Route};
use crate::method::Method;
use crate::rank::{Terms, collnet};
use crate::tuner::Tuner;
use ferrule_base::step::Schedule;
use ferrule_base::{Algorithm, Channel, Collective, Rank, info};
use ferrule_graph::{self as graph, Choice, CostModel, Layout, Machine};
use std::sync::Arc;

/// But for `rank`, it is the same on all ranks.
pub(crate) struct Strategy {
    pub rank: Rank,
    pub layout: Layout,
    pub model: CostModel,
    tuner: Option<Arc<Tuner>>,
}

/// With a channel, it settles a rank's schedule.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// With its root.
    Collective(Collective, Algorithm, Rank),
    Send(Rank),
    Receive(Rank),
    Copy,
}

impl Strategy {
    pub(crate) fn new(terms: &Terms, layout: Layout, machine: Machine) -> Self {
        let (model, tuner) = (CostModel::new(machine), terms.tuner.clone());
        Self { rank: terms.rank, layout, model, tuner }
    }

    /// Chooses for a call that is going to run, and logs the choice.
    pub(crate) fn choose(&self, call: &Call) -> Choice {
        collnet::explain(call, &self.model, self.rank);
        let choice = call.choice(&self.model, self.tuner.as_deref());
        let method = Method::from(&choice);
        info!(Tuning, "{}: {method} time {:.2} us", call.signature, choice.microseconds);
        choice
    }

    pub(crate) fn schedule(&self, role: Role, channel: Channel) -> Schedule {
        match role {
            Role::Collective(collective, algorithm, root) => {
                graph::schedule(&self.layout, collective, algorithm, root, channel, self.rank)
            }
            Role::Send(peer) => graph::send_schedule(peer),
            Role::Receive(peer) => graph::receive_schedule(peer),
            Role::Copy => graph::copy_schedule(),
        }
    }
}

impl Role {
    pub(crate) fn new(call: &Call, choice: &Choice) -> Self {
        match call.route {
            Route::Collective => {
                Self::Collective(call.signature.collective, choice.algorithm, call.signature.root)
            }
            Route::Send(peer) => Self::Send(peer),
            Route::Receive(peer) => Self::Receive(peer),
            Route::Copy => Self::Copy,
        }
    }

    /// The channel that names its connections when it runs on `channel`.
    pub(crate) fn channel(self, channel: Channel) -> Channel {
        if matches!(self, Self::Collective(..)) { channel } else { Channel::POINT_TO_POINT }
    }
}
