//! Telling that the kernels which a rank had launched at some moment have ended, without waiting
//! for them or putting anything on a stream of our own.

use crate::Result;
use ferrule_cuda::{Context, Event, StreamHandle};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A rank that is ever idle shows that by its last event. A busy one marks its next launch.
pub struct Fence {
    last: Arc<Event>,
    marker: Event,
    /// The latest moment that was asked for, and the latest that `marker` lies after.
    asked: AtomicU64,
    marked: AtomicU64,
}

#[derive(Clone, Copy)]
pub(super) struct Moment(u64);

impl Fence {
    /// `last` is recorded after each of the rank's kernels.
    pub fn new(context: &Context, last: Arc<Event>) -> Result<Self> {
        Ok(Self { last, marker: Event::new(context)?, asked: 0.into(), marked: 0.into() })
    }

    /// Notes the kernel that has just gone on `stream`, outside any capture.
    #[inline]
    pub fn after_launch(&self, stream: StreamHandle) -> Result<()> {
        let asked = self.asked.load(Ordering::Acquire);
        if asked != self.marked.load(Ordering::Relaxed) {
            self.marker.record(stream)?;
            self.marked.store(asked, Ordering::Release);
        }
        Ok(())
    }

    pub(super) fn now(&self) -> Moment {
        Moment(self.asked.fetch_add(1, Ordering::AcqRel) + 1)
    }

    pub(super) fn has_passed(&self, moment: Moment) -> bool {
        // A context that has failed runs nothing any more.
        let is_reached = |event: &Event| !matches!(event.is_reached(), Ok(false));
        is_reached(&self.last)
            || (self.marked.load(Ordering::Acquire) >= moment.0 && is_reached(&self.marker))
    }
}
