//! Interrupt moderation for the client's one thread.
//!
//! On real links packets come one by one, and waking for each costs a small router more than the
//! packet does. So a thread that keeps being woken looks at all its devices, sockets and timers once
//! in a period. To the server that is a link with grants of that length.

use std::time::{Duration, Instant};

/// The period is this part of the shortest round trip, up to one of the next two.
const RTT_DIVISOR: u32 = 6;
/// The server takes the period for jitter, and allows a longer queue. So it is long only while nobody
/// has waited for a small message for [`QUIET_TIME`].
const INTERACTIVE_PERIOD: Duration = Duration::from_micros(1250);
const BULK_PERIOD: Duration = Duration::from_millis(4);
const QUIET_TIME: Duration = Duration::from_secs(1);
/// A sleep is about this inexact, so a shorter one gains nothing.
const MIN_PERIOD: Duration = Duration::from_micros(500);
/// The load is judged over this time. A pause ends it, so web objects are never delayed.
const WINDOW: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_millis(20);
/// It starts at so many wake-ups a second, and ends once this share of the periods have none.
const START: f64 = 1000.0;
const END: f64 = 0.5;
/// Reading the round trips visits every connection.
const RTT_LIFETIME: Duration = Duration::from_secs(2);

pub struct Moderation {
    /// While it is on: the period that the round trips allow, and when they were read.
    limit: Option<(Duration, Instant)>,
    woke_at: Instant,
    window_began_at: Instant,
    wakeups: u32,
    /// The count of small messages, and when it last rose.
    messages: (u64, Option<Instant>),
}

impl Moderation {
    pub fn new(now: Instant) -> Self {
        Self {
            limit: None,
            woke_at: now,
            window_began_at: now,
            wakeups: 0,
            messages: (0, None),
        }
    }

    /// `messages` counts the small ones that the daemon has carried.
    pub fn on_wake(&mut self, now: Instant, messages: u64) {
        if now - self.woke_at > PAUSE {
            (self.limit, self.window_began_at, self.wakeups) = (None, now, 0);
        }
        if messages != self.messages.0 {
            self.messages = (messages, Some(now));
        }
        (self.woke_at, self.wakeups) = (now, self.wakeups + 1);
    }

    fn period(&self, now: Instant) -> Duration {
        let most = match self.messages.1 {
            Some(at) if now - at < QUIET_TIME => INTERACTIVE_PERIOD,
            _ => BULK_PERIOD,
        };
        let period = self.limit.map(|(limit, _)| limit.min(most));
        period.filter(|&it| it >= MIN_PERIOD).unwrap_or_default()
    }

    /// The thread has nothing to do. Returns how long it should sleep before it waits for I/O.
    pub fn on_idle(&mut self, now: Instant, rtt: impl FnOnce() -> Option<Duration>) -> Duration {
        let elapsed = now - self.window_began_at;
        if elapsed >= WINDOW {
            let rate = f64::from(self.wakeups) / elapsed.as_secs_f64();
            let is_busy = match self.limit {
                None => rate >= START,
                Some(_) => rate * self.period(now).as_secs_f64() >= END || rate >= START,
            };
            if !is_busy {
                self.limit = None;
            } else if self.limit.is_none_or(|(_, at)| now - at >= RTT_LIFETIME) {
                self.limit = Some((rtt().unwrap_or_default() / RTT_DIVISOR, now));
            }
            (self.window_began_at, self.wakeups) = (now, 0);
        }
        self.period(now).saturating_sub(now - self.woke_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wake-ups in the last second of three. `next` gives the first event after a time, in µs,
    /// and a small message comes every `chat_us`.
    fn wakeups(rtt_micros: u64, chat_us: u64, next: impl Fn(u64) -> u64) -> usize {
        let (start, us) = (Instant::now(), Duration::from_micros);
        let (mut moderation, mut now) = (Moderation::new(start), 0);
        let times = std::iter::from_fn(|| {
            moderation.on_wake(start + us(now), now / chat_us);
            let sleep = moderation.on_idle(start + us(now), || Some(us(rtt_micros)));
            now = next(now).max(now + sleep.as_micros() as u64);
            (now < 3_000_000).then_some(now)
        });
        times.filter(|&at| at >= 2_000_000).count()
    }

    #[test]
    fn a_steady_load_is_served_by_the_clock_unless_its_round_trip_is_short() {
        let counts = [30_000, 6_000, 300].map(|rtt| wakeups(rtt, u64::MAX, |now| now + 200));
        assert_eq!(counts, [250, 1000, 5000]);
    }

    #[test]
    fn a_chat_shortens_the_period() {
        assert_eq!(wakeups(30_000, 300_000, |now| now + 200), 800);
    }

    #[test]
    fn a_light_load_and_objects_with_pauses_never_wait() {
        assert_eq!(wakeups(20_000, u64::MAX, |now| now + 1250), 800);
        let objects = |now: u64| match now % 200_000 {
            ..149_800 => now + 200,
            _ => now.next_multiple_of(200_000),
        };
        assert_eq!(wakeups(20_000, u64::MAX, objects), 3750);
    }
}
