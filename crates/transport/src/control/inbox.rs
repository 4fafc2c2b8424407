//! What the control thread has for one rank of one communicator.

use super::meeting::Roll;
use super::wire::{Address, Body, NodeId, Tag};
use crate::process::{Descriptor, lock};
use crate::{Error, Result};
use ferrule_base::Rank;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

/// A message from another rank.
#[derive(Debug)]
pub struct Letter {
    /// What it says.
    pub bytes: Vec<u8>,
    /// What came with it. Empty if descriptors cannot pass between the two processes.
    pub descriptors: Vec<Descriptor>,
}

impl Letter {
    /// The value that [`Mailbox::send_value`](crate::Mailbox::send_value) sent.
    pub fn value<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.bytes).map_err(|cause| {
            let words = format_args!("a peer's message cannot be read: {cause}");
            Error::new(ferrule_base::ErrorKind::Internal, words)
        })
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    contents: Mutex<Contents>,
    excused: Condvar,
    /// Apart from the rest, so that a waiting rank can watch it without a lock.
    failure: OnceLock<Error>,
}

#[derive(Default)]
pub(super) struct Contents {
    letters: HashMap<(Rank, Tag), VecDeque<Letter>>,
    /// How the meeting ended.
    pub roster: Option<Result<Body>>,
    /// The other guests have been told, so this process may exit.
    pub is_excused: bool,
    /// Whom the meeting was last known to wait for.
    pub absent: Option<Roll>,
    /// Mailboxes that were closed.
    pub left: HashSet<Address>,
    /// Processes that cannot be reached, and why.
    pub lost: HashMap<NodeId, Error>,
    /// Ranks that have been asked to say when they leave.
    pub watched: HashSet<Rank>,
}

impl Inbox {
    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    /// Lets the rank leave its meeting.
    pub(super) fn excuse(&self) {
        self.lock().is_excused = true;
        self.excused.notify_all();
    }

    pub(super) fn wait_to_be_excused(&self, limit: Duration) {
        drop(self.excused.wait_timeout_while(self.lock(), limit, |contents| !contents.is_excused));
    }

    pub(super) fn put(&self, from: Rank, tag: Tag, letter: Letter) {
        self.lock().letters.entry((from, tag)).or_default().push_back(letter);
    }

    pub(super) fn take(&self, from: Rank, tag: Tag) -> Option<Letter> {
        self.lock().letters.get_mut(&(from, tag))?.pop_front()
    }

    /// Takes a letter with this tag, whoever sent it.
    pub(super) fn take_any(&self, tag: Tag) -> Option<Letter> {
        let mut contents = self.lock();
        let mut queues = contents.letters.iter_mut().filter(|((_, other), _)| *other == tag);
        queues.find_map(|(_, letters)| letters.pop_front())
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Keeps the first failure only, and says whether this was it.
    pub(super) fn set_failure(&self, error: &Error) -> bool {
        self.failure.set(error.clone()).is_ok()
    }
}
