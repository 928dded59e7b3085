//! Costly links that are kept for certain traffic, and whether a flow is such traffic now.

use std::time::Duration;

use mpstack_sched::Instant;

/// How long a flow must have waited for the other links. Four seconds of video take less on a link with
/// four times its rate.
const OVERFLOW_AFTER: Duration = Duration::from_millis(1250);
/// It then keeps the link until it has gone this long without waiting.
const OVERFLOW_HOLD: Duration = Duration::from_millis(500);
/// A flow's first part: most of a web page, and little of a download.
const FIRST_PART: u64 = 1_000_000;
/// Bytes of that which a flow earns back for each second in which it has nothing to send.
const EARNED_PER_SECOND: f64 = 100_000.0;

/// What a link is kept for while another works. With neither flag it carries anything, and with both,
/// either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reserve {
    /// Flows that have found the other links full for over a second.
    pub overflow: bool,
    /// Calls, and the first megabyte of each flow.
    pub interactive: bool,
}

/// What one flow has lately needed.
#[derive(Debug)]
pub(crate) struct Entitlement {
    first_part: u64,
    /// Time spent waiting for room on the paths, less time spent otherwise.
    waited: Duration,
    is_overflowing: bool,
    /// The last review: its time, and whether the flow waited or was idle from then on.
    reviewed: (Instant, Demand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    Idle,
    /// It has data that the peer's window keeps back, which no further link would help.
    HeldBack,
    Waiting,
}

impl Default for Entitlement {
    fn default() -> Self {
        Self {
            first_part: FIRST_PART,
            waited: Duration::ZERO,
            is_overflowing: false,
            reviewed: (Instant::ZERO, Demand::Idle),
        }
    }
}

impl Entitlement {
    pub fn on_sent(&mut self, bytes: u64) {
        self.first_part = self.first_part.saturating_sub(bytes);
    }

    /// Call whenever the flow's demand may have changed.
    pub fn review(&mut self, now: Instant, demand: Demand) {
        let (then, before) = std::mem::replace(&mut self.reviewed, (now, demand));
        let elapsed = now.since(then);
        self.waited = match before {
            Demand::Waiting => (self.waited + elapsed).min(OVERFLOW_AFTER),
            _ => self.waited.saturating_sub(elapsed),
        };
        self.is_overflowing = match self.is_overflowing {
            true => self.waited > OVERFLOW_AFTER - OVERFLOW_HOLD,
            false => self.waited == OVERFLOW_AFTER,
        };
        if before == Demand::Idle {
            let earned = (EARNED_PER_SECOND * elapsed.as_secs_f64()) as u64;
            self.first_part = FIRST_PART.min(self.first_part + earned);
        }
    }

    pub fn covers(&self, reserve: Reserve) -> bool {
        reserve == Reserve::default()
            || (reserve.overflow && self.is_overflowing)
            || (reserve.interactive && self.first_part > 0)
    }
}
