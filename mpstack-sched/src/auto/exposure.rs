//! The data that is under way on one path only.

use std::collections::VecDeque;
use std::ops::Range;

use crate::{Flight, MAX_PATHS, Path, PathId};

/// Older runs are forgotten: no budget reaches back that far.
const MAX_RUNS: usize = 64;

#[derive(Clone, Debug)]
struct SentRun {
    path: PathId,
    range: Range<u64>,
    /// How much its path had sent once the run's last byte had left.
    position: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Exposure {
    /// Oldest first.
    runs: VecDeque<SentRun>,
    sent: [u64; MAX_PATHS],
}

/// The last bytes that a path alone carries.
#[derive(Clone, Debug)]
pub(super) struct Tail {
    pub range: Range<u64>,
    /// What the path has sent since.
    pub followed_by: u64,
    run: usize,
}

impl Exposure {
    #[inline]
    pub fn on_copy(&mut self, flight: &Flight) {
        self.sent[flight.path.index()] += flight.range.end - flight.range.start;
    }

    #[inline]
    pub fn on_sent(&mut self, flight: &Flight) {
        let before = self.sent[flight.path.index()];
        self.on_copy(flight);
        let position = self.sent[flight.path.index()];
        if let Some(run) = self.runs.back_mut()
            && (run.path, run.range.end, run.position) == (flight.path, flight.range.start, before)
        {
            (run.range.end, run.position) = (flight.range.end, position);
            return;
        }
        if self.runs.len() == MAX_RUNS {
            self.runs.pop_front();
        }
        self.runs.push_back(SentRun {
            path: flight.path,
            range: flight.range.clone(),
            position,
        });
    }

    #[inline]
    pub fn clear(&mut self) {
        self.runs.clear();
    }

    pub fn forget(&mut self, path: PathId) {
        self.runs.retain(|run| run.path != path);
    }

    pub fn tail(&self, path: &Path, acked: u64) -> Option<Tail> {
        if path.in_flight == 0 {
            return None;
        }
        let runs = self.runs.iter().enumerate().rev();
        let (index, run) = runs
            .filter(|(_, run)| run.path == path.id)
            .find(|(_, run)| run.range.end > acked)?;
        let followed_by = self.sent[path.id.index()] - run.position;
        // The path itself has confirmed what lies further back than its flight.
        let unconfirmed = path.in_flight.checked_sub(followed_by)?;
        let start = (run.range.start.max(acked)).max(run.range.end.saturating_sub(unconfirmed));
        (unconfirmed > 0).then_some(Tail {
            range: start..run.range.end,
            followed_by,
            run: index,
        })
    }

    /// Takes the last `bytes` off a tail, and returns them.
    pub fn cover(&mut self, tail: &Tail, bytes: u64) -> Range<u64> {
        let run = &mut self.runs[tail.run];
        run.range.end -= bytes;
        run.position -= bytes;
        if run.range.is_empty() {
            self.runs.remove(tail.run);
        }
        tail.range.end - bytes..tail.range.end
    }
}
