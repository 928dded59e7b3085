//! Round-trip time and the retransmission timeout (RFC 6298).

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::quality::FixedState;
use mpstack_sched::Instant;

/// RFC 6298 2.1.
pub(crate) const INITIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The least margin above the smoothed time, as in Linux. It covers the peer's delayed ACK.
const MIN_TIMEOUT_MARGIN: Duration = Duration::from_millis(200);
/// The minimum covers one to two of these.
const MINIMUM_EPOCH: Duration = Duration::from_secs(10);

/// In nanoseconds inside, because this runs for every ACK.
#[derive(Debug)]
pub(crate) struct Rtt {
    smoothed: u64,
    deviation: u64,
    latest: u64,
    minimum: [u64; 2],
    epoch_started: Instant,
    sampled_at: Instant,
    samples: u8,
}

impl Rtt {
    /// Starts from a guess, which the first sample replaces.
    pub fn guess(guess: Duration) -> Self {
        let guess = (guess.as_nanos() as u64).max(1);
        Self {
            smoothed: guess,
            deviation: guess / 2,
            latest: guess,
            minimum: [guess; 2],
            epoch_started: Instant::ZERO,
            sampled_at: Instant::ZERO,
            samples: 0,
        }
    }

    pub fn update(&mut self, now: Instant, sample: Duration) {
        self.samples = self.samples.saturating_add(1);
        // The handshake's sample includes a timeout if one of its packets was lost.
        if self.samples == 1 || (self.samples == 2 && sample * 2 < self.smoothed()) {
            *self = Self {
                epoch_started: now,
                sampled_at: now,
                samples: self.samples,
                ..Self::guess(sample)
            };
            return;
        }
        let sample = (sample.as_nanos() as u64).max(1);
        self.deviation = (3 * self.deviation + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (7 * self.smoothed + sample) / 8;
        self.latest = sample;
        self.sampled_at = now;
        if now.since(self.epoch_started) > MINIMUM_EPOCH {
            self.minimum = [sample, self.minimum[0]];
            self.epoch_started = now;
        }
        self.minimum[0] = self.minimum[0].min(sample);
    }

    /// Takes the average of an estimate of the same path, if that is newer.
    pub fn follow(&mut self, other: &Self) {
        if other.sampled_at > self.sampled_at {
            (self.smoothed, self.deviation) = (other.smoothed, other.deviation);
        }
    }

    /// Drops an average that has gone stale, so that the path gets another chance.
    pub fn reset_to_minimum(&mut self) {
        self.smoothed = self.minimum[0].min(self.minimum[1]);
    }

    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    pub fn deviation(&self) -> Duration {
        Duration::from_nanos(self.deviation)
    }

    pub fn latest(&self) -> Duration {
        Duration::from_nanos(self.latest)
    }

    pub fn minimum(&self) -> Duration {
        Duration::from_nanos(self.minimum[0].min(self.minimum[1]))
    }

    pub fn sampled_at(&self) -> Instant {
        self.sampled_at
    }

    pub fn timeout(&self) -> Duration {
        self.smoothed() + Duration::from_nanos(4 * self.deviation).max(MIN_TIMEOUT_MARGIN)
    }
}

/// RFC 6298 2.5 allows no cap under a minute; [`backed_off`] says why we have one.
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// Doubles `timeout` for each failed attempt, but stops at about 2 s: a link that returns must be
/// noticed soon, and one segment in that time congests nothing.
pub(crate) fn backed_off(timeout: Duration, attempts: u32) -> Duration {
    if attempts == 0 {
        return timeout;
    }
    (timeout * (1 << attempts.min(8))).min((timeout * 2).max(MAX_BACKOFF))
}

/// When a timer that starts at `start` runs out. At the cap it takes half to all of that time, so
/// that a connection's dead paths fall out of step. A host rations its ICMP errors (RFC 1812
/// 4.3.2.8), and in step one path would draw them all, even if its own never arrive.
pub(crate) fn backed_off_from(start: Instant, timeout: Duration, attempts: u32) -> Instant {
    match backed_off(timeout, attempts) {
        MAX_BACKOFF if attempts > 0 => {
            let half = MAX_BACKOFF / 2;
            let jitter = FixedState::default().hash_one(start.as_nanos()) % half.as_nanos() as u64;
            start + half + Duration::from_nanos(jitter)
        }
        delay => start + delay,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_that_start_together_take_turns_at_being_first_once_they_are_capped() {
        let (timeout, gap) = (Duration::from_millis(50), Duration::from_micros(20));
        let starts = (0..100).map(|second| Instant::ZERO + Duration::from_secs(second));
        let overtakes = starts.filter(|&start| {
            assert_eq!(backed_off_from(start, timeout, 2), start + 4 * timeout);
            let capped = backed_off_from(start, timeout, 6);
            assert!((MAX_BACKOFF / 2..=MAX_BACKOFF).contains(&capped.since(start)));
            backed_off_from(start + gap, timeout, 6) < capped
        });
        assert!((30..70).contains(&overtakes.count()));
    }

    #[test]
    fn follows_rfc_6298() {
        let ms = Duration::from_millis;
        let mut rtt = Rtt::guess(ms(5));
        rtt.update(Instant::ZERO, ms(400));
        assert_eq!(
            (rtt.smoothed(), rtt.deviation(), rtt.timeout()),
            (ms(400), ms(200), ms(1200))
        );
        rtt.update(Instant::ZERO, ms(480));
        assert_eq!(
            (rtt.smoothed(), rtt.deviation(), rtt.minimum()),
            (ms(410), ms(170), ms(400))
        );
    }

    #[test]
    fn an_old_minimum_is_forgotten() {
        let mut rtt = Rtt::guess(INITIAL_TIMEOUT);
        rtt.update(Instant::ZERO, Duration::from_millis(10));
        for second in 1..=22 {
            rtt.update(
                Instant::ZERO + Duration::from_secs(second),
                Duration::from_millis(50),
            );
        }
        assert_eq!(rtt.minimum(), Duration::from_millis(50));
    }
}
