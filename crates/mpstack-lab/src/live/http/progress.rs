//! How far a long transfer has come, as its reader sees it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Clones share it.
#[derive(Clone, Debug)]
pub(super) struct Progress(Arc<Mutex<Reads>>);

#[derive(Debug)]
pub(super) struct Reads {
    pub received: u64,
    /// The time of the last read or, before the first, of the start.
    pub last: Instant,
    /// Between two reads.
    pub longest_gap: Duration,
}

impl Progress {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Reads {
            received: 0,
            last: Instant::now(),
            longest_gap: Duration::ZERO,
        })))
    }

    pub fn on_read(&self, received: u64) {
        let (mut reads, now) = (self.reads(), Instant::now());
        if reads.received > 0 {
            reads.longest_gap = reads.longest_gap.max(now - reads.last);
        }
        (reads.received, reads.last) = (received, now);
    }

    pub fn reads(&self) -> MutexGuard<'_, Reads> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
