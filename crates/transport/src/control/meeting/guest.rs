//! One rank at a meeting: a node of its tree.

use super::{FAN_OUT, REUNION, ROLL_DELAY, Roll, Step, gone, roster};
use crate::control::Time;
use crate::control::wire::{Address, Body, DESK, Endpoint, Member, Message, Neighbour, NodeId};
use crate::{Error, Result};
use ferrule_base::stable_hash;
use std::sync::Arc;

/// How a rank finds its place in the tree.
#[derive(Clone)]
pub(in crate::control) enum Invitation {
    /// It asks at the desk in this process.
    Desk(Arc<Endpoint>),
    /// It has worked it out.
    Reunion { me: Neighbour, turn: u32, parent: Option<Neighbour>, children: Vec<Neighbour> },
}

impl Invitation {
    /// The place of `rank` when the `members` meet again without the `excluded`, which are in order.
    pub(in crate::control) fn reunion(
        members: &[Member],
        rank: u32,
        excluded: &[u32],
        occasion: u64,
    ) -> Self {
        let staying = members.iter().zip(0..).filter(|(_, it)| excluded.binary_search(it).is_err());
        let mut tree = Vec::with_capacity(members.len());
        tree.extend(staying.map(|(member, rank)| (member.turn, rank)));
        tree.sort_unstable();
        let at = |turn: usize| {
            let (_, rank): (_, u32) = *tree.get(turn)?;
            let number = stable_hash([occasion, rank.into()].map(u64::to_le_bytes).as_flattened());
            Some(Neighbour::new(&members[rank as usize], rank, number | REUNION))
        };
        let turn = tree.iter().position(|other| other.1 == rank).expect("a guest is not excluded");
        Self::Reunion {
            me: at(turn).expect("it is in the tree"),
            turn: turn as u32,
            parent: turn.checked_sub(1).and_then(|before| at(before / FAN_OUT)),
            children: (1..=FAN_OUT).map_while(|child| at(turn * FAN_OUT + child)).collect(),
        }
    }
}

/// A `member` that comes to a meeting as `rank` of `size`.
pub(in crate::control) struct Arrival {
    pub invitation: Invitation,
    pub rank: u32,
    pub size: u32,
    pub member: Member,
}

/// A neighbour in the tree.
struct Side {
    address: Address,
    name: String,
    /// Whom the meeting waits for over there. Until a reunion's neighbour speaks, that is itself.
    absent: Roll,
    /// A child whose entries we still need.
    is_awaited: bool,
    /// What we have last told it of the other sides.
    told: Option<Roll>,
}

impl Side {
    fn new(address: Address, name: String) -> Self {
        Self { address, name, absent: Roll::default(), is_awaited: false, told: None }
    }

    fn expected(neighbour: Neighbour, is_awaited: bool, steps: &mut Vec<Step>) -> Self {
        let (address, absent) = (neighbour.address(), Roll::one(neighbour.rank));
        steps.push(Step::Reach(neighbour.endpoint));
        Self { absent, is_awaited, ..Self::new(address, neighbour.name) }
    }
}

pub(in crate::control) struct Guest {
    name: String,
    /// The desk, for as long as it is the one that watches this guest.
    desk: Option<Address>,
    parent: Option<Side>,
    children: Vec<Side>,
    /// In a reunion, the entries of our subtree until they go up.
    entries: Option<Vec<u8>>,
    /// What the desk has last said, itself or through the parent.
    from_desk: Option<Roll>,
    is_reunion: bool,
    roll_due: Option<Time>,
    outcome: Option<Result<Body>>,
}

impl Guest {
    pub(in crate::control) fn arrive(
        Arrival { invitation, rank, size, member }: Arrival,
        now: Time,
        steps: &mut Vec<Step>,
    ) -> Self {
        let mut guest = Self {
            name: member.describe(rank),
            desk: None,
            parent: None,
            children: Vec::new(),
            entries: None,
            from_desk: None,
            is_reunion: false,
            roll_due: None,
            outcome: None,
        };
        match invitation {
            Invitation::Desk(root) => {
                let desk = *guest.desk.insert(Address { node: root.node, mailbox: DESK });
                steps.extend([
                    Step::Reach(root),
                    Step::send(desk, Message::Join { rank, size, member }),
                ]);
            }
            Invitation::Reunion { me, turn, parent, children } => {
                (guest.name, guest.is_reunion) = (me.name, true);
                guest.parent = parent.map(|parent| Side::expected(parent, false, steps));
                guest
                    .children
                    .extend(children.into_iter().map(|each| Side::expected(each, true, steps)));
                guest.entries = Some(roster::append(Vec::new(), rank, &Member { turn, ..member }));
                guest.gather(now, steps);
            }
        }
        guest
    }

    /// How the meeting has ended, once it has. The guest has nothing more to do then.
    pub(in crate::control) fn take_outcome(&mut self) -> Option<Result<Body>> {
        self.outcome.take()
    }

    pub(in crate::control) fn needs_desk(&self) -> bool {
        self.desk.is_some()
    }

    /// Whom the meeting waits for, if anything is known of that.
    pub(in crate::control) fn absent(&self) -> Option<Roll> {
        (self.is_reunion || self.from_desk.is_some()).then(|| self.absent_beside(None))
    }

    pub(in crate::control) fn handle(
        &mut self,
        sender: Address,
        message: Message,
        body: Body,
        now: Time,
        steps: &mut Vec<Step>,
    ) {
        match message {
            Message::Refer(parent) => {
                self.parent = Some(Side::new(parent.address(), parent.name.clone()));
                let follow = Step::send(parent.address(), Message::Follow(self.name.clone()));
                steps.extend([Step::Reach(parent.endpoint), follow]);
            }
            Message::Follow(name) => {
                self.children.push(Side::new(sender, name));
                steps.push(Step::send(sender, Message::Adopted));
                self.call_roll(steps);
            }
            Message::Adopted => {
                steps.extend(self.desk.take().map(|desk| Step::send(desk, Message::Settled)));
            }
            Message::Entries => {
                let child = self.children.iter_mut().find(|c| c.address == sender && c.is_awaited);
                if let (Some(child), Some(entries)) = (child, &mut self.entries) {
                    (child.absent, child.is_awaited) = (Roll::default(), false);
                    entries.extend(&*body);
                    self.gather(now, steps);
                }
            }
            Message::Roster => self.finish(body, steps),
            Message::Absent(roll) => {
                let mut sides = self.parent.iter_mut().chain(&mut self.children);
                match sides.find(|side| side.address == sender).filter(|_| self.is_reunion) {
                    Some(side) => side.absent = roll,
                    None => self.from_desk = Some(roll),
                }
                self.call_roll(steps);
            }
            Message::Over(error) => self.fail(error, steps),
            _ => {}
        }
    }

    pub(in crate::control) fn lose(&mut self, node: NodeId, cause: &Error, steps: &mut Vec<Step>) {
        if self.desk.is_some_and(|desk| desk.node == node) {
            return self
                .fail(cause.context("cannot reach the process that made the unique id"), steps);
        }
        let Some(side) = self.sides().find(|side| side.address.node == node) else { return };
        let error = gone(&side.name, Some(cause), &self.absent_beside(Some(side.address)));
        match self.desk {
            // A parent that we have yet to reach may have left over a failure that the desk knows.
            Some(desk) => steps.push(Step::send(desk, Message::Over(error))),
            None => self.fail(error, steps),
        }
    }

    /// Walks out, which fails the meeting.
    pub(in crate::control) fn leave(&mut self, steps: &mut Vec<Step>) {
        self.fail(gone(&self.name, None, &self.absent().unwrap_or_default()), steps);
    }

    pub(in crate::control) fn deadline(&self) -> Option<Time> {
        self.roll_due
    }

    pub(in crate::control) fn tick(&mut self, now: Time, steps: &mut Vec<Step>) {
        if self.roll_due.take_if(|due| *due <= now).is_some() {
            self.call_roll(steps);
        }
    }

    /// Sends the subtree's entries on, once they are all here.
    fn gather(&mut self, now: Time, steps: &mut Vec<Step>) {
        self.roll_due.get_or_insert(now + ROLL_DELAY);
        let is_whole = self.children.iter().all(|child| !child.is_awaited);
        let Some(entries) = self.entries.take_if(|_| is_whole).map(Body::new) else { return };
        match &self.parent {
            Some(parent) => steps.push(Step::Send(parent.address, Message::Entries, entries)),
            None => self.finish(entries, steps),
        }
    }

    fn finish(&mut self, roster: Body, steps: &mut Vec<Step>) {
        let send = |child: &Side| Step::Send(child.address, Message::Roster, roster.clone());
        steps.extend(self.children.iter().map(send));
        self.outcome = Some(Ok(roster));
    }

    fn fail(&mut self, error: Error, steps: &mut Vec<Step>) {
        let all = self.sides().map(|side| side.address).chain(self.desk);
        steps.extend(all.map(|to| Step::send(to, Message::Over(error.clone()))));
        self.outcome = Some(Err(error));
    }

    /// Tells the children, and a parent that waits for us, whatever is new of the other sides.
    fn call_roll(&mut self, steps: &mut Vec<Step>) {
        if !self.is_reunion && self.from_desk.is_none() {
            return;
        }
        let rolls: Vec<_> =
            self.sides().map(|side| self.absent_beside(Some(side.address))).collect();
        let parent = self.parent.iter_mut().map(|parent| (self.entries.is_some(), parent));
        let children = self.children.iter_mut().map(|child| (true, child));
        for ((listens, side), roll) in parent.chain(children).zip(rolls) {
            if listens && side.told.as_ref() != Some(&roll) {
                steps.push(Step::send(side.address, Message::Absent(roll.clone())));
                side.told = Some(roll);
            }
        }
    }

    fn sides(&self) -> impl Iterator<Item = &Side> {
        self.parent.iter().chain(&self.children)
    }

    /// Those absent on all sides but one.
    fn absent_beside(&self, left_out: Option<Address>) -> Roll {
        let others = self.sides().filter(|side| Some(side.address) != left_out);
        Roll::union(others.map(|side| &side.absent).chain(&self.from_desk))
    }
}
