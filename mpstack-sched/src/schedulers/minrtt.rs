//! Lowest RTT first: "LRF" in Hurtig et al., "default" in Lim et al.

use crate::model::{Unblocker, ranked, retag};
use crate::{Backlog, Scheduler, View};

/// Fills the congestion window of the path with the lowest smoothed RTT, then that of the next.
///
/// When the connection's window blocks, it resends the oldest data on a nearer path and halves
/// the window of the path that held it. This was the default of the out-of-tree Linux MPTCP, and
/// is the baseline of every paper.
#[derive(Clone, Debug)]
pub struct MinRtt {
    penalisation: bool,
    unblocker: Unblocker,
}

impl Default for MinRtt {
    fn default() -> Self {
        Self {
            penalisation: true,
            unblocker: Unblocker::default(),
        }
    }
}

impl MinRtt {
    /// Whether to halve the window of a path that blocks the connection. On by default.
    #[must_use]
    pub fn penalisation(mut self, enabled: bool) -> Self {
        self.penalisation = enabled;
        self
    }
}

impl Scheduler for MinRtt {
    fn name(&self) -> &str {
        "minrtt"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        retag(view, backlog);
        for path in ranked(view.paths, |path| path.can_send().then(|| path.rtt())) {
            backlog.tag(path.id, path.sendable());
        }
        self.unblocker.run(view, backlog, self.penalisation);
    }
}
