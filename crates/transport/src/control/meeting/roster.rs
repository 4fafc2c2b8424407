//! A roster on the wire: one entry for each rank, in any order. The control thread only joins
//! entries together and passes them on; each rank reads them on its own thread.

use crate::control::wire::Member;
use crate::{Error, Result};
use ferrule_base::{ErrorKind, Rank};

/// An entry holds its member as bytes, so that a reader can pass over it.
pub(super) fn append(roster: Vec<u8>, rank: u32, member: &Member) -> Vec<u8> {
    let member = postcard::to_stdvec(member).expect("a vector takes any member");
    postcard::to_extend(&(rank, member), roster).expect("a vector takes any entry")
}

/// The members of a roster of `size` whose card `is_wanted`, in rank order.
pub(in crate::control) fn read(
    mut roster: &[u8],
    size: u32,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Result<Vec<(Rank, Member)>> {
    let damaged = || Error::new(ErrorKind::Internal, "the roster of ranks came damaged");
    // No entry is shorter than a byte, so a wrong size cannot ask for much.
    let mut entries: Vec<(u32, &[u8])> = Vec::with_capacity(roster.len().min(size as usize));
    while !roster.is_empty() {
        let (entry, rest) = postcard::take_from_bytes(roster).map_err(|_| damaged())?;
        entries.push(entry);
        roster = rest;
    }
    entries.sort_unstable_by_key(|entry| entry.0);
    if !entries.iter().map(|entry| entry.0).eq(0..size) {
        return Err(damaged());
    }
    // A member starts with its card.
    entries.retain(|(_, member)| postcard::from_bytes(member).map_or(true, &is_wanted));
    let mut members = Vec::with_capacity(entries.len());
    for (rank, member) in entries {
        members.push((Rank(rank), postcard::from_bytes(member).map_err(|_| damaged())?));
    }
    Ok(members)
}

/// All members of a roster of `size`, in rank order.
#[cfg(test)]
pub(in crate::control) fn read_all(roster: &[u8], size: u32) -> Result<Vec<Member>> {
    Ok(read(roster, size, |_| true)?.into_iter().map(|(_, member)| member).collect())
}
