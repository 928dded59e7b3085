//! What `auto` remembers of one path.

use crate::model::{Limits, TRAIN_SEGMENTS};
use crate::{Ack, Flight, Instant, Path};

/// Few enough to follow a change within a few objects, and enough that one stall does not bar a path.
const SAMPLES: usize = 5;
/// [`History::stall`] is multiplied by this each time the path starts from idle.
const STALL_FADE: f64 = 0.98;
/// A delayed ACK covers this many bytes, whose time on the link is no stall.
const BYTES_PER_ACK: u64 = 3000;

pub(super) fn seconds(later: Instant, earlier: Instant) -> f64 {
    later.as_nanos().saturating_sub(earlier.as_nanos()) as i64 as f64 * 1e-9
}

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// The median round trip of a segment that meets no queue of ours, in seconds. Zero until measured.
    pub base_rtt: f64,
    /// How much longer it takes on average when it does take longer.
    pub spread: f64,
    /// The newest first.
    samples: [f64; SAMPLES],
    sample_count: usize,
    sampled_at: Instant,
    /// Nothing in flight left before this.
    pub oldest_sent_at: Instant,
    /// When the path last had a train in flight.
    pub measured_at: Option<Instant>,
    /// Link rate in the last snapshot, to take a segment's own transmission time off its sample.
    rate: f64,
    is_idle: bool,
    last_ack_at: Instant,
    /// The longest that an ACK has lately been overdue, in seconds.
    pub stall: f64,
}

impl History {
    #[inline]
    pub fn observe(&mut self, now: Instant, path: &Path) {
        self.rate = path.link_rate as f64;
        self.is_idle = path.in_flight == 0;
        if path.in_flight >= (TRAIN_SEGMENTS - 2) * path.mss {
            self.measured_at = Some(now);
        }
        // A sample that came without an ACK of data is the transport's probe of an idle path.
        if path.rtt_sampled_at > self.sampled_at.max(path.last_acked_at) {
            self.sample(path.rtt_sampled_at, path.latest_rtt.as_secs_f64());
        }
    }

    fn sample(&mut self, now: Instant, rtt: f64) {
        self.sampled_at = now;
        self.samples.rotate_right(1);
        self.samples[0] = rtt;
        self.sample_count = (self.sample_count + 1).min(SAMPLES);
        let mut sorted = self.samples;
        let sorted = &mut sorted[..self.sample_count];
        sorted.sort_unstable_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2];
        let excess: f64 = sorted
            .iter()
            .map(|sample| (sample - median).clamp(0.0, median))
            .sum();
        self.base_rtt = median;
        self.spread = excess / (SAMPLES / 2) as f64;
    }

    #[inline]
    pub fn on_ack(&mut self, ack: &Ack) {
        self.oldest_sent_at = self.oldest_sent_at.max(ack.sent_at);
        let overdue = (seconds(ack.now, ack.sent_at) - self.base_rtt)
            .at_most(seconds(ack.now, self.last_ack_at));
        self.last_ack_at = ack.now;
        if overdue > self.stall && self.rate > 0.0 && self.base_rtt > 0.0 {
            self.stall = self
                .stall
                .max(overdue - ack.bytes.min(BYTES_PER_ACK) as f64 / self.rate);
        }
        let led_its_flight = ack.in_flight_at_send <= ack.bytes;
        if led_its_flight {
            let rtt = seconds(ack.now, ack.sent_at);
            let transmission = if self.rate > 0.0 {
                ack.bytes as f64 / self.rate
            } else {
                0.0
            };
            self.sample(ack.now, (rtt - transmission).max(rtt / 2.0));
        }
    }

    #[inline]
    pub fn on_sent(&mut self, flight: &Flight) {
        if std::mem::take(&mut self.is_idle) {
            self.oldest_sent_at = flight.sent_at;
            self.stall *= STALL_FADE;
        }
    }
}
