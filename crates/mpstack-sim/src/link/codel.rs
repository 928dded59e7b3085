//! CoDel (RFC 8289), which drops from the head of a queue that stays long. Times are nanoseconds.

const TARGET: u64 = 5_000_000;
const INTERVAL: u64 = 100_000_000;

#[derive(Debug, Default)]
pub(super) struct CoDel {
    /// When the next packet is dropped if the queue stays above its target.
    next_drop: Option<u64>,
    is_dropping: bool,
    drops: u32,
    last_drop: u64,
}

impl CoDel {
    /// Whether to drop a packet that reaches the head after `sojourn`. The last one never is.
    pub fn drops(&mut self, now: u64, sojourn: u64, is_last: bool) -> bool {
        if sojourn < TARGET || is_last {
            (self.next_drop, self.is_dropping) = (None, false);
            return false;
        }
        let due = *self.next_drop.get_or_insert(now + INTERVAL);
        if now < due {
            return false;
        }
        let since = if self.is_dropping { due } else { now };
        // A queue that returns soon is met at nearly the last rate of drops (RFC 8289 5.5).
        self.drops = match std::mem::replace(&mut self.is_dropping, true) {
            true => self.drops + 1,
            false if now - self.last_drop < 16 * INTERVAL => self.drops.saturating_sub(2).max(1),
            false => 1,
        };
        self.last_drop = now;
        self.next_drop = Some(since + (INTERVAL as f64 / f64::from(self.drops).sqrt()) as u64);
        true
    }
}
