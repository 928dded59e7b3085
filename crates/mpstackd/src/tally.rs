//! What the daemon counts.

use portable_atomic::{AtomicU64, Ordering::Relaxed};

/// Counts since the start. `admin::metrics` says what each means.
#[derive(Default)]
pub struct Tally {
    pub relayed: Count,
    pub reset: Count,
    pub refused: Count,
    pub handshakes_failed: Count,
    pub destinations_refused: Count,
    pub objects: Count,
    pub object_bytes: Count,
    pub largest_object: Count,
    /// What somebody may be waiting for, such as a keystroke's echo or a call's next datagram.
    pub small_messages: Count,
}

impl Tally {
    pub fn count_object(&self, size: u64) {
        self.objects.add(1);
        self.object_bytes.add(size);
        self.largest_object.0.fetch_max(size, Relaxed);
    }
}

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The payload to and from one peer.
#[derive(Default)]
pub struct Traffic {
    pub sent: Count,
    pub received: Count,
}
