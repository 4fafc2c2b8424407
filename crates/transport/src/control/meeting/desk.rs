//! The root of a unique id's meeting: it seats the ranks, and gives each a place in the tree.

use super::{FAN_OUT, ROLL_DELAY, Roll, Step, gone, roster};
use crate::Error;
use crate::control::Time;
use crate::control::wire::{Address, Body, Member, Message, Neighbour, NodeId};
use ferrule_base::ErrorKind;
use std::collections::{BTreeMap, BTreeSet};

/// The longest that a change in the roll goes untold.
const ROLL_INTERVAL: Time = Time::from_secs(1);

#[derive(Default)]
pub(in crate::control) struct Desk {
    size: u32,
    seats: BTreeMap<u32, Member>,
    /// The ranks from other processes, in order of arrival: the tree below the desk, row by row.
    tree: Vec<u32>,
    /// The tree's first row, and the ranks of this process, which cost no connection.
    children: Vec<Address>,
    /// Those who are on their way to a parent, and whom only the desk watches meanwhile.
    referred: BTreeSet<Address>,
    first_arrival: Option<Time>,
    roll_due: Option<Time>,
    /// What latecomers are told, once it is over.
    ended: Option<Error>,
}

impl Desk {
    pub(in crate::control) fn is_over(&self) -> bool {
        self.ended.is_some()
    }

    pub(in crate::control) fn handle(
        &mut self,
        me: NodeId,
        sender: Address,
        message: Message,
        now: Time,
        steps: &mut Vec<Step>,
    ) {
        match message {
            Message::Join { rank, size, member } => {
                if let Some(error) = self.objection(rank, size, &member) {
                    self.end(&error, steps);
                    return steps.push(Step::send(sender, Message::Over(error)));
                }
                self.size = size;
                self.seat(rank, member, sender, sender.node == me, steps);
                let age = now - *self.first_arrival.get_or_insert(now);
                self.roll_due.get_or_insert(now + (age / 8).clamp(ROLL_DELAY, ROLL_INTERVAL));
            }
            Message::Settled if self.referred.remove(&sender) => {}
            Message::Over(error) => return self.end(&error, steps),
            _ => return,
        }
        if self.seats.len() == self.size as usize && self.referred.is_empty() {
            self.finish(steps);
        }
    }

    fn seat(
        &mut self,
        rank: u32,
        member: Member,
        guest: Address,
        is_local: bool,
        steps: &mut Vec<Step>,
    ) {
        let turn = if is_local {
            // One of them stands in for the desk at reunions.
            if self.children.iter().any(|child| child.node == guest.node) { u32::MAX } else { 0 }
        } else {
            self.tree.push(rank);
            self.tree.len() as u32
        };
        if is_local || self.tree.len() <= FAN_OUT {
            self.children.push(guest);
        } else {
            let rank = self.tree[(self.tree.len() - 1) / FAN_OUT - 1];
            let parent = Neighbour::new(&self.seats[&rank], rank, self.seats[&rank].mailbox);
            self.referred.insert(guest);
            steps.push(Step::send(guest, Message::Refer(parent)));
        }
        self.seats.insert(rank, Member { turn, ..member });
    }

    fn objection(&self, rank: u32, size: u32, member: &Member) -> Option<Error> {
        let words = match (self.seats.first_key_value(), self.seats.get(&rank)) {
            _ if self.is_over() => return self.ended.clone(),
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

    fn finish(&mut self, steps: &mut Vec<Step>) {
        let append = |all, (&rank, member)| roster::append(all, rank, member);
        let roster = Body::new(self.seats.iter().fold(Vec::new(), append));
        let send = |&child| Step::Send(child, Message::Roster, roster.clone());
        steps.extend(self.children.iter().map(send));
        let used = format!(
            "the unique id has already made a communicator of size {}, and each id makes only \
             one: a rank joined twice, or ranks disagree on the size",
            self.size
        );
        *self = Self { ended: Some(Error::new(ErrorKind::InvalidUsage, used)), ..Self::default() };
    }

    /// Fails the meeting, unless it is over.
    pub(in crate::control) fn end(&mut self, error: &Error, steps: &mut Vec<Step>) {
        if !self.is_over() {
            let guests = self.children.iter().chain(&self.referred);
            steps.extend(guests.map(|&guest| Step::send(guest, Message::Over(error.clone()))));
            *self = Self { ended: Some(error.clone()), ..Self::default() };
        }
    }

    pub(in crate::control) fn lose(&mut self, node: NodeId, cause: &Error, steps: &mut Vec<Step>) {
        if let Some((&rank, member)) =
            self.seats.iter().find(|(_, seat)| seat.endpoint.node == node)
        {
            self.end(&gone(&member.describe(rank), Some(cause), &self.roll()), steps);
        }
    }

    pub(in crate::control) fn deadline(&self) -> Option<Time> {
        self.roll_due
    }

    pub(in crate::control) fn tick(&mut self, now: Time, steps: &mut Vec<Step>) {
        if self.roll_due.take_if(|due| *due <= now).is_some() {
            let (roll, guests) = (self.roll(), self.children.iter().chain(&self.referred));
            steps.extend(guests.map(|&guest| Step::send(guest, Message::Absent(roll.clone()))));
        }
    }

    fn roll(&self) -> Roll {
        Roll::without(self.size, self.seats.keys().copied())
    }
}
