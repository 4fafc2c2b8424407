//! The control plane's real state machines, many at a time, with no socket and no waiting.

mod faults;
mod network;
mod scale;

pub(super) use network::Dice;

use super::id::{Job, Secret};
use super::inbox::Inbox;
use super::meeting::{Arrival, Invitation};
use super::plane::Command;
use super::wire::{Body, Member};
use crate::Result;
use network::Network;
use std::sync::{Arc, LazyLock};

const SECRET: Secret = Secret([7; 32]);
static JOB: LazyLock<Job> = LazyLock::new(|| SECRET.job());

/// A rank's mailbox, used as `Joining` and `Mailbox` use theirs.
struct Seat {
    process: usize,
    number: u64,
    inbox: Arc<Inbox>,
}

impl Seat {
    /// Goes to a meeting as `rank` of `size`. The process's number serves as its id.
    fn attend(
        network: &mut Network,
        process: usize,
        invitation: Invitation,
        (rank, size): (u32, u32),
        card: &[u8],
    ) -> Self {
        let number = match &invitation {
            Invitation::Desk(_) => u64::from(rank % 64) + 1,
            Invitation::Reunion { me, .. } => me.mailbox,
        };
        let (endpoint, host) =
            (network.processes[process].endpoint.clone(), network.processes[process].host);
        let (host_name, pid) = (format!("node-{host:05}"), process as u32);
        let member = Member {
            endpoint,
            mailbox: number,
            turn: 0,
            host: !(host as u64),
            host_name,
            pid,
            card: card.into(),
        };
        let seat = Self { process, number, inbox: Arc::default() };
        let arrival = Box::new(Arrival { invitation, rank, size, member });
        seat.submit(network, Command::Open(SECRET, number, seat.inbox.clone(), Some(arrival)));
        seat
    }

    fn submit(&self, network: &mut Network, command: Command) {
        network.submit(self.process, *JOB, command);
    }

    fn outcome(&self) -> Option<Result<Body>> {
        let contents = self.inbox.lock();
        contents.roster.clone().filter(|_| contents.is_excused)
    }

    fn absent(&self) -> String {
        self.inbox.lock().absent.clone().unwrap_or_default().to_string()
    }
}

/// Has `process` make the unique id.
fn open_desk(network: &mut Network, process: usize) -> Invitation {
    network.submit(process, *JOB, Command::OpenDesk(SECRET));
    Invitation::Desk(network.processes[process].endpoint.clone())
}
