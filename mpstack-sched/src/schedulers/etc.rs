//! Estimated Transfer Completion time: Zeng et al., "Optimizing Multipath QUIC Transmission over
//! Heterogeneous Paths", Computer Networks 215, 2022, Algorithm 1.
//!
//! The listing passes over the initial path, which suits only the authors' MPQUIC, and sets its
//! running minimum once. We use every probed path, and seek the minimum anew in each round.

use crate::model::{
    Follower, GrowthMeter, Unblocker, Window, keep_tags, later_rounds_sooner, nearest, ranked,
    starved, unwritten,
};
use crate::{Backlog, Flight, Instant, MAX_PATHS, Path, PathId, Scheduler, View};

/// The least length of one cycle of the weighted round robin, in bytes.
const CYCLE: u64 = 48 * 1024;

/// Simulates the transfer of a 4 MB unit, ACK round by ACK round, and deals the stream out in the
/// proportions found. It plans again after each unit and after each loss. For less than a
/// unit it plans at every ACK.
#[derive(Clone, Debug)]
pub struct Etc {
    unit: u64,
    /// Each path's share of the unit, from 0 to 1.
    weights: [f64; MAX_PATHS],
    /// The bytes that the round robin owes each path.
    credit: [f64; MAX_PATHS],
    /// The paths in the plan, one bit each; none when a new plan is due.
    planned: u8,
    /// The backlog's count of bytes sent at which the unit ends.
    unit_end: u64,
    growth: [GrowthMeter; MAX_PATHS],
    probes: Follower,
    unblocker: Unblocker,
}

impl Default for Etc {
    fn default() -> Self {
        Self {
            unit: 4_000_000,
            weights: [0.0; MAX_PATHS],
            credit: [0.0; MAX_PATHS],
            planned: 0,
            unit_end: 0,
            growth: Default::default(),
            probes: Follower::default(),
            unblocker: Unblocker::default(),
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
        }
        let (mut assigned, mut total) = ([0.0; MAX_PATHS], 0.0);
        while total < self.unit as f64
            && let Some((path, window, acked_at)) = paths.iter_mut().flatten().min_by_key(|p| p.2)
        {
            let bytes = *window * path.segment() as f64;
            assigned[path.id.index()] += bytes;
            total += bytes;
            *window = self.growth[path.id.index()].next(path, *window);
            *acked_at = acked_at.saturating_add(path.rtt());
        }
        self.weights = assigned.map(|bytes| bytes / total);
        self.credit = [0.0; MAX_PATHS];
    }

    /// One cycle of the weighted round robin. Cycles lengthen as tags pile up behind a full
    /// window, which keeps the runs few.
    fn deal(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let queued = backlog.unsent() - backlog.untagged();
        let cycle = CYCLE.max(queued / 2).min(backlog.untagged()) as f64;
        for path in view.paths {
            let credit = &mut self.credit[path.id.index()];
            *credit += cycle * self.weights[path.id.index()];
            let segments = (*credit / path.segment() as f64).round() as u64;
            *credit -= backlog.tag(path.id, segments.saturating_mul(path.segment())) as f64;
        }
        // A short remainder rounds to nothing for everybody. It goes to the path owed most.
        if backlog.unsent() - backlog.untagged() == queued {
            let credit = |path: &&Path| self.credit[path.id.index()];
            let sharing = view
                .paths
                .iter()
                .filter(|path| self.weights[path.id.index()] > 0.0);
            if let Some(path) = sharing.max_by(|a, b| credit(a).total_cmp(&credit(b))) {
                self.credit[path.id.index()] -= backlog.tag(path.id, path.segment()) as f64;
            }
        }
    }

    /// Deals out cycles until every path with room has tags. Returns false if the weights no longer
    /// serve: they give such a path nothing, another has fallen a window behind them, or the tags
    /// would reach past the peer's window.
    fn deal_out(&mut self, view: &View<'_>, backlog: &mut Backlog) -> bool {
        while let Some(hungry) = self.planned(view).find(|path| starved(path, backlog)) {
            if self.weights[hungry.id.index()] == 0.0
                || view
                    .paths
                    .iter()
                    .any(|path| backlog.tagged(path.id) > path.cwnd)
                || backlog.untagged() == 0
                || backlog.first_unsent() + backlog.horizon() + CYCLE > view.window_end
            {
                return false;
            }
            self.deal(view, backlog);
        }
        true
    }

    /// The simulation's first round for the `left` bytes: each path sends what the others would not
    /// deliver sooner. The paper orders rounds by their ACKs, but a transfer ends on arrival.
    fn fill_windows(&self, view: &View<'_>, backlog: &mut Backlog, left: u64) {
        backlog.untag_all();
        let has_room = |path: &Path| self.planned & bit(path) != 0 && path.can_send();
        for path in ranked(view.paths, |path| has_room(path).then(|| path.rtt())) {
            let nearer = self.planned(view).filter(|other| other.rtt() < path.rtt());
            let wanted = nearer.fold(left, |left, other| {
                let later = match later_rounds_sooner(other.rtt(), path.rtt()) {
                    0 => 0,
                    rounds => Window::of(other).sent_in_next(rounds),
                };
                let sooner = later
                    .saturating_mul(other.segment())
                    .saturating_add(other.room());
                left.saturating_sub(sooner)
            });
            backlog.tag(path.id, wanted.min(path.sendable()));
        }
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

        let sent = view.written.saturating_sub(backlog.unsent());
        if probed != self.planned || sent >= self.unit_end {
            backlog.untag_all();
            (self.planned, self.unit_end) = (probed, sent.saturating_add(self.unit));
            self.simulate(view);
        }

        let left = left_to_share(view, backlog);
        if left < self.unit || !self.deal_out(view, backlog) {
            self.fill_windows(view, backlog, left);
        }
        self.unblocker.run(view, backlog, false);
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

/// What is known to be left of the stream, but no more than one path can be ahead of another.
#[inline]
fn left_to_share(view: &View<'_>, backlog: &Backlog) -> u64 {
    let buffer = view.buffer_end.saturating_sub(view.acked);
    // A writer that keeps the buffer nearly full has more to write.
    let left = match view.buffer_end.saturating_sub(view.written) < buffer / 4 {
        true => buffer,
        false => backlog.unsent() + unwritten(view),
    };
    left.min(view.window_end.saturating_sub(view.acked))
}

#[inline]
fn bit(path: &Path) -> u8 {
    path.id.bit()
}
