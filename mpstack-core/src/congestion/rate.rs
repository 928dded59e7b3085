//! What ACKs tell about a path's rate.
//!
//! The delivery rate is measured over whole round trips, as BBR needs. A sender that writes less than
//! a window at a time never sees the link's rate that way, so the spacing of ACKs within a *train*,
//! a run of segments that queued behind one another at the bottleneck, is measured too.
//!
//! The first segments after idle are the *head*. A controller may send them above the known rate.

use std::time::Duration;

use mpstack_sched::Instant;

/// The delivery rate is the maximum over this many rounds in which the sender had data, as in BBR.
const FILTER_ROUNDS: usize = 10;
/// Segments that leave this close together count as sent back to back.
const TRAIN_TOLERANCE: Duration = Duration::from_micros(1200);
/// About three segments. A shorter train would measure mostly noise.
const MIN_TRAIN_BYTES: u64 = 4000;
/// A train is cut once it has lasted a round trip and at least this long, so a busy path gives samples.
const MIN_TRAIN_LIMIT: Duration = Duration::from_millis(10);
/// The head has this many segments, or what the link carries in `1 / HEADS_PER_SECOND` if that is more.
const HEAD_SEGMENTS: u64 = 16;
const HEADS_PER_SECOND: u64 = 500;
/// A train that takes this much longer to arrive than to leave was held back by the link.
const STRETCH: f64 = 1.1;
/// One train counts as at most this many times slower than the estimate, in case it met an outage.
const MAX_SLOWDOWN: f64 = 3.0;
/// Older trains fade over about this many bytes, and over about a second.
const TRAIN_MEMORY: f64 = 100_000.0;

/// The state of delivery when a burst left.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub sent_at: Instant,
    delivered: u64,
    delivered_at: Instant,
    interval_started: Instant,
    pub app_limited: bool,
    /// Whether nothing else was in flight.
    pub into_empty_path: bool,
    in_head: bool,
    pauses: u32,
}

/// Segments that queued behind one another at the bottleneck, from the ACK of the first.
#[derive(Clone, Copy, Debug)]
struct Train {
    first_sent_at: Instant,
    first_acked_at: Instant,
    last_sent_at: Instant,
    last_acked_at: Instant,
    bytes: u64,
    /// Whether every segment met a queue, so that the link set their pace.
    always_queued: bool,
    is_head: bool,
    pauses: u32,
}

#[derive(Debug, Default)]
pub(crate) struct RateSampler {
    delivered: u64,
    delivered_at: Instant,
    interval_started: Instant,
    /// Samples understate the path until this much has been delivered.
    app_limited_until: Option<u64>,
    round_ends: u64,
    round_had_data: bool,
    maxima: [u64; FILTER_ROUNDS],
    maximum: u64,
    train: Option<Train>,
    train_bytes: f64,
    train_seconds: f64,
    link_rate: u64,
    link_was_full: bool,
    /// The bytes of the head that have yet to leave.
    head: u64,
    /// How often the sender has stopped for anything but the pacer.
    pauses: u32,
    train_ended_at: Instant,
}

impl RateSampler {
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// The highest recent delivery rate, in bytes per second.
    pub fn delivery_rate(&self) -> u64 {
        self.maximum
    }

    /// The rate at which trains crossed the bottleneck, in bytes per second.
    pub fn link_rate(&self) -> u64 {
        self.link_rate
    }

    /// Whether the link stretched the last train. If not, [`Self::link_rate`] is only a lower bound.
    pub fn link_was_full(&self) -> bool {
        self.link_was_full
    }

    /// When the last train that counted towards [`Self::link_rate`] had arrived.
    pub fn train_ended_at(&self) -> Instant {
        self.train_ended_at
    }

    pub fn is_app_limited(&self) -> bool {
        self.app_limited_until.is_some()
    }

    /// Starts from what another subflow measured.
    pub fn seed(&mut self, link_rate: u64) {
        if self.link_rate == 0 {
            self.link_rate = link_rate;
            self.link_was_full = true;
        }
    }

    /// Whether the first few segments after a pause are still leaving.
    pub fn in_head(&self) -> bool {
        self.head > 0
    }

    /// Counts new data. Returns whether the head began or ended.
    pub fn on_sent(&mut self, was_idle: bool, bytes: u64, mss: u64) -> bool {
        let was_in_head = self.in_head();
        if was_idle {
            self.head = (HEAD_SEGMENTS * mss).max(self.link_rate / HEADS_PER_SECOND);
        }
        self.head = self.head.saturating_sub(bytes);
        was_idle || was_in_head != self.in_head()
    }

    pub fn on_pause(&mut self) {
        self.pauses = self.pauses.wrapping_add(1);
    }

    pub fn mark_app_limited(&mut self, in_flight: u64) {
        self.app_limited_until = Some(self.delivered + in_flight);
    }

    pub fn stamp(&mut self, now: Instant, was_idle: bool, in_flight: u64) -> Stamp {
        if was_idle {
            self.delivered_at = now;
            self.interval_started = now;
        }
        Stamp {
            sent_at: now,
            delivered: self.delivered,
            delivered_at: self.delivered_at,
            interval_started: self.interval_started,
            app_limited: self.is_app_limited(),
            into_empty_path: in_flight == 0,
            in_head: self.in_head(),
            pauses: self.pauses,
        }
    }

    /// `newest` belongs to the last-sent segment among the `bytes` delivered. Returns whether a new
    /// round trip began.
    pub fn on_delivery(
        &mut self,
        now: Instant,
        bytes: u64,
        newest: Option<&Stamp>,
        min_rtt: Duration,
    ) -> bool {
        self.delivered += bytes;
        self.delivered_at = now;
        self.app_limited_until = self
            .app_limited_until
            .filter(|&until| self.delivered <= until);
        let Some(stamp) = newest else { return false };
        self.interval_started = stamp.sent_at;

        let round_started = stamp.delivered >= self.round_ends;
        if round_started {
            self.round_ends = self.delivered;
            if std::mem::take(&mut self.round_had_data) {
                self.maxima.rotate_right(1);
                self.maxima[0] = 0;
                self.maximum = self.maxima.into_iter().max().unwrap_or(0);
            }
        }
        // ACKs can bunch up, but data cannot arrive faster than it was sent.
        let interval = stamp
            .sent_at
            .since(stamp.interval_started)
            .max(now.since(stamp.delivered_at));
        if interval >= min_rtt {
            let rate = ((self.delivered - stamp.delivered) as f64 / interval.as_secs_f64()) as u64;
            self.round_had_data |= !stamp.app_limited;
            self.maxima[0] = self.maxima[0].max(rate);
            self.maximum = self.maximum.max(rate);
        }
        round_started
    }

    /// Takes the ACK of `bytes` whose last segment left with `stamp`.
    pub fn extend_train(&mut self, now: Instant, bytes: u64, stamp: &Stamp, min_rtt: Duration) {
        let sent_at = stamp.sent_at;
        let met_queue = now.since(sent_at) > min_rtt + min_rtt / 4 + TRAIN_TOLERANCE;
        if let Some(train) = &mut self.train {
            let busy_for = train.last_acked_at.since(train.first_acked_at);
            // The link stayed busy if this left before the segments ahead of it had drained.
            let queued = sent_at.since(train.first_sent_at) <= busy_for + TRAIN_TOLERANCE;
            let is_long =
                busy_for >= min_rtt.max(MIN_TRAIN_LIMIT) || train.is_head != stamp.in_head;
            let is_complete = is_long && train.bytes >= MIN_TRAIN_BYTES;
            if (queued || stamp.pauses == train.pauses)
                && sent_at >= train.last_sent_at
                && !is_complete
            {
                train.always_queued &= met_queue;
                train.bytes += bytes;
                train.pauses = stamp.pauses;
                train.last_sent_at = sent_at;
                train.last_acked_at = now;
                return;
            }
            self.end_train();
        }
        self.train = Some(Train {
            first_sent_at: sent_at,
            first_acked_at: now,
            last_sent_at: sent_at,
            last_acked_at: now,
            bytes: 0,
            always_queued: met_queue && !stamp.app_limited,
            is_head: stamp.in_head,
            pauses: stamp.pauses,
        });
    }

    pub fn end_train(&mut self) {
        let Some(train) = self
            .train
            .take()
            .filter(|train| train.bytes >= MIN_TRAIN_BYTES)
        else {
            return;
        };
        let sending = train.last_sent_at.since(train.first_sent_at).as_secs_f64();
        let arriving = train
            .last_acked_at
            .since(train.first_acked_at)
            .as_secs_f64();
        let (bytes, seconds) = (train.bytes as f64, arriving.max(sending));
        if seconds <= 0.0 {
            return;
        }
        if arriving > STRETCH * sending || train.always_queued {
            // Summing times, not rates, keeps one compressed train from counting for much.
            let age = train.last_acked_at.since(self.train_ended_at).as_secs_f64();
            let kept = TRAIN_MEMORY / (TRAIN_MEMORY + bytes) / (1.0 + age);
            // An outage in the middle of a train is not the link's rate.
            let slowest = self.link_rate as f64 / MAX_SLOWDOWN;
            let seconds = seconds.min(bytes / slowest);
            self.train_bytes = self.train_bytes * kept + bytes;
            self.train_seconds = self.train_seconds * kept + seconds;
            self.link_was_full = true;
        } else if bytes / seconds > self.link_rate as f64 {
            self.link_was_full &= bytes / seconds < STRETCH * self.link_rate as f64;
            (self.train_bytes, self.train_seconds) = (bytes, seconds);
        } else {
            return;
        }
        self.train_ended_at = train.last_acked_at;
        self.link_rate = (self.train_bytes / self.train_seconds) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_short_burst_shows_the_link_rate() {
        let at = |micros| Instant::ZERO + Duration::from_micros(micros);
        let rtt = Duration::from_millis(50);
        let mut sampler = RateSampler::default();
        let stamp = sampler.stamp(at(0), true, 0);
        for pair in 0..5 {
            let now = at(50_000 + pair * 500);
            sampler.on_delivery(now, 2000, Some(&stamp), rtt);
            sampler.extend_train(now, 2000, &stamp, rtt);
        }
        sampler.end_train();
        assert_eq!(sampler.link_rate(), 4_000_000);
        assert_eq!(sampler.delivery_rate(), 10_000 * 1000 / 52);
        assert!(sampler.link_was_full());
    }
}
