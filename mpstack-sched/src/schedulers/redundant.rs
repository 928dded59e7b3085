//! Everything on every path.

use std::cmp::Reverse;

use crate::model::Copies;
use crate::{Backlog, Flight, PathId, Scheduler, View};

/// Sends the whole stream on every path, so that each byte arrives by the quickest.
///
/// A path that falls behind skips what has been acknowledged meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Redundant {
    copies: Copies,
}

impl Scheduler for Redundant {
    fn name(&self) -> &str {
        "redundant"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        backlog.untag_all();
        // Only one path can send a byte first, and the others copy it at the next call. The one
        // paced fastest leads, so that it never waits for a slower one.
        let leader = view
            .paths
            .iter()
            .filter(|path| path.can_send())
            .map(|path| (path, self.copies.catch_up(view, backlog, path)))
            .filter(|&(_, room)| room > 0)
            .min_by_key(|(path, _)| (Reverse(path.pacing_rate), path.srtt));
        if let Some((path, room)) = leader {
            backlog.tag(path.id, room - room % path.segment());
        }
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.copies.on_sent(flight);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.copies.forget(path);
    }
}
