//! How a congestion window grows from round to round when nothing is lost (RFC 5681 3.1).

use crate::Path;

/// A copy of a path's congestion state, in segments, to run forward in time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub cwnd: u64,
    ssthresh: u64,
}

impl Window {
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
    pub fn grow(&mut self) {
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
