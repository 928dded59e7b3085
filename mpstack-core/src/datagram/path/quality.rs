//! How long UDP takes on a path: usually, and when it is unlucky.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::datagram::transit::Transit;

/// The highest delay of late counts up to this far above the usual one, and fades over this many seconds.
const MAX_EXCESS: Duration = Duration::from_millis(200);
const EXCESS_MEMORY: f64 = 4.0;
/// Any busy path exceeds its usual delay by this much.
const USUAL_EXCESS: Duration = Duration::from_millis(8);
/// Losses fade over this many seconds. So many packets are assumed to have arrived.
const LOSS_MEMORY: f64 = 20.0;
const PRIOR_PACKETS: f64 = 50.0;
/// Repairs begin to matter at the first of these shares of loss, and at the second they set the
/// 99th percentile.
const LOSS_RANGE: (f64, f64) = (0.004, 0.01);

#[derive(Default)]
pub(super) struct Quality {
    transit: Option<Transit>,
    excess: Duration,
    arrived: f64,
    /// Packets that were found lost together count once, since one repair covers them.
    losses: f64,
    updated_at: Instant,
}

impl Quality {
    /// `is_busy` says whether samples come often. If not, each must count for more.
    pub fn on_sample(&mut self, now: Instant, sample: Transit, is_busy: bool) {
        let elapsed = now.since(self.updated_at).as_secs_f64();
        let kept = |memory: f64| memory / (memory + elapsed);
        let usual = self.transit.unwrap_or(sample);
        let excess = sample.since(usual).min(MAX_EXCESS);
        self.excess = self.excess.mul_f64(kept(EXCESS_MEMORY)).max(excess);
        self.transit = Some(usual.towards(sample, if is_busy { 8 } else { 2 }));
        self.arrived *= kept(LOSS_MEMORY);
        self.losses *= kept(LOSS_MEMORY);
        self.updated_at = now;
    }

    pub fn on_arrived(&mut self) {
        self.arrived += 1.0;
    }

    pub fn on_loss(&mut self) {
        self.losses += 1.0;
    }

    /// The smoothed delay.
    pub fn transit(&self) -> Option<Transit> {
        self.transit
    }

    /// By how much packets have lately exceeded it.
    pub fn excess(&self) -> Duration {
        self.excess
    }

    /// How late a packet may be, if a lost one takes `repair` more. It is twice what was seen, since
    /// a path that is only probed hides most of its faults.
    pub fn risk(&self, repair: Duration) -> Duration {
        let loss = self.losses / (self.arrived + self.losses + PRIOR_PACKETS);
        let weight = (loss - LOSS_RANGE.0) / (LOSS_RANGE.1 - LOSS_RANGE.0);
        2 * (self.excess.saturating_sub(USUAL_EXCESS)).max(repair.mul_f64(weight.clamp(0.0, 1.0)))
    }
}
