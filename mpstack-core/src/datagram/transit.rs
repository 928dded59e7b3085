//! One-way delays, which the two ends' clocks show only up to an offset.

use std::ops::{Add, Sub};
use std::time::Duration;

use mpstack_sched::Instant;

use super::wire::{Due, timestamp};

/// The time to the peer plus the offset of its clock, in wrapping microseconds. The offset is the
/// same on all paths, so differences are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Transit(u32);

impl Transit {
    pub fn from_micros(micros: u32) -> Self {
        Self(micros)
    }

    /// In microseconds, and negative if `other` is longer.
    pub fn minus(self, other: Self) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }

    /// Zero if `other` is longer.
    pub fn since(self, other: Self) -> Duration {
        Duration::from_micros(self.minus(other).max(0) as u64)
    }

    pub fn later(self, other: Self) -> Self {
        other + self.since(other)
    }

    pub fn earlier(self, other: Self) -> Self {
        self - self.since(other)
    }

    /// Moves one part in `weight` of the way to `sample`.
    pub fn towards(self, sample: Self, weight: i32) -> Self {
        Self(self.0.wrapping_add_signed(sample.minus(self) / weight))
    }

    /// The peer's time at which what left at `start` has taken this long.
    pub fn after(self, start: Instant) -> Due {
        Due::at(timestamp(start).wrapping_add(self.0))
    }
}

impl Add<Duration> for Transit {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.wrapping_add(time.as_micros() as u32))
    }
}

impl Sub<Duration> for Transit {
    type Output = Self;

    fn sub(self, time: Duration) -> Self {
        Self(self.0.wrapping_sub(time.as_micros() as u32))
    }
}
