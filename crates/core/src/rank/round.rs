//! A further meeting of a communicator's ranks during init: each brings a value, and all get all.

use super::Terms;
use crate::{Error, Result};
use ferrule_base::settings::Settings;
use ferrule_base::{ErrorKind, stable_hash};
use ferrule_transport::{Joining, Member};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::marker::PhantomData;

pub(super) struct Round<T>(Joining, PhantomData<fn() -> T>);

impl<T: Serialize + DeserializeOwned> Round<T> {
    /// `topic` tells this meeting from the communicator's others.
    pub(super) fn new(terms: &Terms, topic: &str, value: &T, settings: &Settings) -> Result<Self> {
        let card = postcard::to_stdvec(value).expect("a vector takes any card");
        let number = stable_hash(&[&terms.id.to_le_bytes(), topic.as_bytes()].concat());
        let venue = terms.fabric.mailbox.venue(&[], number);
        Ok(Self(Joining::new(venue, terms.rank, terms.size, card, settings)?, PhantomData))
    }

    /// Whom it waits for, in words.
    pub(super) fn awaited(&self) -> String {
        self.0.absent()
    }

    /// Each rank's value, once all have come.
    pub(super) fn poll(&self) -> Result<Option<Vec<T>>> {
        let read = |member: &Member| {
            postcard::from_bytes(&member.card).map_err(|_| {
                Error::new(ErrorKind::Internal, format_args!("{member} sent an unreadable card"))
            })
        };
        self.0.poll()?.map(|roster| roster.iter().map(read).collect()).transpose()
    }
}
