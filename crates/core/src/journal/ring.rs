//! The latest entries of a log with one writer, who never waits for readers.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

/// The entries that a reader gets.
const KEPT: u64 = 256;
/// More, so that a reader still gets that many while the writer moves on.
const PLACES: u64 = KEPT + 32;

type Places<const WORDS: usize> = [[AtomicU64; WORDS]; PLACES as usize];

#[derive(Default)]
pub(super) struct Ring<const WORDS: usize> {
    /// Entries so far. Its store releases the last of them to the readers' load.
    written: AtomicU64,
    /// Made for the first entry, which many communicators never get.
    places: OnceLock<Box<Places<WORDS>>>,
}

impl<const WORDS: usize> Ring<WORDS> {
    #[inline(always)]
    pub(super) fn written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn write(&self, words: [u64; WORDS]) {
        let blank = || Box::new([const { [const { AtomicU64::new(0) }; _] }; _]);
        let (places, written) = (self.places.get_or_init(blank), self.written());
        // Pairs with the fence in `read`: whoever sees these words also sees `written` this high.
        fence(Release);
        for (place, word) in places[(written % PLACES) as usize].iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.written.store(written + 1, Release);
    }

    /// The latest entries, oldest first. It tries again if the writer overtakes it.
    pub(super) fn read(&self) -> Vec<[u64; WORDS]> {
        let Some(places) = self.places.get() else { return Vec::new() };
        let mut copy = Vec::with_capacity(KEPT as usize);
        for tries_left in (0..8).rev() {
            let end = self.written.load(Acquire);
            let start = end.saturating_sub(KEPT);
            copy.clear();
            copy.extend((start..end).map(|index| {
                places[(index % PLACES) as usize].each_ref().map(|word| word.load(Relaxed))
            }));
            fence(Acquire);
            let overwritten = (self.written() + 1).saturating_sub(start + PLACES);
            if overwritten == 0 || tries_left == 0 {
                copy.drain(..copy.len().min(overwritten as usize));
                break;
            }
        }
        copy
    }
}
