//! How far ACKs have lately run ahead of the rate, as they do on WiFi, cellular and cable links.
//! The window must last through the gaps between such bunches.

use std::time::Duration;

use mpstack_sched::Instant;

use super::{AckInfo, bytes_in};

/// The longest gap that the window makes up for, as in Linux's BBR.
const MAX_GAP: Duration = Duration::from_millis(100);
/// The maximum is kept for two such periods, as in Linux's BBR.
const ROUNDS_PER_PERIOD: u64 = 5;

#[derive(Debug, Default)]
pub(super) struct AckAggregation {
    since: Instant,
    acked: u64,
    rounds: u64,
    /// The maxima of this period and the last.
    excess: [u64; 2],
}

impl AckAggregation {
    pub fn update(&mut self, ack: &AckInfo<'_>, rate: u64, cwnd: u64) {
        self.rounds += u64::from(ack.round_started);
        if ack.round_started && self.rounds.is_multiple_of(ROUNDS_PER_PERIOD) {
            self.excess = [0, self.excess[0]];
        }
        let mut expected = bytes_in(rate, ack.now.since(self.since));
        if self.acked <= expected {
            (self.since, self.acked, expected) = (ack.now, 0, 0);
        }
        self.acked += ack.bytes;
        self.excess[0] = self.excess[0].max((self.acked - expected).min(cwnd));
    }

    /// The bytes to add to the window.
    pub fn allowance(&self, rate: u64) -> u64 {
        self.excess[0]
            .max(self.excess[1])
            .min(bytes_in(rate, MAX_GAP))
    }
}
