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
    /// Epochs for which the estimate is ignored. RFC 7323 5.4 allows other ticks than a
    /// millisecond, and then it keeps running away. After a step of the peer's clock it recovers.
    unusable_epochs: u8,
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
            self.unusable_epochs = self.unusable_epochs.saturating_sub(1);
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
        if self.latest > rtt + Duration::from_millis(10) {
            self.unusable_epochs = 2;
        }
        match self.unusable_epochs {
            0 => self.latest.min(rtt),
            _ => Duration::ZERO,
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
        for tick in 0..12_000 {
            queue.on_timestamp(Instant::ZERO + ms(10 * tick), tick as u32);
            assert!(queue.within(ms(60)).is_zero() || tick < 10);
        }
    }

    #[test]
    fn a_queue_shows_again_after_the_clock_has_stepped() {
        let mut queue = ReverseQueue::default();
        queue.on_timestamp(Instant::ZERO, 5000);
        for second in 1..=90 {
            queue.on_timestamp(Instant::ZERO + ms(1000 * second), 1000 * second as u32);
            assert_eq!(queue.within(ms(60)), Duration::ZERO);
        }
        queue.on_timestamp(Instant::ZERO + ms(91_031), 91_000);
        assert_eq!(queue.within(ms(60)), ms(30));
    }
}
