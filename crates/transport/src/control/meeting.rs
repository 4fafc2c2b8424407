//! A meeting: ranks come one by one, and all leave with the roster or with the same error.
//!
//! Every way of making a communicator is a meeting. This is a state machine: it owns no socket.

use super::wire::{Address, Member};
use crate::Error;
use ferrule_base::ErrorKind;
use std::collections::BTreeMap;

/// The guests to answer, and the answer.
pub(super) type Verdict = (Vec<Address>, Result<Vec<Member>, Error>);

#[derive(Default)]
pub(super) struct Meeting {
    size: u32,
    seats: BTreeMap<u32, Member>,
    /// What latecomers are told, once it is over.
    ended: Option<Error>,
}

impl Meeting {
    pub(super) fn is_over(&self) -> bool {
        self.ended.is_some()
    }

    /// Seats `member` as `rank` of `size`.
    pub(super) fn join(&mut self, rank: u32, size: u32, member: Member) -> Option<Verdict> {
        let objection = self.ended.clone().or_else(|| self.objection(rank, size, &member));
        if let Some(error) = objection {
            let (mut guests, outcome) = self.end(error);
            guests.push(member.address());
            return Some((guests, outcome));
        }
        self.size = size;
        self.seats.insert(rank, member);
        (self.seats.len() == size as usize).then(|| {
            let roster = self.seats.values().cloned().collect();
            let used = format!(
                "the unique id has already made a communicator of size {size}, and each id makes \
                 only one: a rank joined twice, or ranks disagree on the size"
            );
            (self.end(Error::new(ErrorKind::InvalidUsage, used)).0, Ok(roster))
        })
    }

    /// Ends the meeting if one of those seated `is_gone`: it could never be whole.
    pub(super) fn leave(&mut self, is_gone: impl Fn(Address) -> bool) -> Option<Verdict> {
        let (rank, member) = self.seats.iter().find(|(_, member)| is_gone(member.address()))?;
        let left = format!("rank {rank} ({member}) left before all ranks had joined");
        Some(self.end(Error::new(ErrorKind::Remote, left)))
    }

    /// How many ranks have not come, and the first few of them.
    pub(super) fn absent(&self) -> (u32, Vec<u32>) {
        let absent = (0..self.size).filter(|rank| !self.seats.contains_key(rank));
        (self.size - self.seats.len() as u32, absent.take(32).collect())
    }

    fn objection(&self, rank: u32, size: u32, member: &Member) -> Option<Error> {
        let words = match (self.seats.first_key_value(), self.seats.get(&rank)) {
            _ if rank >= size => format!("rank {rank} ({member}) is out of range for size {size}"),
            (Some((other, seated)), _) if size != self.size => format!(
                "ranks disagree on the communicator's size: rank {other} ({seated}) says {}, and \
                 rank {rank} ({member}) says {size}",
                self.size
            ),
            (_, Some(seated)) => {
                format!("rank {rank} joined twice: from {seated}, and from {member}")
            }
            _ => return None,
        };
        Some(Error::new(ErrorKind::InvalidUsage, words))
    }

    /// Ends the meeting, unless it is over.
    pub(super) fn cancel(&mut self, why: Error) -> Option<Verdict> {
        (!self.is_over()).then(|| self.end(why))
    }

    fn end(&mut self, error: Error) -> Verdict {
        self.ended = Some(error.clone());
        (std::mem::take(&mut self.seats).values().map(Member::address).collect(), Err(error))
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::{Endpoint, NodeId};
    use super::*;

    fn member(pid: u32) -> Member {
        let endpoint = Endpoint { node: NodeId(pid.into()), address: ([127, 0, 0, 1], 1).into() };
        Member { endpoint, mailbox: 1, host: 0, host_name: "a".into(), pid, card: Vec::new() }
    }

    fn refusal(verdict: Option<Verdict>) -> (usize, String) {
        let (guests, outcome) = verdict.unwrap();
        (guests.len(), outcome.unwrap_err().to_string())
    }

    #[test]
    fn the_last_guest_releases_all_with_the_roster_in_rank_order() {
        let mut meeting = Meeting::default();
        for rank in (1..4096).rev() {
            assert!(meeting.join(rank, 4096, member(rank)).is_none());
        }
        assert_eq!(meeting.absent(), (1, vec![0]));
        let (guests, roster) = meeting.join(0, 4096, member(0)).unwrap();
        assert_eq!(guests.len(), 4096);
        assert!(roster.unwrap().iter().map(|member| member.pid).eq(0..4096));
        assert!(refusal(meeting.join(0, 2, member(9))).1.contains("already made"));
    }

    #[test]
    fn a_conflict_fails_those_seated_and_those_who_come_later() {
        for (rank, size, cause) in [(0, 3, "joined twice"), (1, 4, "disagree")] {
            let mut meeting = Meeting::default();
            meeting.join(0, 3, member(10));
            let (told, words) = refusal(meeting.join(rank, size, member(11)));
            assert!(told == 2 && words.contains(cause), "{words}");
            assert!(words.contains("pid 10") && words.contains("pid 11"), "{words}");
            assert_eq!(refusal(meeting.join(2, 3, member(12))), (1, words));
        }
    }

    #[test]
    fn a_guest_who_leaves_is_named() {
        let mut meeting = Meeting::default();
        meeting.join(1, 3, member(10));
        assert!(meeting.leave(|guest| guest.node == NodeId(11)).is_none());
        let (_, words) = refusal(meeting.leave(|guest| guest.node == NodeId(10)));
        assert!(words.starts_with("rank 1 (host a, pid 10) left"), "{words}");
    }
}
