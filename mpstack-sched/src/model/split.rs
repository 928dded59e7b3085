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
use crate::{MAX_PATHS, Path, PathId};

/// Times this close count as equal, and then the lower slot wins.
const TIE: f64 = 1e-3;

/// When a path will have delivered its next packets, with probability 1 − ε.
#[derive(Clone, Copy)]
pub(crate) struct PathBound<'a> {
    id: PathId,
    curve: &'a DelayCurve,
    mss: u64,
    cwnd: u64,
    in_flight: u64,
    /// P.
    propagation: f64,
    /// E\[rtt\] of equation 8, and its w.
    rtt: f64,
    rtt_margin: f64,
    /// The bound of a full window.
    window_bound: f64,
    /// The time between paced packets. The samples miss it, as they start when a packet leaves.
    pace: f64,
}

impl<'a> PathBound<'a> {
    #[inline]
    pub fn new(path: &Path, curve: &'a DelayCurve) -> Self {
        let cwnd = path.window_segments().min(DelayCurve::MAX_PACKETS);
        let (min_rtt, mss) = (nanos(path.min_rtt).max(1) as f64, path.segment());
        let (window_mean, window_bound) = (curve.mean(cwnd), curve.bound(cwnd));
        Self {
            id: path.id,
            curve,
            mss,
            cwnd,
            in_flight: path.in_flight.div_ceil(mss),
            propagation: min_rtt / 2.0,
            rtt: min_rtt + window_mean,
            rtt_margin: window_bound - window_mean,
            window_bound,
            pace: if path.pacing_rate > 0 {
                mss as f64 * 1e9 / path.pacing_rate as f64
            } else {
                0.0
            },
        }
    }

    /// The first two terms of equation 7.
    #[inline]
    fn rounds(&self, rounds: f64) -> f64 {
        rounds * self.rtt + self.rtt_margin * rounds.sqrt()
    }

    /// Equation 7 plus P, for `packets` behind those in flight.
    #[inline]
    fn time(&self, packets: u64) -> f64 {
        let total = self.in_flight + packets;
        let delay = if total <= self.cwnd {
            self.curve.bound(total)
        } else {
            // The last window is the partial one, and cannot arrive before the one ahead of it.
            let (rounds, last) = (
                ((total - 1) / self.cwnd) as f64,
                (total - 1) % self.cwnd + 1,
            );
            let ahead = self.rounds(rounds - 1.0) + self.window_bound;
            (self.rounds(rounds) + self.curve.bound(last)).max(ahead)
        };
        self.propagation + delay.max(packets as f64 * self.pace)
    }

    /// The inverse of [`time`](Self::time).
    #[inline]
    fn packets_within(&self, time: f64) -> u64 {
        let delay = time - self.propagation;
        let full = if delay < self.window_bound {
            0
        } else if delay < self.window_bound + self.rtt + self.rtt_margin {
            1
        } else {
            // `rounds` is a quadratic in the square root of its argument.
            let (w, left) = (self.rtt_margin, delay - self.window_bound);
            let root = 2.0 * left / (w + (w * w + 4.0 * self.rtt * left).sqrt());
            u64::from((root * root) as u32) + 1
        };
        let partial = self
            .curve
            .packets_within(delay - self.rounds(full as f64), self.cwnd);
        let packets = (full * self.cwnd + partial).saturating_sub(self.in_flight);
        if packets as f64 * self.pace > delay {
            (delay / self.pace) as u64
        } else {
            packets
        }
    }
}

/// The bounds of all the paths.
#[derive(Default)]
pub(crate) struct Split<'a> {
    paths: [Option<PathBound<'a>>; MAX_PATHS],
}

impl<'a> Split<'a> {
    #[inline]
    pub fn add(&mut self, path: PathBound<'a>) {
        self.paths[path.id.index()] = Some(path);
    }

    /// The bound on when `path` delivers its packet number `packet`, counted from one.
    #[inline]
    pub fn time(&self, path: PathId, packet: u64) -> f64 {
        self.paths[path.index()]
            .as_ref()
            .map_or(f64::INFINITY, |path| path.time(packet))
    }

    /// The bytes that all paths deliver before that packet.
    #[inline]
    pub fn sooner(&self, path: PathId, packet: u64) -> u64 {
        let time = self.time(path, packet);
        self.paths.iter().flatten().fold(0, |bytes: u64, other| {
            let packets = match other.id.cmp(&path) {
                std::cmp::Ordering::Less => other.packets_within(time + TIE),
                std::cmp::Ordering::Equal => packet - 1,
                std::cmp::Ordering::Greater => other.packets_within(time - TIE),
            };
            bytes.saturating_add(packets.saturating_mul(other.mss))
        })
    }

    /// The packets of an object of `size` bytes that go on `path`, but no more than `limit`.
    #[inline]
    pub fn share(&self, path: PathId, size: u64, limit: u64) -> u64 {
        if self.sooner(path, limit) < size {
            return limit;
        }
        let (mut fits, mut too_many) = (0, limit);
        while too_many - fits > 1 {
            let middle = fits + (too_many - fits) / 2;
            if self.sooner(path, middle) < size {
                fits = middle
            } else {
                too_many = middle
            }
        }
        fits
    }
}

#[cfg(test)]
mod tests;
