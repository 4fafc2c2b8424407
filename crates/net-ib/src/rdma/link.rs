//! What the two ends of a connection have in common: queues, memory, and the watch for failure.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_net::{Error, ErrorKind, Result};

use super::device::Device;
use super::memory::{Control, Regions, pinning};
use crate::line::{Letter, Line};
use crate::verbs::{Completion, CompletionQueue, Depths, QueuePair};
use crate::words;

/// An end that has waited this long looks at its line and its port, and then at doubling times.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(100);

/// Queue pairs that share a completion queue.
pub(super) struct Queues {
    /// Those that lead to the peer, which take messages in turn. Offers go on the first.
    pub(super) pairs: Vec<QueuePair>,
    /// One that leads to itself, for flushes.
    pub(super) loopback: Option<QueuePair>,
    pub(super) completions: Arc<CompletionQueue>,
}

impl Queues {
    /// Each pair's receives are posted, with its index as their id.
    pub(super) fn new(device: &Device, depths: &[Depths], flushes: Option<usize>) -> Result<Self> {
        let make = || {
            // A failure completes everything, wanted or not.
            let entries: usize = depths.iter().map(|each| each.sends + each.receives).sum();
            let entries = entries + flushes.unwrap_or(0);
            let completions = CompletionQueue::new(&device.adapter.context, entries)?;
            let partition = (device.port.number, device.settings.pkey_index);
            let pair = |depths| QueuePair::new(&completions, depths, partition);
            let mut pairs = Vec::new();
            for (&depths, id) in depths.iter().zip(0..) {
                let pair = pair(depths)?;
                (0..depths.receives).try_for_each(|_| pair.expect(id))?;
                pairs.push(pair);
            }
            let loopback = flushes.map(|sends| pair(Depths { sends, receives: 0 })).transpose()?;
            Ok(Self { pairs, loopback, completions })
        };
        make().map_err(|error: io::Error| pinning(device, "making queue pairs", &error))
    }
}

pub(super) struct Link {
    /// First, so that the adapter has stopped before any memory goes.
    pub(super) queues: Queues,
    pub(super) control: Control,
    pub(super) regions: Regions,
    /// The peer's control block.
    pub(super) peer: (u64, u32),
    pub(super) device: Arc<Device>,
    /// The messages that the peer had had, if it has said farewell.
    pub(super) delivered: u64,
    line: Line,
    /// The ports and GIDs, in words.
    route: String,
    /// When to look around next, and the wait before that. `None` while there is progress.
    next_look: Option<(Instant, Duration)>,
    /// What the last look found. Completions may be a moment behind it, so it counts at the next.
    omen: Option<Error>,
    failure: Option<Error>,
}

impl Link {
    pub(super) fn new(
        device: Arc<Device>,
        (queues, control, line): (Queues, Control, Line),
        peer: (u64, u32),
        route: String,
    ) -> Self {
        Self {
            queues,
            control,
            regions: Regions::default(),
            peer,
            device,
            delivered: 0,
            line,
            route,
            next_look: None,
            omen: None,
            failure: None,
        }
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Hands successful completions to `take`, and replaces the receives that they used. A failure
    /// is kept for [`check`](Self::check), so that what came before it is still delivered.
    #[inline]
    pub(super) fn poll(&mut self, mut take: impl FnMut(Completion)) {
        if self.failure.is_some() {
            return;
        }
        let (Queues { pairs, completions, .. }, mut reposted) = (&self.queues, Ok(()));
        let mut failed = None;
        let polled = completions.poll(|completion| match completion {
            Completion::Failed { status, vendor_error } => {
                if failed.is_none_or(|(first, _)| first == words::FLUSHED) {
                    failed = Some((status, vendor_error));
                }
            }
            Completion::Arrived { id, .. } => {
                if let Err(error) = pairs[id as usize].expect(id) {
                    reposted = Err(error);
                }
                take(completion);
            }
            Completion::Done(_) => take(completion),
        });
        match (failed, reposted.and(polled)) {
            (Some((status, vendor_error)), _) => {
                self.fail(words::completion(status, vendor_error));
            }
            (_, Err(error)) => drop(self.fail(Error::io("polling for completions", &error))),
            (_, Ok(0)) => self.idle(),
            (_, Ok(_)) => self.next_look = None,
        }
    }

    fn idle(&mut self) {
        let now = Instant::now();
        let (due, waited) = *self.next_look.get_or_insert((now + FIRST_LOOK, FIRST_LOOK));
        if now < due {
            return;
        }
        if let Some(omen) = self.omen.take() {
            self.fail(omen);
            return;
        }
        self.omen = self.look_around().err();
        let wait = if self.omen.is_some() { FIRST_LOOK } else { RAREST_LOOK.min(2 * waited) };
        self.next_look = Some((now + wait, wait));
    }

    #[cold]
    fn look_around(&mut self) -> Result<()> {
        match self.line.receive() {
            Ok(None) => {}
            Ok(Some(letter)) => {
                if let Letter::Farewell(messages) = letter {
                    self.delivered = messages;
                }
                return Err(letter.into_error());
            }
            Err(error) => return Err(error.context("the peer has gone")),
        }
        // The adapter rides out a short loss of the link, and so do we.
        let (health, patience) = (self.device.health(), self.device.settings.patience());
        let down_for = health.down_since.map(|since| since.elapsed());
        match down_for.zip(patience) {
            _ if health.is_lost => Err(Error::new(ErrorKind::System, "the adapter has failed")),
            Some((time, patience)) if time > patience => {
                let why = format!("gave up after {patience:.1?} (NCCL_IB_TIMEOUT, _RETRY_CNT)");
                Err(Error::new(ErrorKind::Closed, why))
            }
            _ => Ok(()),
        }
    }

    /// Ends the connection, tells the peer why, and gives the error in full.
    #[cold]
    pub(super) fn fail(&mut self, cause: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        self.queues.pairs.iter().chain(&self.queues.loopback).for_each(QueuePair::stop);
        let cause = match self.device.health().down_since {
            Some(_) => cause.context(format_args!("port {} is down", self.device.port)),
            None => cause,
        };
        self.line.post_last(&Letter::failure(&cause));
        self.failure.insert(cause.context(&self.route)).clone()
    }

    /// The outcome of posting work.
    #[inline]
    pub(super) fn posted(&mut self, outcome: io::Result<()>) -> Result<()> {
        outcome.map_err(|error| self.fail(Error::io("posting a request", &error)))
    }

    pub(super) fn say_farewell(&mut self, messages: u64) {
        if self.failure.is_none() {
            self.line.post_last(&Letter::Farewell(messages));
        }
    }
}
