//! A token bucket that holds one second's worth.

use tokio::time::Instant;

#[derive(Clone)]
pub struct TokenBucket {
    per_second: f64,
    left: f64,
    counted_at: Instant,
}

impl TokenBucket {
    pub fn new(per_second: u32) -> Self {
        Self {
            per_second: per_second.into(),
            left: per_second.into(),
            counted_at: Instant::now(),
        }
    }

    /// Takes `cost` and returns true, if there is that much.
    pub fn spend(&mut self, cost: usize) -> bool {
        let now = Instant::now();
        let earned = (now - self.counted_at).as_secs_f64() * self.per_second;
        (self.left, self.counted_at) = ((self.left + earned).min(self.per_second), now);
        let is_enough = self.left >= cost as f64;
        if is_enough {
            self.left -= cost as f64;
        }
        is_enough
    }
}
