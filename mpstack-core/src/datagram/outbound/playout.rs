//! A steady delay for a video call.
//!
//! Its sender takes a delay that rises by 25 ms a second for congestion (draft-ietf-rmcat-gcc 5.4, as
//! Chromium has it). A probe for bandwidth, a turn in a queue or a change of link does that within
//! a few milliseconds. So the far end hands each datagram over at a set time, late enough for nearly
//! all of them, and that delay changes only slowly.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::datagram::transit::Transit;

/// How the delay may change, in seconds per second.
const RISE: f64 = 0.012;
const FALL: f64 = 0.05;
/// How fast the highest delay that was needed is forgotten.
const DECAY: f64 = 0.001;
/// Room above that, for a load that has yet to start or a move to a farther link.
const MARGIN: Duration = Duration::from_millis(20);
/// The most that is added to the fastest path's delay. Beyond it, the sender should notice.
const MAX_ADDED: Duration = Duration::from_millis(60);
/// The delay changes in steps of this time, which keeps its microseconds from being rounded away.
const STEP: Duration = Duration::from_millis(20);

pub(super) struct Playout {
    delay: Transit,
    peak: Transit,
    stepped_at: Instant,
}

impl Playout {
    pub fn new(now: Instant, needed: Transit) -> Self {
        Self {
            delay: needed,
            peak: needed,
            stepped_at: now,
        }
    }

    /// The delay for a datagram that `needed` so long, when the fastest path takes `least`.
    pub fn delay(&mut self, now: Instant, needed: Transit, least: Transit) -> Transit {
        self.peak = self.peak.later(needed);
        let elapsed = now.since(self.stepped_at).min(10 * STEP);
        if elapsed >= STEP {
            let target = (self.peak + MARGIN).earlier(least + MAX_ADDED);
            self.peak = target - MARGIN - elapsed.mul_f64(DECAY);
            self.delay = (target.earlier(self.delay + elapsed.mul_f64(RISE)))
                .later(self.delay - elapsed.mul_f64(FALL))
                .later(least);
            self.stepped_at = now;
        }
        self.delay
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_covers_recurring_peaks_and_never_jumps() {
        let (ms, least) = (Duration::from_millis, Transit::from_micros(u32::MAX - 5000));
        for (peak, settled) in [(20, 38..=40), (500, 58..=60)] {
            let (mut playout, mut last) = (Playout::new(Instant::ZERO, least), least);
            for tick in 0..1000 {
                let needed = least + ms(if tick % 100 == 0 { peak } else { 0 });
                let delay = playout.delay(Instant::ZERO + ms(10 * tick), needed, least);
                assert!(delay.since(last) <= STEP.mul_f64(RISE));
                last = delay;
            }
            assert!(settled.contains(&last.since(least).as_millis()));
        }
    }
}
