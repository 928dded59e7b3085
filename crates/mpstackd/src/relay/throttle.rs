//! One limit on the rate of all bulk flows, which small messages pass.

use std::{
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{lock, tally::Count};

/// A download's records are longer.
pub const SMALL_MESSAGE: usize = 1000;
/// A flow is bulk once it has moved this much, and until two small messages in a row.
const BULK_BYTES: usize = 100_000;
/// Under a limit, such a flow moves so much at once, and may make up for a timer that is so late.
const STEP: usize = 32 << 10;
const CREDIT: Duration = Duration::from_millis(3);

/// It stands for the processor, which is the whole process's.
pub static BULK: BulkLimit = BulkLimit {
    moved: Count::new(),
    pace: Mutex::new(None),
};

pub struct BulkLimit {
    pub moved: Count,
    /// Bytes per second, and when the next step may be taken.
    pace: Mutex<Option<(f64, Instant)>>,
}

impl BulkLimit {
    pub fn set_rate(&self, rate: Option<f64>) {
        let mut pace = lock(&self.pace);
        *pace = rate.map(|rate| (rate, pace.map_or_else(Instant::now, |(_, at)| at)));
    }
}

/// One direction of a flow.
#[derive(Default)]
pub struct Throttle {
    moved: usize,
    is_limited: bool,
    sleep: Option<Pin<Box<Sleep>>>,
}

impl Throttle {
    pub fn is_bulk(&self) -> bool {
        self.moved >= BULK_BYTES
    }

    pub fn on_moved(&mut self, bytes: usize) {
        self.moved = match bytes {
            ..SMALL_MESSAGE => self.moved.saturating_sub(BULK_BYTES),
            _ => (self.moved + bytes).min(2 * BULK_BYTES),
        };
        self.is_limited = false;
        if !self.is_bulk() {
            return;
        }
        BULK.moved.add(bytes as u64);
        if let Some((rate, next_at)) = &mut *lock(&BULK.pace) {
            let now = Instant::now();
            *next_at = (*next_at).max(now - CREDIT) + Duration::from_secs_f64(bytes as f64 / *rate);
            self.sleep = (*next_at > now).then(|| Box::pin(sleep_until(*next_at)));
            self.is_limited = true;
        }
    }

    /// Waits until the flow may go on, and says by how much.
    pub fn poll_limit(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        if let Some(sleep) = &mut self.sleep {
            ready!(sleep.as_mut().poll(cx));
            self.sleep = None;
        }
        Poll::Ready(if self.is_limited { STEP } else { usize::MAX })
    }
}
