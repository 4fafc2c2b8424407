//! How a call is carried out, and how ranks find that they disagree on that or on the call.
//!
//! Ranks whose configs or tuners differ may cut the data into slices of one length but another
//! meaning, and would take each other's for right. So a collective's fingerprint is *stamped* with
//! its method, in bits that no buffer's length reaches. Sends and receives are not stamped.

use crate::Error;
use ferrule_base::{Algorithm, Channel, Fingerprint, Protocol, Rank};
use ferrule_graph::Choice;
use ferrule_transport::Mailbox;
use std::fmt;

const CHANNEL_BITS: u32 = 7;
const PROTOCOL_BITS: u32 = 2;
const ALGORITHM_BITS: u32 = 3;
/// A stamp ends where the length in a GPU slice's header does, at 56 bits.
const SHIFT: u32 = 56 - CHANNEL_BITS - PROTOCOL_BITS - ALGORITHM_BITS;

const _: () = assert!(
    Channel::LIMIT <= 1 << CHANNEL_BITS
        && Protocol::ALL.len() < 1 << PROTOCOL_BITS
        && Algorithm::ALL.len() <= 1 << ALGORITHM_BITS
);

/// From the low end: the channels less one, the protocol plus one, and the algorithm. Never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Method(u16);

impl From<&Choice> for Method {
    #[inline(always)]
    fn from(choice: &Choice) -> Self {
        Self::new(choice.algorithm, choice.protocol, choice.channels)
    }
}

impl Method {
    #[inline(always)]
    pub(crate) fn new(algorithm: Algorithm, protocol: Protocol, channels: u32) -> Self {
        let way = (algorithm as u16) << PROTOCOL_BITS | (protocol as u16 + 1);
        Self(way << CHANNEL_BITS | (channels as u16 - 1))
    }

    /// What the slices of the collective `call` carry.
    #[inline(always)]
    pub(crate) fn stamp(self, call: Fingerprint) -> Fingerprint {
        Fingerprint { bytes: call.bytes | u64::from(self.0) << SHIFT, ..call }
    }

    /// The method that `stamped` bears, if any.
    pub(crate) fn of(stamped: Fingerprint) -> Option<Self> {
        Some(Self((stamped.bytes >> SHIFT) as u16)).filter(|method| method.0 != 0)
    }

    pub(crate) fn algorithm(self) -> &'static str {
        let number = self.0 >> CHANNEL_BITS >> PROTOCOL_BITS;
        Algorithm::from_number(number.into()).map_or("unknown", Algorithm::name)
    }

    pub(crate) fn protocol(self) -> &'static str {
        let number = usize::from(self.0 >> CHANNEL_BITS) % (1 << PROTOCOL_BITS);
        Protocol::from_number(number.wrapping_sub(1)).map_or("unknown", Protocol::name)
    }

    pub(crate) fn channels(self) -> u32 {
        u32::from(self.0) % (1 << CHANNEL_BITS) + 1
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (algorithm, protocol) = (self.algorithm(), self.protocol());
        write!(f, "Algo {algorithm} proto {protocol} channels {}", self.channels())
    }
}

/// The call without its stamp.
pub(crate) fn plain(stamped: Fingerprint) -> Fingerprint {
    Fingerprint { bytes: stamped.bytes % (1 << SHIFT), ..stamped }
}

/// The error for this rank's call and `peer`'s, both as their slices carry them, which do not match.
#[cold]
pub(crate) fn disagreement(mailbox: &Mailbox, peer: Rank, calls: [Fingerprint; 2]) -> Error {
    let [us, them] = [mailbox.rank(), peer].map(|rank| mailbox.describe(rank));
    let [ours, theirs] = calls.map(plain);
    if ours != theirs {
        return Error::usage(format_args!(
            "ranks disagree: {us} called {ours}, but {them} called {theirs}"
        ));
    }
    let methods = match calls.map(Method::of) {
        [Some(ours), Some(theirs)] if ours != theirs => format!(": {ours} against {theirs}"),
        _ => String::new(),
    };
    Error::usage(format_args!(
        "ranks disagree: {us} and {them} gave {ours} different configs, or their tuners differ{methods}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_gives_back_its_method_and_its_call_and_fits_a_gpus_header() {
        let call = Fingerprint { bytes: (1 << SHIFT) - 1, call: u64::MAX };
        assert_eq!(Method::of(call), None);
        for algorithm in Algorithm::ALL {
            for protocol in Protocol::ALL {
                for channels in [1, 2, 1 << CHANNEL_BITS] {
                    let stamped = Method::new(algorithm, protocol, channels).stamp(call);
                    let words = format!("Algo {algorithm} proto {protocol} channels {channels}");
                    assert_eq!(Method::of(stamped).unwrap().to_string(), words);
                    assert_eq!((plain(stamped), stamped.bytes >> 56), (call, 0));
                }
            }
        }
    }
}
