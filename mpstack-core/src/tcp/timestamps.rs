//! The timestamp option and PAWS (RFC 7323).

use std::time::Duration;

use mpstack_sched::Instant;

use crate::wire::Timestamp;

/// RFC 7323 5.5: after this long the peer's clock may have wrapped.
const PAWS_LIFETIME: Duration = Duration::from_secs(24 * 86_400);
/// An echo older than this is garbage, not a round trip.
const MAX_ECHO_AGE_MS: u32 = 60_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timestamps {
    enabled: bool,
    /// Hides the host's uptime (RFC 7323 7.1).
    offset: u32,
    recent: u32,
    recent_at: Instant,
}

impl Timestamps {
    pub fn new(offset: u32) -> Self {
        Self {
            enabled: true,
            offset,
            recent: 0,
            recent_at: Instant::ZERO,
        }
    }

    /// Takes the timestamp of the peer's SYN, or the lack of one.
    pub fn negotiate(&mut self, now: Instant, peer: Option<u32>) {
        self.enabled = peer.is_some();
        self.recent = peer.unwrap_or(0);
        self.recent_at = now;
    }

    pub fn option_len(&self) -> u32 {
        if self.enabled { 10 } else { 0 }
    }

    pub fn value(&self, now: Instant) -> u32 {
        self.offset
            .wrapping_add((now.as_nanos() / 1_000_000) as u32)
    }

    pub fn option(&self, now: Instant) -> Option<Timestamp> {
        self.enabled.then(|| Timestamp {
            value: self.value(now),
            echo: self.recent,
        })
    }

    pub fn is_stale(&self, now: Instant, peer: Timestamp) -> bool {
        self.enabled
            && (peer.value.wrapping_sub(self.recent) as i32) < 0
            && now.since(self.recent_at) < PAWS_LIFETIME
    }

    pub fn remember(&mut self, now: Instant, peer: Timestamp) {
        if !self.is_stale(now, peer) {
            self.recent = peer.value;
            self.recent_at = now;
        }
    }

    /// How long ago we sent the value that `peer` echoes.
    pub fn echo_age(&self, now: Instant, peer: Timestamp) -> Option<Duration> {
        let age = self.value(now).wrapping_sub(peer.echo);
        (self.enabled && age < MAX_ECHO_AGE_MS).then(|| Duration::from_millis(age.into()))
    }
}
