//! Room in pinned host memory for work lists that outgrow a kernel's parameter.

use crate::Result;
use ferrule_cuda::Capture;
use ferrule_kernels::cuda::{Launch, WorkList};
use ferrule_transport::gpu::{HostPool, Piece};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

struct Room {
    memory: Piece,
    words: usize,
    /// How many words come before the list, for the blocks to set when they are done with it.
    receipts: usize,
}

impl Room {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the piece is aligned and this long, and kernels access its words atomically.
        unsafe { std::slice::from_raw_parts(self.memory.pointer().cast().as_ptr(), self.words) }
    }

    fn is_read(&self) -> bool {
        self.words()[..self.receipts].iter().all(|word| word.load(Ordering::Acquire) != 0)
    }
}

#[derive(Default)]
pub(super) struct Spills {
    free: Vec<Room>,
    /// Oldest first, which is the order that their kernels end in.
    launched: VecDeque<Room>,
    /// Each with the token that its graph holds.
    captured: Vec<(Room, Arc<()>)>,
}

impl Spills {
    /// Copies `list` to where it will last until its kernel has run, or until its graph is gone.
    pub(super) fn store(
        &mut self,
        list: &WorkList,
        pool: &mut HostPool,
        capture: Option<Capture>,
    ) -> Result<Launch> {
        while self.launched.front().is_some_and(Room::is_read) {
            self.free.extend(self.launched.pop_front());
        }
        let released = self.captured.extract_if(.., |(_, token)| Arc::get_mut(token).is_some());
        self.free.extend(released.map(|(room, _)| room));

        let words = (list.receipts() + list.words().len()).next_power_of_two();
        let memory = match self.free.iter().position(|room| room.words == words) {
            Some(found) => self.free.swap_remove(found).memory,
            None => pool.take(words * size_of::<u64>())?,
        };
        let room = Room { memory, words, receipts: list.receipts() };
        let all = std::iter::repeat_n(&0, room.receipts).chain(list.words());
        for (place, word) in room.words().iter().zip(all) {
            place.store(*word, Ordering::Relaxed);
        }
        let launch =
            Launch::spilled(room.memory.address() + (room.receipts * size_of::<u64>()) as u64);
        match capture {
            Some(capture) => {
                let token = Arc::new(());
                capture.keep(&token)?;
                self.captured.push((room, token));
            }
            None => self.launched.push_back(room),
        }
        Ok(launch)
    }
}
