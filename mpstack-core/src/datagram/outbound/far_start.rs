//! The start of a transfer that will mostly run on a far lane.
//!
//! HyStart (RFC 9406) leaves slow start once a round trip exceeds the lowest ever seen. A nearer lane
//! that cannot carry the transfer would show it a delay that does not last, so it gets its final one
//! from the first.

use std::time::Duration;

use mpstack_sched::Instant;

use super::plan::Lane;
use crate::datagram::transit::Transit;
use crate::datagram::wire::Due;

/// Slow start is over by then.
const LENGTH: Duration = Duration::from_secs(10);
/// Room for jitter, and for the sender's own bursts.
const MARGIN: Duration = Duration::from_millis(10);
/// A time that is further past would wrap, and be taken for one to come.
const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct FarStart {
    pub slot: usize,
    pub ends_at: Instant,
    delay: Transit,
}

impl FarStart {
    pub fn new(now: Instant, lane: &Lane) -> Self {
        Self {
            slot: lane.slot,
            ends_at: now + LENGTH,
            delay: lane.peak + MARGIN,
        }
    }

    /// When the receiver should hand over a datagram that leaves now.
    pub fn due(&self, now: Instant, queued_at: Instant) -> Option<Due> {
        (now.since(queued_at) < MAX_WAIT).then(|| self.delay.after(queued_at))
    }
}
