//! The packets that have arrived on a path: the replay window, and what to acknowledge when.

use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::Instant;

use crate::congestion::AckThinning;
use crate::datagram::window::SeenNumbers;
use crate::datagram::wire::{Ack, MAX_ACK_RANGES};

/// A lone packet waits this long for another, or for data that its acknowledgement can ride with.
pub(super) const MAX_ACK_DELAY: Duration = Duration::from_millis(10);
/// A packet that this many gaps have overtaken is taken for a replay.
const MAX_GAPS: usize = 256;
/// So many acknowledgements report each packet, since they too get lost.
const REPEATS: usize = 6;

pub(super) struct Receipts {
    window: SeenNumbers,
    /// The highest packet that asked for an acknowledgement, and when it came.
    highest: Option<(u64, Instant)>,
    due_at: Option<Instant>,
    thinning: AckThinning,
    /// The path's round trip, as this end has measured it.
    pub rtt: Duration,
    /// The lowest packet that is news to the next acknowledgement, and that was to earlier ones.
    lowest_news: [u64; REPEATS],
}

impl Receipts {
    pub fn new() -> Self {
        Self {
            window: SeenNumbers::new(MAX_GAPS),
            highest: None,
            due_at: None,
            thinning: AckThinning::default(),
            rtt: Duration::ZERO,
            lowest_news: [u64::MAX; REPEATS],
        }
    }

    pub fn contains(&self, number: u64) -> bool {
        self.window.contains(number)
    }

    pub fn is_newest(&self, number: u64) -> bool {
        number >= self.window.end()
    }

    /// Every second packet, and one out of order, is acknowledged at once (RFC 9000 13.2).
    pub fn insert(&mut self, now: Instant, number: u64, asks: bool, is_urgent: bool) {
        let is_in_order = number == self.window.end();
        self.window.insert(number);
        if !asks {
            return;
        }
        let is_thinned = (self.thinning).may_wait(now, 1, MAX_ACK_DELAY.min(self.rtt / 4));
        let may_wait = is_in_order && !is_urgent && (self.due_at.is_none() || is_thinned);
        self.due_at = Some(match may_wait {
            true => self.due_at.unwrap_or(now + MAX_ACK_DELAY),
            false => now,
        });
        self.lowest_news[0] = self.lowest_news[0].min(number);
        self.highest = self.highest.max(Some((number, now)));
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    /// The acknowledgement that is owed, if any is and it fits in `room` bytes.
    pub fn take(&mut self, now: Instant, room: usize) -> Option<Ack> {
        let (highest, arrived_at) = self.due_at.and(self.highest)?;
        let lowest = self.lowest_news.into_iter().min()?;
        let mut ranges = ArrayVec::<_, MAX_ACK_RANGES>::new();
        let mut start = lowest;
        let end = highest + 1;
        for gap in self
            .window
            .gaps(lowest..end)
            .chain(std::iter::once(end..end))
        {
            if ranges.is_full() {
                ranges.remove(0);
            }
            ranges.push(start..gap.start);
            start = gap.end;
        }
        ranges.reverse();
        let ack = Ack {
            delay: now.since(arrived_at),
            ranges,
        };
        if ack.len() > room {
            return None;
        }
        self.thinning.on_ack_sent();
        self.lowest_news.rotate_right(1);
        (self.lowest_news[0], self.due_at) = (u64::MAX, None);
        Some(ack)
    }

    /// Nothing can be sent, so nothing is due.
    pub fn postpone(&mut self) {
        self.due_at = None;
    }
}
