//! The control plane's logic: jobs, their meetings and mailboxes, and who must hear of what.
//!
//! It owns no socket and no clock. Commands and frames go in; frames to send come out.

use super::id::{Job, Secret};
use super::inbox::{Inbox, Letter};
use super::meeting::{Meeting, Verdict};
use super::wire::{Address, Frame, Message, NodeId};
use crate::Error;
use crate::process::Descriptor;
use ferrule_base::{ErrorKind, Rank};
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

/// The meeting that a unique id itself stands for.
pub(super) const FIRST_MEETING: u64 = 0;
/// Used ids that are remembered, to tell latecomers why they are turned away.
const RETIRED_LIMIT: usize = 64;

pub(super) enum Output {
    Send {
        job: Job,
        node: NodeId,
        frame: Frame,
        descriptors: Vec<Descriptor>,
    },
    /// Nothing here needs this job's connections any more.
    Disconnect(Job),
}

struct JobState {
    secret: Secret,
    meetings: HashMap<u64, Meeting>,
    mailboxes: HashMap<u64, Mailbox>,
}

struct Mailbox {
    inbox: Arc<Inbox>,
    /// Those who are told when this one fails or closes.
    contacts: HashSet<Address>,
}

pub(super) struct Exchange {
    me: NodeId,
    jobs: HashMap<Job, JobState>,
    retired: VecDeque<Job>,
    output: VecDeque<Output>,
}

impl Exchange {
    pub(super) fn new(me: NodeId) -> Self {
        Self { me, jobs: HashMap::new(), retired: VecDeque::new(), output: VecDeque::new() }
    }

    pub(super) fn secret(&self, job: Job) -> Option<Secret> {
        self.jobs.get(&job).map(|state| state.secret)
    }

    /// The next thing to do. Frames between this process's own ranks are handled on the way.
    pub(super) fn poll_output(&mut self) -> Option<Output> {
        loop {
            match self.output.pop_front()? {
                Output::Send { job, node, frame, descriptors } if node == self.me => {
                    self.handle_frame(job, node, frame, descriptors);
                }
                output => return Some(output),
            }
        }
    }

    /// Starts the meeting of a new unique id.
    pub(super) fn host(&mut self, secret: Secret) {
        self.job(secret).meetings.insert(FIRST_MEETING, Meeting::default());
    }

    /// Gives up the meeting of a unique id that will not be used.
    pub(super) fn withdraw(&mut self, job: Job) {
        if self.jobs.get_mut(&job).and_then(|state| state.meetings.remove(&FIRST_MEETING)).is_some()
        {
            self.tidy(job);
        }
    }

    pub(super) fn open(&mut self, secret: Secret, mailbox: u64, inbox: Arc<Inbox>) {
        self.job(secret).mailboxes.insert(mailbox, Mailbox { inbox, contacts: HashSet::new() });
    }

    pub(super) fn close(&mut self, job: Job, mailbox: u64) {
        let closed = self.jobs.get_mut(&job).and_then(|state| state.mailboxes.remove(&mailbox));
        if let Some(closed) = closed {
            closed.contacts.into_iter().for_each(|to| self.send(job, mailbox, to, Message::Left));
            self.tidy(job);
        }
    }

    /// Sends a message from one of our mailboxes.
    pub(super) fn post(
        &mut self,
        job: Job,
        node: NodeId,
        frame: Frame,
        descriptors: Vec<Descriptor>,
    ) {
        if let Some(mailbox) = self.mailbox(job, frame.from) {
            mailbox.contacts.insert(Address { node, mailbox: frame.to });
            self.output.push_back(Output::Send { job, node, frame, descriptors });
        }
    }

    /// Marks a mailbox's communicator as failed, and spreads the word from contact to contact.
    pub(super) fn fail(&mut self, job: Job, mailbox: u64, error: Error) {
        let Some(failed) = self.mailbox(job, mailbox) else { return };
        if failed.inbox.set_failure(&error) {
            for to in failed.contacts.clone() {
                self.send(job, mailbox, to, Message::Failed(error.clone()));
            }
        }
    }

    pub(super) fn handle_frame(
        &mut self,
        job: Job,
        node: NodeId,
        frame: Frame,
        descriptors: Vec<Descriptor>,
    ) {
        let (sender, to) = (Address { node, mailbox: frame.from }, frame.to);
        if to == 0 {
            return self.handle_at_root(job, sender, frame.message);
        }
        let Some(mailbox) = self.mailbox(job, to) else {
            if matches!(frame.message, Message::Letter { .. } | Message::Watch) {
                self.send(job, to, sender, Message::Left);
            }
            return;
        };
        let inbox = mailbox.inbox.clone();
        let is_new = mailbox.contacts.insert(sender);
        match frame.message {
            Message::Letter { from, tag, bytes } => {
                inbox.put(Rank(from), tag, Letter { bytes, descriptors })
            }
            Message::Roster(roster) => inbox.lock().roster = Some(roster),
            Message::Absent(count, first) => inbox.lock().absent = Some((count, first)),
            Message::Left => drop(inbox.lock().left.insert(sender)),
            Message::Failed(error) => return self.fail(job, to, error),
            Message::Watch
            | Message::Join { .. }
            | Message::Cancel { .. }
            | Message::Roll { .. } => {}
        }
        if let Some(error) = inbox.failure().filter(|_| is_new).cloned() {
            self.send(job, to, sender, Message::Failed(error));
        }
    }

    /// The last connection to `node` has ended, or none could be made.
    pub(super) fn handle_loss(&mut self, job: Job, node: NodeId, cause: &Error) {
        let Some(state) = self.jobs.get_mut(&job) else { return };
        for mailbox in state.mailboxes.values_mut() {
            mailbox.contacts.retain(|contact| contact.node != node);
            mailbox.inbox.lock().lost.entry(node).or_insert_with(|| cause.clone());
        }
        self.leave_meetings(job, |guest| guest.node == node);
    }

    fn handle_at_root(&mut self, job: Job, guest: Address, message: Message) {
        let unknown = || {
            let words = "the unique id is stale, or the rank that leads this call has left";
            Message::Roster(Err(Error::new(ErrorKind::InvalidUsage, words)))
        };
        let meetings = self.jobs.get_mut(&job).map(|state| &mut state.meetings);
        match (message, meetings) {
            (Message::Join { meeting: key, rank, size, member }, Some(meetings))
                if key != FIRST_MEETING || meetings.contains_key(&key) =>
            {
                if let Some(verdict) = meetings.entry(key).or_default().join(rank, size, member) {
                    if key != FIRST_MEETING && verdict.1.is_ok() {
                        meetings.remove(&key);
                    }
                    self.announce(job, verdict);
                }
            }
            (Message::Join { .. }, _) => self.send(job, 0, guest, unknown()),
            (Message::Cancel { meeting, why }, Some(meetings)) => {
                if let Some(verdict) =
                    meetings.get_mut(&meeting).and_then(|meeting| meeting.cancel(why))
                {
                    self.announce(job, verdict);
                }
            }
            (Message::Roll { meeting }, Some(meetings)) => {
                if let Some((count, first)) = meetings.get(&meeting).map(Meeting::absent) {
                    self.send(job, 0, guest, Message::Absent(count, first));
                }
            }
            (Message::Left, _) => self.leave_meetings(job, |seated| seated == guest),
            _ => {}
        }
    }

    fn leave_meetings(&mut self, job: Job, is_gone: impl Fn(Address) -> bool) {
        let Some(state) = self.jobs.get_mut(&job) else { return };
        let verdicts: Vec<_> =
            state.meetings.values_mut().filter_map(|m| m.leave(&is_gone)).collect();
        verdicts.into_iter().for_each(|verdict| self.announce(job, verdict));
    }

    fn announce(&mut self, job: Job, (guests, outcome): Verdict) {
        for guest in guests {
            self.send(job, 0, guest, Message::Roster(outcome.clone()));
        }
        self.tidy(job);
    }

    /// Lets go of a job that has no rank here and awaits none.
    fn tidy(&mut self, job: Job) {
        let Some(state) = self.jobs.get(&job).filter(|state| state.mailboxes.is_empty()) else {
            return;
        };
        match state.meetings.get(&FIRST_MEETING).map(Meeting::is_over) {
            Some(false) => return,
            Some(true) if self.retired.contains(&job) => {}
            Some(true) => self.retired.push_back(job),
            None => drop(self.jobs.remove(&job)),
        }
        self.output.push_back(Output::Disconnect(job));
        if self.retired.len() > RETIRED_LIMIT {
            let oldest = self.retired.pop_front().expect("it is over the limit");
            self.withdraw(oldest);
        }
    }

    fn job(&mut self, secret: Secret) -> &mut JobState {
        let new = || JobState { secret, meetings: HashMap::new(), mailboxes: HashMap::new() };
        self.jobs.entry(secret.job()).or_insert_with(new)
    }

    fn mailbox(&mut self, job: Job, mailbox: u64) -> Option<&mut Mailbox> {
        self.jobs.get_mut(&job)?.mailboxes.get_mut(&mailbox)
    }

    fn send(&mut self, job: Job, from: u64, to: Address, message: Message) {
        let frame = Frame { from, to: to.mailbox, message };
        self.output.push_back(Output::Send { job, node: to.node, frame, descriptors: Vec::new() });
    }
}
