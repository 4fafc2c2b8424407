//! Device memory, and the addresses by which it is known.
//!
//! The addresses that callers hold lie in a range that the host cannot touch. The bytes themselves
//! are in a memfd that is mapped elsewhere, and that other processes can map too.

mod cell;
mod guard;
mod physical;
mod space;

pub(crate) use cell::Cell;
pub(crate) use physical::{Mapping, Physical, Usage};
pub(crate) use space::{Accessor, AddressSpace, GRANULE, Kind, Place, Region, Span};

/// What fresh memory holds.
pub(crate) const GARBAGE: u8 = 0xcd;
