//! The partition of an object that has the lowest delay bound (Fahmi et al., equations 5 to 7).
//!
//! Each path's bound grows with its share. So the best partition of n packets is the n earliest
//! of all the packets that the paths could deliver, and a path's share is found by bisection: the
//! last of its packets that fewer than n come before. That takes O(log n) steps for two paths and
//! O(m log n) for m.
//!
//! Times are nanoseconds from now.

use super::Limits;
use super::delay::DelayCurve;
use crate::time::nanos;
use crate::{Instant, Path, PathId};

/// Times this close count as equal, and then the lower slot wins.
const TIE: f64 = 1e-3;

/// A path may have so many round trips of its rate in flight, so that the rate can still grow.
const FLIGHT_ROUNDS: f64 = 1.5;
/// It may always have so many nanoseconds and so many packets, for hosts and links that work in batches.
const MIN_FLIGHT_TIME: f64 = 100e6;
const SHORTEST_FLIGHT: u32 = 64;

/// Packets that leave within this time are not split: no prediction is that exact.
const BRIEF: f64 = 100_000.0;

/// When a path will have delivered its next packets, with probability 1 − ε.
///
/// An ACK changes one path, so each keeps what it derived until the input changes.
#[derive(Clone, Debug)]
pub(crate) struct PathBound {
    id: PathId,
    curve: DelayCurve,
    /// The path's MSS, window, bytes in flight and rate, as last seen.
    seen: [u64; 4],
    cwnd: u32,
    in_flight: u32,
    /// The most bytes that the path is given at a time, whatever its window.
    longest_flight: u64,
    /// The paper's P: the one-way propagation delay.
    propagation: f64,
    /// E\[rtt\] of equation 8, and its w.
    rtt: f64,
    rtt_margin: f64,
    /// What equation 7 would count twice. The next window leaves with the first ACK of this one, not
    /// the last, and the partial window has a margin of its own.
    overlap: f64,
    /// Nothing in flight left before this.
    busy_since: Instant,
    /// How long the link has already worked on what is in flight, as far as no ACK has shown it.
    head_start: f64,
    /// The bound of a full window.
    window_bound: f64,
    /// The least time between packets that the pacer and the link allow. The samples miss the
    /// first, as they start when a packet leaves, and the second while no queue has formed.
    pace: f64,
    /// Whether the delay varies too little to blur the measurement of the link's rate.
    is_steady: bool,
}

impl PathBound {
    pub fn new(path: &Path, curve: &DelayCurve) -> Self {
        let is_steady = curve.bound(1) - curve.mean(1) < nanos(path.min_rtt) as f64 / 2.0;
        let mut bound = Self {
            id: path.id,
            curve: curve.clone(),
            seen: [0; 4],
            cwnd: 1,
            in_flight: 0,
            longest_flight: longest_flight(path, curve, is_steady),
            propagation: nanos(path.min_rtt).max(1) as f64 / 2.0,
            rtt: 0.0,
            rtt_margin: 0.0,
            overlap: 0.0,
            busy_since: Instant::ZERO,
            head_start: 0.0,
            window_bound: 0.0,
            pace: 0.0,
            is_steady,
        };
        bound.update(path);
        bound
    }

    /// Takes a newly fitted curve.
    pub fn refit(&mut self, path: &Path, curve: &DelayCurve) {
        *self = Self {
            busy_since: self.busy_since,
            ..Self::new(path, curve)
        };
    }

    #[inline]
    pub fn on_ack(&mut self, sent_at: Instant) {
        self.busy_since = self.busy_since.max(sent_at);
    }

    /// Follows the path to `now`. The paper counts packets in flight as if they had just left, which
    /// would have a far path finish up to a round trip too early.
    #[inline]
    pub fn advance(&mut self, now: Instant, path: &Path) {
        self.update(path);
        if self.in_flight == 0 {
            self.busy_since = now;
        }
        let busy = now.as_nanos().saturating_sub(self.busy_since.as_nanos()) as i64 as f64;
        let on_link = f64::from(self.in_flight) * self.curve.per_packet;
        self.head_start = busy.at_most(2.0 * self.propagation).at_most(on_link);
    }

    #[inline]
    fn update(&mut self, path: &Path) {
        let mss = path.segment();
        let link_rate = path.link_rate.max(path.delivery_rate);
        let rate = match path.pacing_rate {
            rate if path.link_rate == 0 || !self.is_steady => rate,
            0 => link_rate,
            rate => rate.min(link_rate),
        };
        let now = [
            mss,
            path.cwnd.min(self.longest_flight),
            path.in_flight,
            rate,
        ];
        let before = std::mem::replace(&mut self.seen, now);
        let changed = |field: usize| before[field] != now[field] || before[0] != mss;
        let packets = |count: u64| count.min(DelayCurve::MAX_PACKETS.into()) as u32;
        if changed(1) {
            self.cwnd = packets((now[1] / mss).max(1));
            let window_mean = self.curve.mean(self.cwnd);
            self.window_bound = self.curve.bound(self.cwnd);
            // The link works on one window while the ACKs of the last are under way.
            let shared = window_mean.min(2.0 * self.propagation);
            let each_round = shared.min(f64::from(self.cwnd) * self.curve.per_packet);
            self.rtt = 2.0 * self.propagation + window_mean - each_round;
            self.rtt_margin = self.window_bound - window_mean;
            self.overlap = shared - each_round + self.rtt_margin;
        }
        if changed(2) {
            self.in_flight = packets(path.in_flight.div_ceil(mss));
        }
        if changed(3) {
            let rate = rate as f64;
            self.pace = if rate > 0.0 {
                mss as f64 * 1e9 / rate
            } else {
                0.0
            };
        }
    }

    #[inline]
    pub fn mss(&self) -> u64 {
        self.seen[0]
    }

    /// The bytes that the path may be given now.
    #[inline]
    pub fn room(&self) -> u64 {
        self.seen[1].saturating_sub(self.seen[2])
    }

    /// The paper's P.
    #[inline]
    pub fn propagation(&self) -> f64 {
        self.propagation
    }

    fn packets(&self, bytes: u64) -> u32 {
        bytes
            .div_ceil(self.mss())
            .min(DelayCurve::MAX_PACKETS.into()) as u32
    }

    /// When `bytes` in flight will have arrived.
    pub fn arrival_of(&self, bytes: u64) -> f64 {
        self.propagation + self.curve.bound(self.packets(bytes))
    }

    /// When a packet behind `bytes` in flight arrives on average, if the samples have been unlucky.
    pub fn at_best(&self, bytes: u64) -> f64 {
        let ahead = self.packets(bytes);
        let delay = self.curve.mean(ahead + 1) - self.curve.doubt;
        self.propagation + delay.max(f64::from(ahead + 1) * self.pace)
    }

    /// The bytes per nanosecond that its window and pace allow.
    #[inline]
    pub fn rate(&self) -> f64 {
        let cwnd = f64::from(self.cwnd);
        cwnd * self.mss() as f64 / self.rtt.at_least(cwnd * self.pace)
    }

    /// The first two terms of equation 7.
    #[inline]
    fn rounds(&self, rounds: u32) -> f64 {
        let rounds = f64::from(rounds);
        (rounds * self.rtt + self.rtt_margin * rounds.sqrt() - self.overlap).at_least(0.0)
    }

    /// Equation 7 plus P, for `packets` behind those in flight: at least one.
    #[inline(always)]
    pub fn time(&self, packets: u32) -> f64 {
        let total = self.in_flight + packets;
        let delay = if total <= self.cwnd {
            self.curve.bound(total)
        } else {
            // The last window is the partial one, and cannot arrive before the one ahead of it.
            let (rounds, last) = ((total - 1) / self.cwnd, (total - 1) % self.cwnd + 1);
            let ahead = self.rounds(rounds - 1) + self.window_bound;
            (self.rounds(rounds) + self.curve.bound(last)).at_least(ahead)
        };
        self.propagation + (delay - self.head_start).at_least(f64::from(packets) * self.pace)
    }

    /// The inverse of [`time`](Self::time).
    #[inline(always)]
    fn packets_within(&self, time: f64) -> u64 {
        let wait = time - self.propagation;
        let delay = wait + self.head_start;
        let packets = if wait < self.pace {
            return 0;
        } else if delay < self.window_bound {
            self.curve.packets_within(delay, self.cwnd).into()
        } else {
            // `rounds` is a quadratic in the square root of its argument.
            let (w, left) = (self.rtt_margin, delay - self.window_bound + self.overlap);
            let root = 2.0 * left / (w + (w * w + 4.0 * self.rtt * left).sqrt()).at_least(TIE);
            let full = ((root * root) as u32).saturating_add(1);
            let partial = self
                .curve
                .packets_within(delay - self.rounds(full), self.cwnd);
            i64::from(full) * i64::from(self.cwnd) + i64::from(partial)
        };
        let packets = (packets - i64::from(self.in_flight)).max(0);
        (if packets as f64 * self.pace > wait {
            (wait / self.pace) as i64
        } else {
            packets
        }) as u64
    }

    /// The bytes that all of `paths`, this one included, deliver before this path's packet number
    /// `packet`, counted from one.
    #[inline(always)]
    pub fn sooner(&self, paths: &[&Self], packet: u32) -> u64 {
        let time = self.time(packet);
        let mut bytes = u64::from(packet - 1) * self.mss();
        // A plain loop, because the compiler does not inline a fold here.
        for other in paths {
            if other.id == self.id {
                continue;
            }
            let packets = other.packets_within(if other.id < self.id {
                time + TIE
            } else {
                time - TIE
            });
            bytes = bytes.saturating_add(packets.saturating_mul(other.mss()));
        }
        bytes
    }

    /// Whether `packets` follow each other so closely that they may share the fate of the first.
    #[inline]
    pub fn is_brief(&self, packets: u64) -> bool {
        self.pace > 0.0 && packets as i64 as f64 * self.pace < BRIEF
    }

    /// This path's packets in the best partition of `size` bytes, but no more than `limit`.
    pub fn share(&self, paths: &[&Self], size: u64, limit: u64) -> u64 {
        let limit = limit.clamp(1, DelayCurve::MAX_PACKETS.into()) as u32;
        if self.sooner(paths, limit) < size {
            return limit.into();
        }
        let (mut fits, mut too_many) = (0, limit);
        while too_many - fits > 1 {
            let middle = fits + (too_many - fits) / 2;
            if self.sooner(paths, middle) < size {
                fits = middle
            } else {
                too_many = middle
            }
        }
        fits.into()
    }
}

/// What keeps a link busy. More would only wait in its queue, where no later plan can move it to
/// another path, and where an unpaced window may overflow.
fn longest_flight(path: &Path, curve: &DelayCurve, is_steady: bool) -> u64 {
    let rate = match path.link_rate {
        0 => return u64::MAX,
        link_rate if is_steady => link_rate.max(path.delivery_rate),
        _ => path.delivery_rate,
    };
    let round_trip = nanos(path.min_rtt) as f64 + curve.bound(SHORTEST_FLIGHT / 2);
    let time = (FLIGHT_ROUNDS * round_trip).max(MIN_FLIGHT_TIME);
    let bytes = (rate as f64 * 1e-9 * time) as u64;
    bytes.max(path.segment().saturating_mul(SHORTEST_FLIGHT.into()))
}

#[cfg(test)]
mod tests;
