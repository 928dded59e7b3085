//! What a scheduler can ask of the transport, besides sending.

use crate::{Instant, PathId};

/// What a scheduler has asked the transport to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    /// When to call the scheduler again if nothing else happens.
    pub wake_at: Option<Instant>,
    penalised: u8,
    rtt_reset: u8,
}

impl Requests {
    /// Whether to halve the congestion window of `path`.
    #[inline]
    pub fn penalised(&self, path: PathId) -> bool {
        self.penalised & path.bit() != 0
    }

    /// Whether to set the smoothed RTT of `path` back to its minimum.
    #[inline]
    pub fn rtt_reset(&self, path: PathId) -> bool {
        self.rtt_reset & path.bit() != 0
    }

    pub(super) fn penalise(&mut self, path: PathId) {
        self.penalised |= path.bit();
    }

    pub(super) fn reset_rtt(&mut self, path: PathId) {
        self.rtt_reset |= path.bit();
    }
}
