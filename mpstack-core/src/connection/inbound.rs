//! The incoming stream: its window, its end, and the tuning of its buffer.

use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::reassembly::Reassembly;
use crate::config::{GUARANTEED_BUFFER, MAX_TUNED_BUFFER};

/// Memory is taken only as data arrives, so the first window can be generous enough for a whole object.
const INITIAL_CAPACITY: u64 = 2 << 20;
/// RFC 9293 3.8.6.2.2: a window too small for a segment is offered as none.
const MIN_WINDOW: u64 = 1460;

#[derive(Debug)]
pub(crate) struct Inbound {
    pub(super) reassembly: Reassembly,
    capacity: u64,
    tunes_itself: bool,
    /// Never moves back (RFC 8684 3.3.4).
    window_end: u64,
    /// The host is short of memory, so only the guaranteed part of the window is honoured.
    is_squeezed: bool,
    /// Where the peer said that the stream ends.
    end: Option<u64>,
    /// When the current measurement of the reader's pace began, and at which offset.
    period: (Instant, u64),
    /// The round trip as echoed timestamps show it, queues included.
    echoed_rtt: Duration,
}

impl Inbound {
    pub fn new(now: Instant, fixed_capacity: Option<u64>, memory_is_short: bool) -> Self {
        let mut inbound = Self {
            reassembly: Reassembly::default(),
            capacity: fixed_capacity.unwrap_or(INITIAL_CAPACITY),
            tunes_itself: fixed_capacity.is_none(),
            window_end: 0,
            is_squeezed: false,
            end: None,
            period: (now, 0),
            echoed_rtt: Duration::ZERO,
        };
        inbound.open_window(memory_is_short);
        inbound
    }

    fn open_window(&mut self, memory_is_short: bool) {
        self.is_squeezed = memory_is_short;
        let capacity = if memory_is_short {
            self.capacity.min(GUARANTEED_BUFFER)
        } else {
            self.capacity
        };
        self.window_end = self
            .window_end
            .max(self.reassembly.read_offset() + capacity);
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    fn limit(&self) -> u64 {
        let guaranteed_end = self.reassembly.read_offset() + GUARANTEED_BUFFER;
        match self.is_squeezed {
            true => self
                .window_end
                .min(guaranteed_end.max(self.reassembly.next())),
            false => self.window_end,
        }
    }

    /// All that the peer was ever offered, and so may have used.
    pub fn offered_window(&self) -> u64 {
        self.window_end - self.reassembly.next()
    }

    /// What the peer is told now.
    pub fn window(&self) -> u64 {
        let window = self.limit() - self.reassembly.next();
        if window < MIN_WINDOW { 0 } else { window }
    }

    /// Whether the peer has said where the stream ends.
    pub fn has_end(&self) -> bool {
        self.end.is_some()
    }

    pub fn is_complete(&self) -> bool {
        self.end == Some(self.reassembly.next())
    }

    /// The DATA_ACK, in which a DATA_FIN counts as one byte.
    pub fn ack_offset(&self) -> u64 {
        self.reassembly.next() + u64::from(self.is_complete())
    }

    pub fn set_end(&mut self, end: u64) {
        let highest = self.reassembly.read_offset() + self.reassembly.span();
        if self.end.is_none() && (highest..=self.window_end).contains(&end) {
            self.end = Some(end);
        }
    }

    /// Returns how many of the bytes, from the first, were taken or were here already.
    pub fn place(&mut self, offset: u64, data: &[u8], memory_is_short: bool) -> usize {
        self.is_squeezed = memory_is_short;
        let limit = self.limit().min(self.end.unwrap_or(u64::MAX));
        let fitting = &data[..limit.saturating_sub(offset).min(data.len() as u64) as usize];
        if fitting.is_empty() || self.reassembly.insert(offset, fitting) {
            fitting.len()
        } else {
            0
        }
    }

    pub fn on_echo(&mut self, age: Duration) {
        self.echoed_rtt = Duration::from_nanos(
            (7 * self.echoed_rtt.as_nanos() as u64 + age.as_nanos() as u64) / 8,
        );
    }

    /// `rtt` is that of the slowest subflow: the buffer must hold what all deliver meanwhile (RFC 8684 3.3.4).
    pub fn take(
        &mut self,
        now: Instant,
        limit: usize,
        rtt: Duration,
        memory_is_short: bool,
    ) -> Bytes {
        let taken = self.reassembly.take(limit);
        let (read, (since, read_then)) = (self.reassembly.read_offset(), self.period);
        let (elapsed, rtt) = (
            now.since(since),
            rtt.max(self.echoed_rtt).max(Duration::from_millis(1)),
        );
        if self.tunes_itself && elapsed >= rtt {
            // Twice for a sender that is still doubling, and twice again for a round of loss recovery.
            let wanted = 4.0 * (read - read_then) as f64 * rtt.div_duration_f64(elapsed);
            self.capacity = self.capacity.max(wanted as u64).min(MAX_TUNED_BUFFER);
            self.period = (now, read);
        }
        self.open_window(memory_is_short);
        taken
    }
}
