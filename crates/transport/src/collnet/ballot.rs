//! Having a network that only adds numbers tell whether its members are in the same call.
//!
//! Each member casts the digits of its fingerprint, and their squares. If the sums are `n` times its
//! own, the digits have its own as their mean and no variance, so all members cast the same.

use crate::{Error, Result};
use ferrule_base::{DataType, ErrorKind, Fingerprint, OpKind};
use ferrule_net::collnet::{CollNet, Reduction};

/// Of four bits, so that even floats add the squares of 74,000 members exactly.
const DIGITS: usize = 32;

/// What a member sends, or the sum of what all did.
pub(super) type Votes = [u32; 2 * DIGITS];

/// One group's way of voting.
#[derive(Clone, Copy)]
pub(super) struct Ballot {
    pub reduction: Reduction,
    members: u32,
}

impl Ballot {
    pub(super) fn new(net: &dyn CollNet, members: usize) -> Result<Self> {
        let sums =
            [DataType::Int32, DataType::Uint32, DataType::Float32].map(|it| (it, OpKind::Sum));
        let reduction = sums.into_iter().find(|sum| net.supports(*sum)).ok_or_else(|| {
            let words =
                "adds no 32-bit type, which it takes to see that hosts are in the same call";
            Error::new(ErrorKind::InvalidUsage, format_args!("{} {words}", net.name()))
        })?;
        Ok(Self { reduction, members: members as u32 })
    }

    /// What a member in `call` sends.
    pub(super) fn cast(self, call: Fingerprint) -> Votes {
        self.votes(call, 1)
    }

    /// What comes back if, and only if, all members are in `call`.
    pub(super) fn unanimous(self, call: Fingerprint) -> Votes {
        self.votes(call, self.members)
    }

    fn votes(self, call: Fingerprint, voters: u32) -> Votes {
        let bits = u128::from(call.bytes) << 64 | u128::from(call.call);
        std::array::from_fn(|index| {
            let digit = (bits >> (index / 2 * 4)) as u32 % 16;
            let sum = voters * if index % 2 == 0 { digit } else { digit * digit };
            if self.reduction.0.is_float() { (sum as f32).to_bits() } else { sum }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_is_the_mean_of_the_others_is_not_taken_for_theirs() {
        let call = |bytes| Fingerprint { bytes, call: u64::MAX };
        for data in [DataType::Int32, DataType::Float32] {
            let ballot = Ballot { reduction: (data, OpKind::Sum), members: 3 };
            let add = |a, b| match data {
                DataType::Float32 => (f32::from_bits(a) + f32::from_bits(b)).to_bits(),
                _ => a + b,
            };
            let sum = |lengths: [u64; 3]| -> Votes {
                let [a, b, c] = lengths.map(|bytes| ballot.cast(call(bytes)));
                std::array::from_fn(|index| add(add(a[index], b[index]), c[index]))
            };
            assert_eq!(sum([8, 8, 8]), ballot.unanimous(call(8)));
            assert_ne!(sum([4, 8, 12]), ballot.unanimous(call(8)));
        }
    }
}
