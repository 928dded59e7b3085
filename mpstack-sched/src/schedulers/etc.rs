//! Estimated Transfer Completion time: Zeng et al., "Optimizing Multipath QUIC Transmission over
//! Heterogeneous Paths", Computer Networks 215, 2022, Algorithm 1.
//!
//! The listing passes over the initial path, which suits only the authors' MPQUIC, and sets its
//! running minimum once. We use every probed path, and seek the minimum anew in each round.

use crate::model::{Follower, GrowthMeter, MAX_RUNS, keep_tags, nearest, starved};
use crate::{Backlog, Flight, Instant, MAX_PATHS, Path, PathId, Scheduler, View};

/// The most bytes in one cycle of the weighted round robin.
const CYCLE: u64 = 48 * 1024;

/// Simulates the transfer of a 4 MB unit, ACK round by ACK round, and gives each path what it carried
/// in that simulation. It plans again after each unit and after each sign of congestion.
#[derive(Clone, Debug)]
pub struct Etc {
    unit: u64,
    /// The paper's M: each path's bytes of the unit.
    assigned: [u64; MAX_PATHS],
    /// What it has yet to be dealt of them.
    left: [u64; MAX_PATHS],
    /// The paths in the plan, one bit each; none when a new plan is due.
    planned: u8,
    /// Each path's window at the last plan, and whether it was in slow start.
    windows: [(u64, bool); MAX_PATHS],
    growth: [GrowthMeter; MAX_PATHS],
    probes: Follower,
}

impl Default for Etc {
    fn default() -> Self {
        Self {
            unit: 4_000_000,
            assigned: [0; MAX_PATHS],
            left: [0; MAX_PATHS],
            planned: 0,
            windows: Default::default(),
            growth: Default::default(),
            probes: Follower::default(),
        }
    }
}

impl Etc {
    /// S, the basic scheduling unit in bytes. The paper's is 4 MB.
    #[must_use]
    pub fn unit(mut self, bytes: u32) -> Self {
        self.unit = bytes.max(1).into();
        self
    }

    /// Algorithm 1. The paper runs the congestion control itself in line 17, and restores it
    /// afterwards. We cannot, so each window grows as it has been seen to.
    fn simulate(&mut self, view: &View<'_>) {
        let mut paths = [None; MAX_PATHS];
        for path in self.planned(view) {
            paths[path.id.index()] = Some((path, path.window_segments() as f64, path.rtt()));
            self.windows[path.id.index()] = (path.cwnd, path.cwnd < path.ssthresh);
        }
        self.assigned = [0; MAX_PATHS];
        let mut total = 0;
        while total < self.unit
            && let Some((path, window, acked_at)) = paths.iter_mut().flatten().min_by_key(|p| p.2)
        {
            let bytes = (*window as u64).saturating_mul(path.segment());
            self.assigned[path.id.index()] = self.assigned[path.id.index()].saturating_add(bytes);
            total = total.saturating_add(bytes);
            *window = self.growth[path.id.index()].next(path, *window);
            *acked_at = acked_at.saturating_add(path.rtt());
        }
        self.left = self.assigned;
    }

    /// One turn of the weighted round robin (section 4), for the path that is furthest behind its
    /// assignment. A full window is passed over, and a path that has had its bytes waits for the next
    /// unit. Returns `None` if no path can take a turn.
    fn deal(&mut self, view: &View<'_>, backlog: &mut Backlog) -> Option<()> {
        let is_ready = |path: &&Path| self.left[path.id.index()] > 0 && starved(path, backlog);
        let behind =
            |path: &Path| self.left[path.id.index()] as f64 / self.assigned[path.id.index()] as f64;
        let ready = view.paths.iter().filter(is_ready);
        let path =
            ready.min_by(|a, b| behind(b).total_cmp(&behind(a)).then(a.srtt.cmp(&b.srtt)))?;
        let (slot, mss) = (path.id.index(), path.segment());
        let turn = CYCLE
            .min(backlog.untagged())
            .saturating_mul(self.assigned[slot])
            / self.unit;
        let room = path.sendable() - backlog.tagged(path.id);
        let bytes = turn.min(room).min(self.left[slot]);
        let dealt = backlog.tag(path.id, (bytes / mss).max(1) * mss);
        self.left[slot] = self.left[slot].saturating_sub(dealt);
        Some(())
    }

    /// Section 3.4.1 takes its signal from the congestion control. One that goes by delay shows it only
    /// in the window, which leaves slow start or shrinks.
    fn is_congested(&self, path: &Path) -> bool {
        let (cwnd, was_starting) = self.windows[path.id.index()];
        (was_starting && path.cwnd >= path.ssthresh) || path.cwnd < cwnd - cwnd / 4
    }

    fn planned<'a>(&self, view: &View<'a>) -> impl Iterator<Item = &'a Path> + use<'a> {
        let planned = self.planned;
        view.paths
            .iter()
            .filter(move |path| planned & bit(path) != 0)
    }
}

impl Scheduler for Etc {
    fn name(&self) -> &str {
        "etc"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        keep_tags(view, backlog);
        view.paths
            .iter()
            .for_each(|path| self.growth[path.id.index()].observe(path));

        // Line 7. Until data has probed some path, the nearest by its handshake stands in.
        let probed = view
            .paths
            .iter()
            .filter(|path| path.bytes_acked > 0)
            .map(bit);
        let Some(probed) = probed
            .reduce(|a, b| a | b)
            .or_else(|| nearest(view).map(bit))
        else {
            return;
        };
        // Copies cost money on a metered path, so new data probes it.
        let metered = view.paths.iter().filter(|path| path.metered);
        let probed = metered.fold(probed, |all, path| all | bit(path));
        for path in view.paths.iter().filter(|path| probed & bit(path) == 0) {
            self.probes.catch_up(view, backlog, path);
        }

        if probed != self.planned || self.planned(view).any(|path| self.is_congested(path)) {
            backlog.untag_all();
            self.windows = Default::default();
            (self.planned, self.left) = (probed, [0; MAX_PATHS]);
        }
        while backlog.untagged() > 0 && backlog.runs() < MAX_RUNS {
            if self.left == [0; MAX_PATHS] && self.planned(view).any(|path| starved(path, backlog))
            {
                self.simulate(view);
            }
            if self.deal(view, backlog).is_none() {
                break;
            }
        }
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.probes.on_sent(flight);
    }

    fn on_loss(&mut self, _path: PathId, _now: Instant) {
        self.planned = 0;
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.planned = 0;
        self.growth[path.index()] = GrowthMeter::default();
        self.probes.forget(path);
    }
}

#[inline]
fn bit(path: &Path) -> u8 {
    path.id.bit()
}
