//! What `auto` remembers of one path.

use crate::model::{Limits, TRAIN_SEGMENTS};
use crate::{Ack, Flight, Instant, Path};

/// Few enough to follow a change within a few objects, and enough that one stall does not bar a path.
const SAMPLES: usize = 5;
/// [`History::stall`] is multiplied by this each time the path starts from idle.
const STALL_FADE: f64 = 0.98;
/// A delayed ACK covers this many bytes, whose time on the link is no stall.
const BYTES_PER_ACK: u64 = 3000;

/// A link that sends in grants stalls for up to this many seconds, which its round trips already show.
const LONGEST_GRANT: f64 = 0.01;

pub(super) fn seconds(later: Instant, earlier: Instant) -> f64 {
    later.as_nanos().saturating_sub(earlier.as_nanos()) as i64 as f64 * 1e-9
}

/// The ACKs of what left within one round trip.
#[derive(Clone, Copy, Debug, Default)]
struct Round {
    began_at: Instant,
    bytes: u64,
    stall: f64,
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
    /// The stall that two of the last five rounds with a train in them have reached.
    pub usual_stall: f64,
    /// The longest stall in each of those rounds, the newest first.
    stalls: [f64; SAMPLES],
    round: Round,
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
        if ack.sent_at > self.round.began_at {
            self.begin_round(ack.now);
        }
        self.round.bytes += ack.bytes;
        if overdue > self.round.stall && self.rate > 0.0 && self.base_rtt > 0.0 {
            let stall = overdue - ack.bytes.min(BYTES_PER_ACK) as f64 / self.rate;
            self.round.stall = self.round.stall.max(stall);
            self.stall = self.stall.max(stall);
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

    fn begin_round(&mut self, now: Instant) {
        let ended = std::mem::replace(
            &mut self.round,
            Round {
                began_at: now,
                ..Round::default()
            },
        );
        // A lone packet seldom meets the stall that a train would.
        if ended.bytes > 2 * BYTES_PER_ACK {
            self.stalls.rotate_right(1);
            self.stalls[0] = ended.stall;
            let mut sorted = self.stalls;
            sorted.sort_unstable_by(f64::total_cmp);
            self.usual_stall = Some(sorted[SAMPLES - 2])
                .filter(|&stall| stall > LONGEST_GRANT)
                .unwrap_or(0.0);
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
