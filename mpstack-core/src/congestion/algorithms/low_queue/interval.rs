//! Summaries of the ACKs of about half a round trip. Times are seconds and rates bytes per second.

use mpstack_sched::Instant;

use super::AckInfo;

/// Timers and interrupt moderation blur anything shorter.
const MIN_LENGTH: f64 = 0.008;
/// Two delayed ACKs.
const MIN_SEGMENTS: u64 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Interval {
    pub ended_at: Instant,
    pub length: f64,
    /// The time in which the data arrived, which the reverse direction's queue does not stretch.
    arriving: f64,
    pub delivered: f64,
    /// The least and the mean of the round trips, without the reverse direction's queue.
    pub min_rtt: f64,
    pub mean_rtt: f64,
    pub samples: u32,
    /// The mean of that queue.
    pub reverse_queue: f64,
    /// When the first of the data left.
    pub first_sent_at: Instant,
    /// Whether most of it left while the senders had less than the path would take.
    pub app_limited: bool,
    /// When a path of the group last had too much in flight for its check.
    pub group_draining_at: Instant,
}

impl Interval {
    pub fn rate(&self) -> f64 {
        self.delivered / self.arriving
    }
}

#[derive(Debug, Default)]
pub(super) struct Collector {
    started_at: Instant,
    reverse_at_start: f64,
    delivered: u64,
    app_limited: u64,
    samples: u32,
    min_rtt: f64,
    rtt_sum: f64,
    reverse_sum: f64,
    first_sent_at: Instant,
}

impl Collector {
    /// Returns the interval that ends just before this ACK. Ending there keeps bunches of ACKs whole.
    pub fn on_ack(&mut self, ack: &AckInfo<'_>, mss: u64, rtt: f64) -> Option<Interval> {
        let length = ack.now.since(self.started_at).as_secs_f64();
        let is_complete = length >= MIN_LENGTH.max(rtt / 2.0)
            && self.delivered >= MIN_SEGMENTS * mss
            && self.samples > 0;
        let reverse = match ack.rtt_sample {
            Some(_) => ack.reverse_queue.as_secs_f64(),
            None => self.reverse_at_start,
        };
        let interval = is_complete.then(|| {
            let done = std::mem::take(self);
            let samples = f64::from(done.samples);
            Interval {
                ended_at: ack.now,
                length,
                arriving: (length + done.reverse_at_start - reverse).max(length / 2.0),
                delivered: done.delivered as f64,
                samples: done.samples,
                min_rtt: done.min_rtt,
                mean_rtt: done.rtt_sum / samples,
                reverse_queue: done.reverse_sum / samples,
                first_sent_at: done.first_sent_at,
                app_limited: 2 * done.app_limited > done.delivered,
                group_draining_at: ack.group_draining_at,
            }
        });
        if self.delivered == 0 {
            (self.started_at, self.reverse_at_start) = (ack.now, reverse);
        }
        self.delivered += ack.bytes;
        self.app_limited += u64::from(ack.app_limited) * ack.bytes;
        if let Some(sample) = ack.rtt_sample {
            let rtt = (sample - ack.reverse_queue).as_secs_f64();
            if self.samples == 0 {
                (self.min_rtt, self.first_sent_at) = (rtt, ack.now.saturating_sub(sample));
            }
            self.samples += 1;
            self.min_rtt = self.min_rtt.min(rtt);
            self.rtt_sum += rtt;
            self.reverse_sum += ack.reverse_queue.as_secs_f64();
        }
        interval
    }
}
