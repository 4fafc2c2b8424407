//! Finding ranks that disagree on a collective and never read a slice of each other's.
//!
//! Every slice carries its call's fingerprint, which finds most disagreements at once. Two kinds
//! get past that, and are found by comparing records:
//!
//! - Ranks choose different algorithms, and wait for slices that never come. So a rank that is
//!   stuck sends its record to those that it waits for.
//! - Ranks only send, as when two each take themselves for a broadcast's root. Only a call with a
//!   root lets a rank do that, so after such a call each sends its record to the next rank. If any
//!   two ranks disagree, then so do two neighbours.

use super::{Membership, Note};
use crate::Result;
use crate::call::Route;
use crate::journal::{Entry, Journal, Wait};
use crate::method::disagreement;
use ferrule_base::{Channel, Fingerprint, Rank};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The wait after which a rank is stuck, and the least time between notes to the next rank.
const INTERVAL: Duration = Duration::from_millis(300);

/// One of a rank's collectives.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Claim {
    /// In full: a fingerprint's wraps within minutes.
    number: u64,
    stamped: (u64, u64),
}

impl Claim {
    fn new(entry: &Entry) -> Self {
        let plain = Fingerprint::new(&entry.signature, entry.number);
        let Fingerprint { bytes, call } = entry.method.stamp(plain);
        Self { number: entry.number, stamped: (bytes, call) }
    }

    fn call(&self) -> Fingerprint {
        Fingerprint { bytes: self.stamped.0, call: self.stamped.1 }
    }
}

#[derive(Default)]
pub(super) struct Audit {
    /// For each awaited peer, how many collectives we had started when we last wrote to it.
    told: HashMap<Rank, u64>,
    /// The collectives that have been searched for roots, and when.
    searched: (u64, Option<Instant>),
    /// Other ranks' calls that we have not made yet, in order.
    heard: HashMap<Rank, Vec<Claim>>,
    /// Our count of collectives at the last comparison, unless a note has come since.
    compared: Option<u64>,
}

/// The collectives in the record. Replays of a graph are not in it, so from the first capture on
/// its numbers need not match another rank's; the kernels' own comparison remains.
fn collectives(journal: &Journal) -> Vec<Entry> {
    let mut entries = journal.calls();
    let is_comparable = !journal.has_captured();
    entries.retain(|entry| is_comparable && entry.route == Route::Collective);
    entries
}

fn note(entries: &[Entry]) -> Note {
    Note::Calls(entries.iter().map(Claim::new).collect())
}

impl Audit {
    /// Sends our record to those who should see it.
    pub(super) fn tell(
        &mut self,
        member: &Membership,
        journal: &Journal,
        waits: &[Wait],
        now: Instant,
    ) {
        let (started, mut record) = (journal.collectives(), None);
        for wait in waits.iter().filter(|wait| wait.channel != Channel::POINT_TO_POINT) {
            if wait.waited >= INTERVAL && self.told.insert(wait.peer, started) != Some(started) {
                record.get_or_insert_with(|| note(&collectives(journal))).send(member, wait.peer);
            }
        }
        if self.searched.1.is_none_or(|last| now - last >= INTERVAL) {
            self.searched.1 = Some(now);
            self.tell_next(member, journal);
        }
    }

    /// Sends our record to the next rank, if it has a new call with a root.
    pub(super) fn tell_next(&mut self, member: &Membership, journal: &Journal) {
        if member.size == 1 || journal.collectives() == self.searched.0 {
            return;
        }
        let entries = collectives(journal);
        let mut new = entries.iter().filter(|entry| entry.number >= self.searched.0);
        if new.any(|entry| entry.signature.collective.is_rooted()) {
            note(&entries).send(member, Rank((member.rank.0 + 1) % member.size));
        }
        self.searched.0 = entries.last().map_or(self.searched.0, |last| last.number + 1);
    }

    pub(super) fn hear(&mut self, peer: Rank, claims: Vec<Claim>) {
        self.heard.insert(peer, claims);
        self.compared = None;
    }

    /// An error if another rank's call differs from ours with the same number. It shows the first.
    pub(super) fn compare(&mut self, member: &Membership, journal: &Journal) -> Result<()> {
        if self.heard.is_empty() || self.compared == Some(journal.collectives()) {
            return Ok(());
        }
        let ours: Vec<_> = collectives(journal).iter().map(Claim::new).collect();
        let made = ours.last().map_or(0, |last| last.number + 1);
        self.compared = Some(made);
        for (&peer, claims) in &mut self.heard {
            for theirs in claims.extract_if(.., |claim| claim.number < made) {
                let place = ours.binary_search_by_key(&theirs.number, |claim| claim.number);
                if let Some(own) = place.ok().map(|place| ours[place]).filter(|own| *own != theirs)
                {
                    return Err(disagreement(&member.mailbox, peer, [own.call(), theirs.call()]));
                }
            }
        }
        self.heard.retain(|_, claims| !claims.is_empty());
        Ok(())
    }
}
