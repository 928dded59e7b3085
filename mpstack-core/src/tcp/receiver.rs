//! The receiving half of a subflow: what has arrived, and when and how to say so.
//!
//! Payload is not kept here. It goes straight to the connection's reassembly.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::Instant;

use super::SubflowSeq;
use crate::congestion::AckThinning;
use crate::range_set::RangeSet;

/// Segments that would open more holes than this are dropped.
const MAX_HOLES: usize = 4096;
/// The most ACKs that one batch of segments draws, besides its last.
const MAX_EARLIER_REPORTS: usize = 256;
/// An ACK is delayed for a quarter of the RTT, within these bounds. The upper is QUIC's default
/// (RFC 9000 18.2).
const MIN_ACK_DELAY: Duration = Duration::from_millis(1);
/// QUIC's default (RFC 9000 18.2), well within the 500 ms of RFC 9293 3.8.6.3.
const MAX_ACK_DELAY: Duration = Duration::from_millis(25);

/// What one ACK says.
#[derive(Debug)]
pub(crate) struct Report {
    pub next: SubflowSeq,
    pub blocks: ArrayVec<Range<SubflowSeq>, 4>,
}

#[derive(Debug)]
pub(crate) struct Receiver {
    next: SubflowSeq,
    ahead: RangeSet<SubflowSeq>,
    /// A byte from each of the blocks that changed last, newest first (RFC 2018 4).
    recent: [SubflowSeq; 3],
    /// Whether the first of them has changed since it was last reported.
    is_unreported: bool,
    /// ACKs that were due within this batch. Only two blocks fit beside a DATA_ACK, and the sender
    /// takes a block that it never hears of for lost.
    earlier: VecDeque<Report>,
    duplicate: Option<Range<SubflowSeq>>,
    /// RCV.NXT in the last ACK.
    acked: SubflowSeq,
    largest_segment: u64,
    ack_at: Option<Instant>,
    thinning: AckThinning,
    pub bytes_received: u64,
}

impl Receiver {
    pub fn new() -> Self {
        Self {
            next: SubflowSeq::FIRST_DATA,
            ahead: RangeSet::default(),
            recent: [SubflowSeq::SYN; 3],
            is_unreported: false,
            earlier: VecDeque::new(),
            duplicate: None,
            acked: SubflowSeq::FIRST_DATA,
            largest_segment: 0,
            ack_at: None,
            thinning: AckThinning::default(),
            bytes_received: 0,
        }
    }

    /// RCV.NXT.
    pub fn next(&self) -> SubflowSeq {
        self.next
    }

    pub fn last_acked(&self) -> SubflowSeq {
        self.acked
    }

    pub fn ack_at(&self) -> Option<Instant> {
        self.ack_at
    }

    pub fn ack_now(&mut self) {
        self.ack_at = Some(Instant::ZERO);
    }

    pub fn ack_is_due(&self, now: Instant) -> bool {
        self.ack_at.is_some_and(|due| due <= now)
    }

    pub fn has_blocks(&self) -> bool {
        !self.ahead.is_empty() || self.duplicate.is_some() || !self.earlier.is_empty()
    }

    /// The parts of `range` that have not arrived yet.
    pub fn missing(&self, range: Range<SubflowSeq>) -> impl Iterator<Item = Range<SubflowSeq>> {
        self.ahead.gaps(range.start.max(self.next)..range.end)
    }

    pub fn has_room_for(&self, range: &Range<SubflowSeq>) -> bool {
        range.start <= self.next || self.ahead.count() < MAX_HOLES || !self.ahead.is_apart(range)
    }

    /// Records payload that the connection took. `pushed` says that the sender has nothing more for now.
    pub fn on_data(
        &mut self,
        now: Instant,
        range: Range<SubflowSeq>,
        pushed: bool,
        rtt: Duration,
        mss: u64,
    ) {
        let length = range.end - range.start;
        self.bytes_received += length;
        if range.start == self.next && self.ahead.is_empty() {
            self.next = range.end;
            // Without the floor, every second small message would get an ACK of its own.
            self.largest_segment = self.largest_segment.max(length).clamp(mss * 3 / 4, mss);
            return self.delay_ack(now, length.div_ceil(mss) as u32, pushed, rtt);
        }
        // RFC 5681 4.2: anything out of order, and anything that fills a hole, is acknowledged at once.
        self.ack_now();
        if self.missing(range.clone()).next().is_none() {
            self.duplicate = Some(range);
            return;
        }
        let newest = self.ahead.containing(self.recent[0]);
        let is_another = newest.is_some_and(|block| block.end != range.start);
        if self.is_unreported && is_another && self.earlier.len() < MAX_EARLIER_REPORTS {
            let report = self.report();
            self.earlier.push_back(report);
        }
        self.ahead.insert(range.start.max(self.next)..range.end);
        if let Some(filled) = self.ahead.first().filter(|block| block.start == self.next) {
            self.next = filled.end;
            self.ahead.remove(filled);
        } else if let Some(block) = self.ahead.containing(range.start) {
            let superseded = self
                .recent
                .iter()
                .position(|seq| block.contains(seq))
                .unwrap_or(self.recent.len() - 1);
            self.recent[..=superseded].rotate_right(1);
            (self.recent[0], self.is_unreported) = (range.start, true);
        }
    }

    /// RFC 9293 3.8.6.3. A late ACK spoils the sender's view of the path, so the end of a burst waits
    /// only on paths so short that an answer may still take the ACK along.
    fn delay_ack(&mut self, now: Instant, segments: u32, pushed: bool, rtt: Duration) {
        let delay = (rtt / 4).clamp(MIN_ACK_DELAY, MAX_ACK_DELAY);
        let is_far = rtt > 2 * MIN_ACK_DELAY;
        let is_thinned = is_far && self.thinning.may_wait(now, segments, delay);
        if !is_thinned && (self.next - self.acked > self.largest_segment || (pushed && is_far)) {
            self.ack_now();
        } else if self.ack_at.is_none() {
            self.ack_at = Some(now + delay);
        }
    }

    /// Reports a segment that lay wholly below the window (RFC 2883).
    pub fn on_old_data(&mut self, range: Range<SubflowSeq>) {
        self.duplicate = Some(range);
        self.ack_now();
    }

    pub fn on_fin(&mut self) {
        self.next = self.next + 1;
        self.ack_now();
    }

    /// What the next ACK says. Another is due at once if that is not all.
    pub fn take_report(&mut self) -> Report {
        self.earlier.pop_front().unwrap_or_else(|| {
            self.earlier.shrink_to_fit();
            self.on_ack_sent();
            self.report()
        })
    }

    fn report(&mut self) -> Report {
        self.is_unreported &= self.duplicate.is_some();
        let mut blocks: ArrayVec<_, 4> = self.duplicate.take().into_iter().collect();
        let duplicates = blocks.len();
        // RFC 2883 4: the block that encloses a duplicate comes second, even if the two are equal.
        let enclosed = blocks.first().map(|duplicate| duplicate.start);
        for block in (enclosed.iter().chain(&self.recent))
            .filter_map(|&seq| self.ahead.containing(seq))
            .chain(self.ahead.first())
        {
            if !blocks[duplicates..].contains(&block) && !blocks.is_full() {
                blocks.push(block);
            }
        }
        Report {
            next: self.next,
            blocks,
        }
    }

    pub fn on_ack_sent(&mut self) {
        self.acked = self.next;
        self.ack_at = None;
        self.thinning.on_ack_sent();
        self.earlier.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(40);

    fn bytes(range: Range<u64>) -> Range<SubflowSeq> {
        SubflowSeq::FIRST_DATA + range.start..SubflowSeq::FIRST_DATA + range.end
    }

    fn after(segments: &[Range<u64>]) -> Receiver {
        let mut receiver = Receiver::new();
        for segment in segments {
            receiver.on_data(Instant::ZERO, bytes(segment.clone()), false, RTT, 1000);
        }
        receiver
    }

    #[test]
    fn every_second_segment_is_acknowledged_at_once() {
        let mut receiver = after(&[]);
        receiver.on_data(Instant::ZERO, bytes(0..1000), false, RTT, 1000);
        assert_eq!(receiver.ack_at(), Some(Instant::ZERO + RTT / 4));
        assert!(after(&[0..1000, 1000..2000]).ack_is_due(Instant::ZERO));
    }

    #[test]
    fn small_messages_wait_for_an_answer_to_carry_their_ack() {
        assert!(!after(&[0..200, 200..400, 400..600]).ack_is_due(Instant::ZERO));
    }

    #[test]
    fn the_newest_block_comes_first() {
        let mut receiver = after(&[5000..6000, 1000..2000, 3000..4000]);
        let expected = [3000..4000, 1000..2000, 5000..6000].map(bytes);
        assert_eq!(receiver.report().blocks.as_slice(), expected);
    }

    #[test]
    fn every_block_of_a_batch_is_reported_twice_and_in_order() {
        let blocks = [1000..2000, 3000..5000, 6000..7000, 8000..9000];
        let mut receiver = after(&[1000..2000, 3000..4000, 4000..5000, 6000..7000, 8000..9000]);
        for (index, block) in blocks.iter().enumerate() {
            assert!(receiver.ack_is_due(Instant::ZERO));
            let reported = receiver.take_report().blocks;
            assert_eq!(reported[0], bytes(block.clone()));
            assert!(index == 0 || reported[1] == bytes(blocks[index - 1].clone()));
        }
        assert!(!receiver.ack_is_due(Instant::ZERO));
    }

    #[test]
    fn a_duplicate_comes_first_and_the_block_that_encloses_it_second() {
        for duplicate in [5000..5500, 5000..6000] {
            let mut receiver = after(&[5000..6000, 1000..2000, 3000..4000, duplicate.clone()]);
            let expected = [duplicate, 5000..6000, 3000..4000, 1000..2000].map(bytes);
            assert_eq!(receiver.report().blocks.as_slice(), expected);
            assert_eq!(receiver.report().blocks.len(), 3);
        }
    }

    #[test]
    fn holes_are_bounded() {
        let tiny: Vec<_> = (1..=MAX_HOLES as u64)
            .map(|hole| 2 * hole..2 * hole + 1)
            .collect();
        let receiver = after(&tiny);
        assert!(!receiver.has_room_for(&bytes(100_000..100_001)));
        assert!(receiver.has_room_for(&bytes(0..1)) && receiver.has_room_for(&bytes(3..4)));
    }
}
