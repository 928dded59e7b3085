//! HyStart++ (RFC 9406): leaves the first slow start when the RTT rises, before the queue overflows.

use std::time::Duration;

use super::{AckInfo, Window};

// RFC 9406 4.3.
const MIN_RTT_THRESHOLD: Duration = Duration::from_millis(4);
const MAX_RTT_THRESHOLD: Duration = Duration::from_millis(16);
const MIN_RTT_DIVISOR: u32 = 8;
const SAMPLES_PER_ROUND: u32 = 8;
const CONSERVATIVE_DIVISOR: u64 = 4;
const CONSERVATIVE_ROUNDS: u32 = 5;

#[derive(Debug, Default)]
pub(super) struct HyStart {
    last_round_min: Option<Duration>,
    round_min: Option<Duration>,
    samples: u32,
    /// In conservative slow start: the RTT that led there, and the rounds spent.
    conservative: Option<(Duration, u32)>,
}

impl HyStart {
    pub fn on_ack(&mut self, window: &mut Window, ack: &AckInfo<'_>) {
        if ack.round_started {
            self.last_round_min = self.round_min.take();
            self.samples = 0;
            if let Some((_, rounds)) = &mut self.conservative {
                *rounds += 1;
                if *rounds >= CONSERVATIVE_ROUNDS {
                    window.ssthresh = window.cwnd;
                    return;
                }
            }
        }
        if let Some(sample) = ack.rtt_sample {
            self.round_min = Some(self.round_min.map_or(sample, |min| min.min(sample)));
            self.samples += 1;
        }
        window.cwnd += if self.conservative.is_some() {
            ack.bytes / CONSERVATIVE_DIVISOR
        } else {
            ack.bytes
        };

        let Some(current) = self.round_min.filter(|_| self.samples >= SAMPLES_PER_ROUND) else {
            return;
        };
        match (self.conservative, self.last_round_min) {
            (Some((baseline, _)), _) if current < baseline => self.conservative = None,
            (None, Some(last))
                if current
                    >= last
                        + (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESHOLD, MAX_RTT_THRESHOLD) =>
            {
                self.conservative = Some((current, 0));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CongestionControl, test_path::TestPath};

    #[test]
    fn a_lasting_rise_ends_slow_start_and_a_passing_one_does_not() {
        for (later_rtt, ends) in [(60, true), (50, false)] {
            let mut path = TestPath::new(CongestionControl::Cubic, 20);
            assert_eq!(path.round(50), 40.0);
            assert_eq!(path.round(60), 40.0 + 8.0 + 32.0 / 4.0);
            for _ in 0..5 {
                path.round(later_rtt);
            }
            assert_eq!(!path.window.in_slow_start(), ends);
        }
    }
}
