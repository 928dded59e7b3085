//! Shortest Transfer Time First: Hurtig et al., "Low-Latency Scheduling in MPTCP", IEEE/ACM
//! Transactions on Networking 27(1), 2019, Algorithms 2 and 3.
//!
//! The paper asks, for each segment, on which path it would arrive first. Its transfer time is a
//! staircase: half an RTT for what fits the window now, and one RTT more for each further window.
//! So we ask the inverse, how much each path delivers before a given time, and get the same
//! shares without visiting a segment.

use std::time::Duration;

use crate::model::{Unblocker, Window, later_rounds_sooner, ranked, retag};
use crate::time::nanos;
use crate::{Backlog, Path, Scheduler, View};

/// Gives each segment to the path that would deliver it first, even if that path must wait for
/// its window, and decides again about everything unsent at each event.
#[derive(Clone, Debug)]
pub struct Sttf {
    stale_after: Duration,
    unblocker: Option<Unblocker>,
}

impl Default for Sttf {
    fn default() -> Self {
        Self {
            stale_after: Duration::from_millis(200),
            unblocker: Some(Unblocker::default()),
        }
    }
}

impl Sttf {
    /// Algorithms 2 and 3 alone, without what the later Linux version added.
    pub fn published() -> Self {
        Self::default().opportunistic_retransmission(false)
    }

    /// The least age at which the smoothed RTT of an idle path goes back to its minimum, so that
    /// a queue long drained does not keep the path unused. The paper gives no value; the default
    /// is 200 ms, Linux's shortest retransmission timeout.
    #[must_use]
    pub fn stale_after(mut self, age: Duration) -> Self {
        self.stale_after = age;
        self
    }

    /// Whether data that blocks the connection's window is sent again on a nearer path, as in the
    /// later Linux version. On by default.
    #[must_use]
    pub fn opportunistic_retransmission(mut self, enabled: bool) -> Self {
        self.unblocker = enabled.then(Unblocker::default);
        self
    }

    #[inline]
    fn is_stale(&self, view: &View<'_>, path: &Path) -> bool {
        path.in_flight == 0 && path.srtt > path.min_rtt && {
            let timeout = path.srtt.saturating_add(path.rttvar.saturating_mul(4));
            view.now.since(path.rtt_sampled_at) > timeout.max(self.stale_after)
        }
    }

    #[inline]
    fn rtt(&self, view: &View<'_>, path: &Path) -> u64 {
        if self.is_stale(view, path) {
            nanos(path.min_rtt).max(1)
        } else {
            path.rtt()
        }
    }
}

impl Scheduler for Sttf {
    fn name(&self) -> &str {
        "sttf"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        // Algorithm 2, line 1.
        retag(view, backlog);

        // Only a path with room can send before the next call, so the tags end with the last such
        // path. In front of each goes whatever the others deliver sooner.
        for next in ranked(view.paths, |path| {
            path.can_send().then(|| self.rtt(view, path))
        }) {
            if backlog.untagged() == 0 {
                break;
            }
            let next_rtt = self.rtt(view, next);
            for path in view.paths {
                // Algorithm 3, inverted.
                let rounds = later_rounds_sooner(self.rtt(view, path), next_rtt);
                if rounds > 0 {
                    let later = Window::of(path)
                        .sent_in_next(rounds)
                        .saturating_mul(path.segment());
                    let sooner = later.saturating_add(path.sendable());
                    backlog.tag(path.id, sooner.saturating_sub(backlog.tagged(path.id)));
                }
            }
            backlog.tag(next.id, next.sendable());
            if self.is_stale(view, next) {
                backlog.reset_rtt(next.id);
            }
        }
        if let Some(unblocker) = &mut self.unblocker {
            unblocker.run(view, backlog, false);
        }
    }
}
