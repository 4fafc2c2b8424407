//! How a call is carried out, and which ways the user allows.

use crate::Collective;
use crate::names::named_enum;

named_enum! {
    /// A pattern of communication.
    Algorithm {
        Ring = "Ring",
        /// A double binary tree.
        Tree = "Tree",
        /// All-gather and reduce-scatter in a logarithmic number of steps.
        Pat = "PAT",
        /// Direct, in one exchange: data goes straight to each rank that needs it.
        OneShot = "OneShot",
        /// Direct, in two exchanges: through the rank that owns each shard.
        TwoShot = "TwoShot",
        /// A chain inside each host, and a ring between hosts.
        Hierarchical = "Hierarchical",
        /// A chain inside each host, and a network that reduces between hosts.
        CollNetChain = "CollNetChain",
        /// The same network, with each rank sending straight to the one that reaches it.
        CollNetDirect = "CollNetDirect",
    }
}

impl Algorithm {
    /// Whether it needs a network that reduces.
    pub const fn is_collnet(self) -> bool {
        matches!(self, Self::CollNetChain | Self::CollNetDirect)
    }
}

named_enum! {
    /// How a slice is handed over.
    Protocol {
        /// Flags travel with the data: the lowest latency.
        LowLatency = "LL",
        /// One flag in each 128 bytes. GPUs only.
        LowLatency128 = "LL128",
        /// The data, then one flag: the highest bandwidth.
        Simple = "Simple",
    }
}

/// The algorithms and protocols that may be chosen, for each collective.
///
/// An empty set, or one whose members do not exist for a collective, leaves that collective to
/// the automatic choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allowed {
    /// For each [`Collective`], bit `n` allows the [`Algorithm`] numbered `n`.
    pub algorithms: [u8; Collective::ALL.len()],
    /// For each [`Collective`], bit `n` allows the [`Protocol`] numbered `n`.
    pub protocols: [u8; Collective::ALL.len()],
}

impl Allowed {
    /// No restriction.
    pub const ANY: Self = Self {
        algorithms: [u8::MAX >> (8 - Algorithm::ALL.len()); Collective::ALL.len()],
        protocols: [(1 << Protocol::ALL.len()) - 1; Collective::ALL.len()],
    };

    /// Whether `collective` may use `algorithm`.
    pub fn algorithm(&self, collective: Collective, algorithm: Algorithm) -> bool {
        self.algorithms[collective as usize] >> algorithm as u8 & 1 == 1
    }

    /// Whether `collective` may use `protocol`.
    pub fn protocol(&self, collective: Collective, protocol: Protocol) -> bool {
        self.protocols[collective as usize] >> protocol as u8 & 1 == 1
    }
}
