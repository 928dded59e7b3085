//! What becomes of a congestion window that the sender does not fill.

use std::time::Duration;

use mpstack_sched::Instant;

use super::algorithms::Window;

/// RFC 7661 4.4.3.
const NON_VALIDATED_PERIOD: Duration = Duration::from_secs(300);

/// What becomes of a congestion window that goes unused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdleRestart {
    /// It is kept, and halved for every 5 minutes without use (RFC 7661).
    #[default]
    Validate,
    /// It is halved for every retransmission timeout spent idle, down to the initial window, as in
    /// Linux by default (RFC 2861).
    Reset,
    /// It is kept for ever.
    Keep,
}

#[derive(Debug)]
pub(crate) struct Validation {
    rule: IdleRestart,
    /// The most in flight in this round and the last.
    peaks: [u64; 2],
    validated_at: Instant,
    decayed_at: Instant,
}

impl Validation {
    pub fn new(rule: IdleRestart) -> Self {
        Self {
            rule,
            peaks: [0; 2],
            validated_at: Instant::ZERO,
            decayed_at: Instant::ZERO,
        }
    }

    fn peak(&self) -> u64 {
        self.peaks[0].max(self.peaks[1])
    }

    /// RFC 7661 4.3: a window is validated while half of it is in use. Only then may it grow.
    pub fn is_used(&self, window: &Window) -> bool {
        2 * self.peak() > window.cwnd
    }

    pub fn on_sent(&mut self, now: Instant, in_flight: u64, window: &Window) {
        let is_first = self.peak() == 0 && self.validated_at == Instant::ZERO;
        self.peaks[0] = self.peaks[0].max(in_flight);
        if is_first || self.is_used(window) {
            self.validated_at = now;
        }
    }

    pub fn on_ack(&mut self, round_started: bool, in_flight: u64) {
        if round_started {
            self.peaks = [in_flight, self.peaks[0]];
        }
    }

    /// RFC 7661 4.4.1: loss in a window that was not in use is answered from what was.
    pub fn window_at_loss(&self, window: &Window) -> u64 {
        if self.rule == IdleRestart::Validate && !self.is_used(window) {
            self.peak()
        } else {
            window.cwnd
        }
    }

    /// Returns whether the window shrank.
    pub fn decay(
        &mut self,
        now: Instant,
        window: &mut Window,
        initial: u64,
        last_sent_at: Instant,
        timeout: Duration,
    ) -> bool {
        let (since, period) = match self.rule {
            IdleRestart::Validate => (self.validated_at, NON_VALIDATED_PERIOD),
            IdleRestart::Reset => (last_sent_at, timeout),
            IdleRestart::Keep => return false,
        };
        let unused = now.since(since.max(self.decayed_at));
        if unused < period || window.cwnd <= initial {
            return false;
        }
        let halvings = (unused.as_nanos() / period.as_nanos()).min(63) as u32;
        self.decayed_at = now;
        window.ssthresh = window.ssthresh.max(window.cwnd / 4 * 3);
        window.cwnd = (window.cwnd >> halvings).max(initial);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_idle(rule: IdleRestart, seconds: u64) -> u64 {
        let mut window = Window {
            cwnd: 160_000,
            ssthresh: 50_000,
            mss: 1000,
        };
        let now = Instant::ZERO + Duration::from_secs(seconds);
        Validation::new(rule).decay(
            now,
            &mut window,
            10_000,
            Instant::ZERO,
            Duration::from_millis(500),
        );
        window.cwnd
    }

    #[test]
    fn each_rule_decays_at_its_own_pace() {
        assert_eq!(
            [1, 299, 301].map(|idle| after_idle(IdleRestart::Validate, idle)),
            [160_000, 160_000, 80_000]
        );
        assert_eq!(
            [0, 1, 60].map(|idle| after_idle(IdleRestart::Reset, idle)),
            [160_000, 40_000, 10_000]
        );
        assert_eq!(after_idle(IdleRestart::Keep, 86_400), 160_000);
    }
}
