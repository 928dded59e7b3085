//! Slow start, additive increase and halving (RFC 5681). The coupled algorithms change only the increase.

use mpstack_sched::Instant;

use super::{AckInfo, Controller, Sibling, Window};

/// The growth of `own`'s window for each byte acknowledged, in segments.
pub(super) type Increase = fn(own: &Sibling, others: &[Sibling]) -> f64;

pub(super) fn increase(own: &Sibling, _others: &[Sibling]) -> f64 {
    1.0 / own.cwnd
}

pub(super) struct Aimd {
    increase: Increase,
    /// Growth of less than a byte, carried to the next ACK.
    remainder: f64,
}

impl Aimd {
    pub fn new(increase: Increase) -> Self {
        Self {
            increase,
            remainder: 0.0,
        }
    }
}

impl Controller for Aimd {
    fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        if !ack.may_grow {
            return;
        }
        if window.in_slow_start() {
            window.cwnd = (window.cwnd + ack.bytes).min(window.ssthresh);
            return;
        }
        let growth = self.remainder
            + (self.increase)(&ack.own, ack.siblings) * (ack.bytes * window.mss) as f64;
        self.remainder = growth.fract();
        window.cwnd = window
            .cwnd
            .saturating_add_signed(growth as i64)
            .max(2 * window.mss);
        // OLIA can shrink a window, which must not put it back into slow start.
        window.ssthresh = window.ssthresh.min(window.cwnd);
    }

    fn on_congestion(&mut self, _now: Instant, window: &mut Window, used: u64) {
        window.reduce_to(used / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CongestionControl, test_path::TestPath};

    #[test]
    fn doubles_then_halves_then_adds_a_segment_a_round() {
        for algorithm in [
            CongestionControl::Reno,
            CongestionControl::Lia,
            CongestionControl::Olia,
        ] {
            let mut path = TestPath::new(algorithm, 10);
            assert_eq!([path.round(50), path.round(50)], [20.0, 40.0]);
            path.lose();
            assert_eq!(
                [(); 3].map(|()| path.round(50).round()),
                [21.0, 22.0, 23.0],
                "{algorithm}"
            );
        }
    }
}
