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
    let mut by_rank: Vec<Option<&[u8]>> = vec![None; roster.len().min(size as usize)];
    let mut found = 0;
    while !roster.is_empty() {
        let ((rank, member), rest) =
            postcard::take_from_bytes::<(u32, &[u8])>(roster).map_err(|_| damaged())?;
        let place = by_rank.get_mut(rank as usize).filter(|place| place.is_none());
        *place.ok_or_else(damaged)? = Some(member);
        (roster, found) = (rest, found + 1);
    }
    if found != size {
        return Err(damaged());
    }
    // A member starts with its card.
    let is_kept = |member: &&[u8]| postcard::from_bytes(member).map_or(true, &is_wanted);
    by_rank.iter_mut().for_each(|place| *place = place.filter(is_kept));
    let mut members = Vec::with_capacity(by_rank.iter().flatten().count());
    for (member, rank) in by_rank.into_iter().zip(0..) {
        let Some(member) = member else { continue };
        members.push((Rank(rank), postcard::from_bytes(member).map_err(|_| damaged())?));
    }
    Ok(members)
}

/// All members of a roster of `size`, in rank order.
#[cfg(test)]
pub(in crate::control) fn read_all(roster: &[u8], size: u32) -> Result<Vec<Member>> {
    Ok(read(roster, size, |_| true)?.into_iter().map(|(_, member)| member).collect())
}
