//! Spreading a window over time.

use std::time::Duration;

use mpstack_sched::Instant;

/// The most payload in one burst: with its headers it must fit the IP length field.
pub(crate) const MAX_BURST: u64 = 65_535 - 100;
/// The most that one sender gets in a turn, so that the others wait about 2 ms at a gigabit.
const MAX_TURN: u64 = 4 * MAX_BURST;
/// A burst carries what the rate allows in this share of a second. Queues of a millisecond exist.
const BURSTS_PER_SECOND: u64 = 2000;
/// Below this rate, about 1.4 Mbit/s, a second segment would add 8 ms or more to the queue.
const SLOW_SEGMENTS_PER_SECOND: u64 = 125;
/// So many bursts may leave as one.
const MAX_MERGED: u64 = 6;
/// The credit of a sender that was not waiting for the pacer.
const RESUME_CREDIT: Duration = Duration::from_micros(100);

/// Time that waiting data lost to a late timer is made up for, up to this much. A busy host wakes us
/// many milliseconds late, and what was not sent meanwhile would pass for the path's rate.
const MAX_CATCH_UP: Duration = Duration::from_millis(50);

/// The payload of one burst at `rate`: two segments or more, unless the link is slow.
pub(crate) fn burst_size(rate: u64, mss: u64) -> u64 {
    let least = if rate < SLOW_SEGMENTS_PER_SECOND * mss {
        1
    } else {
        2
    };
    (rate / BURSTS_PER_SECOND).max(least * mss).min(MAX_BURST)
}

/// How long a sender keeps its turn, in bytes. Above a gigabit that is several bursts, which then
/// share an ACK and a wake-up of their reader.
pub(crate) fn turn_size(rate: u64) -> u64 {
    (rate / BURSTS_PER_SECOND).min(MAX_TURN)
}

/// A token bucket, kept as the time at which the next burst may leave.
#[derive(Debug)]
pub(crate) struct Pacer {
    release_at: Instant,
    /// The initial window leaves unpaced: its spacing on arrival shows the path's rate.
    unpaced: u64,
    was_resting: bool,
}

impl Pacer {
    pub fn new(unpaced: u64) -> Self {
        Self {
            release_at: Instant::ZERO,
            unpaced,
            was_resting: true,
        }
    }

    pub fn release_at(&self) -> Instant {
        self.release_at
    }

    pub fn burst(&self, rate: u64, mss: u64) -> u64 {
        burst_size(rate, mss).max(self.unpaced).min(MAX_BURST)
    }

    /// The bursts that are due by now. They would leave back to back, and cost less as one.
    pub fn bursts_due(&self, now: Instant, rate: u64, mss: u64) -> u64 {
        let late = now.since(self.release_at) * u32::from(!self.was_resting);
        let owed = (late.as_secs_f64() * rate as f64) as u64;
        (1 + owed / burst_size(rate, mss)).min(MAX_MERGED)
    }

    /// Nothing waits for the pacer, so the time from now on is not lost to a late timer.
    pub fn rest(&mut self) {
        self.was_resting = true;
    }

    pub fn is_resting(&self) -> bool {
        self.was_resting
    }

    /// Whether data has waited for longer than can be made up for.
    pub fn is_too_late(&self, now: Instant) -> bool {
        !self.was_resting && self.unpaced == 0 && now.since(self.release_at) > MAX_CATCH_UP
    }

    pub fn on_sent(&mut self, now: Instant, bytes: u64, rate: u64) {
        if self.unpaced >= bytes {
            self.unpaced -= bytes;
            return;
        }
        self.unpaced = 0;
        let credit = if std::mem::take(&mut self.was_resting) {
            RESUME_CREDIT
        } else {
            MAX_CATCH_UP
        };
        let cost = Duration::from_nanos(bytes * 1_000_000_000 / rate.max(1));
        self.release_at = self.release_at.max(now.saturating_sub(credit)) + cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 1,000-byte bursts at 1 MB/s for a second, waking only every `tick`.
    fn bytes_sent(tick: Duration, rests: bool) -> u64 {
        let (mut pacer, mut now, mut sent) = (Pacer::new(0), Instant::ZERO, 0);
        while now <= Instant::ZERO + Duration::from_secs(1) {
            while pacer.release_at() <= now {
                pacer.on_sent(now, 1000, 1_000_000);
                sent += 1000;
            }
            if rests {
                pacer.rest();
            }
            now += tick;
        }
        sent
    }

    #[test]
    fn late_timers_cost_no_rate_and_idle_time_earns_no_burst() {
        assert_eq!(bytes_sent(Duration::from_millis(1), false), 1_001_000);
        assert_eq!(bytes_sent(Duration::from_millis(20), false), 1_001_000);
        assert_eq!(bytes_sent(Duration::from_millis(20), true), 51_000);
    }
}
