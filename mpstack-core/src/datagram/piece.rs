//! A datagram, or a part of one, on its way out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::wire::Label;
use crate::Tenant;

/// A datagram is stale once it is this much later than the paths and their queues make it.
pub(super) const STALE_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Treatment {
    /// It takes its turn with bulk traffic.
    Bulk,
    /// It goes first.
    Favoured,
    /// It goes first, on a second path. That one may be too slow to count on, so the original is
    /// repaired as if there were no copy, and the copy never is.
    Copy,
}

#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub label: Label,
    pub bytes: Bytes,
    pub tenant: Tenant,
    pub treatment: Treatment,
    /// Until when it is worth sending, or sending again.
    pub expires_at: Instant,
    /// If it was taken off a stalled path: set once that path has delivered it after all.
    pub has_arrived: Option<Arc<AtomicBool>>,
}

impl Piece {
    pub fn is_worth_repair(&self, now: Instant) -> bool {
        now <= self.expires_at && !(self.has_arrived.as_ref()).is_some_and(|it| it.load(Relaxed))
    }

    /// Takes its first `length` bytes.
    pub fn split_to(&mut self, length: usize) -> Self {
        let front = Self {
            bytes: self.bytes.split_to(length),
            has_arrived: self.has_arrived.clone(),
            ..*self
        };
        self.label.offset += length as u32;
        front
    }
}
