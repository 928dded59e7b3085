//! What ACKs tell about a path's rate.
//!
//! The delivery rate is measured over whole round trips, as BBR needs. A sender that writes less than
//! a window at a time never sees the link's rate that way, so the spacing of ACKs within a *train*,
//! a run of segments that queued behind one another at the bottleneck, is measured too.
//!
//! WiFi, cellular and cable links deliver in *bunches*, one for each grant. Only the last segment of a
//! bunch has not waited for its grant, and the last bunch of a train may be part of one, so such a train
//! is measured from the end of its first bunch to the end of its last but one.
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

/// ACKs this far apart belong to different bunches. The shortest grants are a millisecond.
const BUNCH_GAP: Duration = Duration::from_micros(900);
/// A bunch has more segments than a delayed ACK covers, and arrives in a quarter of the gap beside it.
const BUNCH_SEGMENTS: u64 = 2;
const BUNCH_COMPRESSION: u32 = 4;
/// A lower bound on the rate is raised by this factor. A scheduler gives a path no more than its rate,
/// so the link would otherwise never be full, and never be measured.
const BOUND_GAIN: f64 = 1.15;
/// Later trains on a busy path follow one another without a gap, so that their errors cancel.
const FIRST_TRAINS: u64 = 12;
/// A train that arrives within this time, and within its first segment's wait, may be a single bunch.
/// If it would double the estimate, it gives only a lower bound.
const MAX_BUNCH_TIME: Duration = Duration::from_millis(5);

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

/// An ACK within a train.
#[derive(Clone, Copy, Debug)]
struct Mark {
    sent_at: Instant,
    acked_at: Instant,
    /// What the train has delivered up to and with it.
    bytes: u64,
}

/// Segments that queued behind one another at the bottleneck.
#[derive(Clone, Copy, Debug)]
struct Train {
    first: Mark,
    last: Mark,
    /// The ACKs before the first gap and before the latest.
    before_gaps: Option<(Mark, Mark)>,
    /// When the first ACK after the latest gap came.
    resumed_at: Instant,
    is_bunched: bool,
    /// How long its first segment waited on the way, in which the others may have caught up.
    first_wait: Duration,
    /// Whether every segment met a queue, so that the link set their pace.
    always_queued: bool,
    is_head: bool,
    pauses: u32,
}

impl Train {
    fn push(&mut self, sent_at: Instant, acked_at: Instant, bytes: u64, mss: u64) {
        let gap = acked_at.since(self.last.acked_at);
        if gap >= BUNCH_GAP {
            self.is_bunched |= self.ends_in_bunch(gap, mss);
            let first = self.before_gaps.map_or(self.last, |(first, _)| first);
            (self.before_gaps, self.resumed_at) = (Some((first, self.last)), acked_at);
        }
        let bytes = self.last.bytes + bytes;
        self.last = Mark {
            sent_at,
            acked_at,
            bytes,
        };
    }

    /// Whether the ACKs since the latest gap are a bunch, beside a gap of this length.
    fn ends_in_bunch(&self, gap: Duration, mss: u64) -> bool {
        let before = self.before_gaps.map_or(0, |(_, latest)| latest.bytes);
        self.last.bytes - before > BUNCH_SEGMENTS * mss
            && self.last.acked_at.since(self.resumed_at) * BUNCH_COMPRESSION < gap
    }

    /// The ACKs to measure between, and whether the link can have been busy for all of that time.
    fn span(&self, mss: u64) -> (Mark, Mark, bool) {
        match self.before_gaps {
            Some((first, latest))
                if self.is_bunched
                    || self.ends_in_bunch(self.resumed_at.since(latest.acked_at), mss) =>
            {
                match latest.bytes - first.bytes >= MIN_TRAIN_BYTES {
                    true => (first, latest, true),
                    false => (first, self.last, false),
                }
            }
            _ => (self.first, self.last, true),
        }
    }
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
    trains_since_idle: u64,
    mss: u64,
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
        self.mss = mss;
        if was_idle {
            self.trains_since_idle = 0;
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
        if !self.link_was_full && bytes > BUNCH_SEGMENTS * self.mss {
            self.bound_by_first_flight(now, bytes, stamp, min_rtt);
        }
        if let Some(train) = &mut self.train {
            let Train { first, last, .. } = *train;
            let busy_for = last.acked_at.since(first.acked_at);
            // The link stayed busy if this left before the segments ahead of it had drained.
            let queued = sent_at.since(first.sent_at) <= busy_for + TRAIN_TOLERANCE;
            let is_long =
                busy_for >= min_rtt.max(MIN_TRAIN_LIMIT) || train.is_head != stamp.in_head;
            let is_complete = is_long && last.bytes - first.bytes >= MIN_TRAIN_BYTES;
            if (queued || stamp.pauses == train.pauses) && sent_at >= last.sent_at && !is_complete {
                train.always_queued &= met_queue;
                train.pauses = stamp.pauses;
                return train.push(sent_at, now, bytes, self.mss);
            }
            self.end_train();
        }
        let first = Mark {
            sent_at,
            acked_at: now,
            bytes,
        };
        self.train = Some(Train {
            first,
            last: first,
            before_gaps: None,
            resumed_at: now,
            is_bunched: false,
            first_wait: now.since(sent_at).saturating_sub(min_rtt),
            always_queued: met_queue && !stamp.app_limited,
            is_head: stamp.in_head,
            pauses: stamp.pauses,
        });
    }

    /// A flight that arrives in one bunch has no spacing. If it began on an idle path, it still crossed
    /// the link within the time that it took beyond a round trip.
    fn bound_by_first_flight(
        &mut self,
        now: Instant,
        bytes: u64,
        stamp: &Stamp,
        min_rtt: Duration,
    ) {
        let bytes = (self.delivered + bytes - stamp.delivered) as f64;
        let beyond = now.since(stamp.interval_started).saturating_sub(min_rtt);
        let rate = BOUND_GAIN * bytes / (beyond + TRAIN_TOLERANCE).as_secs_f64();
        let began_idle = stamp.delivered_at == stamp.interval_started;
        if began_idle && rate > self.link_rate.max(self.maximum) as f64 {
            // This is no sample, so the first one that comes replaces it.
            (self.train_bytes, self.train_seconds) = (0.0, 0.0);
            (self.link_rate, self.train_ended_at) = (rate as u64, now);
        }
    }

    pub fn end_train(&mut self) {
        let Some(train) = self.train.take() else {
            return;
        };
        let (mut from, to, mut is_whole) = match self.trains_since_idle < FIRST_TRAINS {
            true => train.span(self.mss),
            false => (train.first, train.last, true),
        };
        let length = to.acked_at.since(from.acked_at);
        let is_leap =
            (to.bytes - from.bytes) as f64 > 2.0 * self.link_rate as f64 * length.as_secs_f64();
        if is_leap && length < train.first_wait.min(MAX_BUNCH_TIME) && !train.is_bunched {
            from.acked_at = (from.acked_at).saturating_sub(train.first_wait + TRAIN_TOLERANCE);
            is_whole = false;
        }
        let sending = to.sent_at.since(from.sent_at).as_secs_f64();
        let arriving = to.acked_at.since(from.acked_at).as_secs_f64();
        let (bytes, seconds) = ((to.bytes - from.bytes) as f64, arriving.max(sending));
        if seconds <= 0.0 || bytes < MIN_TRAIN_BYTES as f64 {
            return;
        }
        self.trains_since_idle += u64::from(is_whole);
        if is_whole && (arriving > STRETCH * sending || train.always_queued) {
            // Summing times, not rates, keeps one compressed train from counting for much.
            let age = train.last.acked_at.since(self.train_ended_at).as_secs_f64();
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
        self.train_ended_at = train.last.acked_at;
        self.link_rate = (self.train_bytes / self.train_seconds) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `segments` of 1,000 bytes at once, over a link of 4 MB/s that delivers every `grant`
    /// microseconds, the first time after `phase`. One ACK covers at most `per_ack` segments.
    fn after_burst(segments: u64, grant: u64, phase: u64, per_ack: usize) -> RateSampler {
        let rtt = Duration::from_millis(50);
        let mut sampler = RateSampler::default();
        sampler.on_sent(true, 1000 * segments, 1000);
        let stamp = sampler.stamp(Instant::ZERO, true, 0);
        let arrival =
            |segment: u64| (250 * segment + grant - phase).next_multiple_of(grant) + phase - grant;
        let arrivals: Vec<_> = (0..segments).map(arrival).collect();
        for ack in (arrivals.chunk_by(u64::eq)).flat_map(|bunch| bunch.chunks(per_ack)) {
            let now = Instant::ZERO + rtt + Duration::from_micros(ack[0]);
            let bytes = 1000 * ack.len() as u64;
            sampler.extend_train(now, bytes, &stamp, rtt);
            sampler.on_delivery(now, bytes, Some(&stamp), rtt);
        }
        sampler.end_train();
        sampler
    }

    #[test]
    fn one_short_burst_shows_the_link_rate() {
        let sampler = after_burst(10, 500, 250, 2);
        assert_eq!(sampler.link_rate(), 4_000_000);
        assert_eq!(sampler.delivery_rate(), 10_000 * 4000 / 209);
        assert!(sampler.link_was_full());
    }

    #[test]
    fn grants_do_not_bias_the_rate_wherever_they_fall() {
        for (grant, per_ack) in [(1000, 2), (2000, 64), (8000, 2), (8000, 64)] {
            for phase in (100..grant).step_by(300) {
                let sampler = after_burst(3 * grant / 250, grant, phase, per_ack);
                let error = sampler.link_rate().abs_diff(4_000_000);
                assert!(
                    sampler.link_was_full() && error < 100,
                    "{grant} {phase}: {error}"
                );
            }
        }
    }

    #[test]
    fn a_bunch_whose_acks_are_spaced_by_the_way_back_is_no_sample() {
        let (rtt, us) = (Duration::from_millis(50), Duration::from_micros);
        let mut sampler = RateSampler::default();
        sampler.on_sent(true, 10_000, 1000);
        let stamp = sampler.stamp(Instant::ZERO, true, 0);
        for ack in 0..5 {
            sampler.extend_train(Instant::ZERO + rtt + us(3000 + 20 * ack), 2000, &stamp, rtt);
        }
        sampler.end_train();
        assert!(!sampler.link_was_full() && sampler.link_rate() < 4_000_000);
    }

    #[test]
    fn a_train_within_one_or_two_grants_gives_a_bound_and_no_sample() {
        for phase in (100..5000).step_by(300) {
            let sampler = after_burst(8, 5000, phase, 64);
            let is_bound = (1_000_000..=4_600_000).contains(&sampler.link_rate());
            assert!(is_bound && !sampler.link_was_full(), "{phase}: {sampler:?}");
        }
    }
}
