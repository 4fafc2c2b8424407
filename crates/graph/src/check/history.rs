//! Which events must come before which, in every interleaving.

/// One repetition of one step. Events are numbered in the order of the checker's own run.
pub(super) type Event = u32;

struct Record {
    lane: u32,
    /// Where its direct causes end in [`History::causes`].
    end: u32,
    /// The last search that reached it.
    seen: u32,
}

/// The events so far, each with its direct causes: the last event of its lane, then those that
/// sent it slices. Waits for a free slot are left out, since a FIFO may be of any depth.
#[derive(Default)]
pub(super) struct History {
    records: Vec<Record>,
    causes: Vec<Event>,
    searches: u32,
    stack: Vec<Event>,
}

impl History {
    /// Notes a cause of the next event.
    pub(super) fn caused_by(&mut self, cause: Event) {
        self.causes.push(cause);
    }

    /// Adds the next event, on a lane numbered across all ranks.
    pub(super) fn record(&mut self, lane: u32) -> Event {
        self.records.push(Record { lane, end: self.causes.len() as u32, seen: 0 });
        self.records.len() as u32 - 1
    }

    /// Whether `earlier` is `later`, or ends before it starts in every interleaving.
    ///
    /// The search goes back along slices first, because it is nearly always the data itself that
    /// orders two events. That keeps it linear where vector clocks would cost a factor of `n`.
    pub(super) fn orders(&mut self, earlier: Event, later: Event) -> bool {
        let lane = self.records[earlier as usize].lane;
        self.searches += 1;
        self.stack.clear();
        self.stack.push(later);
        while let Some(event) = self.stack.pop() {
            let record = &mut self.records[event as usize];
            if event < earlier || record.seen == self.searches {
                continue;
            }
            if record.lane == lane {
                return true;
            }
            record.seen = self.searches;
            let end = record.end as usize;
            let start = event.checked_sub(1).map_or(0, |last| self.records[last as usize].end);
            self.stack.extend_from_slice(&self.causes[start as usize..end]);
        }
        false
    }
}
