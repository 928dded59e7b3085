//! Deep falls of a link's rate, such as a radio's fade, which mostly end as suddenly as they began.
//!
//! The usual steps would take many seconds to climb back, because a slow link's intervals are long.
//! Times are seconds and rates bytes per second.

use mpstack_sched::Instant;

use super::interval::Interval;

/// A link that is full at less than this share of its usual rate is in a dip.
const DEPTH: f64 = 0.25;
/// The usual rate is a mean over this time, pauses included, which outlasts most token buckets.
const SMOOTHING: f64 = 1.0;
/// It fades over this time, since the link may stay slow.
const MEMORY: f64 = 120.0;
/// An interval's rate has to exceed the dip's by this factor to show a faster link.
const RATE_ERROR: f64 = 1.15;

#[derive(Debug, Default)]
pub(super) struct Dip {
    updated_at: Instant,
    mean: f64,
    /// The highest mean of late.
    usual: f64,
    /// Set while the link was last full in a dip.
    low: Option<Low>,
}

#[derive(Clone, Copy, Debug)]
struct Low {
    began_at: Instant,
    rate: f64,
}

impl Dip {
    pub fn on_interval(&mut self, interval: &Interval) {
        let elapsed = interval.ended_at.since(self.updated_at).as_secs_f64();
        self.updated_at = interval.ended_at;
        self.mean = (SMOOTHING * self.mean + interval.delivered) / (SMOOTHING + elapsed);
        self.usual = (self.usual * MEMORY / (MEMORY + elapsed)).max(self.mean);
    }

    /// A queue, or loss, has shown the link to be full at `rate`. A policer adds no delay, and
    /// its limit lasts, so it begins no dip.
    pub fn on_full(&mut self, rate: f64, is_delayed: bool) {
        let began_at = self.low.map(|low| low.began_at);
        self.low = (began_at.or(is_delayed.then_some(self.updated_at)))
            .filter(|_| rate < DEPTH * self.usual)
            .map(|began_at| Low { began_at, rate });
    }

    /// How long the link has been in a dip, if it is in one.
    pub fn age(&self) -> Option<f64> {
        (self.low).map(|low| self.updated_at.since(low.began_at).as_secs_f64())
    }

    /// The rate to climb back to, if `interval` shows that a dip is over: more arrived than the link
    /// carried, or sooner than it could have sent a segment.
    pub fn rate_to_regain(&self, interval: &Interval, is_delayed: bool) -> Option<f64> {
        let is_prompt = !is_delayed && interval.length > interval.mean_rtt;
        let is_over = |low: &Low| is_prompt || interval.rate() > RATE_ERROR * low.rate;
        self.low.filter(is_over).map(|_| self.usual)
    }
}
