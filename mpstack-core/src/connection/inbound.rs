//! The incoming stream: its window, its end, and the tuning of its buffer.

use std::time::Duration;

use bytes::Bytes;
use mpstack_sched::Instant;

use super::reassembly::Reassembly;
use crate::config::MAX_TUNED_BUFFER;
use crate::memory::Claim;

/// Memory is taken only as data arrives, so the first window can be generous enough for a whole object.
const INITIAL_CAPACITY: u64 = 2 << 20;
/// RFC 9293 3.8.6.2.2: a window too small for a segment is offered as none.
const MIN_WINDOW: u64 = 1460;

#[derive(Debug)]
pub(crate) struct Inbound {
    pub(super) reassembly: Reassembly,
    capacity: u64,
    /// The part of it that the reader's latest pace calls for.
    needed: u64,
    tunes_itself: bool,
    /// Never moves back (RFC 8684 3.3.4).
    window_end: u64,
    /// Where the peer said that the stream ends.
    end: Option<u64>,
    /// When the current measurement of the reader's pace began, and at which offset.
    period: (Instant, u64),
    /// The round trip as echoed timestamps show it, queues included.
    echoed_rtt: Duration,
    /// The furthest that data has arrived ahead of a missing byte in this measurement: what all paths
    /// deliver while the slowest is awaited, by which Fahmi et al. size the window (SOS, III-B1).
    most_held_back: u64,
}

impl Inbound {
    pub fn new(now: Instant, fixed_capacity: Option<u64>) -> Self {
        let capacity = fixed_capacity.unwrap_or(INITIAL_CAPACITY);
        Self {
            reassembly: Reassembly::default(),
            capacity,
            needed: fixed_capacity.unwrap_or(0),
            tunes_itself: fixed_capacity.is_none(),
            window_end: 0,
            end: None,
            period: (now, 0),
            echoed_rtt: Duration::ZERO,
            most_held_back: 0,
        }
    }

    pub fn claim(&self) -> Claim {
        Claim {
            needed: self.needed,
            wanted: self.capacity,
        }
    }

    /// Lets the peer send up to `size` bytes past what was read.
    pub fn open_window(&mut self, size: u64) {
        self.window_end = self.window_end.max(self.reassembly.read_offset() + size);
    }

    pub fn fix_capacity(&mut self, bytes: u64) {
        (self.capacity, self.needed, self.tunes_itself) = (bytes, bytes, false);
    }

    /// The most that it may come to hold without offering more.
    pub fn promised(&self) -> u64 {
        self.end.unwrap_or(self.window_end) - self.reassembly.read_offset()
    }

    /// All that the peer was ever offered, and so may have used.
    pub fn offered_window(&self) -> u64 {
        self.window_end - self.reassembly.next()
    }

    /// What the peer is told now.
    pub fn window(&self) -> u64 {
        let window = self.offered_window();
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

    /// Returns how many of the bytes, from the first, were taken or were here already. `buffer` is
    /// what they lie in, if that may be kept.
    pub fn place(&mut self, offset: u64, data: &[u8], buffer: Option<&Bytes>) -> usize {
        let limit = self.window_end.min(self.end.unwrap_or(u64::MAX));
        let fitting = &data[..limit.saturating_sub(offset).min(data.len() as u64) as usize];
        self.reassembly.expect(self.needed);
        if fitting.is_empty() || self.reassembly.insert(offset, fitting, buffer) {
            let held_back = self.reassembly.span() - self.reassembly.readable();
            self.most_held_back = self.most_held_back.max(held_back);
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
    pub fn take(&mut self, now: Instant, limit: usize, rtt: Duration) -> Bytes {
        let taken = self.reassembly.take(limit);
        let (read, (since, read_then)) = (self.reassembly.read_offset(), self.period);
        let (elapsed, rtt) = (
            now.since(since),
            rtt.max(self.echoed_rtt).max(Duration::from_millis(1)),
        );
        let held_back = self.most_held_back;
        if self.tunes_itself && elapsed >= rtt {
            // Twice for a sender that is still doubling, and twice again for a round of loss recovery.
            let wanted = 4.0 * (read - read_then) as f64 * rtt.div_duration_f64(elapsed);
            self.needed = (wanted as u64).max(self.needed - self.needed / 4);
            (self.period, self.most_held_back) = ((now, read), 0);
        }
        if self.tunes_itself {
            self.needed = self.needed.max(2 * held_back).min(MAX_TUNED_BUFFER);
            self.capacity = self.capacity.max(self.needed);
        }
        taken
    }
}
