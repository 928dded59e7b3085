//! Letting a path follow the stream with copies of what other paths have sent.

use crate::{Backlog, Flight, MAX_PATHS, Path, PathId, View};

/// Lets paths follow the stream with copies of what others have sent.
#[derive(Clone, Debug, Default)]
pub struct Follower {
    /// For each path: everything below was sent on it, is queued for it, or is acknowledged.
    covered: [u64; MAX_PATHS],
}

impl Follower {
    /// Queues the copies that `path` has room for. Returns the room left for new data.
    #[inline]
    pub fn catch_up(&mut self, view: &View<'_>, backlog: &mut Backlog, path: &Path) -> u64 {
        let covered = &mut self.covered[path.id.index()];
        let room = path
            .sendable()
            .saturating_sub(backlog.duplicates_waiting(path.id));
        let start = view.acked.max(*covered);
        let len = backlog.first_unsent().saturating_sub(start).min(room);
        *covered = start + len;
        backlog.duplicate(path.id, start..*covered);
        room - len
    }

    /// Call it from [`Scheduler::on_sent`](crate::Scheduler::on_sent).
    #[inline]
    pub fn on_sent(&mut self, flight: &Flight) {
        let covered = &mut self.covered[flight.path.index()];
        if flight.range.contains(covered) {
            *covered = flight.range.end;
        }
    }

    /// Call it from [`Scheduler::on_path_removed`](crate::Scheduler::on_path_removed).
    pub fn forget(&mut self, path: PathId) {
        self.covered[path.index()] = 0;
    }
}
