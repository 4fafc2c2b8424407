//! Which device to try next, when, and when to give up.

use ferrule_net::Properties;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// Between attempts that fail at once, after each device has had one.
const PAUSE: Duration = Duration::from_millis(200);
/// An outage may last this many time-outs.
const TIMEOUTS: u32 = 6;

/// One try at connecting. Both ends may start one at once; the greater stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Attempt {
    /// How many devices have been left behind.
    turn: u32,
    /// How many connections on this device have.
    again: u32,
}

impl Attempt {
    /// The same device again: a reset says nothing against it.
    pub(super) fn again(self) -> Self {
        Self { again: self.again + 1, ..self }
    }

    pub(super) fn elsewhere(self) -> Self {
        Self { turn: self.turn + 1, again: 0 }
    }

    /// The devices take turns: `home`, then the fastest first, counting on from `home`.
    pub(super) fn device(self, home: usize, devices: &[Properties]) -> usize {
        let mut order: Vec<_> = (0..devices.len()).map(|i| (home + i) % devices.len()).collect();
        order[1..].sort_by_key(|&device| std::cmp::Reverse(devices[device].speed_mbps));
        order[self.turn as usize % order.len()]
    }
}

/// The attempts since traffic last moved.
pub(super) struct Outage {
    devices: u32,
    timeout: Duration,
    since: Instant,
    attempts: u32,
    /// Those that gave a connection, and those that ended with an error.
    connections: u32,
    refusals: u32,
}

impl Outage {
    pub(super) fn new(devices: usize, timeout: Duration, since: Instant) -> Self {
        Self { devices: devices as u32, timeout, since, attempts: 0, connections: 0, refusals: 0 }
    }

    /// Counts an attempt, and says how long to wait before making it.
    pub(super) fn begin_attempt(&mut self) -> Duration {
        self.attempts += 1;
        if self.attempts > self.devices + 1 { PAUSE } else { Duration::ZERO }
    }

    /// How long the present attempt may take. Connecting may just be slow, so later rounds get more.
    pub(super) fn patience(&self) -> Duration {
        self.timeout * (1 + self.attempts.saturating_sub(1) / self.devices).min(TIMEOUTS)
    }

    pub(super) fn count_connection(&mut self) {
        self.connections += 1;
    }

    pub(super) fn count_refusal(&mut self) {
        self.refusals += 1;
    }

    /// Whether a connection has been made and has failed again, with nothing moved.
    pub(super) fn has_relapsed(&self) -> bool {
        self.connections > 0
    }

    /// Whether to give up. A link that `has_worked` waits for a device to come back; otherwise the
    /// cause is likely to be the set-up, and the user should hear of it at once.
    pub(super) fn is_hopeless(&self, has_worked: bool, now: Instant) -> bool {
        let is_long = now - self.since >= self.timeout * TIMEOUTS;
        self.connections >= 2 * self.devices + 4
            || !has_worked && self.refusals > self.devices
            || is_long && self.attempts > self.devices + self.connections
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_take_turns_from_home_and_the_slow_come_last() {
        let devices = [100, 1, 100, 100].map(|speed| {
            let mut device = Properties::new("");
            device.speed_mbps = speed;
            device
        });
        let attempts = std::iter::successors(Some(Attempt::default()), |it| Some(it.elsewhere()));
        let order: Vec<_> = attempts.take(5).map(|it| it.again().device(3, &devices)).collect();
        assert_eq!(order, [3, 0, 2, 1, 3]);
        assert!(Attempt::default().again().again() < Attempt::default().elsewhere());
    }

    #[test]
    fn refusals_end_a_new_link_at_once_and_an_old_one_after_a_minute() {
        let start = Instant::now();
        let seconds_until_hopeless = |has_worked| {
            let mut outage = Outage::new(2, Duration::from_secs(10), start);
            (0..).find(|&second| {
                outage.begin_attempt();
                outage.count_refusal();
                outage.is_hopeless(has_worked, start + Duration::from_secs(second))
            })
        };
        assert_eq!([false, true].map(seconds_until_hopeless), [Some(2), Some(60)]);
    }
}
