//! What a connection carries after its handshake: two lengths, a head in postcard, and a body.

use crate::control::wire::{Body, Endpoint, Message, NodeId};
use crate::process::Descriptor;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

const HEAD_LIMIT: usize = 16 << 20;
/// Room for the roster of a million ranks.
const BODY_LIMIT: usize = 1 << 30;

/// A link's name: the process that made it, and a number of that one's choice.
pub(super) type LinkId = (NodeId, u64);

/// One packet, or one message of a handshake, which is all head.
#[derive(Debug, Default)]
pub(in crate::control) struct Packet {
    pub head: Vec<u8>,
    pub body: Body,
    pub descriptors: Vec<Descriptor>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Head<'a> {
    /// The dialler's first packet. With `resumes`, the other end has known the link.
    Open { link: LinkId, from: Endpoint, resumes: bool },
    /// The answer, if it knows it no more.
    Forgotten,
    /// `contents` are a frame's two mailboxes and its message. Without them, and unless
    /// it `is_last`, it is a farewell, which wants a receipt. `received` is as in `Receipt`.
    Numbered {
        number: u64,
        received: u64,
        is_last: bool,
        contents: Option<(u64, u64, Cow<'a, Message>)>,
    },
    /// How many numbered packets have arrived.
    Receipt(u64),
}

impl Packet {
    /// The bytes that hold the lengths.
    pub(in crate::control) const PREFIX: usize = 8;

    pub(in crate::control) fn plain(head: Vec<u8>) -> Self {
        Self { head, ..Self::default() }
    }

    pub(super) fn new(head: &Head<'_>, body: Body) -> Self {
        let mut head =
            postcard::to_extend(head, vec![0; Self::PREFIX]).expect("a vector takes any head");
        let lengths = [head.len(), body.len()].map(|length| (length as u32).to_le_bytes());
        head[..Self::PREFIX].copy_from_slice(lengths.as_flattened());
        Self { head, body, descriptors: Vec::new() }
    }

    /// The lengths of the head, which begins with `prefix`, and of the body; `None` if absurd.
    pub(in crate::control) fn lengths(prefix: [u8; Self::PREFIX]) -> Option<(usize, usize)> {
        let both = u64::from_le_bytes(prefix);
        let (head, body) = (both as u32 as usize, (both >> 32) as usize);
        ((Self::PREFIX..=HEAD_LIMIT).contains(&head) && body <= BODY_LIMIT).then_some((head, body))
    }

    pub(super) fn read_head(&self) -> Option<Head<'static>> {
        postcard::from_bytes(self.head.get(Self::PREFIX..)?).ok()
    }
}
