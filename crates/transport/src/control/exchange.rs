//! One job in one process: its desk and its mailboxes, and who must hear of what.

use super::Time;
use super::id::Secret;
use super::inbox::{Inbox, Letter};
use super::meeting::{Arrival, Desk, Guest, Invitation, REUNION, Step};
use super::wire::{Address, DESK, Endpoint, Frame, Member, Message, NodeId};
use crate::Error;
use ferrule_base::{ErrorKind, Rank};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

/// Closed mailboxes whose fate is remembered, for those who write to them late.
const EPITAPH_LIMIT: usize = 256;

pub(super) enum Output {
    /// Have a link to this process. A frame for a process without one is dropped.
    Reach(Arc<Endpoint>),
    Send(NodeId, Frame),
    /// As `Send`, and then let the link go, which is no loss to either end.
    SendLast(NodeId, Frame),
    /// Let this guest go once what was just sent has left the process.
    Excuse(Arc<Inbox>),
}

struct Mailbox {
    inbox: Arc<Inbox>,
    guest: Option<Box<Guest>>,
    /// Its rank and all ranks of its communicator, once it knows them.
    members: Option<(u32, Arc<[Member]>)>,
    /// It came to a desk, and does not know yet who else did.
    is_among_strangers: bool,
    /// Those who are told when this one fails or closes.
    contacts: BTreeSet<Address>,
    /// The next rank round the ring that may still be there, until it has heard of our failure.
    successor: Option<u32>,
}

pub(super) struct Exchange {
    me: NodeId,
    pub secret: Secret,
    desk: Option<Desk>,
    mailboxes: BTreeMap<u64, Mailbox>,
    /// Frames for reunions that our rank has not come to yet.
    early: BTreeMap<u64, Vec<(NodeId, Frame)>>,
    epitaphs: VecDeque<(u64, Option<Error>)>,
    output: VecDeque<Output>,
}

impl Exchange {
    pub(super) fn new(me: NodeId, secret: Secret) -> Self {
        let (mailboxes, early, epitaphs, output) = Default::default();
        Self { me, secret, desk: None, mailboxes, early, epitaphs, output }
    }

    /// The next thing to do. Frames between this process's own ranks are handled on the way.
    pub(super) fn poll_output(&mut self, now: Time) -> Option<Output> {
        loop {
            match self.output.pop_front()? {
                Output::Reach(peer) if peer.node == self.me => {}
                Output::Send(node, frame) if node == self.me => self.receive(node, frame, now),
                output => return Some(output),
            }
        }
    }

    /// Whether it has no rank here and awaits none.
    pub(super) fn is_idle(&self) -> bool {
        self.mailboxes.is_empty() && self.desk.as_ref().is_none_or(Desk::is_over)
    }

    /// Whether a process that we know nothing of may want to reach us.
    pub(super) fn expects_strangers(&self) -> bool {
        self.desk.as_ref().is_some_and(|desk| !desk.is_over())
            || self.mailboxes.values().any(|mailbox| mailbox.is_among_strangers)
    }

    pub(super) fn open_desk(&mut self) {
        self.desk.get_or_insert_default();
    }

    /// Ends the desk's meeting, if it is still on.
    pub(super) fn close_desk(&mut self, why: &Error) {
        self.at_desk(|desk, steps| desk.end(why, steps));
    }

    pub(super) fn open(
        &mut self,
        number: u64,
        inbox: Arc<Inbox>,
        arrival: Option<Arrival>,
        now: Time,
    ) {
        let is_among_strangers =
            matches!(arrival, Some(Arrival { invitation: Invitation::Desk(_), .. }));
        let (mut first, (members, contacts, successor)) = (Vec::new(), Default::default());
        let guest = arrival.map(|arrival| Box::new(Guest::arrive(arrival, now, &mut first)));
        self.mailboxes.insert(
            number,
            Mailbox { inbox, guest, members, is_among_strangers, contacts, successor },
        );
        self.as_guest(number, |_, steps| *steps = first);
        for (node, frame) in self.early.remove(&number).unwrap_or_default() {
            self.receive(node, frame, now);
        }
    }

    pub(super) fn enrol(&mut self, number: u64, rank: u32, members: Arc<[Member]>) {
        let Some(mailbox) = self.mailboxes.get_mut(&number) else { return };
        (mailbox.members, mailbox.is_among_strangers) = (Some((rank, members)), false);
        self.spread_failure(number);
    }

    pub(super) fn close(&mut self, number: u64) {
        self.as_guest(number, Guest::leave);
        let Some(closed) = self.mailboxes.remove(&number) else { return };
        let failure = closed.inbox.failure();
        for to in closed.contacts {
            self.send(number, to, Message::Left(failure.cloned()));
        }
        self.epitaphs.truncate(EPITAPH_LIMIT - 1);
        self.epitaphs.push_front((number, failure.cloned()));
    }

    /// Sends a frame from one of our mailboxes.
    pub(super) fn post(&mut self, to: Arc<Endpoint>, frame: Frame) {
        let Some(mailbox) = self.mailboxes.get_mut(&frame.from) else { return };
        let node = to.node;
        if !mailbox.inbox.lock().lost.contains_key(&node) {
            if frame.to != DESK {
                mailbox.contacts.insert(Address { node, mailbox: frame.to });
            }
            self.output.extend([Output::Reach(to), Output::Send(node, frame)]);
        }
    }

    /// Marks a mailbox's communicator as failed, and spreads the word.
    pub(super) fn fail(&mut self, number: u64, error: &Error) {
        let Some(failed) = self.mailboxes.get(&number) else { return };
        if failed.inbox.set_failure(error) {
            for to in failed.contacts.clone() {
                self.send(number, to, Message::Failed(error.clone()));
            }
            self.spread_failure(number);
        }
    }

    /// Contacts alone may not lead to every rank. So each rank that knows also tells those 2, 4, 8…
    /// places on, for speed, and the next one that is still there, for certainty.
    fn spread_failure(&mut self, number: u64) {
        let Some(mailbox) = self.mailboxes.get_mut(&number) else { return };
        let (Some((rank, members)), Some(_)) = (&mailbox.members, mailbox.inbox.failure()) else {
            return;
        };
        let (rank, size) = (*rank, members.len() as u32);
        for distance in (1..32).map(|power| 1 << power).take_while(|&distance| distance < size) {
            self.tell_of_failure(number, (rank + distance) % size);
        }
        self.tell_successor_of(number, rank);
    }

    fn tell_successor_of(&mut self, number: u64, before: u32) {
        let Some(mailbox) = self.mailboxes.get_mut(&number) else { return };
        let Some((rank, members)) = &mailbox.members else { return };
        let contents = mailbox.inbox.lock();
        let onward = (1..).map(|step| (before + step) % members.len() as u32);
        mailbox.successor = onward.take_while(|next| next != rank).find(|&next| {
            let next = members[next as usize].address();
            !contents.left.contains(&next) && !contents.lost.contains_key(&next.node)
        });
        drop(contents);
        if let Some(successor) = mailbox.successor {
            self.tell_of_failure(number, successor);
        }
    }

    fn tell_of_failure(&mut self, number: u64, rank: u32) {
        let mailbox = &self.mailboxes[&number];
        if let (Some((_, members)), Some(error)) = (&mailbox.members, mailbox.inbox.failure())
            && let member = &members[rank as usize]
            && !mailbox.contacts.contains(&member.address())
        {
            let frame = Frame::new(number, member.mailbox, Message::Failed(error.clone()));
            self.post(member.endpoint.clone(), frame);
        }
    }

    /// Gives up waiting for a mailbox's successor if it `is_meant`, and says which rank that was.
    fn drop_successor(&mut self, number: u64, is_meant: impl Fn(Address) -> bool) -> Option<u32> {
        let Mailbox { members, successor, .. } = self.mailboxes.get_mut(&number)?;
        let (_, members) = members.as_ref()?;
        successor.take_if(|rank| is_meant(members[*rank as usize].address()))
    }

    pub(super) fn receive(&mut self, node: NodeId, frame: Frame, now: Time) {
        let (me, sender, number) = (self.me, Address { node, mailbox: frame.from }, frame.to);
        if number == DESK && self.desk.is_some() {
            return self.at_desk(|desk, steps| desk.handle(me, sender, frame.message, now, steps));
        }
        let Some(mailbox) = self.mailboxes.get_mut(&number) else {
            return self.answer_for_the_absent(sender, frame);
        };
        let inbox = mailbox.inbox.clone();
        // Neighbours at a meeting are no contacts: a split may put them in different communicators.
        let is_new =
            matches!(frame.message, Message::Letter { .. } | Message::Watch | Message::Failed(_))
                && mailbox.contacts.insert(sender);
        if let Some(error) = inbox.failure().filter(|_| is_new) {
            self.send(number, sender, Message::Failed(error.clone()));
        }
        match frame.message {
            Message::Letter { from, tag } => {
                let bytes = Arc::unwrap_or_clone(frame.body);
                inbox.put(Rank(from), tag, Letter { bytes, descriptors: frame.descriptors });
            }
            Message::Watch => {}
            Message::Failed(error) => {
                self.fail(number, &error);
                self.drop_successor(number, |successor| successor == sender);
            }
            Message::Left(failure) => {
                if let Some(error) = failure {
                    self.fail(number, &error);
                }
                inbox.lock().left.insert(sender);
                if let Some(gone) = self.drop_successor(number, |successor| successor == sender) {
                    self.tell_successor_of(number, gone);
                }
            }
            message => {
                self.as_guest(number, |guest, steps| {
                    guest.handle(sender, message, frame.body, now, steps)
                });
            }
        }
    }

    /// Deals with a frame for a mailbox that is closed, or not yet open.
    fn answer_for_the_absent(&mut self, sender: Address, frame: Frame) {
        let epitaph = self.epitaphs.iter().find(|(number, _)| *number == frame.to);
        let failure = epitaph.and_then(|(_, failure)| failure.clone());
        let answer = match frame.message {
            Message::Letter { .. } | Message::Watch | Message::Failed(_) => Message::Left(failure),
            Message::Entries | Message::Absent(_) | Message::Over(_)
                if frame.to & REUNION != 0 && epitaph.is_none() =>
            {
                // With no mailbox open, none ever will be; the sender learns that as we hang up.
                if !self.mailboxes.is_empty() {
                    self.early.entry(frame.to).or_default().push((sender.node, frame));
                }
                return;
            }
            Message::Join { .. } | Message::Follow(_) | Message::Entries => {
                let stale = "the unique id is stale, or a rank has left the meeting";
                Message::Over(failure.unwrap_or_else(|| Error::new(ErrorKind::InvalidUsage, stale)))
            }
            _ => return,
        };
        self.send(frame.to, sender, answer);
    }

    /// The last link to `node` has ended, or none could be made.
    pub(super) fn lose(&mut self, node: NodeId, cause: &Error) {
        self.at_desk(|desk, steps| desk.lose(node, cause, steps));
        for number in Vec::from_iter(self.mailboxes.keys().copied()) {
            let mailbox = self.mailboxes.get_mut(&number).expect("it was just listed");
            mailbox.contacts.retain(|contact| contact.node != node);
            mailbox.inbox.lock().lost.entry(node).or_insert_with(|| cause.clone());
            self.as_guest(number, |guest, steps| guest.lose(node, cause, steps));
            if let Some(gone) = self.drop_successor(number, |successor| successor.node == node) {
                self.tell_successor_of(number, gone);
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let guests =
            self.mailboxes.values().filter_map(|mailbox| mailbox.guest.as_ref()?.deadline());
        guests.chain(self.desk.as_ref().and_then(Desk::deadline)).min()
    }

    pub(super) fn tick(&mut self, now: Time) {
        self.at_desk(|desk, steps| desk.tick(now, steps));
        for number in Vec::from_iter(self.mailboxes.keys().copied()) {
            self.as_guest(number, |guest, steps| guest.tick(now, steps));
        }
    }

    fn at_desk(&mut self, act: impl FnOnce(&mut Desk, &mut Vec<Step>)) {
        let mut steps = Vec::new();
        if let Some(desk) = &mut self.desk {
            act(desk, &mut steps);
        }
        self.take_steps(DESK, steps);
    }

    /// Has a mailbox's guest `act`, if it is at a meeting, and shows its rank what came of that.
    fn as_guest(&mut self, number: u64, act: impl FnOnce(&mut Guest, &mut Vec<Step>)) {
        let Some(mailbox) = self.mailboxes.get_mut(&number) else { return };
        let Some(guest) = &mut mailbox.guest else { return };
        let (inbox, mut steps) = (mailbox.inbox.clone(), Vec::new());
        act(guest, &mut steps);
        let Some(outcome) = guest.take_outcome() else {
            inbox.lock().absent = guest.absent();
            return self.take_steps(number, steps);
        };
        mailbox.guest = None;
        self.take_steps(number, steps);
        if let Err(error) = &outcome {
            // Others may have had the roster before the failure reached them, and will ask.
            self.fail(number, error);
        }
        inbox.lock().roster = Some(outcome);
        self.output.push_back(Output::Excuse(inbox));
    }

    fn take_steps(&mut self, from: u64, steps: Vec<Step>) {
        for step in steps {
            self.output.push_back(match step {
                Step::Reach(peer) => Output::Reach(peer),
                Step::Send(to, message, body) => {
                    let mut guests =
                        self.mailboxes.values().filter_map(|each| each.guest.as_deref());
                    let is_last =
                        matches!(message, Message::Settled) && !guests.any(Guest::needs_desk);
                    let frame = Frame { body, ..Frame::new(from, to.mailbox, message) };
                    if is_last {
                        Output::SendLast(to.node, frame)
                    } else {
                        Output::Send(to.node, frame)
                    }
                }
            });
        }
    }

    fn send(&mut self, from: u64, to: Address, message: Message) {
        self.output.push_back(Output::Send(to.node, Frame::new(from, to.mailbox, message)));
    }
}
