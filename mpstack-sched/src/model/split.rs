//! The partition of an object that has the lowest delay bound (Fahmi et al., equations 5 to 7).
//!
//! Each path's bound grows with its share. So the best partition of n packets is the n earliest
//! of all the packets that the paths could deliver, and a path's share is found by bisection: the
//! last of its packets that fewer than n come before. That takes O(log n) steps for two paths and
//! O(m log n) for m.
//!
//! Times are nanoseconds from now.

use super::delay::DelayCurve;
use crate::time::nanos;
use crate::{Path, PathId};

/// Times this close count as equal, and then the lower slot wins.
const TIE: f64 = 1e-3;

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
    /// P.
    propagation: f64,
    /// E\[rtt\] of equation 8, and its w.
    rtt: f64,
    rtt_margin: f64,
    /// What equation 7 would count twice. The next window leaves with the first ACK of this one, not
    /// the last, and the partial window has a margin of its own.
    overlap: f64,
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
        let mut bound = Self {
            id: path.id,
            curve: curve.clone(),
            seen: [0; 4],
            cwnd: 1,
            in_flight: 0,
            propagation: nanos(path.min_rtt).max(1) as f64 / 2.0,
            rtt: 0.0,
            rtt_margin: 0.0,
            overlap: 0.0,
            window_bound: 0.0,
            pace: 0.0,
            is_steady: curve.bound(1) - curve.mean(1) < nanos(path.min_rtt) as f64 / 2.0,
        };
        bound.update(path);
        bound
    }

    #[inline]
    pub fn update(&mut self, path: &Path) {
        let mss = path.segment();
        let link_rate = path.link_rate.max(path.delivery_rate);
        let rate = match path.pacing_rate {
            rate if path.link_rate == 0 || !self.is_steady => rate,
            0 => link_rate,
            rate => rate.min(link_rate),
        };
        let now = [mss, path.cwnd, path.in_flight, rate];
        let before = std::mem::replace(&mut self.seen, now);
        let changed = |field: usize| before[field] != now[field] || before[0] != mss;
        let packets = |count: u64| count.min(DelayCurve::MAX_PACKETS.into()) as u32;
        if changed(1) {
            self.cwnd = packets(path.window_segments());
            let window_mean = self.curve.mean(self.cwnd);
            self.window_bound = self.curve.bound(self.cwnd);
            self.rtt = 2.0 * self.propagation + window_mean;
            self.rtt_margin = self.window_bound - window_mean;
            self.overlap = window_mean.min(2.0 * self.propagation) + self.rtt_margin;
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

    /// P.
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
        cwnd * self.mss() as f64 / self.rtt.max(cwnd * self.pace)
    }

    /// The first two terms of equation 7.
    #[inline]
    fn rounds(&self, rounds: u32) -> f64 {
        let rounds = f64::from(rounds);
        (rounds * self.rtt + self.rtt_margin * rounds.sqrt() - self.overlap).max(0.0)
    }

    /// Equation 7 plus P, for `packets` behind those in flight: at least one.
    #[inline]
    pub fn time(&self, packets: u32) -> f64 {
        let total = self.in_flight + packets;
        let delay = if total <= self.cwnd {
            self.curve.bound(total)
        } else {
            // The last window is the partial one, and cannot arrive before the one ahead of it.
            let (rounds, last) = ((total - 1) / self.cwnd, (total - 1) % self.cwnd + 1);
            let ahead = self.rounds(rounds - 1) + self.window_bound;
            (self.rounds(rounds) + self.curve.bound(last)).max(ahead)
        };
        self.propagation + delay.max(f64::from(packets) * self.pace)
    }

    /// The inverse of [`time`](Self::time).
    #[inline]
    fn packets_within(&self, time: f64) -> u64 {
        let delay = time - self.propagation;
        let packets = if delay < self.pace {
            return 0;
        } else if delay < self.window_bound {
            self.curve.packets_within(delay, self.cwnd).into()
        } else {
            // `rounds` is a quadratic in the square root of its argument.
            let (w, left) = (self.rtt_margin, delay - self.window_bound + self.overlap);
            let root = 2.0 * left / (w + (w * w + 4.0 * self.rtt * left).sqrt()).max(TIE);
            let full = ((root * root) as u32).saturating_add(1);
            let partial = self
                .curve
                .packets_within(delay - self.rounds(full), self.cwnd);
            i64::from(full) * i64::from(self.cwnd) + i64::from(partial)
        };
        let packets = (packets - i64::from(self.in_flight)).max(0);
        (if packets as f64 * self.pace > delay {
            (delay / self.pace) as i64
        } else {
            packets
        }) as u64
    }

    /// The bytes that all of `paths`, this one included, deliver before this path's packet number
    /// `packet`, counted from one.
    #[inline]
    pub fn sooner(&self, paths: &[&Self], packet: u32) -> u64 {
        let time = self.time(packet);
        let others = paths.iter().filter(|other| other.id != self.id);
        others.fold(u64::from(packet - 1) * self.mss(), |bytes, other| {
            let packets = other.packets_within(if other.id < self.id {
                time + TIE
            } else {
                time - TIE
            });
            bytes.saturating_add(packets.saturating_mul(other.mss()))
        })
    }

    /// This path's packets in the best partition of `size` bytes, but no more than `limit`.
    #[inline]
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

#[cfg(test)]
mod tests;
