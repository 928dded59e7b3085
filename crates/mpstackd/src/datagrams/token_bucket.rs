//! A token bucket for each owner, which holds one second's worth.

use std::time::Duration;

use tokio::time::Instant;

use crate::fair::{Owner, Table};

const MAX_OWNERS: usize = 1024;
/// After this long a bucket is as full as a new one.
const REFILL_TIME: Duration = Duration::from_secs(1);

pub struct Budgets {
    per_second: f64,
    /// What is left, and when that was counted.
    buckets: Table<Owner, (f64, Instant)>,
}

impl Budgets {
    pub fn new(per_second: u32) -> Self {
        Self {
            per_second: per_second.into(),
            buckets: Table::new(MAX_OWNERS),
        }
    }

    /// Takes `cost` and returns true, if the owner has that much.
    pub fn spend(&mut self, owner: Owner, cost: usize) -> bool {
        let (now, full) = (Instant::now(), self.per_second);
        let (left, counted_at) = match self.buckets.renew(&owner, REFILL_TIME) {
            Some(bucket) => bucket,
            None => self.buckets.insert(owner, owner, REFILL_TIME, (full, now)),
        };
        let earned = (now - *counted_at).as_secs_f64() * full;
        (*left, *counted_at) = ((*left + earned).min(full), now);
        let is_enough = *left >= cost as f64;
        if is_enough {
            *left -= cost as f64;
        }
        is_enough
    }

    pub fn sweep(&mut self) {
        self.buckets.sweep(|_, _| true);
    }
}
