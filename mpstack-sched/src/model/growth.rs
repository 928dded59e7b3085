//! How a congestion window grows from round to round when nothing is lost (RFC 5681 3.1).

use crate::Path;

/// A copy of a path's congestion state, in segments, to run forward in time.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    cwnd: u64,
    ssthresh: u64,
}

impl Window {
    /// The state of `path` now.
    #[inline]
    pub fn of(path: &Path) -> Self {
        let cwnd = path.window_segments();
        let ssthresh = if path.cwnd < path.ssthresh {
            path.ssthresh / path.segment()
        } else {
            cwnd
        };
        Self { cwnd, ssthresh }
    }

    /// Moves to the next round: twice the window in slow start, one segment more after it.
    #[inline]
    fn grow(&mut self) {
        self.cwnd = if self.cwnd < self.ssthresh {
            self.cwnd.saturating_mul(2).min(self.ssthresh)
        } else {
            self.cwnd.saturating_add(1)
        };
    }

    /// The segments sent in the `rounds` rounds after this one. It takes one step per round of
    /// slow start, and one for all of congestion avoidance.
    #[inline]
    pub fn sent_in_next(mut self, mut rounds: u64) -> u64 {
        let mut segments = 0u64;
        while rounds > 0 && self.cwnd < self.ssthresh {
            self.grow();
            segments = segments.saturating_add(self.cwnd);
            rounds -= 1;
        }
        let growth = rounds.saturating_mul(rounds.saturating_add(1)) / 2;
        segments
            .saturating_add(rounds.saturating_mul(self.cwnd))
            .saturating_add(growth)
    }
}

/// The rounds after this one that arrive before what another path sends now: those k ≥ 1 for which
/// k·rtt + rtt/2 is below `other_rtt`/2.
#[inline]
pub fn later_rounds_sooner(rtt: u64, other_rtt: u64) -> u64 {
    if other_rtt <= rtt.saturating_mul(3) {
        0
    } else {
        (other_rtt - rtt - 1) / (2 * rtt)
    }
}

/// How fast a path's window has been growing in congestion avoidance. Coupled controls give a
/// weak path far less than Reno's one segment per round, and CUBIC can give it far more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GrowthMeter {
    cwnd: u64,
    bytes_acked: u64,
    /// Segments gained, and the rounds that it took.
    gained: f64,
    rounds: f64,
}

impl Default for GrowthMeter {
    /// Reno's rate, with the weight of one round.
    fn default() -> Self {
        Self {
            cwnd: u64::MAX,
            bytes_acked: 0,
            gained: 1.0,
            rounds: 1.0,
        }
    }
}

impl GrowthMeter {
    /// Older rounds count half.
    const MEMORY: f64 = 32.0;

    #[inline]
    pub fn observe(&mut self, path: &Path) {
        if path.bytes_acked == self.bytes_acked {
            return;
        }
        if !path.in_recovery && (path.ssthresh.max(1)..=path.cwnd).contains(&self.cwnd) {
            self.gained += (path.cwnd - self.cwnd) as f64 / path.segment() as f64;
            self.rounds +=
                path.bytes_acked.saturating_sub(self.bytes_acked) as f64 / self.cwnd as f64;
            if self.rounds > Self::MEMORY {
                (self.gained, self.rounds) = (self.gained / 2.0, self.rounds / 2.0);
            }
        }
        self.cwnd = if path.in_recovery {
            u64::MAX
        } else {
            path.cwnd
        };
        self.bytes_acked = path.bytes_acked;
    }

    /// The window, in segments, one round after it was `cwnd`.
    pub fn next(&self, path: &Path, cwnd: f64) -> f64 {
        let ssthresh = path.ssthresh as f64 / path.segment() as f64;
        if cwnd < ssthresh.floor() {
            ssthresh.min(2.0 * cwnd)
        } else {
            cwnd + self.gained / self.rounds
        }
    }
}
