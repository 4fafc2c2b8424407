//! A roster on the wire: one entry for each rank, in any order. The control thread only joins
//! entries together and passes them on; each rank reads them on its own thread.

use crate::control::wire::Member;
use crate::{Error, Result};
use ferrule_base::ErrorKind;

pub(super) fn append(roster: Vec<u8>, rank: u32, member: &Member) -> Vec<u8> {
    postcard::to_extend(&(rank, member), roster).expect("a vector takes any entry")
}

/// The members of a roster of `size`, in rank order.
pub(in crate::control) fn read(mut roster: &[u8], size: u32) -> Result<Vec<Member>> {
    let damaged = || Error::new(ErrorKind::Internal, "the roster of ranks came damaged");
    // No entry is shorter than a byte, so a wrong size cannot ask for much.
    let mut entries: Vec<(u32, Member)> = Vec::with_capacity(roster.len().min(size as usize));
    while !roster.is_empty() {
        let (entry, rest) = postcard::take_from_bytes(roster).map_err(|_| damaged())?;
        entries.push(entry);
        roster = rest;
    }
    entries.sort_unstable_by_key(|entry| entry.0);
    if !entries.iter().map(|entry| entry.0).eq(0..size) {
        return Err(damaged());
    }
    Ok(entries.into_iter().map(|(_, member)| member).collect())
}
