//! How the last subflow on each of a connection's paths ended, and so when to try the path again.

use std::net::IpAddr;
use std::time::Duration;

use mpstack_sched::Instant;

use crate::subflow::{Ending, Stage, Subflow};
use crate::wire::Path;
use crate::wire::mptcp::reason;

/// A subflow that lived this long was a success, whatever ended it.
const PROVEN_AFTER: Duration = Duration::from_secs(10);
/// The back-off after refusals starts here, and about doubles up to [`MAX_RETRY_DELAY`].
const RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// The back-off after ICMP errors stops where SYN retransmission does, to notice a link's return as soon.
const MAX_UNREACHABLE_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Failure {
    Unanswered,
    Unreachable,
    OverLimit,
    Refused,
}

/// How the last subflow on a path ended.
#[derive(Debug)]
struct LastAttempt {
    path: Path,
    failure: Failure,
    refusals: u32,
    ended_at: Instant,
    /// How many other subflows worked then.
    working: usize,
    has_worked: bool,
    /// It failed while the server knew the connection.
    failed_alone: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Attempts(Vec<LastAttempt>);

impl Attempts {
    pub(super) fn retain(&mut self, still_exists: impl Fn(Path) -> bool) {
        self.0.retain(|attempt| still_exists(attempt.path));
    }

    /// Whether the server's limit on subflows turned the last join from `local` away.
    pub(super) fn met_limit(&self, local: IpAddr) -> bool {
        (self.0.iter()).any(|last| last.path.local == local && last.failure == Failure::OverLimit)
    }

    /// `failed` are the paths that turned the connection down before another accepted it.
    pub fn on_race_won(&mut self, now: Instant, failed: Vec<Path>) {
        self.0.extend(failed.into_iter().map(|path| LastAttempt {
            path,
            failure: Failure::Refused,
            refusals: 1,
            ended_at: now,
            working: 1,
            has_worked: false,
            failed_alone: true,
        }));
    }

    /// `working` counts the subflows that are left and work.
    pub fn on_subflow_ended(
        &mut self,
        now: Instant,
        subflow: &Subflow,
        ending: Ending,
        working: usize,
    ) {
        let path = subflow.path();
        let earlier = self.0.iter().position(|old| old.path == path);
        let earlier = earlier.map(|position| self.0.swap_remove(position));
        let was_ready = subflow.stage == Stage::Ready;
        let failure = match ending {
            Ending::Vanished
            | Ending::Reset(reason::UNSPECIFIED | reason::TOO_MUCH_OUTSTANDING) => {
                Failure::Unanswered
            }
            Ending::Unreachable(_) => Failure::Unreachable,
            // Linux gives the second reason at its limit.
            Ending::Refused { reason } | Ending::PeerReset { reason }
                if matches!(reason, Some(reason::NO_RESOURCES | reason::PROHIBITED)) =>
            {
                Failure::OverLimit
            }
            _ => Failure::Refused,
        };
        let is_proven = now.since(subflow.created_at) >= PROVEN_AFTER;
        let refusals = match &earlier {
            _ if failure == Failure::Unanswered || is_proven => 0,
            Some(earlier) => earlier.refusals.saturating_add(1),
            None => u32::from(!was_ready),
        };
        self.0.push(LastAttempt {
            path,
            failure,
            refusals,
            ended_at: now,
            working,
            has_worked: was_ready || earlier.as_ref().is_some_and(|old| old.has_worked),
            failed_alone: (working > 0 && failure == Failure::Refused)
                || earlier.is_some_and(|old| old.failed_alone),
        });
    }

    fn attempt(&self, path: Path) -> Option<&LastAttempt> {
        self.0.iter().find(|attempt| attempt.path == path)
    }

    /// Whether a refused join means that the server has forgotten the connection. It does not on a
    /// path that has only ever refused.
    pub fn believes_refusal(&self, path: Path) -> bool {
        self.attempt(path)
            .is_none_or(|attempt| attempt.has_worked || !attempt.failed_alone)
    }

    /// A subflow that stops working may have made room, so the back-off starts afresh.
    pub(super) fn restart_back_off(&mut self, working: usize) {
        for attempt in self.0.iter_mut().filter(|old| old.working > working) {
            (attempt.refusals, attempt.working) = (0, working);
        }
    }

    pub(super) fn retry_at(&self, path: Path, idle_delay: Option<Duration>) -> Instant {
        let Some(attempt) = self.attempt(path) else {
            return Instant::ZERO;
        };
        let delay = (RETRY_DELAY * ((1 << attempt.refusals.min(10)) - 1)).min(MAX_RETRY_DELAY);
        let idle_delay = idle_delay.unwrap_or_default();
        attempt.ended_at
            + match attempt.failure {
                Failure::Unanswered => idle_delay,
                Failure::Unreachable => delay.min(MAX_UNREACHABLE_DELAY).max(idle_delay),
                Failure::OverLimit | Failure::Refused => delay,
            }
    }
}
