//! What all of the daemon's tasks have in common.

use std::sync::Arc;

use mpstack::Stack;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};

use crate::{datagrams::Meter, log::warn_throttled, tally::Tally};

/// The right to relay one connection.
pub type Admission = OwnedSemaphorePermit;

pub struct Shared {
    pub stack: Stack,
    pub tally: Arc<Tally>,
    pub datagrams: Arc<Meter>,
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
            datagrams: Arc::default(),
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
