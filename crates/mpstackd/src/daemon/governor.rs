//! Keeping within a cgroup's share of a core, as set by `CPUQuota=` or `docker --cpus`.
//!
//! The kernel stops a process that has used its quota for the rest of a period of 100 ms, and every
//! keystroke waits. So bulk flows are slowed until the process stays below it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{os::cpu, relay::BULK};

/// The part of the quota to aim for. The rest allows for bursts.
const AIM: f64 = 0.85;
const INTERVAL: Duration = Duration::from_millis(100);
/// The most that the limit changes in one of those.
const MAX_STEP: f64 = 1.15;
/// Bytes per second, in case something else takes the time.
const MIN_RATE: f64 = 500e3;
/// A process can be moved to another cgroup, and a quota can change.
const QUOTA_LIFETIME: Duration = Duration::from_secs(2);

pub async fn govern() {
    let mut governor = Governor::default();
    loop {
        let (share, read_at) = (cpu::quota(), Instant::now());
        let Some(share) = share else {
            governor = Governor::default();
            BULK.set_rate(None);
            sleep(QUOTA_LIFETIME).await;
            continue;
        };
        while read_at.elapsed() < QUOTA_LIFETIME {
            let (began, used, moved) = (Instant::now(), cpu::time_used(), BULK.moved.get());
            sleep(INTERVAL).await;
            let seconds = began.elapsed().as_secs_f64();
            let load = (cpu::time_used() - used).as_secs_f64() / seconds / (AIM * share);
            governor.on_interval((BULK.moved.get() - moved) as f64 / seconds, load);
            BULK.set_rate(governor.limit);
        }
    }
}

/// Both are in bytes per second.
#[derive(Default)]
struct Governor {
    /// Smoothed, because buffers put the work for a byte in another interval than the byte.
    rate: f64,
    limit: Option<f64>,
}

impl Governor {
    /// Bulk flows moved at `rate`, and the process used `load` times its aim.
    fn on_interval(&mut self, rate: f64, load: f64) {
        self.rate += (rate - self.rate) / 4.0;
        let base = match self.limit {
            limit if load > 1.0 => Some(limit.unwrap_or(rate).min(self.rate * MAX_STEP)),
            limit => limit.filter(|limit| self.rate > limit / 2.0),
        };
        let step = load.sqrt().recip().clamp(1.0 / MAX_STEP, MAX_STEP);
        self.limit = base.map(|base| (base * step).max(MIN_RATE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_settles_where_the_load_meets_its_aim_and_ends_with_the_demand() {
        let mut governor = Governor::default();
        for (demand, settled) in [(90e6, Some(28)), (25e6, None), (60e6, Some(28))] {
            for _ in 0..60 {
                let rate = governor.limit.map_or(demand, |limit| limit.min(demand));
                governor.on_interval(rate, 0.3 + rate / 40e6);
            }
            let megabytes = governor.limit.map(|rate| (rate / 1e6).round() as u32);
            assert_eq!(megabytes, settled);
        }
    }

    #[test]
    fn one_busy_interval_in_which_little_moved_cuts_little() {
        let (rate, limit) = (24e6, Some(24e6));
        let mut governor = Governor { rate, limit };
        governor.on_interval(0.0, 2.0);
        assert_eq!(governor.limit.map(f64::round), Some(18e6));
    }
}
