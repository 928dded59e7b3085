//! When a path would deliver new data. Times are seconds from now, at the receiver.

use super::history::{History, seconds};
use crate::model::Limits;
use crate::time::nanos;
use crate::{Instant, Path};

fn secs(duration: std::time::Duration) -> f64 {
    nanos(duration) as i64 as f64 * 1e-9
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outlook {
    /// In bytes per second.
    pub rate: f64,
    pub rtt: f64,
    /// The one-way delay, without a queue of ours.
    pub forward: f64,
    /// When all that is in flight will have arrived.
    pub drained: f64,
    /// What its varying delay and its losses may add.
    pub margin: f64,
    /// How late it has lately been at its worst.
    pub bad_luck: f64,
    /// When new data would begin to arrive.
    start: f64,
    /// When the next segment would have arrived, after any wait for the window.
    pub next: f64,
    room: f64,
    /// When the data that the next ACK lets out would begin to arrive.
    refill: f64,
    window: f64,
    grows: bool,
}

impl Outlook {
    #[inline(always)]
    pub fn of(now: Instant, path: &Path, history: &History, unsent: f64, caution: f64) -> Self {
        let min_rtt = secs(path.min_rtt).at_least(1e-6);
        let rtt = history.base_rtt.at_least(min_rtt);
        let forward = rtt - min_rtt / 2.0;
        let window = path.cwnd.max(path.segment()) as f64;
        let mut rate = match (path.link_rate, path.delivery_rate) {
            (0, delivery_rate) => (delivery_rate as f64).at_least(window / rtt),
            (link_rate, _) => link_rate as f64,
        };
        if path.pacing_rate > 0 {
            rate = rate.at_most(path.pacing_rate as f64);
        }
        let per_byte = 1.0 / rate;

        let (mut first_ack, mut last_ack) = (rtt, f64::NEG_INFINITY);
        if path.in_flight > 0 {
            let due = rtt - seconds(now, history.oldest_sent_at);
            // A path that is late tends to stay late for as long again.
            let lateness = (-due)
                .at_most(seconds(now, path.last_acked_at))
                .at_least(0.0);
            first_ack = due.at_least(lateness * caution);
            last_ack = (first_ack + path.in_flight as f64 * per_byte)
                .at_least(rtt - seconds(now, path.last_sent_at));
        }
        // A loss within the last round trip delays the end by about another.
        let exposed = (path.in_flight as f64 + unsent)
            .at_most(rate * rtt)
            .at_most(2.0 * window);
        let lost = path.loss_rate * exposed;
        let risk = history.spread + rtt * lost / (path.segment() as f64 + lost);
        let drained = last_ack - min_rtt / 2.0;
        let start = drained.at_least(forward);
        let refill = first_ack + forward;
        let departure = if path.can_send() {
            start
        } else {
            start.at_least(refill)
        };
        Self {
            rate,
            rtt,
            forward,
            drained,
            margin: caution * risk,
            bad_luck: (3.0 * history.spread).at_least(history.stall),
            start,
            next: departure + path.segment() as f64 * per_byte,
            room: path.room() as f64,
            refill,
            window,
            grows: path.cwnd < path.ssthresh,
        }
    }

    #[inline]
    pub fn cautious_next(&self) -> f64 {
        self.next + self.margin
    }

    /// The new bytes that would have arrived by `time`, if the path were given all it can take.
    #[inline(always)]
    pub fn delivers_by(&self, time: f64) -> f64 {
        let by_rate = ((time - self.start) * self.rate).at_least(0.0);
        let (mut by_window, mut left, mut round) = (self.room, time - self.refill, self.window);
        while by_window < by_rate && left > 0.0 {
            if self.grows && round < self.rate * self.rtt {
                round *= 2.0;
                by_window += round.at_most(left * self.rate);
                left -= self.rtt;
            } else {
                let rounds = (left / self.rtt) as i64 as f64;
                by_window += rounds * round + round.at_most((left - rounds * self.rtt) * self.rate);
                break;
            }
        }
        by_rate.at_most(by_window)
    }
}
