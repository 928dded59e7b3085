//! Arriving segments after the handshake (RFC 9293 3.10.7.4), with the checks of RFC 5961.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::Instant;

use super::recovery::AckFields;
use super::sender::AckOutcome;
use super::{State, SubflowSeq, Tcb};
use crate::congestion::Sibling;
use crate::wire::{Flags, Segment};

/// RFC 5961 7: answers to unacceptable empty segments are throttled, which also ends any ACK loop.
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) enum Arrival<'a> {
    Ignored,
    /// A reset. One that is in the window but not `exact` has only been challenged.
    Reset {
        exact: bool,
    },
    Accepted(Accepted<'a>),
}

/// A segment that passed TCP's checks. Its payload counts once [`Tcb::commit`] is called.
pub(crate) struct Accepted<'a> {
    pub ack: AckOutcome,
    /// The peer's window in bytes.
    pub window: u64,
    pub seq: SubflowSeq,
    pub payload: &'a [u8],
    pub echo_age: Option<Duration>,
}

impl Tcb {
    fn challenge(&mut self, now: Instant) -> Arrival<'static> {
        if now >= self.next_challenge_at {
            self.next_challenge_at = now + CHALLENGE_INTERVAL;
            self.receiver.ack_now();
        }
        Arrival::Ignored
    }

    pub fn seq_of(&self, segment: &Segment<'_>) -> SubflowSeq {
        self.receiver
            .next()
            .nearest(segment.seq.wrapping_sub(self.remote_isn))
    }

    /// The window is shared, so a peer may use on this subflow what we offered on another.
    pub fn is_in_window(&self, seq: SubflowSeq, shared_window: u64) -> bool {
        let next = self.receiver.next();
        (next..=self.offered_end.max(next + shared_window)).contains(&seq)
    }

    pub fn on_segment<'a>(
        &mut self,
        now: Instant,
        segment: &Segment<'a>,
        shared_window: u64,
        siblings: &[Sibling],
    ) -> Arrival<'a> {
        let next = self.receiver.next();
        let seq = self.seq_of(segment);
        let end = seq + segment.payload.len() as u64;
        if segment.flags.has(Flags::RST) {
            // RFC 5961 3.2. A peer without state answers our last ACK, which may lag behind.
            let exact = seq == next || seq == self.receiver.last_acked();
            if !exact && !self.is_in_window(seq, shared_window) {
                return Arrival::Ignored;
            }
            if !exact {
                self.challenge(now);
            }
            return Arrival::Reset { exact };
        }
        if segment.flags.has(Flags::SYN) {
            return self.challenge(now);
        }
        if !segment.flags.has(Flags::ACK) {
            return Arrival::Ignored;
        }
        let timestamp = segment.options.timestamp;
        if seq < next && end <= next && !(end == next && segment.flags.has(Flags::FIN)) {
            return self.on_old_segment(now, segment, seq..end);
        }
        let Some(ack) = self.acceptable_ack(segment) else {
            return self.challenge(now);
        };
        let is_stale = timestamp.is_some_and(|peer| self.timestamps.is_stale(now, peer));
        if is_stale || !self.is_in_window(seq.max(next), shared_window) {
            return self.challenge(now);
        }
        if let Some(peer) = timestamp.filter(|_| seq <= self.receiver.last_acked()) {
            self.timestamps.remember(now, peer);
        }
        self.last_received_at = now;
        if let Some(peer) = timestamp {
            self.sender.reverse_queue.on_timestamp(now, peer.value);
        }

        let window = u64::from(segment.window) << self.peer_window_shift.unwrap_or(0);
        let echo_age = timestamp.and_then(|peer| self.timestamps.echo_age(now, peer));
        let outcome = self.on_ack(now, segment, ack, window, echo_age, siblings);
        let already_here = ((next - seq) as usize).min(segment.payload.len());
        let payload = if self.peer_closed() {
            &[]
        } else {
            &segment.payload[already_here..]
        };
        Arrival::Accepted(Accepted {
            ack: outcome,
            window,
            seq: seq.max(next),
            payload,
            echo_age,
        })
    }

    /// A retransmission of what we have, or a keepalive or window probe.
    fn on_old_segment(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        range: Range<SubflowSeq>,
    ) -> Arrival<'static> {
        if self.acceptable_ack(segment).is_none() {
            return self.challenge(now);
        }
        // The peer lives, and the echo lets it time our answer.
        self.last_received_at = now;
        if let Some(peer) = segment.options.timestamp {
            self.timestamps.remember(now, peer);
        }
        if segment.flags.has(Flags::FIN) {
            self.receiver.ack_now();
        }
        if range.is_empty() {
            return self.challenge(now);
        }
        self.receiver.on_old_data(range);
        Arrival::Ignored
    }

    /// RFC 5961 5.2.
    fn acceptable_ack(&self, segment: &Segment<'_>) -> Option<SubflowSeq> {
        let unacked = self.sender.scoreboard.unacked();
        let ack = unacked.nearest(segment.ack.wrapping_sub(self.local_isn));
        (ack <= self.send_next() && unacked - ack <= self.largest_peer_window).then_some(ack)
    }

    fn on_ack(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        ack: SubflowSeq,
        window: u64,
        echo_age: Option<Duration>,
        siblings: &[Sibling],
    ) -> AckOutcome {
        let (unacked, data_end) = (
            self.sender.scoreboard.unacked(),
            self.sender.scoreboard.next(),
        );
        let window_is_same = self.sender.peer_window_end == ack + window;
        let seq = self.seq_of(segment);
        if ack > unacked || (ack == unacked && seq >= self.window_seq) {
            self.window_seq = seq;
            self.sender.peer_window_end = ack + window;
            self.largest_peer_window = self.largest_peer_window.max(window);
        }
        if ack > data_end {
            self.on_fin_acked();
        }

        let edge = |wire: u32| unacked.nearest(wire.wrapping_sub(self.local_isn));
        let blocks: ArrayVec<_, 4> = segment
            .options
            .sack
            .iter()
            .map(|&(start, end)| edge(start)..edge(end).min(data_end))
            .collect();
        // RFC 2883 4: the first block lies below the ACK or inside the second.
        let duplicate_block = blocks.first().cloned().filter(|first| {
            first.end <= ack
                || blocks
                    .get(1)
                    .is_some_and(|second| second.start <= first.start && first.end <= second.end)
        });
        // RFC 8684 3: an ACK that carries an MPTCP signal is not a duplicate.
        let only_acks = segment.payload.is_empty()
            && segment.options.mptcp.len() == usize::from(segment.options.dss().is_some());
        let fields = AckFields {
            ack: ack.min(data_end),
            blocks: &blocks,
            duplicate_block,
            echo: segment.options.timestamp.map(|peer| peer.echo),
            echo_age,
            is_duplicate: ack == unacked && only_acks && window_is_same,
        };
        let outcome = self.sender.on_ack(now, &fields, siblings);
        if outcome.advanced && self.mtu.on_progress(now) {
            self.update_mss();
        }
        outcome
    }

    fn on_fin_acked(&mut self) {
        self.state = match self.state {
            State::FinWait1 => State::FinWait2,
            State::Closing => State::TimeWait,
            State::LastAck => State::Closed,
            _ => return,
        };
        self.stop_retries();
    }

    /// Records that the connection took the first `taken` bytes of an accepted payload.
    pub fn commit(&mut self, now: Instant, accepted: &Accepted<'_>, taken: usize, flags: Flags) {
        let end = accepted.seq + taken as u64;
        if taken > 0 {
            let (rtt, mss) = (self.sender.rtt.smoothed(), self.sender.mss());
            self.receiver
                .on_data(now, accepted.seq..end, flags.has(Flags::PSH), rtt, mss);
        }
        if taken < accepted.payload.len() {
            self.receiver.ack_now();
        } else if flags.has(Flags::FIN) && !self.peer_closed() {
            self.peer_fin = Some(end);
            self.receiver.ack_now();
        }
        if self
            .peer_fin
            .take_if(|fin| *fin == self.receiver.next())
            .is_some()
        {
            self.receiver.on_fin();
            self.state = match self.state {
                State::FinWait1 => State::Closing,
                State::FinWait2 => State::TimeWait,
                _ => State::CloseWait,
            };
        }
    }
}
