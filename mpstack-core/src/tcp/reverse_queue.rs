//! How long the peer's segments queue on their way here, from its timestamps (RFC 6817 2.4).
//!
//! A round trip includes that queue, which is not ours to shorten. The peer's clock has an unknown
//! offset, so each transit time is compared with the lowest lately seen.

use std::time::Duration;

use mpstack_sched::Instant;

/// The lowest covers one to two of these, in which a clock that is 100 ppm off drifts 2 to 4 ms.
const EPOCH: Duration = Duration::from_secs(20);
/// A segment may have left at any time within the millisecond that it names.
const TICK_MICROS: u32 = 1000;

#[derive(Debug, Default)]
pub(crate) struct ReverseQueue {
    /// In microseconds, wrapping: in this epoch and the last.
    lowest: Option<[u32; 2]>,
    epoch_started: Instant,
    latest: Duration,
    /// RFC 7323 5.4 allows other ticks than a millisecond, and then the estimate runs away.
    is_unusable: bool,
}

impl ReverseQueue {
    pub fn on_timestamp(&mut self, now: Instant, value: u32) {
        self.on_micros(now, value.wrapping_mul(TICK_MICROS));
    }

    /// Takes the peer's clock in microseconds.
    pub fn on_micros(&mut self, now: Instant, value: u32) {
        let transit = ((now.as_nanos() / 1000) as u32).wrapping_sub(value);
        let above = |lowest: u32| transit.wrapping_sub(lowest) as i32;
        let age = now.since(self.epoch_started);
        let mut lowest = match self.lowest {
            Some(lowest) if age < EPOCH => lowest,
            Some([last, _]) if age < 2 * EPOCH => [transit, last],
            _ => [transit; 2],
        };
        if age >= EPOCH {
            self.epoch_started = now;
        }
        if above(lowest[0]) < 0 {
            lowest[0] = transit;
        }
        self.lowest = Some(lowest);
        let micros = above(lowest[0]).max(above(lowest[1])) as u32;
        self.latest = Duration::from_micros(micros.saturating_sub(TICK_MICROS).into());
    }

    /// The latest segment's queueing, given the round trip that it completed.
    pub fn within(&mut self, rtt: Duration) -> Duration {
        // Clocks that drift apart stay within the margin.
        self.is_unusable |= self.latest > rtt + Duration::from_millis(10);
        match self.is_unusable {
            true => Duration::ZERO,
            false => self.latest.min(rtt),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn a_queue_shows_whatever_the_offset_and_across_a_wrap() {
        let mut queue = ReverseQueue::default();
        let sent = |millis: u32| (u32::MAX - 50).wrapping_add(millis);
        queue.on_timestamp(Instant::ZERO + ms(10), sent(0));
        queue.on_timestamp(Instant::ZERO + ms(141), sent(100));
        assert_eq!(queue.within(ms(60)), ms(30));
    }

    #[test]
    fn a_slower_clock_is_not_taken_for_a_queue() {
        let mut queue = ReverseQueue::default();
        for tick in 0..50 {
            queue.on_timestamp(Instant::ZERO + ms(10 * tick), tick as u32);
        }
        assert_eq!(queue.within(ms(60)), Duration::ZERO);
    }
}
