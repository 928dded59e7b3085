//! The end of a start-up that met no queue, because one was there before it: the delivery rate
//! has stopped growing. The figures are BBR's.

use super::interval::Interval;

const GROWTH: f64 = 1.25;
/// One more than BBR's, since the rate of a round trip is known only after the next.
const ROUNDS: f64 = 4.0;

#[derive(Debug, Default)]
pub(super) struct Plateau {
    rate: f64,
    /// The round trips since, in which the senders had enough to send.
    rounds: f64,
}

impl Plateau {
    /// `best` is the highest delivery rate of late.
    pub fn is_reached(&mut self, interval: &Interval, best: u64) -> bool {
        if interval.app_limited || best as f64 >= GROWTH * self.rate {
            (self.rate, self.rounds) = (best as f64, 0.0);
        } else {
            self.rounds += (interval.length / interval.mean_rtt).min(1.0);
        }
        let is_reached = self.rounds >= ROUNDS;
        if is_reached {
            self.rounds = 0.0;
        }
        is_reached
    }
}
