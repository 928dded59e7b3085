//! Fewer acknowledgements for a long stream.
//!
//! One for every second packet (RFC 9293 3.8.6.3) comes to 3% of a download, which fills a slow or
//! fading uplink, and costs a router more than the data does. Paced senders need only a few in each
//! round trip. Each still leaves as a packet arrives, so the round trip that it shows is true.

use std::time::Duration;

use mpstack_sched::Instant;

/// A stream is long after so many packets. Slow start and trains need every ACK.
const LONG_STREAM: u32 = 200;
/// A pause halves the count for each ACK timeout in it. From this it outlasts a few, since ACKs that
/// suddenly double would queue.
const MAX_STREAM: u32 = 32 * LONG_STREAM;
/// The most packets that one acknowledgement covers.
const MAX_PACKETS: u32 = 16;

#[derive(Debug, Default)]
pub(crate) struct AckThinning {
    /// The packets of late, and since the last acknowledgement.
    stream: u32,
    pending: u32,
    arrived_at: Instant,
    acked_at: Instant,
}

impl AckThinning {
    /// So many packets arrive in order. Returns whether their acknowledgement should wait for more.
    /// It is mostly due before the timer that would send it after `max_delay`.
    pub fn may_wait(&mut self, now: Instant, count: u32, max_delay: Duration) -> bool {
        let pause = now.since(std::mem::replace(&mut self.arrived_at, now));
        let halvings = pause.as_nanos() as u64 / (max_delay.as_nanos() as u64).max(1);
        self.stream = ((self.stream >> halvings.min(31)) + count).min(MAX_STREAM);
        self.pending = self.pending.saturating_add(count);
        let waits = self.pending < MAX_PACKETS && now.since(self.acked_at) < max_delay / 2;
        self.stream > LONG_STREAM && waits
    }

    pub fn on_ack_sent(&mut self) {
        (self.pending, self.acked_at) = (0, self.arrived_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many packets each of the last acknowledgements covers, of `count` that come `gap_us` apart.
    fn covered(count: u64, gap_us: u64) -> u32 {
        let (mut thinning, mut covered) = (AckThinning::default(), 0);
        for index in 0..count {
            let now = Instant::from_nanos(1000 * gap_us * index);
            if !thinning.may_wait(now, 1, Duration::from_millis(9)) {
                covered = thinning.pending;
                thinning.on_ack_sent();
            }
        }
        covered
    }

    #[test]
    fn only_a_long_stream_is_thinned_and_then_within_bounds_of_count_and_time() {
        assert_eq!([covered(150, 100), covered(1000, 40_000)], [1, 1]);
        assert_eq!([covered(1000, 100), covered(1000, 1000)], [16, 5]);
    }
}
