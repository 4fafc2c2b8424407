//! Long waits: when to warn, when to give up, and whom to blame.
//!
//! One late rank soon has all others waiting, most of them for ranks that only wait themselves. So
//! before a rank speaks, it asks those that it waits for what they are doing. If they all wait too,
//! it puts its time-out off a little: the rank next to the culprit then fails first, and everyone
//! hears its account.

use super::{Answers, Membership, Note};
use crate::journal::Wait;
use crate::status::Report;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, Rank, warn};
use std::time::{Duration, Instant};

/// How long a rank has to answer, and so how long before a deadline it is asked.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// How much longer a rank waits if it has found no culprit.
const DEFERENCE: Duration = Duration::from_secs(2);
/// The most peers that are asked, and the most that a message names.
const MOST_ASKED: usize = 64;
const MOST_NAMED: usize = 4;

#[derive(Default)]
pub(super) struct Lateness {
    /// How long the wait had lasted at the last look.
    waited: Duration,
    warnings: u32,
    /// Who has been asked about the coming deadline, and when.
    asked: Vec<(Rank, Instant)>,
}

/// How long a wait lasts before its next warning, if it has had this many.
pub(in crate::rank) fn warning_time(settings: &Settings, warnings: u32) -> Option<Duration> {
    Some(settings.stall_warning.saturating_mul(1 << warnings.min(30)))
        .filter(|time| !time.is_zero())
}

/// What an awaited peer has to say for itself.
enum Excuse<'a> {
    NotYet,
    Silence,
    Given(&'a Report),
}

impl Lateness {
    pub(super) fn examine(
        &mut self,
        member: &Membership,
        settings: &Settings,
        waits: &[Wait],
        answers: &Answers,
        now: Instant,
    ) -> Result<()> {
        let Some(waited) = waits.iter().map(|wait| wait.waited).max() else { return Ok(()) };
        if waited < self.waited {
            *self = Self::default();
        }
        self.waited = waited;
        let limit = settings.timeout.filter(|limit| !limit.is_zero());
        let warning = warning_time(settings, self.warnings);
        let Some(deadline) = limit.into_iter().chain(warning).min() else { return Ok(()) };
        if waited < deadline.saturating_sub(ANSWER_TIME).max(deadline / 2) {
            self.asked.clear();
            return Ok(());
        }

        let mut excuses: Vec<(&Wait, Excuse<'_>)> = Vec::new();
        for wait in waits {
            if excuses.len() < MOST_ASKED && excuses.iter().all(|(seen, _)| seen.peer != wait.peer)
            {
                excuses.push((wait, self.ask(member, wait.peer, answers, now)));
            }
        }
        if waited < deadline || excuses.iter().any(|(_, excuse)| matches!(excuse, Excuse::NotYet)) {
            return Ok(());
        }
        excuses.sort_by_key(|(_, excuse)| !excuse.is_guilty());
        let (us, seconds) = (member.mailbox.describe(member.rank), waited.as_secs_f32());
        let deference = if excuses[0].1.is_guilty() { Duration::ZERO } else { DEFERENCE };
        if limit.is_some_and(|limit| waited >= limit.saturating_add(deference)) {
            let awaited = account(member, &excuses);
            let words = format_args!(
                "{us} timed out after {seconds:.1} s (NCCL_TIMEOUT) waiting for {awaited}"
            );
            return Err(Error::new(ErrorKind::Timeout, words));
        }
        if warning.is_some_and(|time| waited >= time) {
            warn!("{us} has waited {seconds:.0} s for {}", account(member, &excuses));
            while warning_time(settings, self.warnings).is_some_and(|time| time <= waited)
                && self.warnings < 30
            {
                self.warnings += 1;
            }
            self.asked.clear();
        }
        Ok(())
    }

    /// Asks `peer`, unless it has been asked already.
    fn ask<'a>(
        &mut self,
        member: &Membership,
        peer: Rank,
        answers: &'a Answers,
        now: Instant,
    ) -> Excuse<'a> {
        let Some(&(_, asked)) = self.asked.iter().find(|(rank, _)| *rank == peer) else {
            Note::Question(1).send(member, peer);
            self.asked.push((peer, now));
            return Excuse::NotYet;
        };
        match answers.get(&peer) {
            Some((came, report)) if *came >= asked => Excuse::Given(report),
            _ if now - asked >= ANSWER_TIME => Excuse::Silence,
            _ => Excuse::NotYet,
        }
    }
}

impl Excuse<'_> {
    fn is_guilty(&self) -> bool {
        !matches!(self, Self::Given(report) if !report.waits.is_empty())
    }

    fn words(&self) -> String {
        let Self::Given(report) = self else {
            return "does not answer: it is frozen, or cut off".into();
        };
        let last = report.calls.last();
        let last = last.map_or("it has made no call".into(), |call| format!("its last was {call}"));
        match (report.waits.first(), &report.waits_elsewhere) {
            (Some(wait), _) => format!("itself waits for rank {} in {}", wait.peer, wait.call),
            (None, Some(elsewhere)) => format!("is late: {last}, and its process {elsewhere}"),
            (None, None) => format!("is late: {last}"),
        }
    }
}

/// Whom the rank waits for, and why. Where there are culprits, it names only those.
fn account(member: &Membership, excuses: &[(&Wait, Excuse<'_>)]) -> String {
    let is_guilty = excuses[0].1.is_guilty();
    let alike: Vec<_> = excuses.iter().filter(|each| each.1.is_guilty() == is_guilty).collect();
    let sentences = alike.iter().take(MOST_NAMED).map(|(wait, excuse)| {
        let (rank, peer) = (wait.peer, member.mailbox.describe(wait.peer));
        format!("{peer} in {}; rank {rank} {}", wait.call(), excuse.words())
    });
    let more = if alike.len() > MOST_NAMED { ". And for more" } else { "" };
    let call = alike[0].0.call.signature().filter(|_| !is_guilty);
    let network = match call.is_some_and(|call| member.model.choose(&call).algorithm.is_collnet()) {
        true => ". The call goes through the CollNet, which may be what is stuck",
        false => "",
    };
    sentences.collect::<Vec<_>>().join(". Also for ") + more + network
}
