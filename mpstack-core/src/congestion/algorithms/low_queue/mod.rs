//! `lowq`: sends at the rate that the bottleneck delivers, and holds its queue at a few milliseconds.
//!
//! While there is a queue, the delivery rate is the link's rate, and pacing a little above or below
//! it steers the queue to its target. Without a queue the estimate grows, faster the longer none
//! appears. The window only bounds the harm when the rate falls. [`overload`] deals with bottlenecks
//! that drop without queueing, [`phase`] with queues that are somebody else's, [`dip`] with links
//! that are far slower for a while, and [`call`] with making room for a call.
//!
//! Times are seconds and rates bytes per second. Constants without a source were chosen on
//! `mpstack-lab sweep`'s random households.

mod call;
mod dip;
mod floor;
mod interval;
mod overload;
mod phase;
mod plateau;

use std::time::Duration;

use mpstack_sched::Instant;

use self::call::Call;
use self::dip::Dip;
use self::floor::Floor;
use self::interval::{Collector, Interval};
use self::overload::{Overload, Sending};
use self::phase::{Cause, Machine, Phase};
use self::plateau::Plateau;
use super::ack_aggregation::AckAggregation;
use super::{
    AckInfo, Controller, MIN_SEGMENTS, PROBE_GAIN, RateSampler, Rtt, STARTUP_GAIN, Window,
    app_limited_gain, startup_pacing_rate,
};
use crate::congestion::pacer::burst_size;

/// The queue to aim for is this long, plus the time of [`TARGET_SEGMENTS`].
const TARGET_TIME: f64 = 0.002;
/// A slower sender thus aims for a longer queue than a faster one, and they converge on equal rates,
/// as in TCP Vegas. Two of these are a burst's own time on the link.
const TARGET_SEGMENTS: f64 = 4.0;
/// On a slow link those take long, and a burst is one segment. So their time is capped at that of
/// this many segments plus [`SLOW_TARGET_TIME`].
const SLOW_TARGET_SEGMENTS: f64 = 1.5;
const SLOW_TARGET_TIME: f64 = 0.015;
/// The target also includes this many times the noise in the RTT samples.
const TARGET_NOISE: f64 = 2.5;
/// That margin, and the one for jitter, end here. On a fading link our own queue looks like noise, so
/// each would feed the other.
const MAX_MARGIN: f64 = 0.05;
/// Past a gigabit the bottleneck is usually a processor, whose time slices look like a queue. So this
/// much more is allowed at twice that rate. Chosen on `mpstack-lab bench`.
const HOST_DELAY: f64 = 0.02;
const HOST_BOUND_RATE: f64 = 125e6;
/// The queue is steered to its target over this many round trips. Fewer would oscillate.
const STEERING_ROUNDS: f64 = 2.5;
/// Bounds on that steering, as multiples of the estimated rate.
const MIN_GAIN: f64 = 0.6;
const MAX_GAIN: f64 = 1.1;
/// A gain below this means a queue well above its target.
const DRAINING: f64 = 0.95;
/// How the estimate grows when the queue is gone, and while half of the target is still there.
const GROWTH: Steps = Steps {
    first: 0.004,
    largest: 0.12,
    acceleration: 1.5,
    lead: 1.3,
};
const NEAR_GROWTH: Steps = Steps {
    first: 0.0002,
    largest: 0.02,
    ..GROWTH
};
/// The same on the way back from a dip: about slow start's pace, up to the rate from before.
const RETURN_GROWTH: Steps = Steps {
    first: 0.04,
    largest: 0.6,
    acceleration: 2.0,
    lead: 2.5,
};
/// A link whose rate varies may now have far more, so the first step is
/// `NOISY_STEP` × (noise − `STEADY_NOISE`) / floor.
const NOISY_STEP: f64 = 0.4;
const STEADY_NOISE: f64 = 0.004;
/// The least weight of one interval's delivery rate in the estimate.
const RATE_WEIGHT: f64 = 0.3;
/// A queue of this many times the target is long, whatever the noise.
const LONG_QUEUE: f64 = 2.0;
/// A queue that lasts this many intervals is standing, whoever limits the senders.
const STANDING_INTERVALS: u8 = 4;
/// In start-up, one interval will do in which a queue of this mean length comes or goes. A sender with
/// a window of its own, such as QUIC, sends in bursts, and start-up's pace piles each up on the link.
const BURST_QUEUE: f64 = 0.04;
/// The window, in bandwidth-delay products: enough that only the pacer limits a steady sender.
const WINDOW_GAIN: f64 = 1.3;
/// Beside a rival the window is this many times the rate times the floor, which is the rival's part
/// of the round trip. The two then settle at about equal windows.
const CONTESTED_WINDOW_GAIN: f64 = 1.5;
/// A check keeps this share of what the empty path holds in flight, or of a contested window.
const CHECK_SHARE: f64 = 0.85;
const CONTESTED_CHECK_SHARE: f64 = 0.25;
const MIN_WINDOW_TIME: f64 = super::MIN_WINDOW_TIME.as_secs_f64();
/// The window allows for at most this much queue on the way back, in case our ACKs are what fills it.
const MAX_REVERSE_QUEUE: f64 = 0.25;
/// And for this much if somebody else fills it.
const MAX_FOREIGN_QUEUE: f64 = 2.0;
/// Trains count once the path has not been filled for this long. They are unreliable in a brief
/// lull among many senders.
const TRAIN_DELAY: f64 = 0.25;
/// Trains are capped at the last sustained rate, plus as much again for each of these since.
const TRAIN_TRUST: f64 = 2.0;
/// A path that delivers this many times what the trains showed has disproved them.
const TRAIN_ERROR: f64 = 1.1;

/// Increases of the estimate in one interval, as shares of it.
struct Steps {
    first: f64,
    largest: f64,
    /// The factor from each step to the next.
    acceleration: f64,
    /// The estimate runs at most this far ahead of what is delivered.
    lead: f64,
}

#[derive(Debug, Default)]
pub(super) struct LowQueue {
    machine: Machine,
    /// What the bottleneck carries. In start-up, a lower bound.
    rate: f64,
    /// The estimate when a queue or loss last lowered it.
    rate_when_full: f64,
    /// The estimate when the path was last filled, and when that was.
    sustained: (f64, Instant),
    /// The pacing gain that steers the queue to its target.
    gain: f64,
    /// The estimate's last step, as a share of it.
    growth: f64,
    reverse_queue: f64,
    /// ACKs of what left before this describe a check, not the path.
    disturbed_until: Instant,
    /// The window before a check or a timeout took it down.
    saved_cwnd: u64,
    has_lost: bool,
    call: Option<Call>,
    /// Intervals in a row with a long queue and a well-used estimate.
    queued_intervals: u8,
    plateau: Plateau,
    collector: Collector,
    dip: Dip,
    floor: Floor,
    overload: Overload,
    aggregation: AckAggregation,
}

impl LowQueue {
    fn is_starting(&self) -> bool {
        self.machine.phase() == Phase::Startup
    }

    fn is_checking(&self) -> bool {
        matches!(self.machine.phase(), Phase::Checking { .. })
    }

    fn has_rival(&self) -> bool {
        matches!(
            self.machine.phase(),
            Phase::Competing { .. }
                | Phase::Checking {
                    cause: Cause::Rival { .. },
                    ..
                }
        )
    }

    fn segment_time(&self, mss: u64) -> f64 {
        mss as f64 / self.rate.max(1.0)
    }

    fn target(&self, mss: u64) -> f64 {
        let segment = self.segment_time(mss);
        TARGET_TIME
            + (TARGET_SEGMENTS * segment).min(SLOW_TARGET_SEGMENTS * segment + SLOW_TARGET_TIME)
            + (TARGET_NOISE * self.floor.noise()).min(MAX_MARGIN)
            + self.floor.jitter(segment).min(MAX_MARGIN)
            + HOST_DELAY * (self.rate / HOST_BOUND_RATE - 1.0).clamp(0.0, 1.0)
    }

    /// Whether `rtt` leaves time for half a segment to cross a link of the estimated rate.
    fn is_delayed(&self, rtt: f64, mss: u64) -> bool {
        rtt - self.floor.lowest() > self.segment_time(mss) / 2.0
    }

    fn queue_stands(&self) -> bool {
        self.queued_intervals >= STANDING_INTERVALS
    }

    /// The queue to steer to. Start-up does without a call's room for jitter, which makes it overshoot.
    fn aim(&self, target: f64, mss: u64) -> f64 {
        match self.call {
            Some(_) if self.is_starting() => call::aim(target, self.floor.noise(), 0.0),
            Some(_) => {
                let spread = self.floor.spread() - self.segment_time(mss);
                call::aim(target, self.floor.noise(), spread)
            }
            None if self.overload.is_shallow() => target / 2.0,
            None => target,
        }
    }

    /// The estimate for senders that do not fill the path. Trains show the line rate, which a policer
    /// may not sustain and ACK aggregation inflates, so the last sustained rate caps them.
    fn rate_from_trains(&self, now: Instant, sampler: &RateSampler) -> f64 {
        let trains = sampler.link_rate() as f64;
        if self.is_starting() {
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
        let target = self.target(window.mss);
        let is_long = interval.min_rtt > self.floor.rtt() + LONG_QUEUE * target;
        let is_used = interval.rate() > self.rate / 2.0;
        self.queued_intervals = match is_long && is_used {
            true => self.queued_intervals.saturating_add(1),
            false => 0,
        };
        // A standing queue shows that the path is full, even if something else limits the senders.
        let is_burst = interval.mean_rtt > self.floor.rtt() + BURST_QUEUE.max(LONG_QUEUE * target)
            && interval.mean_rtt > interval.min_rtt + BURST_QUEUE / 2.0;
        let is_flooded = self.is_starting() && is_used && is_burst;
        interval.app_limited &= !self.queue_stands() && !is_flooded;
        self.follow_reverse_queue(interval.reverse_queue);
        if let Some(call) = &mut self.call {
            call.on_interval(&interval, self.floor.rtt());
        }
        if is_long && !self.has_rival() {
            self.overload.ignore_loss_until(interval.ended_at);
        }
        self.dip.on_interval(&interval);
        let sending = Sending {
            rate: self.rate,
            mss: window.mss as f64,
            is_startup: self.is_starting(),
            has_queue: interval.min_rtt > self.floor.rtt() + target / 2.0,
        };
        let rate_after_loss = self.overload.on_interval(&interval, sending);
        if self.is_checking() {
            self.on_check_interval(&interval, target, window);
        } else {
            self.on_normal_interval(&interval, target, sampler.delivery_rate(), window);
        }
        if let Some(rate) = rate_after_loss {
            (self.rate, self.growth) = (rate, 0.0);
            self.machine.on_overload();
            self.on_full(self.is_delayed(interval.min_rtt, window.mss));
            if let Some(age) = self.dip.age() {
                self.overload.hurry(age);
            }
        }
        self.apply_ceiling();
        if !interval.app_limited {
            self.sustained = (self.rate, interval.ended_at);
        }
    }

    /// Our own ACKs cannot keep twice the queue that the window allows for.
    fn follow_reverse_queue(&mut self, queue: f64) {
        let is_foreign = self.reverse_queue > MAX_REVERSE_QUEUE
            || queue > 2.0 * (MAX_REVERSE_QUEUE + self.floor.rtt());
        self.reverse_queue = queue.min(if is_foreign {
            MAX_FOREIGN_QUEUE
        } else {
            MAX_REVERSE_QUEUE
        });
    }

    /// The estimate is the link's rate. A link that `is_delayed` is slow, and not merely policed.
    fn on_full(&mut self, is_delayed: bool) {
        self.rate_when_full = self.rate;
        self.dip.on_full(self.rate, is_delayed);
    }

    /// If the check shows that the queue was not ours, takes back the response to that queue.
    fn on_check_interval(&mut self, interval: &Interval, target: f64, window: &mut Window) {
        match self
            .machine
            .on_check_interval(interval, &mut self.floor, target)
        {
            Some(Cause::StandingQueue(from)) => {
                self.rate = self.rate.max(from);
                self.on_full(false);
            }
            Some(Cause::Startup) if self.overload.ceiling().is_some() => self.machine.on_overload(),
            _ => {}
        }
        (self.gain, self.disturbed_until) = (1.0, interval.ended_at);
        self.restore_window(window);
    }

    /// Steers the rate, and may end start-up or begin a check of the floor.
    fn on_normal_interval(&mut self, interval: &Interval, target: f64, best: u64, window: &Window) {
        let phase = self.machine.phase();
        self.floor.measure_jitter(interval, target);
        let aim = self.aim(target, window.mss);
        self.steer(interval, best as f64, aim, window.mss);
        if !self.has_rival() {
            self.floor.follow(interval);
        }
        if phase != Phase::Startup {
            (self.machine).on_interval(interval, &self.floor, self.rate, (target, aim));
        } else if self.is_starting() && self.plateau.is_reached(interval, best) {
            self.machine.on_filled();
        }
        if self.is_checking() {
            self.saved_cwnd = window.cwnd;
        }
    }

    /// Keeps the estimate and the pacing rate below the limit that loss has shown, if any.
    fn apply_ceiling(&mut self) {
        if let Some(ceiling) = self.overload.ceiling() {
            if self.rate > ceiling {
                (self.rate, self.growth) = (ceiling, self.growth.min(NEAR_GROWTH.largest));
            }
            self.gain = self.gain.min(ceiling / self.rate);
        }
    }

    /// Returns to the window from before a check or a timeout, unless a check is under way.
    fn restore_window(&mut self, window: &mut Window) {
        if !self.is_checking() {
            window.cwnd = window.cwnd.max(std::mem::take(&mut self.saved_cwnd));
        }
    }

    /// `best` is the highest delivery rate of the last ten round trips.
    fn steer(&mut self, interval: &Interval, best: f64, target: f64, mss: u64) {
        let excess = interval.min_rtt - self.floor.rtt() - target;
        let steering = STEERING_ROUNDS * interval.mean_rtt.max(2.0 * interval.length);
        self.gain = (1.0 - excess / steering).clamp(MIN_GAIN, MAX_GAIN);
        // What is lost at random may have been lost before the bottleneck, and takes none of it.
        let carried = interval.rate() / (1.0 - self.overload.background());
        if interval.app_limited || interval.first_sent_at < self.disturbed_until {
            self.rate = self.rate.max(interval.rate().min(best));
        } else if self.has_rival() {
            // Beside a rival the window sets our share, and delay says nothing.
            (self.rate, self.gain) = (best, PROBE_GAIN);
        } else if excess > 0.0 {
            // A link slower than this would have built a longer queue, so a lower sample is noise.
            let least = self.rate / (1.0 + 2.0 * excess / interval.length);
            let is_settled = !self.is_starting() && self.growth < GROWTH.largest;
            let weight = match is_settled {
                true => (RATE_WEIGHT + excess / interval.mean_rtt).min(1.0),
                false => 1.0,
            };
            self.rate += weight * (carried.max(least) - self.rate);
            let may_be_noise = excess < self.floor.noise();
            self.growth *= if may_be_noise { 0.5 } else { 0.0 };
            self.machine.on_filled();
            self.on_full(true);
        } else if !self.is_starting() {
            let followed = self.rate + RATE_WEIGHT * (carried.min(best) - self.rate);
            self.grow(interval, excess > -target / 2.0, best, mss);
            self.rate = self.rate.max(followed);
        }
    }

    /// Raises the estimate by a step, which is small if the queue `is_near` its target.
    fn grow(&mut self, interval: &Interval, is_near: bool, best: f64, mss: u64) {
        let is_delayed = self.is_delayed(interval.mean_rtt, mss);
        let usual = (self.dip.rate_to_regain(interval, is_delayed)).filter(|&to| to > self.rate);
        if usual.is_some() && !is_delayed {
            self.overload.lift();
        }
        let steps = match usual {
            _ if is_near => NEAR_GROWTH,
            Some(_) => RETURN_GROWTH,
            None => Steps {
                first: (GROWTH.first)
                    .max(NOISY_STEP * (self.floor.noise() - STEADY_NOISE) / self.floor.rtt()),
                ..GROWTH
            },
        };
        self.accelerate(&steps);
        let delivered = (self.overload.delivery_rate(mss as f64)).map_or(best, |m| m.min(best));
        let most = steps.lead * delivered / (1.0 - self.overload.background());
        let most = usual.map_or(most, |usual| usual.min(most));
        self.rate = (self.rate * (1.0 + self.growth)).min(most).max(self.rate);
    }

    /// Makes the next step of the estimate larger than the last.
    fn accelerate(&mut self, steps: &Steps) {
        let largest = match self.call {
            Some(_) if self.rate < call::CAUTION * self.rate_when_full => call::GROWTH,
            Some(_) => GROWTH.largest,
            None => steps.largest,
        }
        .min(steps.largest);
        self.growth = (self.growth * steps.acceleration)
            .max(steps.first)
            .min(largest);
        if self.overload.is_losing() {
            self.growth = self.growth.min(NEAR_GROWTH.largest);
        }
    }

    fn max_in_flight(&self, mss: u64) -> u64 {
        let rate = self.rate as u64;
        let bytes_in = |time: f64| (self.rate * time.max(MIN_WINDOW_TIME)) as u64;
        let waits = self.reverse_queue + self.floor.spread();
        let bursts = burst_size(rate, mss);
        let flight = match self.machine.phase() {
            Phase::Checking { .. } if self.has_rival() => {
                (CONTESTED_CHECK_SHARE * self.saved_cwnd as f64) as u64
            }
            Phase::Checking { .. } => bytes_in(CHECK_SHARE * (self.floor.lowest() + waits)),
            Phase::Competing { .. } => {
                // The rival's bursts bunch our ACKs too, so only gaps that jitter explains count.
                let jitter = bytes_in(4.0 * self.floor.spread());
                let gaps = self.aggregation.allowance(rate).min(jitter);
                bytes_in(CONTESTED_WINDOW_GAIN * self.floor.rtt() + waits) + gaps + bursts
            }
            Phase::Startup | Phase::Steering => {
                // ACKs that bunch behind a queue of our own are no reason to send more.
                let gaps = u64::from(self.gain > DRAINING) * self.aggregation.allowance(rate);
                let queue = self.aim(self.target(mss), mss);
                let held = |gain: f64| bytes_in(gain * (self.floor.rtt() + waits) + queue) + bursts;
                match &self.call {
                    Some(call) => call.restrain(held(call::WINDOW_GAIN) + gaps / 2),
                    None => held(WINDOW_GAIN) + gaps,
                }
            }
        };
        flight.max(MIN_SEGMENTS * mss)
    }

    fn update_window(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let mss = window.mss;
        let bdp = (self.rate * self.floor.rtt().max(MIN_WINDOW_TIME)) as u64
            + 3 * burst_size(self.rate as u64, mss);
        // Where the path is known to hold this much, pacing spreads a quicker growth out.
        let is_safe = (!self.is_starting() || ack.rate.link_was_full()) && window.cwnd < bdp;
        let grown = match is_safe {
            _ if self.overload.is_suspected() => window.cwnd.saturating_sub(ack.lost / 2),
            true => window.cwnd + 3 * ack.bytes,
            false => window.cwnd + ack.bytes,
        };
        window.cwnd = match self.machine.phase() {
            Phase::Startup if (window.cwnd as f64) < STARTUP_GAIN * bdp as f64 => grown,
            Phase::Startup => window.cwnd.min(grown),
            // A short flight leaves above the rate, and has no time to build a queue.
            Phase::Steering | Phase::Competing { .. }
                if ack.rate.is_app_limited() && self.queued_intervals == 0 =>
            {
                grown.min(self.max_in_flight(mss).max(2 * bdp))
            }
            _ => grown.min(self.max_in_flight(mss)),
        }
        .max(MIN_SEGMENTS * mss);
        // There is no threshold, but schedulers read it to predict growth.
        window.ssthresh = if self.is_starting() {
            u64::MAX
        } else {
            window.cwnd
        };
    }
}

impl Controller for LowQueue {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        self.call.take_if(|call| call.is_over(ack.now));
        let sample = ack.rtt_sample.unwrap_or(ack.rtt.latest());
        // The handshake's round trip met no queue of ours.
        let lowest = if self.floor.lowest() == 0.0 {
            ack.rtt.minimum()
        } else {
            sample
        };
        self.floor.on_sample(ack.now, lowest.as_secs_f64());
        // Intervals grow with jitter but not with our own queue, which would slow the response to it.
        let longest = 2.0 * self.floor.rtt() + 8.0 * self.floor.noise();
        let rtt = ack.rtt.smoothed().as_secs_f64().min(longest);
        if let Some(interval) = self.collector.on_ack(ack, window.mss, rtt) {
            self.on_interval(interval, ack.rate, window);
        }
        if (ack.app_limited && !self.queue_stands()) || self.is_starting() {
            self.rate = self.rate_from_trains(ack.now, ack.rate);
        }
        self.aggregation.update(ack, self.rate as u64, window.cwnd);
        self.update_window(window, ack);
        if ack.in_flight <= window.cwnd {
            self.machine.on_drained(ack.now);
        }
    }

    fn on_call(&mut self, now: Instant, spare: f64) {
        // Where others set the delay, holding back would not help the call, and would starve the rest.
        if !self.machine.is_pushed(now) {
            self.call.get_or_insert_default().on_datagram(now, spare);
        }
    }

    fn withheld(&self, window: &Window) -> u64 {
        (self.call.as_ref()).map_or(0, |call| call.withheld(window.cwnd))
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
        self.restore_window(window);
    }

    fn on_restart(&mut self, idle: Duration) {
        let rtt = self.floor.rtt().max(MIN_WINDOW_TIME);
        if idle.as_secs_f64() > 2.0 * rtt {
            (self.collector, self.gain, self.queued_intervals) = (Collector::default(), 1.0, 0);
            self.machine.on_idle();
            self.overload.pass_time(idle.as_secs_f64(), rtt);
        }
    }

    fn is_draining(&self) -> bool {
        matches!(self.machine.phase(), Phase::Checking { drained_at: None, cause } if cause != Cause::Startup)
    }

    fn link_rate(&self, sampler: &RateSampler) -> u64 {
        match self.is_starting() {
            true => sampler.link_rate(),
            false => self.rate as u64,
        }
    }

    fn pacing_rate(&self, window: &Window, rtt: &Rtt, sampler: &RateSampler) -> u64 {
        let rate = match self.is_starting() {
            true => sampler.delivery_rate().max(sampler.link_rate()) as f64,
            false => self.rate,
        };
        let is_app_limited = sampler.is_app_limited() && !self.queue_stands();
        let may_be_shallow = self.has_lost && (!self.is_starting() || sampler.link_was_full());
        // Jitter stretches trains too, so they count only while the path has not delivered more.
        let trains_hold =
            sampler.link_was_full() && rate <= TRAIN_ERROR * sampler.link_rate() as f64;
        let paced = if self.is_starting() && !trains_hold {
            let gain = (self.call.as_ref()).map_or(STARTUP_GAIN, |_| call::STARTUP_GAIN);
            startup_pacing_rate(rate, window, rtt) * (gain / STARTUP_GAIN)
        } else if self.is_checking() {
            CHECK_SHARE * rate
        } else if is_app_limited {
            app_limited_gain(sampler, may_be_shallow) * rate
        } else if self.is_starting() {
            PROBE_GAIN * rate
        } else {
            self.gain * rate
        };
        // However low the estimate falls, a segment leaves in each round trip or 100 ms.
        let round = rtt.smoothed().min(rtt.latest()).as_secs_f64();
        paced.max(window.mss as f64 / round.max(0.1)) as u64
    }
}
