//! A rank's account of itself. It never waits for the rank's lock, which a stuck call holds.

use super::{ABORTED, Engine, FINALIZED, Membership, REVOKED, RankState, SUSPENDED, watchdog};
use crate::journal::Journal;
use crate::status::{self, Joiner, Memory, Process, Report, State, channel_number};
use crate::{Error, Result};
use ferrule_base::{Rank, log};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

impl Membership {
    pub(super) fn process_of(&self, rank: Rank) -> Process {
        let member = &self.mailbox.members()[rank.index()];
        Process { host: member.host_name.clone(), pid: member.pid }
    }
}

impl RankState {
    /// The membership and journal of a rank whose init has ended well.
    pub(super) fn joined(&self) -> Option<(&Membership, &Journal)> {
        Some((self.membership.get()?, self.journal.get()?))
    }

    /// The report, with up to `calls` of the latest calls.
    pub(crate) fn report(&self, calls: u32) -> Result<Report> {
        let member = self.membership()?;
        let journal =
            self.journal.get().ok_or_else(|| Error::argument("comm is still being made"))?;
        let waits = journal.waits().into_iter().map(|wait| status::Wait {
            peer: wait.peer.0,
            channel: channel_number(wait.channel),
            call: wait.call(),
            steps_done: wait.steps.0,
            steps: wait.steps.1,
            seconds: wait.waited.as_secs_f64(),
        });
        let waits: Vec<_> = waits.collect();
        let connections = journal.connections().into_iter().map(|((channel, peer), traffic)| {
            status::Connection {
                peer: peer.0,
                channel: channel_number(channel),
                bytes_sent: traffic.sent.get(),
                bytes_received: traffic.received.get(),
                stalled_seconds: traffic.stalled_nanoseconds.get() as f64 / 1e9,
            }
        });
        let entries = journal.calls();
        let latest = &entries[entries.len().saturating_sub(calls as usize)..];
        let calls = latest.iter().map(|entry| status::Call {
            number: (!entry.is_captured).then_some(entry.number),
            call: entry.to_string(),
            sendbuff: entry.input,
            recvbuff: entry.output,
            algorithm: entry.method.algorithm().into(),
            protocol: entry.method.protocol().into(),
            channels: entry.method.channels(),
        });
        let error = self.failure.get().cloned().or_else(|| self.news());
        Ok(Report {
            communicator: format!("{:#x}", member.id),
            rank: member.rank.0,
            size: member.size,
            process: member.process_of(member.rank),
            gpu: self.gpu_number(),
            state: self.state(error.is_some(), !waits.is_empty()),
            error: error.map(|error| error.to_string()),
            collectives: journal.collectives(),
            waits_elsewhere: waits.is_empty().then(|| wait_outside(member.id)).flatten(),
            waits,
            connections: connections.collect(),
            memory: Memory::measure(self.gpu_bytes()?),
            calls: calls.collect(),
        })
    }

    fn state(&self, has_failed: bool, is_waiting: bool) -> State {
        let flags = self.flags.load(Acquire);
        let is_busy = || {
            self.completed.load(Acquire) < self.issued.load(Acquire)
                || self.work.try_lock().is_none()
        };
        match flags {
            _ if flags & (REVOKED | ABORTED) != 0 => State::Revoked,
            _ if has_failed => State::Failed,
            _ if is_waiting => State::Waiting,
            _ if flags & FINALIZED != 0 => State::Finalized,
            _ if flags & SUSPENDED != 0 => State::Suspended,
            _ if !self.is_host() => State::Unblocked,
            _ if is_busy() => State::Running,
            _ => State::Idle,
        }
    }

    /// Whom init waits for, while it is under way. Its poller lets go of the lock between polls.
    pub(super) fn joiner(&self) -> Option<Joiner> {
        for _ in (0..200).take_while(|_| self.membership.get().is_none()) {
            if let Some(work) = self.work.try_lock() {
                let Engine::Init(init) = &work.engine else { return None };
                let host = self.settings.host_id.clone().unwrap_or_else(log::host_name);
                let process = Process { host, pid: std::process::id() };
                return Some(Joiner { rank: init.rank().0, process, waits_for: init.awaited() });
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        None
    }

    /// Writes the whole report to the log, `why` first.
    pub(crate) fn dump(&self, why: &str) -> Result<()> {
        self.ours()?;
        let text = match self.joiner() {
            Some(Joiner { rank, process, waits_for }) => {
                format!("the init of rank {rank} ({process}) waits for {waits_for}")
            }
            None => self.report(u32::MAX)?.to_string(),
        };
        log::dump(format_args!("dump {why}: {text}"));
        Ok(())
    }
}

/// What some rank of this process waits for in a communicator other than `id`.
fn wait_outside(id: u64) -> Option<String> {
    watchdog::ranks().iter().find_map(|rank| {
        let (member, journal) = rank.joined().filter(|(member, _)| member.id != id)?;
        let wait = journal.waits().first().copied().filter(|_| rank.failure.get().is_none())?;
        let peer = member.mailbox.describe(wait.peer);
        Some(format!("waits for {peer} in {} of comm {:#x}", wait.call(), member.id))
    })
}
