//! RACK's view of the newest delivery and of reordering (RFC 8985 6.2).

use std::time::Duration;

use mpstack_sched::Instant;

use super::Delivery;
use crate::congestion::Rtt;
use crate::tcp::SubflowSeq;

/// A widened reordering window lasts for this many recoveries (RFC 8985 6.2 step 4).
const WIDENING_LASTS: u8 = 16;

#[derive(Debug, Default)]
pub(crate) struct Rack {
    newest: Option<(Instant, SubflowSeq)>,
    rtt: Duration,
    reordering_seen: bool,
    /// Quarters of the minimum RTT in the reordering window, beyond the first.
    widenings: u32,
    widened_at: Instant,
    recoveries_left: u8,
}

impl Rack {
    /// When the last-sent delivered segment left, and where it ends.
    pub fn newest(&self) -> Option<(Instant, SubflowSeq)> {
        self.newest
    }

    pub fn on_delivery(&mut self, now: Instant, delivery: &Delivery) {
        self.reordering_seen |= delivery.reordered;
        if let Some((stamp, end)) = delivery.newest {
            self.rtt = now.since(stamp.sent_at);
            self.newest = self.newest.max(Some((stamp.sent_at, end)));
        }
    }

    /// A retransmission was needless. The window widens at most once per round trip.
    pub fn on_spurious(&mut self, now: Instant, rtt: &Rtt) {
        self.reordering_seen = true;
        if now.since(self.widened_at) >= rtt.smoothed() {
            self.widenings = (self.widenings + 1).min(255);
            self.widened_at = now;
            self.recoveries_left = WIDENING_LASTS;
        }
    }

    pub fn on_recovery_end(&mut self) {
        self.recoveries_left = self.recoveries_left.saturating_sub(1);
        if self.recoveries_left == 0 {
            self.widenings = 0;
        }
    }

    /// How long after leaving an overtaken segment counts as lost. `loss_is_likely` means that recovery
    /// is under way or three segments were SACKed.
    pub fn loss_delay(&self, rtt: &Rtt, loss_is_likely: bool) -> Duration {
        if loss_is_likely && !self.reordering_seen {
            return self.rtt;
        }
        self.rtt + (rtt.minimum() / 4 * (1 + self.widenings)).min(rtt.smoothed())
    }
}
