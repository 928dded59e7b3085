//! `lowq`: sends at the rate that the bottleneck delivers, and holds its queue at a few milliseconds.
//!
//! While there is a queue, the delivery rate is the link's rate, and pacing a little above or below
//! it steers the queue to its target. Without a queue the estimate grows, faster the longer none
//! appears. The window only bounds the harm when the rate falls. [`overload`] deals with bottlenecks
//! that drop without queueing, and [`floor`] with queues that are somebody else's.
//!
//! Times are seconds and rates bytes per second. Constants without a source were chosen on
//! `mpstack-lab sweep`'s random households.

mod floor;
mod interval;
mod overload;
mod plateau;

use std::time::Duration;

use mpstack_sched::Instant;

use self::floor::{Cause, Floor};
use self::interval::{Collector, Interval};
use self::overload::{Overload, Sending};
use self::plateau::Plateau;
use super::ack_aggregation::AckAggregation;
use super::{
    AckInfo, Controller, GENTLE_GAIN, HEAD_GAIN, MIN_SEGMENTS, RateSampler, Rtt, STARTUP_GAIN,
    Window,
};
use crate::congestion::pacer::burst_size;

/// The queue to aim for is this long, plus the time of [`TARGET_SEGMENTS`].
const TARGET_TIME: f64 = 0.002;
/// A slower sender thus aims for a longer queue than a faster one, and they converge on equal rates,
/// as in TCP Vegas. Two of these are a burst's own time on the link.
const TARGET_SEGMENTS: f64 = 4.0;
/// On a slow link those take long, and a burst is one segment. So they count for at most this many
/// segments and seconds.
const SLOW_TARGET: (f64, f64) = (1.5, 0.015);
/// And this many times the noise in the measurements.
const TARGET_NOISE: f64 = 2.5;
/// Past a gigabit the bottleneck is usually a processor, whose time slices look like a queue. So this
/// much more is allowed at twice that rate. Chosen on `mpstack-lab bench`.
const HOST_DELAY: f64 = 0.02;
const HOST_BOUND_RATE: f64 = 125e6;
/// The queue is steered to its target over this many round trips. Fewer would oscillate.
const STEERING_ROUNDS: f64 = 2.5;
const MIN_GAIN: f64 = 0.6;
const MAX_GAIN: f64 = 1.1;
/// A gain below this means a queue well above its target.
const DRAINING: f64 = 0.95;
/// The estimate's first and largest step in an interval when the queue is gone, and the same while
/// half of the target is still there.
const GROWTH: (f64, f64) = (0.004, 0.12);
const NEAR_GROWTH: (f64, f64) = (0.0002, 0.02);
/// The factor from each step to the next.
const ACCELERATION: f64 = 1.5;
/// The least weight of one interval's delivery rate in the estimate.
const RATE_WEIGHT: f64 = 0.3;
/// A queue of this many times the target is long, whatever the noise.
const LONG_QUEUE: f64 = 2.0;
/// The estimate runs at most this far ahead of what is delivered.
const MAX_LEAD: f64 = 1.3;
/// A queue that lasts this many intervals is standing, whoever limits the senders.
const STANDING_INTERVALS: u8 = 4;
/// So is one that overflows: the link has fallen far below the estimate, and loses this much for
/// each byte that it delivers.
const OVERFLOW: f64 = 0.5;
/// The gain of a sender that does not fill the path, after its first segments.
const FLIGHT_GAIN: f64 = 1.25;
/// The window, in bandwidth-delay products: enough that only the pacer limits a steady sender.
const WINDOW_GAIN: f64 = 1.3;
/// Beside a rival the window is this many times the rate times the floor, which is the rival's part
/// of the round trip. The two then settle at about equal windows.
const CONTESTED_WINDOW_GAIN: f64 = 1.5;
/// A check keeps this share of what the empty path holds in flight, or of a contested window.
const CHECK_SHARE: f64 = 0.85;
const CONTESTED_CHECK_SHARE: f64 = 0.25;
/// A process cannot answer ACKs faster than it is scheduled, however short the path.
const MIN_WINDOW_TIME: f64 = 0.001;
/// The window makes up for no longer a queue of ACKs, in case our ACKs are what fills it.
const MAX_REVERSE_QUEUE: f64 = 0.25;
/// Trains count once the path has not been filled for this long: a lull in a crowd blurs them.
const TRAIN_DELAY: f64 = 0.25;
/// Trains may claim one more multiple of the last sustained rate for each of these since.
const TRAIN_TRUST: f64 = 2.0;
/// A path that delivers this many times what the trains showed has disproved them.
const TRAIN_ERROR: f64 = 1.1;
/// During a call the queue is steered to this share of its target, the estimate grows by smaller
/// steps, and the window is tighter. Chosen on the lab's `call-loaded` case.
const CALL_TARGET: f64 = 0.25;
const CALL_GROWTH: f64 = 0.03;
const CALL_WINDOW_GAIN: f64 = 1.1;
/// A call is over after this long without a datagram.
const CALL_TIME: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct LowQueue {
    /// What the bottleneck carries. Until [`Self::is_found`], a lower bound.
    rate: f64,
    /// Whether the path has ever been filled.
    is_found: bool,
    /// The estimate when the path was last filled, and when that was.
    sustained: (f64, Instant),
    gain: f64,
    growth: f64,
    reverse_queue: f64,
    /// ACKs of what left before this describe a check, not the path.
    disturbed_until: Instant,
    /// The window before a check or a timeout took it down.
    saved_cwnd: u64,
    has_lost: bool,
    /// When a call last sent, until it is over.
    call_at: Option<Instant>,
    /// Intervals in a row with a long queue and a well-used estimate.
    queued_intervals: u8,
    plateau: Plateau,
    collector: Collector,
    floor: Floor,
    overload: Overload,
    aggregation: AckAggregation,
}

impl LowQueue {
    fn target(&self, mss: u64) -> f64 {
        let segment = mss as f64 / self.rate.max(1.0);
        TARGET_TIME
            + (TARGET_SEGMENTS * segment).min(SLOW_TARGET.0 * segment + SLOW_TARGET.1)
            + TARGET_NOISE * self.floor.noise()
            + self.floor.jitter(segment)
            + HOST_DELAY * (self.rate / HOST_BOUND_RATE - 1.0).clamp(0.0, 1.0)
    }

    fn queue_stands(&self) -> bool {
        self.queued_intervals >= STANDING_INTERVALS
    }

    /// The queue to steer to. Below the noise, the rate would be steered down without end.
    fn aim(&self, target: f64) -> f64 {
        match self.call_at {
            Some(_) => (CALL_TARGET * target).max(self.floor.noise()),
            None if self.overload.is_shallow() => target / 2.0,
            None => target,
        }
    }

    /// The spacing of a short flight's ACKs shows the line's rate, which a policer behind it may
    /// not sustain, and bunched ACKs show any rate at all. So what was sustained overrules it.
    fn rate_for_flights(&self, now: Instant, sampler: &RateSampler) -> f64 {
        let trains = sampler.link_rate() as f64;
        if !self.is_found {
            return trains.max(sampler.delivery_rate() as f64);
        }
        let (sustained, at) = self.sustained;
        let age = now.since(at).as_secs_f64();
        let settled = Duration::from_secs_f64(TRAIN_DELAY.max(4.0 * self.floor.rtt()));
        if sampler.train_ended_at() <= at + settled {
            return self.rate;
        }
        let most = sustained * (1.0 + age / TRAIN_TRUST);
        trains.min(self.overload.ceiling().unwrap_or(most))
    }

    fn on_interval(&mut self, mut interval: Interval, sampler: &RateSampler, window: &mut Window) {
        let (now, mss) = (interval.ended_at, window.mss);
        let target = self.target(mss);
        let is_long = interval.min_rtt > self.floor.rtt() + LONG_QUEUE * target;
        // Senders that something else holds back can keep a queue standing all the same.
        self.queued_intervals = if is_long && interval.lost > OVERFLOW * interval.delivered {
            STANDING_INTERVALS
        } else if is_long && interval.rate() > self.rate / 2.0 {
            self.queued_intervals.saturating_add(1)
        } else {
            0
        };
        interval.app_limited &= !self.queue_stands();
        let interval = &interval;
        self.reverse_queue = interval.reverse_queue.min(MAX_REVERSE_QUEUE);
        if is_long && !self.floor.is_contested() {
            self.overload.excuse(now);
        }
        let sending = Sending {
            rate: self.rate,
            mss: mss as f64,
            is_startup: !self.is_found,
            has_queue: interval.min_rtt > self.floor.rtt() + target / 2.0,
        };
        let verdict = self.overload.on_interval(interval, sending);
        if self.floor.is_checking() {
            match self.floor.on_check_interval(interval, target) {
                Some(Cause::Squeezed(from)) => self.rate = self.rate.max(from),
                Some(Cause::Startup) => self.is_found = self.overload.ceiling().is_some(),
                Some(Cause::Routine) | None => {}
            }
            (self.gain, self.disturbed_until) = (1.0, now);
            if !self.floor.is_checking() {
                window.cwnd = window.cwnd.max(std::mem::take(&mut self.saved_cwnd));
            }
        } else {
            let was_found = self.is_found;
            self.floor.measure_jitter(interval, target);
            self.steer(
                interval,
                sampler.delivery_rate() as f64,
                self.aim(target),
                mss as f64,
            );
            self.is_found |=
                !was_found && self.plateau.is_reached(interval, sampler.delivery_rate());
            if was_found {
                self.floor.on_interval(interval, self.rate, target);
            } else if self.is_found {
                self.floor.check_after_startup();
            }
            if self.floor.is_checking() {
                self.saved_cwnd = window.cwnd;
            }
        }
        if let Some(rate) = verdict {
            (self.rate, self.growth, self.is_found) = (rate, 0.0, true);
        }
        if let Some(ceiling) = self.overload.ceiling() {
            if self.rate > ceiling {
                (self.rate, self.growth) = (ceiling, self.growth.min(NEAR_GROWTH.1));
            }
            self.gain = self.gain.min(ceiling / self.rate);
        }
        if !interval.app_limited {
            self.sustained = (self.rate, now);
        }
    }

    /// `best` is the highest delivery rate of the last ten round trips.
    fn steer(&mut self, interval: &Interval, best: f64, target: f64, mss: f64) {
        let excess = interval.min_rtt - self.floor.rtt() - target;
        let steering = STEERING_ROUNDS * interval.mean_rtt.max(2.0 * interval.length);
        self.gain = (1.0 - excess / steering).clamp(MIN_GAIN, MAX_GAIN);
        // What is lost at random may have been lost before the bottleneck, and takes none of it.
        let carried = interval.rate() / (1.0 - self.overload.background());
        if interval.app_limited || interval.first_sent_at < self.disturbed_until {
            self.rate = self.rate.max(interval.rate().min(best));
        } else if self.floor.is_contested() {
            // Beside a rival the window sets our share, and delay says nothing.
            (self.rate, self.gain) = (best, FLIGHT_GAIN);
        } else if excess > 0.0 {
            // A link that much slower would have built a longer queue, so the rest is noise.
            let least = self.rate / (1.0 + 2.0 * excess / interval.length);
            let is_settled = self.is_found && self.growth < GROWTH.1;
            let weight = match is_settled {
                true => (RATE_WEIGHT + excess / interval.mean_rtt).min(1.0),
                false => 1.0,
            };
            self.rate += weight * (carried.max(least) - self.rate);
            let may_be_noise = excess < self.floor.noise();
            self.growth *= if may_be_noise { 0.5 } else { 0.0 };
            self.is_found = true;
        } else if self.is_found {
            let (first, most) = match excess > -target / 2.0 {
                true => (NEAR_GROWTH.0, NEAR_GROWTH.1),
                false => (GROWTH.0, GROWTH.1),
            };
            let most = self.call_at.map_or(most, |_| most.min(CALL_GROWTH));
            self.growth = (self.growth * ACCELERATION).clamp(first, most);
            if self.overload.is_losing() {
                self.growth = self.growth.min(NEAR_GROWTH.1);
            }
            let delivered = self
                .overload
                .delivery_rate(mss)
                .map_or(best, |mean| mean.min(best));
            let most = MAX_LEAD * delivered / (1.0 - self.overload.background());
            let grown = (self.rate * (1.0 + self.growth)).min(most);
            let followed = self.rate + RATE_WEIGHT * (carried.min(best) - self.rate);
            self.rate = self.rate.max(grown).max(followed);
        }
    }

    /// The most to have in flight.
    fn flight(&self, mss: u64) -> u64 {
        let rate = self.rate as u64;
        let bytes_in = |time: f64| (self.rate * time.max(MIN_WINDOW_TIME)) as u64;
        let waits = self.reverse_queue + self.floor.spread();
        let bursts = burst_size(rate, mss);
        let flight = match (self.floor.is_checking(), self.floor.is_contested()) {
            (true, true) => (CONTESTED_CHECK_SHARE * self.saved_cwnd as f64) as u64,
            (true, false) => bytes_in(CHECK_SHARE * (self.floor.lowest() + waits)),
            (false, true) => {
                // The rival's bursts bunch our ACKs too, so only gaps that jitter explains count.
                let jitter = bytes_in(4.0 * self.floor.spread());
                let gaps = self.aggregation.allowance(rate).min(jitter);
                bytes_in(CONTESTED_WINDOW_GAIN * self.floor.rtt() + waits) + gaps + bursts
            }
            (false, false) => {
                // ACKs that bunch behind a queue of our own are no reason to send more.
                let gaps = u64::from(self.gain > DRAINING) * self.aggregation.allowance(rate);
                let (gain, gaps) = match self.call_at {
                    Some(_) => (CALL_WINDOW_GAIN, gaps / 2),
                    None => (WINDOW_GAIN, gaps),
                };
                let queue = self.aim(self.target(mss));
                bytes_in(gain * (self.floor.rtt() + waits) + queue) + gaps + bursts
            }
        };
        flight.max(MIN_SEGMENTS * mss)
    }

    fn update_window(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let mss = window.mss;
        let holds = (self.rate * self.floor.rtt().max(MIN_WINDOW_TIME)) as u64
            + 3 * burst_size(self.rate as u64, mss);
        // Where the path is known to hold this much, pacing spreads a quicker growth out.
        let is_safe = (self.is_found || ack.rate.link_was_full()) && window.cwnd < holds;
        let grown = match is_safe {
            _ if self.overload.is_suspected() => window.cwnd.saturating_sub(ack.lost / 2),
            true => window.cwnd + 3 * ack.bytes,
            false => window.cwnd + ack.bytes,
        };
        window.cwnd = match self.is_found {
            // A short flight leaves above the rate, and has no time to build a queue.
            true if ack.rate.is_app_limited()
                && self.queued_intervals == 0
                && !self.floor.is_checking() =>
            {
                grown.min(self.flight(mss).max(2 * holds))
            }
            true => grown.min(self.flight(mss)),
            false if (window.cwnd as f64) < STARTUP_GAIN * holds as f64 => grown,
            false => window.cwnd.min(grown),
        }
        .max(MIN_SEGMENTS * mss);
        // There is no threshold, but schedulers read it to predict growth.
        window.ssthresh = if self.is_found { window.cwnd } else { u64::MAX };
    }
}

impl Controller for LowQueue {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        self.call_at.take_if(|at| ack.now.since(*at) > CALL_TIME);
        let sample = ack.rtt_sample.unwrap_or(ack.rtt.latest());
        // The handshake's round trip met no queue of ours.
        let lowest = if self.floor.lowest() == 0.0 {
            ack.rtt.minimum()
        } else {
            sample
        };
        self.floor.on_sample(ack.now, lowest.as_secs_f64());
        // Jitter needs longer intervals. A long queue must not make them so, and delay its own cure.
        let longest = 2.0 * self.floor.rtt() + 8.0 * self.floor.noise();
        let rtt = ack.rtt.smoothed().as_secs_f64().min(longest);
        if let Some(interval) = self.collector.on_ack(ack, window.mss, rtt) {
            self.on_interval(interval, ack.rate, window);
        }
        if (ack.app_limited && !self.queue_stands()) || !self.is_found {
            self.rate = self.rate_for_flights(ack.now, ack.rate);
        }
        self.aggregation.update(ack, self.rate as u64, window.cwnd);
        self.update_window(window, ack);
        if ack.in_flight <= window.cwnd {
            self.floor.on_drained(ack.now);
        }
    }

    fn on_call(&mut self, now: Instant) {
        self.call_at = Some(now);
    }

    fn on_lost(&mut self, bytes: u64, sent_at: Instant) {
        self.overload.on_lost(bytes, sent_at);
    }

    fn on_congestion(&mut self, _now: Instant, _window: &mut Window, _used: u64) {
        self.has_lost = true;
    }

    fn on_timeout(&mut self, window: &mut Window) {
        self.saved_cwnd = self.saved_cwnd.max(window.cwnd);
        self.collector = Collector::default();
    }

    fn on_recovery_end(&mut self, window: &mut Window) {
        if !self.floor.is_checking() {
            window.cwnd = window.cwnd.max(std::mem::take(&mut self.saved_cwnd));
        }
    }

    fn on_restart(&mut self, idle: Duration) {
        if idle.as_secs_f64() > 2.0 * self.floor.rtt() {
            (self.collector, self.gain, self.queued_intervals) = (Collector::default(), 1.0, 0);
            self.floor.on_idle();
            (self.overload).pass_time(idle.as_secs_f64(), self.floor.rtt().max(MIN_WINDOW_TIME));
        }
    }

    fn link_rate(&self, sampler: &RateSampler) -> u64 {
        match self.is_found {
            true => self.rate as u64,
            false => sampler.link_rate(),
        }
    }

    fn pacing_rate(&self, window: &Window, rtt: &Rtt, sampler: &RateSampler) -> u64 {
        let rate = match self.is_found {
            true => self.rate,
            false => sampler.delivery_rate().max(sampler.link_rate()) as f64,
        };
        let is_flight = sampler.is_app_limited() && !self.queue_stands();
        let may_be_shallow = self.has_lost && (self.is_found || sampler.link_was_full());
        // Jitter stretches trains too.
        let trains_hold =
            sampler.link_was_full() && rate <= TRAIN_ERROR * sampler.link_rate() as f64;
        let paced = if !self.is_found && !trains_hold {
            let first_window = window.cwnd.min(10 * window.mss) as f64;
            STARTUP_GAIN * rate.max(first_window / rtt.minimum().as_secs_f64())
        } else if self.floor.is_checking() {
            CHECK_SHARE * rate
        } else if is_flight && sampler.in_head() {
            HEAD_GAIN * rate
        } else if is_flight && may_be_shallow {
            GENTLE_GAIN * rate
        } else if is_flight || !self.is_found {
            FLIGHT_GAIN * rate
        } else {
            self.gain * rate
        };
        // Even a ruined estimate must let something out in each round.
        paced.max(window.mss as f64 / rtt.smoothed().as_secs_f64().max(0.1)) as u64
    }
}
