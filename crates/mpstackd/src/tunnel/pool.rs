//! The channels that wait for a flow.

use std::time::{Duration, Instant};

use super::{Channel, PING_INTERVAL};
use crate::relay::Link;

/// Channels kept beyond the wanted number after a burst of flows, and for how long.
const MAX_SURPLUS: usize = 64;
const SURPLUS_LIFE: Duration = Duration::from_secs(20);

pub struct Idle {
    pub channel: Channel,
    /// When its last flow ended, if it has carried one.
    pub used: Option<Instant>,
}

pub struct Pool {
    wanted: usize,
    /// Each with the time when it last answered. The best for a new flow is last: the most recently
    /// used, whose windows are open, and then the oldest, whose subflows have all joined.
    idle: Vec<(Idle, Instant)>,
}

impl Pool {
    pub fn new(wanted: usize) -> Self {
        Self {
            wanted,
            idle: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.idle.len()
    }

    pub fn missing(&self) -> usize {
        self.wanted.saturating_sub(self.len())
    }

    pub fn wants_any(&self) -> bool {
        self.wanted > 0
    }

    pub fn put(&mut self, idle: Idle) {
        if self.wants_any() && self.len() < self.wanted + MAX_SURPLUS {
            let at = self
                .idle
                .partition_point(|(other, _)| other.used < idle.used);
            self.idle.insert(at, (idle, Instant::now()));
        }
    }

    pub fn take(&mut self) -> Option<Channel> {
        std::iter::from_fn(|| self.idle.pop())
            .map(|(idle, _)| idle.channel)
            .find(is_alive)
    }

    /// Resets every channel.
    pub fn discard(&mut self) {
        self.idle
            .drain(..)
            .for_each(|(idle, _)| idle.channel.stream().abort());
    }

    /// Resets every channel, and takes no more.
    pub fn close(&mut self) {
        self.wanted = 0;
        self.discard();
    }

    /// Drops dead and surplus channels, and takes out some that are due a ping: never all at once,
    /// so that a new flow still finds one.
    pub fn review(&mut self) -> Vec<Idle> {
        self.idle.retain(|(idle, _)| is_alive(&idle.channel));
        let surplus = self.len().saturating_sub(self.wanted);
        self.idle
            .extract_if(..surplus, |(_, heard)| heard.elapsed() > SURPLUS_LIFE)
            .for_each(drop);
        let batch = self.len().div_ceil(4);
        let due = self
            .idle
            .extract_if(.., |(_, heard)| heard.elapsed() > PING_INTERVAL);
        due.take(batch).map(|(idle, _)| idle).collect()
    }
}

/// A server says nothing unasked, so anything to read is a close or a reset.
fn is_alive(channel: &Channel) -> bool {
    let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
    channel.stream().poll_read_bytes(&mut cx, 1).is_pending()
}
