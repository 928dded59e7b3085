//! How much a writer may hand over before the peer has acknowledged it.

use super::outbound::Outbound;
use crate::ConnectionConfig;
use crate::config::MAX_TUNED_BUFFER;
use crate::congestion::Class;
use crate::memory::{Buffer, Claim, GUARANTEED_BUFFER, Loan, Memory};
use crate::subflow::Subflows;

/// A scheduler plans best when it sees a whole object.
const OBJECT_BUFFER: u64 = 1280 << 10;
/// A group's connections share that buffer, and it is at most what their paths carry in
/// `1 / GROUP_BUFFERS_PER_SECOND`, so that a writer on slow links is not far ahead of the peer.
const GROUP_BUFFERS_PER_SECOND: u64 = 2;
/// A crowd of new flows holds that buffer at most so many times.
const HEAD_START_PARTS: u64 = 4;
/// Stands in for a rate that is not known yet: 2 Mbit/s.
const UNKNOWN_RATE: u64 = 250_000;
/// A writer is woken once this part of the buffer is free, or this many bytes.
const WAKE_PART: u64 = 8;
const WAKE_BYTES: u64 = 256 << 10;

/// The limits on an outgoing stream, as its paths and the endpoint's memory set them now.
pub(super) struct SendBuffer<'a> {
    pub config: &'a ConnectionConfig,
    pub subflows: &'a Subflows,
    pub outbound: &'a Outbound,
    pub loan: &'a Loan,
    pub memory: &'a Memory,
}

impl SendBuffer<'_> {
    pub fn size(&self) -> u64 {
        let claim = match self.config.send_buffer {
            Some(fixed) => Claim {
                needed: fixed,
                wanted: fixed,
            },
            None => self.tuned_claim(),
        };
        self.memory.allow(self.loan, Buffer::Send, claim)
    }

    /// What a write may add.
    pub fn room(&self) -> u64 {
        self.room_within(self.size())
    }

    /// Whether the writer should be woken. Waking it for every ACK would make its writes tiny.
    pub fn has_ample_room(&self) -> bool {
        let size = self.size();
        let enough = (size / WAKE_PART).min(WAKE_BYTES);
        let enough =
            (self.config.unsent_limit).map_or(enough, |limit| enough.min(limit.div_ceil(2)));
        self.room_within(size) >= enough
    }

    /// Whether sending makes room, before any acknowledgement.
    pub fn limits_unsent(&self) -> bool {
        self.config.unsent_limit.is_some() || self.low_water_mark().is_some()
    }

    fn room_within(&self, size: u64) -> u64 {
        let (outbound, unsent) = (self.outbound, self.outbound.unsent());
        let free = size.saturating_sub(outbound.unacknowledged() + outbound.frames.bytes());
        match self.config.unsent_limit {
            Some(limit) => free.min(limit.saturating_sub(unsent)),
            None => match self.low_water_mark() {
                Some(mark) if unsent >= mark => 0,
                Some(_) => free.min(WAKE_BYTES),
                None => free,
            },
        }
    }

    /// Three times what its share of the paths delivers in the slowest one's round trip, since
    /// acknowledgement waits for that and a loss takes two more to repair.
    fn tuned_claim(&self) -> Claim {
        let (outbound, slowest) = (self.outbound, self.subflows.slowest_rtt());
        let (mut flight, mut rate, mut turn) = (0, 0, 0);
        for subflow in self.subflows.working() {
            let share = &subflow.tcb.sender.share;
            let (own_flight, own_rate) = share.demand(Class::Bulk, slowest);
            // A crowd of new flows will soon be a crowd in the bulk class.
            flight += match outbound.classifier.head_start() {
                Some(_) => own_flight.min(share.demand(Class::Fresh, slowest).0),
                None => own_flight,
            };
            turn = turn.max(share.long_turn());
            rate += if own_rate == 0 {
                UNKNOWN_RATE
            } else {
                own_rate
            };
        }
        let tuned = (3 * flight).max(2 * turn).min(MAX_TUNED_BUFFER);
        // What lies past the peer's window only waits, for ever if the peer has stopped reading.
        let window = outbound.window_end.saturating_sub(outbound.acked);
        let needed = tuned.min(window + window / 2 + GUARANTEED_BUFFER);
        let wanted = match self.config.group {
            None => tuned.max(OBJECT_BUFFER),
            Some(_) => {
                let for_objects = (rate / GROUP_BUFFERS_PER_SECOND).min(OBJECT_BUFFER);
                let part = for_objects / self.memory.senders(self.loan);
                // A new flow's head start is worth little if it has to wait for ACKs to be written.
                let sent = outbound.unacknowledged() - outbound.backlog.unsent();
                let head_start = (outbound.classifier.head_start()).map_or(0, |left| sent + left);
                let head_start = head_start.min(for_objects).min(HEAD_START_PARTS * part);
                needed.max(part).max(head_start).max(GUARANTEED_BUFFER)
            }
        };
        Claim { needed, wanted }
    }

    /// Above a gigabit, a group's connection takes more only while less than this is unsent, as with
    /// `TCP_NOTSENT_LOWAT`. What it sends is then still in the processor's cache.
    fn low_water_mark(&self) -> Option<u64> {
        if self.config.send_buffer.is_some() || self.config.group.is_none() {
            return None;
        }
        let senders = || self.subflows.working().map(|subflow| &subflow.tcb.sender);
        let turn = senders().map(|sender| sender.share.long_turn()).max();
        let turn = turn.filter(|&turn| turn > 0)?;
        // A far path sends what the near ones would reach only after its round trip.
        let farthest = senders().map(|sender| sender.rtt.minimum()).max()?;
        let rate: u64 = senders()
            .map(|sender| sender.share.demand(Class::Bulk, farthest).1)
            .sum();
        let for_all = 2 * turn + (2.0 * rate as f64 * farthest.as_secs_f64()) as u64;
        Some((for_all / self.memory.senders(self.loan)).max(turn))
    }
}
