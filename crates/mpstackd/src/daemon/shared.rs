//! What all of the daemon's tasks have in common.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use mpstack::Stack;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};

use crate::log::warn_throttled;

/// The right to relay one connection.
pub type Admission = OwnedSemaphorePermit;

pub struct Shared {
    pub stack: Stack,
    pub tally: Arc<Tally>,
    pub limit: usize,
    room: Arc<Semaphore>,
    draining: SetOnce<()>,
}

impl Shared {
    pub fn new(stack: Stack, limit: usize) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(limit));
        Arc::new(Self {
            stack,
            tally: Arc::default(),
            limit,
            room,
            draining: SetOnce::new(),
        })
    }

    /// `None` at the limit, which it counts and logs.
    pub fn admit(&self) -> Option<Admission> {
        let admission = self.room.clone().try_acquire_owned().ok();
        if admission.is_none() {
            self.tally.refused.add(1);
            warn_throttled!(
                "refused a connection: {} are open (--max-connections)",
                self.limit
            );
        }
        admission
    }

    pub fn open_connections(&self) -> usize {
        self.limit - self.room.available_permits()
    }

    pub fn start_draining(&self) {
        self.draining.set(()).ok();
    }

    /// Completes once the daemon is on its way out.
    pub async fn draining(&self) {
        self.draining.wait().await;
    }

    pub fn is_draining(&self) -> bool {
        self.draining.initialized()
    }
}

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
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
