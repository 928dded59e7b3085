//! Earliest Completion First: Lim et al., "ECF: An MPTCP Path Scheduler to Manage Heterogeneous
//! Paths", CoNEXT 2017, Algorithm 1.
//!
//! By default the backlog k counts in both inequalities as at least one window, as in the authors'
//! kernel version. As printed, the algorithm would not wait in the paper's own 11-packet example.

use crate::model::{Unblocker, nearest, ranked, retag};
use crate::time::nanos;
use crate::{Backlog, Path, Scheduler, View};

/// Lowest RTT first, except that it waits for the fastest path when that would finish the backlog
/// before a slower path could deliver anything.
#[derive(Clone, Debug)]
pub struct Ecf {
    beta: f64,
    /// The least that k counts as, in windows.
    least_backlog: f64,
    waiting: bool,
    unblocker: Unblocker,
}

impl Default for Ecf {
    fn default() -> Self {
        Self {
            beta: 0.25,
            least_backlog: 1.0,
            waiting: false,
            unblocker: Unblocker::default(),
        }
    }
}

impl Ecf {
    /// Algorithm 1 as printed, where a backlog below one window counts as it is.
    pub fn published() -> Self {
        Self {
            least_backlog: 0.0,
            ..Self::default()
        }
    }

    /// β, how much longer the backlog must take before waiting ends. The paper's is 0.25.
    #[must_use]
    pub fn beta(mut self, beta: f64) -> Self {
        self.beta = beta;
        self
    }

    /// The `else` branch, repeated while the backlog of `k` bytes shrinks. Returns the bytes that
    /// `slow` may send.
    fn share(&mut self, fast: &Path, slow: &Path, k: u64) -> u64 {
        let (rtt_f, cwnd_f) = (fast.rtt() as f64, fast.cwnd.max(1) as f64);
        let (rtt_s, cwnd_s) = (slow.rtt() as f64, slow.cwnd.max(1) as f64);
        let delta = nanos(fast.rttvar.max(slow.rttvar)) as f64;

        // The first inequality, solved for k: it holds below this many bytes.
        let short_backlog = |waiting: bool| {
            let hysteresis = if waiting { 1.0 + self.beta } else { 1.0 };
            let limit = (hysteresis * (rtt_s + delta) / rtt_f - 1.0) * cwnd_f;
            if limit > self.least_backlog * cwnd_f {
                limit as u64
            } else {
                0
            }
        };
        let mut bytes = 0;
        if k >= short_backlog(self.waiting) {
            self.waiting = false;
            bytes = (k.saturating_sub(short_backlog(false)) / slow.segment() + 1) * slow.segment();
        }
        if bytes >= k.min(slow.sendable()) {
            return slow.sendable();
        }

        // The second inequality. Once false it stays false, since k only falls.
        if ((k - bytes) as f64 / cwnd_s).max(self.least_backlog) * rtt_s >= 2.0 * rtt_f + delta {
            self.waiting = true;
            bytes
        } else {
            slow.sendable()
        }
    }
}

impl Scheduler for Ecf {
    fn name(&self) -> &str {
        "ecf"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        let Some(fast) = nearest(view) else { return };
        backlog.tag(fast.id, fast.sendable());

        for slow in ranked(view.paths, |p| {
            (p.id != fast.id && p.can_send()).then(|| p.rtt())
        }) {
            if backlog.untagged() == 0 {
                break;
            }
            let bytes = self.share(fast, slow, backlog.untagged());
            if backlog.tag(slow.id, bytes) < slow.sendable() {
                break;
            }
        }

        // Section 5.1: both mechanisms stay enabled.
        self.unblocker.run(view, backlog, true);
    }
}
