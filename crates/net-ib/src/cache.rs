//! Sharing registrations, which are slow to make and scarce on the adapter.
//!
//! Each registration that a host asks for is a [`Claim`]. A new claim shares an older one's pinned
//! memory only if it lies within that *claim*, not merely within what was pinned: memory whose
//! claim has ended may have been unmapped since, and other pages mapped at its address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

/// Claims on registrations of type `T`, which end when dropped.
pub(crate) struct Cache<T>(Arc<Mutex<Entries<T>>>);

struct Entries<T> {
    /// Each claim's end and registration, by its start and a serial number.
    claims: BTreeMap<(usize, u64), (usize, Weak<T>)>,
    serial: u64,
    /// No claim has been longer, so none that starts further back can cover an address.
    longest: usize,
}

/// The use of a registration for a range of addresses. The last claim on one ends it.
pub(crate) struct Claim<T> {
    pub(crate) registration: Arc<T>,
    pub(crate) range: Range<usize>,
    serial: u64,
    entries: Arc<Mutex<Entries<T>>>,
}

impl<T> Cache<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Entries { claims: BTreeMap::new(), serial: 0, longest: 0 })))
    }

    /// Claims `range` from a registration that covers it and `suits`, else from a new one.
    pub(crate) fn claim<E>(
        &self,
        range: Range<usize>,
        suits: impl Fn(&T) -> bool,
        register: impl FnOnce() -> Result<T, E>,
    ) -> Result<Claim<T>, E> {
        let shared = {
            let entries = lock(&self.0);
            let earliest = range.end.saturating_sub(entries.longest);
            let before = entries.claims.range(..=(range.start, u64::MAX)).rev();
            before
                .take_while(|((start, _), _)| *start >= earliest)
                .filter(|(_, (end, _))| *end >= range.end)
                .find_map(|(_, (_, registration))| registration.upgrade().filter(|it| suits(it)))
        };
        // Other threads go on while this one pins.
        let registration = shared.map_or_else(|| register().map(Arc::new), Ok)?;
        let mut entries = lock(&self.0);
        entries.serial += 1;
        entries.longest = entries.longest.max(range.len());
        let serial = entries.serial;
        entries.claims.insert((range.start, serial), (range.end, Arc::downgrade(&registration)));
        Ok(Claim { registration, range, serial, entries: self.0.clone() })
    }
}

impl<T> Drop for Claim<T> {
    fn drop(&mut self) {
        lock(&self.entries).claims.remove(&(self.range.start, self.serial));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A registration is its name.
    fn claim(cache: &Cache<char>, range: Range<usize>, name: char) -> Claim<char> {
        let suits = |other: &char| other.is_uppercase() == name.is_uppercase();
        cache.claim(range, suits, || Ok::<_, ()>(name)).unwrap()
    }

    #[test]
    fn a_claim_within_another_shares_its_registration() {
        let cache = Cache::new();
        let _held = [claim(&cache, 100..900, 'a'), claim(&cache, 200..300, 'b')];
        assert_eq!(*claim(&cache, 100..900, 'c').registration, 'a');
        assert_eq!(*claim(&cache, 800..900, 'c').registration, 'a');
        assert_eq!(*claim(&cache, 800..901, 'c').registration, 'c');
        assert_eq!(*claim(&cache, 99..200, 'c').registration, 'c');
        assert_eq!(*claim(&cache, 200..300, 'C').registration, 'C');
    }

    #[test]
    fn a_registration_ends_with_its_last_claim() {
        let cache = Cache::new();
        let (outer, inner) = (claim(&cache, 0..100, 'a'), claim(&cache, 10..20, 'b'));
        let registration = Arc::downgrade(&outer.registration);
        drop(outer);
        assert_eq!(registration.strong_count(), 1);
        drop(inner);
        assert_eq!(registration.strong_count(), 0);
        assert!(lock(&cache.0).claims.is_empty());
    }

    #[test]
    fn memory_that_was_deregistered_is_pinned_anew_though_its_registration_lives() {
        let cache = Cache::new();
        let (outer, _inner) = (claim(&cache, 0..100, 'a'), claim(&cache, 10..20, 'b'));
        drop(outer);
        assert_eq!(*claim(&cache, 50..60, 'c').registration, 'c');
        assert_eq!(*claim(&cache, 12..18, 'c').registration, 'a');
    }

    #[test]
    fn a_failure_leaves_no_entry() {
        let cache = Cache::<char>::new();
        assert_eq!(cache.claim(0..9, |_| true, || Err("no")).err(), Some("no"));
        assert!(lock(&cache.0).claims.is_empty());
    }
}
