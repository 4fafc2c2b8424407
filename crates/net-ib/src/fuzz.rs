//! An entry for fuzzers into what the ends of a connection tell each other.

use crate::line::Letter;
use crate::message::{MAX_GROUP, MAX_REQUESTS, Notice};

/// A letter of the handshake, and a message's immediate. Neither may panic, whatever the bytes.
pub fn letters(bytes: &[u8]) {
    if let Ok(letter) = postcard::from_bytes::<Letter>(bytes) {
        letter.into_error();
    }
    if let Some(&immediate) = bytes.first_chunk() {
        let Notice { slot, target, .. } = Notice::decode(u32::from_le_bytes(immediate));
        assert!(slot < MAX_REQUESTS && target < MAX_GROUP);
    }
}
