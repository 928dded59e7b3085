//! What a scheduler knows about each path.

use std::time::Duration;

use crate::time::{Instant, nanos};

/// The most paths that one connection can have.
pub const MAX_PATHS: usize = 8;

/// A path's slot in its connection. It is reused after
/// [`Scheduler::on_path_removed`](crate::Scheduler::on_path_removed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(u8);

impl PathId {
    /// The path in slot `index`.
    ///
    /// # Panics
    /// If `index` is not below [`MAX_PATHS`].
    #[inline]
    pub const fn new(index: usize) -> Self {
        assert!(index < MAX_PATHS, "a path's slot must be below MAX_PATHS");
        Self(index as u8)
    }

    /// The slot, below [`MAX_PATHS`].
    #[inline]
    pub const fn index(self) -> usize {
        // The remainder changes nothing, and spares every caller a bounds check.
        self.0 as usize % MAX_PATHS
    }

    /// The path's bit in a set of paths.
    #[inline]
    pub(crate) const fn bit(self) -> u8 {
        1 << self.index()
    }
}

/// A snapshot of one path. Sizes are bytes and rates are bytes per second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Path {
    /// The path's slot.
    pub id: PathId,
    /// Whether the path is to be used only when no regular one works.
    pub backup: bool,
    /// Whether its bytes cost money, so that it should carry no speculative copies.
    pub metered: bool,
    /// The payload of a full segment.
    pub mss: u64,
    /// The congestion window.
    pub cwnd: u64,
    /// The window at which slow start ends: `u64::MAX` while that is unknown.
    pub ssthresh: u64,
    /// Bytes that count against the congestion window.
    pub in_flight: u64,
    /// The smoothed round-trip time.
    pub srtt: Duration,
    /// The mean deviation of the round-trip time (RFC 6298).
    pub rttvar: Duration,
    /// The lowest recent round-trip time.
    pub min_rtt: Duration,
    /// The newest round-trip sample.
    pub latest_rtt: Duration,
    /// When that sample was taken.
    pub rtt_sampled_at: Instant,
    /// When data last left on the path.
    pub last_sent_at: Instant,
    /// When data was last acknowledged on the path.
    pub last_acked_at: Instant,
    /// The highest recent delivery rate, or 0 if unknown.
    pub delivery_rate: u64,
    /// The bottleneck's rate, from the spacing of packets sent back to back, or 0 if unknown.
    pub link_rate: u64,
    /// The rate at which the transport releases segments, or 0 if unknown.
    pub pacing_rate: u64,
    /// The recent share of segments lost, from 0 to 1. On a new path it starts from a guess.
    pub loss_rate: f64,
    /// Whether the path is repairing a loss.
    pub in_recovery: bool,
    /// All the bytes that the path has delivered: 0 until data has probed it.
    pub bytes_acked: u64,
    /// Packets waiting in the uplink's qdisc and driver.
    pub local_queue: u32,
    /// Where the processor limits the rate, the bytes that leave for the cost of one packet: tags
    /// that are multiples of this are cheapest to send. Otherwise 0.
    pub quantum: u64,
}

impl Path {
    /// An idle path with ten segments of window and a round trip of 100 ms.
    #[inline]
    pub const fn new(id: PathId) -> Self {
        const MSS: u64 = 1460;
        const RTT: Duration = Duration::from_millis(100);
        Self {
            id,
            backup: false,
            metered: false,
            mss: MSS,
            cwnd: 10 * MSS,
            ssthresh: u64::MAX,
            in_flight: 0,
            srtt: RTT,
            rttvar: Duration::ZERO,
            min_rtt: RTT,
            latest_rtt: RTT,
            rtt_sampled_at: Instant::ZERO,
            last_sent_at: Instant::ZERO,
            last_acked_at: Instant::ZERO,
            delivery_rate: 0,
            link_rate: 0,
            pacing_rate: 0,
            loss_rate: 0.0,
            in_recovery: false,
            bytes_acked: 0,
            local_queue: 0,
            quantum: 0,
        }
    }

    /// The unused part of the congestion window.
    #[inline]
    pub const fn room(&self) -> u64 {
        self.cwnd.saturating_sub(self.in_flight)
    }

    /// The room in whole segments, as bytes. An idle path can always send one segment: no ACK
    /// will come to open its window.
    #[inline]
    pub fn sendable(&self) -> u64 {
        let (room, mss) = (self.room(), self.segment());
        if room >= mss {
            room - room % mss
        } else if self.in_flight == 0 {
            mss
        } else {
            0
        }
    }

    /// Whether [`sendable`](Self::sendable) is above zero.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.room() >= self.segment() || self.in_flight == 0
    }

    /// The MSS, safe to divide by.
    #[inline]
    pub(crate) fn segment(&self) -> u64 {
        self.mss.max(1)
    }

    /// The congestion window in whole segments, at least one.
    #[inline]
    pub(crate) fn window_segments(&self) -> u64 {
        (self.cwnd / self.segment()).max(1)
    }

    /// The smoothed round-trip time in nanoseconds, safe to divide by.
    #[inline]
    pub(crate) fn rtt(&self) -> u64 {
        nanos(self.srtt).max(1)
    }
}

/// The paths that a scheduler may use now, without allocation.
///
/// It holds backup paths only while it has no other, so every scheduler honours them alike.
#[derive(Clone, Debug)]
pub struct Paths {
    slots: [Path; MAX_PATHS],
    len: usize,
}

impl Paths {
    /// No paths.
    #[inline]
    pub const fn new() -> Self {
        Self {
            slots: [Path::new(PathId::new(0)); MAX_PATHS],
            len: 0,
        }
    }

    /// Removes every path.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Offers a path. A regular path evicts the backup ones, and a backup path is ignored beside
    /// a regular one, as is any path past [`MAX_PATHS`].
    #[inline]
    pub fn push(&mut self, path: Path) {
        match self
            .as_slice()
            .first()
            .map(|held| (held.backup, path.backup))
        {
            Some((false, true)) => return,
            Some((true, false)) => self.clear(),
            _ => {}
        }
        if let Some(slot) = self.slots.get_mut(self.len) {
            *slot = path;
            self.len += 1;
        }
    }

    /// The paths, in the order in which they were pushed.
    #[inline]
    pub fn as_slice(&self) -> &[Path] {
        &self.slots[..self.len]
    }

    /// The paths, for updating them in place.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [Path] {
        &mut self.slots[..self.len]
    }
}

impl Default for Paths {
    fn default() -> Self {
        Self::new()
    }
}
