//! CUBIC (RFC 9438). Windows are in segments here, as in the RFC.

use std::time::Duration;

use mpstack_sched::Instant;

use super::hystart::HyStart;
use super::{AckInfo, Controller, Window};

/// RFC 9438 5.1.
const C: f64 = 0.4;
/// RFC 9438 4.6.
const BETA: f64 = 0.7;
/// RFC 9438 4.3: the increase that matches Reno's average rate.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

/// One stretch of congestion avoidance.
#[derive(Clone, Copy, Debug)]
struct Epoch {
    started: Instant,
    /// Seconds until the curve reaches the plateau.
    k: f64,
    plateau: f64,
    reno_window: f64,
}

#[derive(Debug, Default)]
pub(super) struct Cubic {
    hystart: HyStart,
    w_max: f64,
    epoch: Option<Epoch>,
    before_loss: (f64, Option<Epoch>),
    last_ack_at: Instant,
    remainder: f64,
}

impl Controller for Cubic {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        let since_last_ack = ack
            .now
            .since(std::mem::replace(&mut self.last_ack_at, ack.now));
        if !ack.may_grow {
            // RFC 9438 5.8: time in which the window went unused does not move the curve.
            return self.on_restart(since_last_ack.min(ack.rtt.smoothed()));
        }
        if window.ssthresh == u64::MAX {
            return self.hystart.on_ack(window, ack);
        }
        if window.in_slow_start() {
            window.cwnd = (window.cwnd + ack.bytes).min(window.ssthresh);
            return;
        }
        let mss = window.mss as f64;
        let (cwnd, acked) = (window.cwnd as f64 / mss, ack.bytes as f64 / mss);
        let plateau = self.w_max.max(cwnd);
        let epoch = self.epoch.get_or_insert_with(|| Epoch {
            started: ack.now,
            k: ((plateau - cwnd) / C).cbrt(),
            plateau,
            reno_window: cwnd,
        });
        epoch.reno_window += if epoch.reno_window < epoch.plateau {
            ALPHA
        } else {
            1.0
        } * acked
            / cwnd;
        let time = (ack.now.since(epoch.started) + ack.rtt.minimum()).as_secs_f64();
        let target = (C * (time - epoch.k).powi(3) + epoch.plateau).clamp(cwnd, 1.5 * cwnd);
        let growth = ((target - cwnd) * acked / cwnd).max((epoch.reno_window - cwnd).min(acked))
            * mss
            + self.remainder;
        self.remainder = growth.fract();
        window.cwnd += growth as u64;
    }

    fn on_congestion(&mut self, _now: Instant, window: &mut Window, used: u64) {
        self.before_loss = (self.w_max, self.epoch.take());
        let cwnd = used as f64 / window.mss as f64;
        // RFC 9438 4.7: a flow that is losing ground gives way faster.
        self.w_max = if cwnd < self.w_max {
            cwnd * (1.0 + BETA) / 2.0
        } else {
            cwnd
        };
        window.reduce_to((used as f64 * BETA) as u64);
    }

    /// RFC 9438 4.8.
    fn on_timeout(&mut self, _window: &mut Window) {
        self.w_max = 0.0;
    }

    fn on_undo(&mut self) {
        (self.w_max, self.epoch) = self.before_loss;
    }

    fn on_restart(&mut self, idle: Duration) {
        if let Some(epoch) = &mut self.epoch {
            epoch.started += idle;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CongestionControl, test_path::TestPath};

    /// K is the cube root of 1,000 * 0.3 / 0.4, which is 9.09 s.
    #[test]
    fn returns_to_the_old_window_after_k_seconds_and_then_probes_beyond() {
        let mut path = TestPath::new(CongestionControl::Cubic, 1000);
        path.lose();
        assert_eq!(path.window.cwnd, 700_000);
        let windows: Vec<f64> = (0..140).map(|_| path.round(100)).collect();
        for (round, expected) in [(45, 963.0), (90, 1000.0), (139, 1047.0)] {
            assert!(
                (windows[round] - expected).abs() < 5.0,
                "round {round}: {}",
                windows[round]
            );
        }
    }
}
