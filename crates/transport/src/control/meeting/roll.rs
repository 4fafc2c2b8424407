//! The ranks that a meeting waits for, in a form that stays small.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The runs of ranks that are kept. The rest are only counted.
const RUN_LIMIT: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::control) struct Roll {
    count: u32,
    /// The first and last rank of each of the lowest runs.
    runs: Vec<(u32, u32)>,
}

impl Roll {
    pub(super) fn one(rank: u32) -> Self {
        Self { count: 1, runs: vec![(rank, rank)] }
    }

    /// The ranks below `size` but for those `present`, which are in order.
    pub(super) fn without(size: u32, present: impl ExactSizeIterator<Item = u32>) -> Self {
        let (count, mut next) = (size - present.len() as u32, 0);
        let gaps = present.chain([size]).filter_map(|rank| {
            let first = std::mem::replace(&mut next, rank.saturating_add(1));
            (first < rank).then(|| (first, rank - 1))
        });
        Self { count, runs: gaps.take(RUN_LIMIT).collect() }
    }

    /// The ranks of several rolls that have none in common.
    pub(super) fn union<'a>(rolls: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for roll in rolls {
            all.count = all.count.saturating_add(roll.count);
            all.runs.extend(&roll.runs);
        }
        all.runs.sort_unstable();
        all.runs.dedup_by(|next, run| {
            let follows = run.1.checked_add(1) == Some(next.0);
            run.1 = if follows { next.1 } else { run.1 };
            follows
        });
        all.runs.truncate(RUN_LIMIT);
        all
    }

    pub(in crate::control) fn is_empty(&self) -> bool {
        self.count == 0
    }
}

/// "rank 3", or "ranks 1, 2, 8-15 and 7 more".
impl fmt::Display for Roll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut more, mut separator) =
            (self.count, if self.count == 1 { "rank " } else { "ranks " });
        for &(first, last) in &self.runs {
            let others = last.saturating_sub(first);
            match others {
                0 => write!(f, "{separator}{first}")?,
                1 => write!(f, "{separator}{first}, {last}")?,
                _ => write!(f, "{separator}{first}-{last}")?,
            }
            (more, separator) = (more.saturating_sub(others).saturating_sub(1), ", ");
        }
        if more > 0 { write!(f, " and {more} more") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_named_and_the_rest_counted() {
        let without = |size, present: &[u32]| Roll::without(size, present.iter().copied());
        assert_eq!(without(2, &[0]).to_string(), "rank 1");
        assert_eq!(without(16, &[0, 3, 5, 6, 7]).to_string(), "ranks 1, 2, 4, 8-15");
        let odd = without(200, &Vec::from_iter((0..200).step_by(2)));
        assert!(odd.to_string().ends_with("61, 63 and 68 more"), "{odd}");
        assert_eq!(Roll::union([7, 2, 4, 3].map(Roll::one).iter()).to_string(), "ranks 2-4, 7");
    }
}
