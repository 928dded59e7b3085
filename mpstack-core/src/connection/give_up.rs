//! How long a connection waits while no subflow works.

use std::time::Duration;

use mpstack_sched::Instant;

use crate::StreamError;

/// RFC 9293 3.8.3 asks for three minutes of SYNs, which no user waits for.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection waits for a new subflow after the peer's side ended the last one.
const REJOIN_GRACE: Duration = Duration::from_secs(5);
/// How long the peer is in doubt after a sign of its death: enough for a slow path's probes to go
/// unanswered.
const DOUBT: Duration = Duration::from_secs(10);

/// Each method takes the connection's `timeout`, which no wait exceeds.
pub(super) struct GiveUp {
    deadline: Option<(Instant, StreamError)>,
    /// Until then the peer is presumed dead once no subflow works.
    in_doubt_until: Instant,
}

impl GiveUp {
    pub fn opening(now: Instant, timeout: Duration) -> Self {
        Self {
            deadline: Some((now + timeout.min(OPEN_TIMEOUT), StreamError::TimedOut)),
            in_doubt_until: Instant::ZERO,
        }
    }

    /// When the connection fails, and how, unless a subflow works by then.
    pub fn deadline(&self) -> Option<(Instant, StreamError)> {
        self.deadline
    }

    pub fn on_paths_changed(&mut self, now: Instant, timeout: Duration, any_works: bool) {
        self.deadline = match self.deadline {
            _ if any_works => None,
            None if now < self.in_doubt_until => Some(end_of_grace(now, timeout)),
            None => Some((now + timeout, StreamError::TimedOut)),
            running => running,
        };
    }

    pub fn on_last_subflow_closed(&mut self, now: Instant, timeout: Duration) {
        self.deadline = Some(end_of_grace(now, timeout));
    }

    pub fn doubt_peer(&mut self, now: Instant, timeout: Duration) {
        self.in_doubt_until = now + DOUBT;
        let end = end_of_grace(now, timeout);
        self.deadline = (self.deadline).map(|set| if set.0 < end.0 { set } else { end });
    }

    /// A handshake has shown that the peer lives.
    pub fn trust_peer(&mut self) {
        self.in_doubt_until = Instant::ZERO;
    }
}

fn end_of_grace(now: Instant, timeout: Duration) -> (Instant, StreamError) {
    (now + REJOIN_GRACE.min(timeout), StreamError::Reset)
}
