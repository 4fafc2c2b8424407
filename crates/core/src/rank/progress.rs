//! The progress thread, which drives work that nobody is waiting for. There is one a process,
//! started on demand. It sleeps while there is no such work, and leaves if none comes.

use super::wait::{Backoff, Poll, Ticket, wait_for};
use ferrule_base::warn;
use ferrule_transport::process::{self, PerProcess, lock};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

const LINGER: Duration = Duration::from_secs(1);
/// Rounds of polling between looks at stuck ranks, while others keep the thread busy.
const ATTENTION_ROUNDS: u32 = 1024;

static QUEUE: PerProcess<(Mutex<Queue>, Condvar)> = PerProcess::new();

#[derive(Default)]
struct Queue {
    new: Vec<Ticket>,
    has_thread: bool,
}

/// Has the tickets' work done in the background.
pub(crate) fn hand_over(tickets: &[Ticket]) {
    let (queue, arrival) = QUEUE.get();
    let mut queue = lock(queue);
    if !queue.has_thread {
        if let Err(error) = process::spawn("ferrule-progress", run) {
            drop(queue);
            warn!("{error}; waiting for the operation instead");
            // The outcome stays with the tickets.
            return drop(wait_for(tickets));
        }
        queue.has_thread = true;
    }
    queue.new.extend_from_slice(tickets);
    arrival.notify_one();
}

fn run() {
    let (queue, arrival) = QUEUE.get();
    let mut tickets: Vec<Ticket> = Vec::new();
    // The application's own threads have the first claim on the cores.
    let mut backoff = Backoff::new(true);
    for round in (0..ATTENTION_ROUNDS).cycle() {
        let mut queue = lock(queue);
        if tickets.is_empty() {
            let waited = arrival.wait_timeout_while(queue, LINGER, |queue| queue.new.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            if queue.new.is_empty() {
                queue.has_thread = false;
                return;
            }
        }
        let mut poll = if queue.new.is_empty() { Poll::Idle } else { Poll::Moved };
        tickets.append(&mut queue.new);
        drop(queue);
        for ticket in &tickets {
            poll = poll.max(ticket.poll(round == 0 || backoff.is_slow()));
        }
        tickets.retain(|ticket| ticket.outcome().is_none());
        if !tickets.is_empty() {
            backoff.after(poll);
        }
    }
}
