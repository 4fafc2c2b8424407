//! Finding a path that has died without a word. A plugin may never report that, and a slow peer
//! looks just the same from here. So a sender whose traffic has stood still asks, over the control
//! plane, how much has come; the peer's mender reads all that it can, and answers. Only answers
//! count against the path, so a peer that is late or frozen never does.

use std::time::{Duration, Instant};

/// Answers with no progress that condemn a path. Questions are spaced to fill the time-out.
const STRIKES: u32 = 10;

pub(super) struct Silence {
    interval: Duration,
    /// The progress that the peer is known to have made, and what it would be with all we have sent.
    confirmed: u64,
    sent: u64,
    /// When `sent` last changed, or the last answer came. `None` while one is awaited.
    since: Option<Instant>,
    strikes: u32,
}

impl Silence {
    pub(super) fn new(timeout: Duration, now: Instant) -> Self {
        Self { interval: timeout / STRIKES, confirmed: 0, sent: 0, since: Some(now), strikes: 0 }
    }

    /// Whether to ask now, given the progress that has been `sent`.
    pub(super) fn should_ask(&mut self, sent: u64, now: Instant) -> bool {
        if std::mem::replace(&mut self.sent, sent) != sent {
            self.since = self.since.and(Some(now));
        }
        let is_due = |since: &mut Instant| self.confirmed < sent && now - *since >= self.interval;
        self.since.take_if(is_due).is_some()
    }

    /// Takes an answer, and says whether the path is dead.
    pub(super) fn hear(&mut self, received: u64, now: Instant) -> bool {
        self.strikes = if received > self.confirmed { 0 } else { self.strikes + 1 };
        (self.confirmed, self.since) = (received, Some(now));
        self.strikes >= STRIKES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which the path is condemned, and the questions asked, in 1000 s.
    fn run(sent: impl Fn(u64) -> u64, answer: impl Fn(u64) -> Option<u64>) -> (Option<u64>, u32) {
        let start = Instant::now();
        let (mut silence, mut asked, mut is_asking) =
            (Silence::new(Duration::from_secs(10), start), 0, false);
        for second in 0..1000 {
            let now = start + Duration::from_secs(second);
            if silence.should_ask(sent(second), now) {
                (asked, is_asking) = (asked + 1, true);
            }
            if let Some(received) = answer(second).filter(|_| is_asking) {
                is_asking = false;
                if silence.hear(received, now) {
                    return (Some(second), asked);
                }
            }
        }
        (None, asked)
    }

    #[test]
    fn only_a_peer_that_listens_in_vain_condemns_a_path() {
        let dead = run(|_| 8, |_| Some(0));
        assert_eq!(dead, (Some(10), 10));
        let busy = run(|second| second + 1, |_| Some(0));
        assert_eq!(busy, (None, 0));
        let idle = run(|_| 8, |_| Some(8));
        assert_eq!(idle, (None, 1));
        let frozen = run(|_| 8, |second| (second > 500).then(|| (second - 501).min(8)));
        assert_eq!(frozen.0, None);
        let slow = run(|_| 8, |second| Some((second / 9).min(8)));
        assert_eq!(slow.0, None);
    }
}
