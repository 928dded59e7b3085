//! Interrupt moderation for the client's one thread.
//!
//! On real links packets come one by one, and waking for each costs a small router more than the
//! packet does. So a thread that keeps being woken looks at all its devices, sockets and timers once
//! in a period. To the server that is a link with grants of that length.

use std::time::{Duration, Instant};

/// The period is this part of the shortest round trip, up to [`MAX_PERIOD`].
const RTT_DIVISOR: u32 = 8;
/// The server takes a longer one for jitter, and allows a longer queue: 2.5 ms cost a keystroke 12.
const MAX_PERIOD: Duration = Duration::from_micros(1500);
/// A sleep is about this inexact, so a shorter one gains nothing.
const MIN_PERIOD: Duration = Duration::from_micros(500);
/// The load is judged over this time. A pause ends it, so web objects are never delayed.
const WINDOW: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_millis(20);
/// Wake-ups in each [`MAX_PERIOD`] at which moderation starts, and below which it ends.
const START: f64 = 1.5;
const END: f64 = 0.5;
/// Reading the round trips visits every connection.
const RTT_LIFETIME: Duration = Duration::from_secs(2);

pub struct Moderation {
    /// Zero while it is off.
    period: Duration,
    period_set_at: Option<Instant>,
    woke_at: Instant,
    window_began_at: Instant,
    wakeups: u32,
}

impl Moderation {
    pub fn new(now: Instant) -> Self {
        Self {
            period: Duration::ZERO,
            period_set_at: None,
            woke_at: now,
            window_began_at: now,
            wakeups: 0,
        }
    }

    pub fn on_wake(&mut self, now: Instant) {
        if now - self.woke_at > PAUSE {
            *self = Self::new(now);
        }
        (self.woke_at, self.wakeups) = (now, self.wakeups + 1);
    }

    /// The thread has nothing to do. Returns how long it should sleep before it waits for I/O.
    pub fn on_idle(&mut self, now: Instant, rtt: impl FnOnce() -> Option<Duration>) -> Duration {
        let elapsed = now - self.window_began_at;
        if elapsed >= WINDOW {
            let load = f64::from(self.wakeups) * MAX_PERIOD.div_duration_f64(elapsed);
            if load < if self.period.is_zero() { START } else { END } {
                (self.period, self.period_set_at) = (Duration::ZERO, None);
            } else if (self.period_set_at).is_none_or(|at| now - at >= RTT_LIFETIME) {
                let period = rtt().map(|rtt| (rtt / RTT_DIVISOR).min(MAX_PERIOD));
                self.period = period.filter(|&it| it >= MIN_PERIOD).unwrap_or_default();
                self.period_set_at = Some(now);
            }
            (self.window_began_at, self.wakeups) = (now, 0);
        }
        self.period.saturating_sub(now - self.woke_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wake-ups in the last second of three. `next` gives the first event after a time, in µs.
    fn wakeups(rtt_micros: u64, next: impl Fn(u64) -> u64) -> usize {
        let (start, us) = (Instant::now(), Duration::from_micros);
        let (mut moderation, mut now) = (Moderation::new(start), 0);
        let times = std::iter::from_fn(|| {
            moderation.on_wake(start + us(now));
            let sleep = moderation.on_idle(start + us(now), || Some(us(rtt_micros)));
            now = next(now).max(now + sleep.as_micros() as u64);
            (now < 3_000_000).then_some(now)
        });
        times.filter(|&at| at >= 2_000_000).count()
    }

    #[test]
    fn a_steady_load_is_served_by_the_clock_unless_its_round_trip_is_short() {
        let packets = |now| now + 200;
        assert!((666..=667).contains(&wakeups(20_000, packets)));
        assert_eq!(wakeups(8_000, packets), 1000);
        assert_eq!(wakeups(300, packets), 5000);
    }

    #[test]
    fn a_light_load_and_objects_with_pauses_never_wait() {
        assert_eq!(wakeups(20_000, |now| now + 1250), 800);
        let objects = |now: u64| match now % 200_000 {
            ..149_800 => now + 200,
            _ => now.next_multiple_of(200_000),
        };
        assert_eq!(wakeups(20_000, objects), 3750);
    }
}
