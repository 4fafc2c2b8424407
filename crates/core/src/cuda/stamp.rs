//! A collective's fingerprint, with the way that it is carried out in bits that no GPU buffer's
//! length reaches. Ranks whose calls differ only in their configs would otherwise cut the data
//! differently, and take each other's slices for right.

use ferrule_base::{Algorithm, Fingerprint, Protocol, Signature};
use ferrule_graph::Choice;

/// Ten bits from here end where a slice's header does, at 56.
const SHIFT: u32 = 46;

/// The fingerprint that a collective's tasks carry.
pub(super) fn stamp(signature: &Signature, choice: &Choice) -> Fingerprint {
    let way = (choice.algorithm as u64) << 7
        | (choice.protocol as u64 + 1) << 5
        | u64::from(choice.channels - 1);
    let plain = Fingerprint::new(signature, 0);
    Fingerprint { bytes: plain.bytes | way << SHIFT, ..plain }
}

/// The call alone.
pub(super) fn plain(stamped: Fingerprint) -> Fingerprint {
    Fingerprint { bytes: stamped.bytes % (1 << SHIFT), ..stamped }
}

/// Two different stamped calls in words, with their ways if nothing else differs.
pub(super) fn contrast(calls: [Fingerprint; 2]) -> [String; 2] {
    let same = plain(calls[0]) == plain(calls[1]);
    calls.map(|call| match way(call).filter(|_| same) {
        Some(way) => format!("{} with a config that gives {way}", plain(call)),
        None => plain(call).to_string(),
    })
}

fn way(stamped: Fingerprint) -> Option<String> {
    let way = (stamped.bytes >> SHIFT) as usize;
    let algorithm = Algorithm::from_number(way >> 7)?;
    let protocol = Protocol::from_number((way >> 5 & 3).checked_sub(1)?)?;
    Some(format!("{algorithm}, {protocol} and {} channels", way % 32 + 1))
}
