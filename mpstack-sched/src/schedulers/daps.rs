//! Delay-Aware Packet Scheduling (Kuhn et al., ICC 2014), as Hurtig et al. describe it in
//! section III-A and Fahmi et al. in section II-C.
//!
//! A path delivers one window per round trip. A schedule lists these deliveries in the order of
//! their arrival, over the least common multiple of the delays, and deals the stream out in that
//! order. It is never changed once begun.

use crate::model::{MAX_RUNS, keep_tags, nearest, starved};
use crate::{Backlog, MAX_PATHS, PathId, Scheduler, View};

/// Delays are rounded to this fraction of the shortest, or they would have no common multiple.
const TICKS_PER_SHORTEST: u64 = 4;

/// Deals the stream out by a precomputed schedule, so that it arrives in order if the paths stay
/// as they were. It uses every path, however little it adds, and never reschedules.
#[derive(Clone, Debug)]
pub struct Daps {
    longest_schedule: u64,
    scheduled_paths: [Option<ScheduledPath>; MAX_PATHS],
    /// The length of the schedule, in ticks.
    period: u64,
    /// What is left of the delivery being dealt out.
    dealing: Option<(PathId, u64)>,
}

/// A path as it was when the schedule was made.
#[derive(Clone, Copy, Debug)]
struct ScheduledPath {
    id: PathId,
    window: u64,
    delay: u64,
    next_arrival: u64,
}

impl Default for Daps {
    fn default() -> Self {
        Self {
            longest_schedule: 4,
            scheduled_paths: [None; MAX_PATHS],
            period: 0,
            dealing: None,
        }
    }
}

impl Daps {
    /// The longest schedule, in round trips of the slowest path: at least one, by default four.
    /// It applies when the delays have no smaller common multiple.
    #[must_use]
    pub fn longest_schedule(mut self, round_trips: u32) -> Self {
        self.longest_schedule = round_trips.max(1).into();
        self
    }

    /// Phase 1: fixes the delays and windows, and with them the order of the paths.
    fn begin_schedule(&mut self, view: &View<'_>) {
        self.scheduled_paths = [None; MAX_PATHS];
        let Some(nearest) = nearest(view) else { return };
        let tick = (nearest.rtt() / TICKS_PER_SHORTEST).max(1);
        let (mut multiple, mut slowest) = (1u64, 1);
        for (scheduled_path, path) in self.scheduled_paths.iter_mut().zip(view.paths) {
            let delay = path.rtt().saturating_add(tick / 2) / tick;
            let window = path.window_segments() * path.segment();
            *scheduled_path = Some(ScheduledPath {
                id: path.id,
                window,
                delay,
                next_arrival: delay,
            });
            multiple = (multiple / gcd(multiple, delay)).saturating_mul(delay);
            slowest = slowest.max(delay);
        }
        self.period = multiple.min(slowest.saturating_mul(self.longest_schedule));
    }

    /// Phase 2: the next window to arrive, or none once the schedule is complete.
    fn next_delivery(&mut self, view: &View<'_>) -> Option<(PathId, u64)> {
        let scheduled_paths = self.scheduled_paths.iter_mut().flatten();
        let due = scheduled_paths.filter(|scheduled_path| {
            scheduled_path.next_arrival <= self.period && view.path(scheduled_path.id).is_some()
        });
        let scheduled_path =
            due.min_by_key(|scheduled_path| (scheduled_path.next_arrival, scheduled_path.delay))?;
        scheduled_path.next_arrival = scheduled_path
            .next_arrival
            .saturating_add(scheduled_path.delay);
        Some((scheduled_path.id, scheduled_path.window))
    }
}

impl Scheduler for Daps {
    fn name(&self) -> &str {
        "daps"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    /// Phase 3: follows the schedule as far as any path can send.
    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        keep_tags(view, backlog);
        while backlog.untagged() > 0
            && backlog.runs() < MAX_RUNS
            && view.paths.iter().any(|path| starved(path, backlog))
        {
            let unfinished = self
                .dealing
                .take()
                .filter(|&(id, _)| view.path(id).is_some());
            match unfinished.or_else(|| self.next_delivery(view)) {
                Some((id, bytes)) => {
                    let left = bytes - backlog.tag(id, bytes);
                    self.dealing = (left > 0).then_some((id, left));
                }
                None => self.begin_schedule(view),
            }
        }
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
