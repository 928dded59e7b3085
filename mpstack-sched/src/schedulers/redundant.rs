//! Everything on every path.

use std::cmp::Reverse;

use crate::model::Follower;
use crate::{Backlog, Flight, Path, PathId, Scheduler, View};

/// Sends the whole stream on every path, so that each byte arrives by the quickest.
///
/// A path that falls behind skips what has been acknowledged meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Redundant {
    follower: Follower,
}

impl Scheduler for Redundant {
    fn name(&self) -> &str {
        "redundant"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        backlog.untag_all();
        // Only one path can send a byte first, and the others copy it at the next call. The one
        // paced fastest leads, so that it never waits for a slower one.
        let rank = |path: &Path| (Reverse(path.pacing_rate), path.srtt);
        let mut leader = None;
        for path in view.paths.iter().filter(|path| path.can_send()) {
            let room = self.follower.catch_up(view, backlog, path);
            if room > 0 && leader.is_none_or(|(leader, _)| rank(path) < rank(leader)) {
                leader = Some((path, room));
            }
        }
        if let Some((path, room)) = leader {
            backlog.tag(path.id, room - room % path.segment());
        }
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.follower.on_sent(flight);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.follower.forget(path);
    }
}
