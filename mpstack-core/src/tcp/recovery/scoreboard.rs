//! What a subflow has sent, and what became of it (RFC 6675), kept as ranges.
//!
//! First transmissions are in order of both sequence and time, so one frontier separates those
//! already judged lost from the rest, and no ACK has to walk the window.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mpstack_sched::Instant;

use crate::congestion::Stamp;
use crate::range_set::RangeSet;
use crate::tcp::{Mapping, SubflowSeq, earliest};

/// SACK blocks that would split the scoreboard further than this are ignored.
const MAX_SACKED_RANGES: usize = 8192;

/// The first transmission of one mapping.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Burst {
    pub mapping: Mapping,
    pub stamp: Stamp,
    pub in_flight_before: u32,
    pub local_queue: u32,
}

#[derive(Debug)]
struct Resend {
    range: Range<SubflowSeq>,
    stamp: Stamp,
}

/// What one ACK reported for the first time.
#[derive(Debug, Default)]
pub(crate) struct Delivery {
    pub bytes: u64,
    /// The transmission that left last, and where its delivered part ends.
    pub newest: Option<(Stamp, SubflowSeq)>,
    /// The same among data that was sent only once, and so gives a true RTT (Karn's rule).
    pub unambiguous: Option<(Burst, SubflowSeq)>,
    pub reordered: bool,
}

#[derive(Debug)]
pub(crate) struct Scoreboard {
    unacked: SubflowSeq,
    next: SubflowSeq,
    bursts: VecDeque<Burst>,
    /// Candidates for the lowest stream offset still needed, with the end of their mapping.
    lowest_offsets: VecDeque<(u64, SubflowSeq)>,
    sacked: RangeSet<SubflowSeq>,
    /// Waiting for retransmission.
    lost: RangeSet<SubflowSeq>,
    /// Every first transmission below this was delivered or judged lost.
    frontier: SubflowSeq,
    /// Where the frontier stood at the last [`Self::take_missing`].
    taken: SubflowSeq,
    /// Retransmissions in flight, oldest first.
    resends: VecDeque<Resend>,
    highest_delivered: SubflowSeq,
    lost_sent_at: Instant,
}

impl Scoreboard {
    pub fn new() -> Self {
        let start = SubflowSeq::FIRST_DATA;
        Self {
            unacked: start,
            next: start,
            bursts: VecDeque::new(),
            lowest_offsets: VecDeque::new(),
            sacked: RangeSet::default(),
            lost: RangeSet::default(),
            frontier: start,
            taken: start,
            resends: VecDeque::new(),
            highest_delivered: start,
            lost_sent_at: Instant::ZERO,
        }
    }

    /// SND.UNA.
    pub fn unacked(&self) -> SubflowSeq {
        self.unacked
    }

    /// SND.NXT.
    pub fn next(&self) -> SubflowSeq {
        self.next
    }

    pub fn is_empty(&self) -> bool {
        self.unacked == self.next
    }

    pub fn burst_count(&self) -> usize {
        self.bursts.len()
    }

    pub fn sacked_bytes(&self) -> u64 {
        self.sacked.total()
    }

    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    /// When the last of what was judged lost had left.
    pub fn lost_sent_at(&self) -> Instant {
        self.lost_sent_at
    }

    /// When the oldest outstanding data first left.
    pub fn oldest_sent_at(&self) -> Instant {
        let oldest = self.bursts.front();
        oldest.map_or(Instant::ZERO, |burst| burst.stamp.sent_at)
    }

    /// The "pipe" of RFC 6675.
    pub fn in_flight(&self) -> u64 {
        (self.next - self.unacked) - self.sacked.total() - self.lost.total()
    }

    /// The lowest stream offset that this subflow may have to send again.
    pub fn lowest_offset(&self) -> Option<u64> {
        self.lowest_offsets.front().map(|&(offset, _)| offset)
    }

    /// The stream ranges that the peer has not confirmed on this subflow.
    pub fn undelivered(&self) -> impl Iterator<Item = Range<u64>> {
        self.bursts.iter().flat_map(|Burst { mapping, .. }| {
            self.sacked
                .gaps(mapping.seq.max(self.unacked)..mapping.end())
                .map(|gap| mapping.offsets(&gap))
        })
    }

    /// The stream ranges that were judged lost since the last call, and are still not confirmed.
    pub fn take_missing(&mut self) -> impl Iterator<Item = Range<u64>> {
        let from = std::mem::replace(&mut self.taken, self.frontier).max(self.unacked);
        let (sacked, until) = (&self.sacked, self.frontier);
        let first = (self.bursts).partition_point(|burst| burst.mapping.end() <= from);
        let mappings = self.bursts.range(first..).map(|burst| burst.mapping);
        mappings
            .take_while(move |mapping| mapping.seq < until)
            .flat_map(move |mapping| {
                let gaps = sacked.gaps(mapping.seq.max(from)..mapping.end().min(until));
                gaps.map(move |gap| mapping.offsets(&gap))
            })
    }

    /// When this unacknowledged byte first left.
    pub fn first_sent_at(&self, seq: SubflowSeq) -> Instant {
        self.burst_at(seq).stamp.sent_at
    }

    /// The burst that holds `seq`, which must be outstanding.
    fn burst_at(&self, seq: SubflowSeq) -> &Burst {
        let is_near = self
            .bursts
            .iter()
            .take(3)
            .position(|burst| seq < burst.mapping.end());
        &self.bursts[is_near.unwrap_or_else(|| {
            self.bursts
                .partition_point(|burst| burst.mapping.end() <= seq)
        })]
    }

    pub fn push(&mut self, burst: Burst) {
        let Mapping { offset, .. } = burst.mapping;
        self.next = burst.mapping.end();
        while self
            .lowest_offsets
            .pop_back_if(|(candidate, _)| *candidate >= offset)
            .is_some()
        {}
        self.lowest_offsets.push_back((offset, self.next));
        self.bursts.push_back(burst);
    }

    /// Takes a cumulative ACK that is not past [`Self::next`], and its SACK blocks.
    pub fn acknowledge(
        &mut self,
        now: Instant,
        ack: SubflowSeq,
        blocks: &[Range<SubflowSeq>],
        min_rtt: Duration,
    ) -> Delivery {
        let mut delivery = Delivery::default();
        let highest_before = self.highest_delivered;
        if ack > self.unacked {
            self.deliver(
                now,
                self.unacked..ack,
                highest_before,
                min_rtt,
                &mut delivery,
            );
            self.unacked = ack;
            self.frontier = self.frontier.max(ack);
            self.sacked.remove_below(ack);
            while self
                .bursts
                .pop_front_if(|burst| burst.mapping.end() <= ack)
                .is_some()
            {}
            while self
                .lowest_offsets
                .pop_front_if(|(_, end)| *end <= ack)
                .is_some()
            {}
        }
        let next = self.next;
        for block in blocks.iter().filter(|block| block.end <= next) {
            let block = block.start.max(self.unacked)..block.end;
            if self.sacked.count() < MAX_SACKED_RANGES || !self.sacked.is_apart(&block) {
                let before = delivery.bytes;
                self.deliver(now, block.clone(), highest_before, min_rtt, &mut delivery);
                if delivery.bytes > before {
                    self.sacked.insert(block);
                }
            }
        }
        delivery
    }

    fn deliver(
        &mut self,
        now: Instant,
        range: Range<SubflowSeq>,
        highest_before: SubflowSeq,
        min_rtt: Duration,
        delivery: &mut Delivery,
    ) {
        for new in self.sacked.gaps(range) {
            delivery.bytes += new.end - new.start;
            self.highest_delivered = self.highest_delivered.max(new.end);
            self.lost.remove(new.clone());
            let last = new.end.previous();
            let judged_lost = last < self.frontier;
            // Above the frontier only a tail-loss probe, which is the newest resend, can repeat data.
            let resend = if judged_lost {
                self.resends
                    .iter()
                    .find(|resend| resend.range.contains(&last))
            } else {
                self.resends
                    .back()
                    .filter(|resend| resend.range.contains(&last))
            };
            let stamp = match resend {
                // RFC 8985 6.2 step 2: an ACK that comes too soon is for the original.
                Some(resend) if now.since(resend.stamp.sent_at) < min_rtt => continue,
                Some(resend) => resend.stamp,
                None if judged_lost => {
                    delivery.reordered = true;
                    continue;
                }
                None => {
                    let burst = *self.burst_at(last);
                    delivery.reordered |= new.end < highest_before;
                    if delivery.unambiguous.is_none_or(|(_, end)| end < new.end) {
                        delivery.unambiguous = Some((burst, new.end));
                    }
                    burst.stamp
                }
            };
            if delivery
                .newest
                .is_none_or(|(newest, end)| (newest.sent_at, end) < (stamp.sent_at, new.end))
            {
                delivery.newest = Some((stamp, new.end));
            }
        }
    }

    /// RACK (RFC 8985 6.2 step 5): marks what left before the delivered transmission `newest` and has
    /// had `loss_delay` to arrive. Returns the bytes marked, and when the next would be.
    pub fn detect_losses(
        &mut self,
        now: Instant,
        newest: (Instant, SubflowSeq),
        loss_delay: Duration,
    ) -> (u64, Option<Instant>) {
        let lost_before = self.lost.total();
        let next_check = earliest(
            self.detect_lost_originals(now, newest, loss_delay),
            self.detect_lost_resends(now, newest, loss_delay),
        );
        (self.lost.total() - lost_before, next_check)
    }

    fn detect_lost_originals(
        &mut self,
        now: Instant,
        newest: (Instant, SubflowSeq),
        loss_delay: Duration,
    ) -> Option<Instant> {
        while let Some(gap) = self.sacked.first_gap(self.frontier..self.next) {
            let Burst { mapping, stamp, .. } = *self.burst_at(gap.start);
            if (stamp.sent_at, gap.start) >= newest {
                break;
            }
            if now < stamp.sent_at + loss_delay {
                return Some(stamp.sent_at + loss_delay);
            }
            self.frontier = gap.end.min(mapping.end());
            self.lost.insert(gap.start..self.frontier);
            self.lost_sent_at = self.lost_sent_at.max(stamp.sent_at);
        }
        None
    }

    fn detect_lost_resends(
        &mut self,
        now: Instant,
        newest: (Instant, SubflowSeq),
        loss_delay: Duration,
    ) -> Option<Instant> {
        while let Some(Resend { range, stamp }) = self.resends.front() {
            let range = range.start.max(self.unacked)..range.end;
            if self.sacked.first_gap(range.clone()).is_some() {
                if (stamp.sent_at, range.start) >= newest {
                    break;
                }
                let due = stamp.sent_at + loss_delay;
                if now < due {
                    return Some(due);
                }
                self.sacked
                    .gaps(range)
                    .for_each(|gap| self.lost.insert(gap));
                self.lost_sent_at = self.lost_sent_at.max(stamp.sent_at);
            }
            self.resends.pop_front();
        }
        None
    }

    /// Marks everything undelivered among the first `bytes` as lost.
    pub fn mark_lost(&mut self, bytes: u64) {
        // RFC 2018 8: a block at the very start means that the receiver dropped what it had SACKed.
        if self.sacked.containing(self.unacked).is_some() {
            self.sacked.clear();
        }
        let end = self.unacked + bytes.min(self.next - self.unacked);
        self.sacked
            .gaps(self.unacked..end)
            .for_each(|gap| self.lost.insert(gap));
        self.frontier = self.frontier.max(end);
        self.lost_sent_at = self.lost_sent_at.max(self.oldest_sent_at());
        self.resends.clear();
    }

    /// Takes back the verdict on everything that has not been sent again yet.
    pub fn unmark_lost(&mut self) {
        if let Some(first) = self.lost.first() {
            self.frontier = self.frontier.min(first.start);
            self.lost.clear();
        }
    }

    /// The lowest lost bytes, at most `limit` and within one mapping.
    pub fn first_lost(&self, limit: u64) -> Option<(Mapping, Range<SubflowSeq>)> {
        let lost = self.lost.first()?;
        let mapping = self.burst_at(lost.start).mapping;
        Some((
            mapping,
            lost.start..lost.end.min(mapping.end()).min(lost.start + limit),
        ))
    }

    /// The last undelivered segment, for a tail-loss probe.
    pub fn last_segment(&self, mss: u64) -> Option<(Mapping, Range<SubflowSeq>)> {
        let gap = self.sacked.gaps(self.unacked..self.next).last()?;
        let mapping = self.burst_at(gap.end.previous()).mapping;
        let start = gap.start.max(mapping.seq);
        Some((mapping, start + (gap.end - start - 1) / mss * mss..gap.end))
    }

    pub fn on_resent(&mut self, range: Range<SubflowSeq>, stamp: Stamp) {
        self.lost.remove(range.clone());
        self.resends.push_back(Resend { range, stamp });
    }

    /// Gives back the memory of a past burst of activity.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            let at = self.next;
            *self = Self {
                unacked: at,
                next: at,
                frontier: at,
                highest_delivered: at,
                ..Self::new()
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::RateSampler;

    const RTT: Duration = Duration::from_millis(10);

    fn at(ms: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(ms)
    }

    fn seq(bytes: u64) -> SubflowSeq {
        SubflowSeq::FIRST_DATA + bytes
    }

    /// One burst of 1,000 bytes each millisecond, with these stream offsets.
    fn sent(offsets: &[u64]) -> Scoreboard {
        let mut board = Scoreboard::new();
        for (index, &offset) in (0..).zip(offsets) {
            let mapping = Mapping {
                seq: seq(index * 1000),
                offset,
                length: 1000,
                checksum: None,
            };
            let stamp = RateSampler::default().stamp(at(index), false, 0);
            board.push(Burst {
                mapping,
                stamp,
                in_flight_before: 0,
                local_queue: 0,
            });
        }
        board
    }

    #[test]
    fn a_hole_is_lost_after_the_reordering_window_and_so_is_its_retransmission() {
        let mut board = sent(&[0, 1000, 2000, 3000]);
        let delivery = board.acknowledge(at(12), seq(1000), &[seq(2000)..seq(3000)], RTT);
        assert_eq!((delivery.bytes, board.in_flight()), (2000, 2000));
        let loss_delay = Duration::from_millis(12);
        assert_eq!(
            board.detect_losses(at(12), (at(2), seq(3000)), loss_delay),
            (0, Some(at(13)))
        );
        assert_eq!(
            board.detect_losses(at(13), (at(2), seq(3000)), loss_delay),
            (1000, None)
        );

        let (mapping, range) = board.first_lost(5000).unwrap();
        assert_eq!(
            (mapping.offset, range.clone()),
            (1000, seq(1000)..seq(2000))
        );
        board.on_resent(range, RateSampler::default().stamp(at(13), false, 0));
        assert_eq!(board.in_flight(), 2000);
        assert_eq!(
            board.detect_losses(at(30), (at(14), seq(4000)), loss_delay),
            (2000, None)
        );
    }

    #[test]
    fn the_lowest_needed_offset_follows_reinjected_data() {
        let mut board = sent(&[5000, 1000, 9000]);
        assert_eq!(board.lowest_offset(), Some(1000));
        board.acknowledge(at(20), seq(2000), &[], RTT);
        assert_eq!(board.lowest_offset(), Some(9000));
        board.acknowledge(at(20), seq(3000), &[], RTT);
        assert_eq!(board.lowest_offset(), None);
    }

    #[test]
    fn blocks_outside_the_window_count_for_nothing() {
        let mut board = sent(&[0]);
        let blocks = [seq(500)..seq(1001), seq(700)..seq(200)];
        assert_eq!(board.acknowledge(at(20), seq(0), &blocks, RTT).bytes, 0);
        assert_eq!(board.in_flight(), 1000);
    }
}
