//! The rate at which a subflow's segments have lately crossed their bottleneck.
//!
//! A controller's estimate is smoothed over many segments, which a thin sender takes seconds to
//! send. An application that adapts must learn of a fall sooner. Whenever a segment has queued behind
//! the one before, the time between their ACKs is its own time on the link.

use std::time::Duration;

use mpstack_sched::{Ack, Instant};

/// The average's memory in seconds: a fall shows within a second, and aggregated ACKs still even out.
const MEMORY: f64 = 0.2;
/// Less than two segments would measure mostly noise.
const MIN_BYTES: f64 = 2000.0;
/// The controller's measurement overrules the gauge if it is this much newer.
const GRACE: Duration = Duration::from_millis(150);
/// The gauge is out of date once ACKs have come for this long without giving a sample.
const LIFETIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Gauge {
    last_ack_at: Instant,
    /// ACKs in a row that covered one full segment each.
    lone_acks: u8,
    sampled_at: Instant,
    bytes: f64,
    seconds: f64,
}

impl Gauge {
    pub fn on_ack(&mut self, ack: &Ack, min_rtt: Duration, mss: u64) {
        let before = std::mem::replace(&mut self.last_ack_at, ack.now);
        // The ACK of a lone full segment may have waited for a timer. That cancels out only on a
        // link so slow that all of them do.
        let lone_before = self.lone_acks;
        self.lone_acks = if ack.bytes == mss {
            lone_before.saturating_add(1)
        } else {
            0
        };
        let are_alike = (lone_before, self.lone_acks) == (0, 0) || self.lone_acks > 2;
        // The segment queued behind the one before if, on an empty link, its ACK would have come first.
        if are_alike && ack.sent_at + min_rtt <= before {
            let age = ack.now.since(self.sampled_at).as_secs_f64();
            let kept = MEMORY / (MEMORY + age);
            self.bytes = kept * self.bytes + ack.bytes as f64;
            self.seconds = kept * self.seconds + ack.now.since(before).as_secs_f64();
            self.sampled_at = ack.now;
        }
    }

    pub fn sampled_at(&self) -> Instant {
        self.sampled_at
    }

    /// In bytes per second, unless what the controller measured at `measured_at` is better.
    pub fn rate(&self, measured_at: Instant) -> Option<u64> {
        let is_current = measured_at <= self.sampled_at + GRACE
            && self.last_ack_at <= self.sampled_at + LIFETIME;
        (is_current && self.bytes >= MIN_BYTES && self.seconds > 0.0)
            .then(|| (self.bytes / self.seconds).max(1.0) as u64)
    }
}
