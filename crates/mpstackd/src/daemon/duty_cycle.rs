//! Keeping within a cgroup's share of a core, as set by `CPUQuota=` or `docker --cpus`.
//!
//! The kernel stops a process that has used its quota for the rest of a period of 100 ms, and every
//! keystroke waits. Short rests look like a slower link instead, to which bulk traffic yields.

use std::time::{Duration, Instant};

use crate::os::{CpuQuota, cpu};

/// The part of the quota that is spent at an even pace. The rest allows for bursts.
const EVEN_SHARE: f64 = 0.94;
/// A process can be moved to another cgroup, and a quota can change.
const QUOTA_LIFETIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct DutyCycle {
    quota: Option<CpuQuota>,
    read_at: Option<Instant>,
    /// The processor time that had been used when last asked, and by when all of it is earned.
    spent: Option<(Duration, Instant)>,
}

impl DutyCycle {
    /// How long the thread should rest now.
    pub fn on_idle(&mut self, now: Instant) -> Duration {
        if self.read_at.is_none_or(|at| now - at >= QUOTA_LIFETIME) {
            (self.quota, self.read_at) = (cpu::quota(), Some(now));
        }
        match self.quota {
            Some(quota) => self.rest(now, quota, cpu::time_used()),
            None => Duration::ZERO,
        }
    }

    fn rest(&mut self, now: Instant, quota: CpuQuota, used: Duration) -> Duration {
        let (before, earned_at) = self.spent.unwrap_or((used, now));
        let cost = (used - before).div_f64(EVEN_SHARE * quota.share);
        let burst = quota.period.mul_f64(1.0 - EVEN_SHARE);
        // What the kernel has already made us wait for is paid.
        let earned_at = (earned_at + cost).clamp(now, now + quota.period / 4);
        self.spent = Some((used, earned_at));
        (earned_at - now).saturating_sub(burst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_thread_rests_briefly_and_never_reaches_its_quota() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let quota = CpuQuota {
            share: 0.25,
            period: ms(100),
        };
        let (mut cycle, mut now) = (DutyCycle::default(), start);
        let stints = Vec::from_iter((1..=500).map(|count| {
            now += ms(1);
            let rest = cycle.rest(now, quota, ms(count));
            assert!(rest < ms(4));
            now += rest;
            now
        }));
        assert!(stints.windows(27).all(|run| run[26] - run[0] > ms(100)));
        assert!(now - start < ms(2200));
    }
}
