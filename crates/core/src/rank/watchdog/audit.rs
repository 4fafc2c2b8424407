//! Finding ranks that disagree on a collective and never read a slice of each other's.
//!
//! Every slice carries its call's fingerprint, which finds most disagreements at once. Two kinds
//! get past that, and are found by comparing [`Claim`]s:
//!
//! - Ranks choose different algorithms, or a CollNet holds its result back, and they wait for slices
//!   that never come. So a rank that is stuck sends its claims to those that it waits for.
//! - Ranks only send, as when two each take themselves for a broadcast's root. Only a call with a
//!   root lets a rank do that, so after such a call each sends its claims to the ranks before and
//!   after it. If any two ranks disagree, so do two neighbours, and the later to leave has heard
//!   from the other.

use super::{Membership, Note};
use crate::journal::{Claim, Journal, Wait};
use crate::method::disagreement;
use crate::{Error, Result};
use ferrule_base::{Channel, Rank};
use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// The wait after which a rank is stuck, and the least time between notes to the neighbours.
const INTERVAL: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Audit {
    /// For each awaited peer, how many collectives we had started when we last wrote to it.
    told: HashMap<Rank, u64>,
    /// How many calls with a root the neighbours have been told of, and when they last were.
    rooted: (u64, Option<Instant>),
    /// Other ranks' calls that we have not made yet, in order.
    heard: HashMap<Rank, Vec<Claim>>,
    /// Our counts of calls at the last comparison, unless a note has come since.
    compared: Option<[u64; 2]>,
}

impl Audit {
    /// Sends our claims to those who should see them.
    pub(super) fn tell(
        &mut self,
        member: &Membership,
        journal: &Journal,
        waits: &[Wait],
        now: Instant,
    ) {
        let (started, mut note) = (journal.collectives(), None);
        for wait in waits.iter().filter(|wait| wait.channel != Channel::POINT_TO_POINT) {
            if wait.waited >= INTERVAL && self.told.insert(wait.peer, started) != Some(started) {
                note.get_or_insert_with(|| Note::Calls(journal.claims())).send(member, wait.peer);
            }
        }
        if self.rooted.1.is_none_or(|last| now - last >= INTERVAL) {
            self.tell_neighbours(member, journal);
        }
    }

    /// Sends our claims to the neighbours if there is a new call with a root, and says whether so.
    pub(super) fn tell_neighbours(&mut self, member: &Membership, journal: &Journal) -> bool {
        let (Membership { rank, size, .. }, calls) = (member, journal.rooted_calls());
        if *size == 1 || calls == self.rooted.0 {
            return false;
        }
        self.rooted = (calls, Some(Instant::now()));
        let note = Note::Calls(journal.claims());
        for distance in BTreeSet::from([1, size - 1]) {
            note.send(member, Rank((rank.0 + distance) % size));
        }
        true
    }

    pub(super) fn hear(&mut self, peer: Rank, claims: Vec<Claim>) {
        self.heard.insert(peer, claims);
        self.compared = None;
    }

    /// An error if another rank's call differs from ours in the same position. It shows the first.
    pub(super) fn compare(&mut self, member: &Membership, journal: &Journal) -> Result<()> {
        let counts = [journal.collectives(), journal.rooted_calls()];
        if self.heard.is_empty() || self.compared == Some(counts) {
            return Ok(());
        }
        let ours = journal.claims();
        let made = ours.last().map_or(0, |last| last.position + 1);
        // A call is counted just before it is written, so the counts prove nothing until it is there.
        self.compared = (made >= counts[0]).then_some(counts);
        for (&peer, claims) in &mut self.heard {
            for theirs in claims.extract_if(.., |claim| claim.position < made) {
                if let Ok(place) = ours.binary_search_by_key(&theirs.position, |it| it.position) {
                    judge(member, peer, &ours[place], &theirs)?;
                }
            }
        }
        self.heard.retain(|_, claims| !claims.is_empty());
        Ok(())
    }
}

fn judge(member: &Membership, peer: Rank, ours: &Claim, theirs: &Claim) -> Result<()> {
    if ours.captures != theirs.captures {
        return Ok(());
    }
    if ours.call() != theirs.call() {
        return Err(disagreement(&member.mailbox, peer, [ours.call(), theirs.call()]));
    }
    if ours.history.zip(theirs.history).is_none_or(|(ours, theirs)| ours == theirs) {
        return Ok(());
    }
    let [us, them] = [member.rank, peer].map(|rank| member.mailbox.describe(rank));
    Err(Error::usage(format_args!(
        "ranks disagree: {us} and {them} differ in some call with a root before call {}, too long \
         ago for their records to show; NCCL_DEBUG=TRACE logs every call",
        ours.position
    )))
}
