//! Whether a path answers, and when to ask it again.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::datagram::PathState;

/// A path is silent once this many probes, and this much time, have brought no answer.
const SILENT_PROBES: u32 = 3;
const SILENT_TIME: Duration = Duration::from_secs(1);
/// The longest pause between probes, before it is silent and after. A link that returns must be
/// noticed soon.
const MAX_PAUSE: [Duration; 2] = [Duration::from_millis(400), Duration::from_secs(2)];

pub(super) struct Liveness {
    state: PathState,
    /// Timeouts since the last answer.
    timeouts: u32,
    first_timeout_at: Instant,
    last_timeout_at: Instant,
}

impl Liveness {
    pub fn new() -> Self {
        Self {
            state: PathState::Probing,
            timeouts: 0,
            first_timeout_at: Instant::ZERO,
            last_timeout_at: Instant::ZERO,
        }
    }

    pub fn state(&self) -> PathState {
        self.state
    }

    pub fn timeouts(&self) -> u32 {
        self.timeouts
    }

    pub fn on_answer(&mut self) {
        (self.state, self.timeouts) = (PathState::Up, 0);
    }

    pub fn on_timeout(&mut self, now: Instant) {
        if self.timeouts == 0 {
            self.first_timeout_at = now;
        }
        (self.timeouts, self.last_timeout_at) = (self.timeouts.saturating_add(1), now);
        if self.timeouts >= SILENT_PROBES && now.since(self.first_timeout_at) >= SILENT_TIME {
            self.state = PathState::Silent;
        }
    }

    /// When the next timeout comes, if there has been one. The first took `timeout`.
    pub fn next_timeout(&self, timeout: Duration) -> Option<Instant> {
        let doubled = timeout * (1 << self.timeouts.checked_sub(1)?.min(8));
        let most = MAX_PAUSE[usize::from(self.state == PathState::Silent)];
        Some(self.last_timeout_at + doubled.min(most.max(timeout)))
    }
}
