//! The outgoing stream: what is written, tagged, acknowledged and owed again.

use std::ops::Range;

use mpstack_sched::{Backlog, Instant};

use super::forecast::Forecast;
use super::frames::{Frames, Waiting};
use super::objects::Objects;
use super::{Connection, Mode};
use crate::Event;
use crate::config::MAX_TUNED_BUFFER;
use crate::congestion::Class;
use crate::host::Host;
use crate::memory::{Buffer, Claim, GUARANTEED_BUFFER};
use crate::range_set::RangeSet;
use crate::send_queue::SendQueue;
use crate::subflow::Subflow;

/// A scheduler plans best when it sees a whole object.
const OBJECT_BUFFER: u64 = 1280 << 10;
/// A group's connections share that buffer, and it is at most what their paths carry in
/// `1 / GROUP_BUFFERS_PER_SECOND`, so that a writer on slow links is not far ahead of the peer.
const GROUP_BUFFERS_PER_SECOND: u64 = 2;
/// Stands in for a rate that is not known yet: 2 Mbit/s.
const UNKNOWN_RATE: u64 = 250_000;
/// A writer is woken once this part of the buffer is free, or this many bytes.
const WAKE_PART: u64 = 8;
const WAKE_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub(crate) struct Outbound {
    pub queue: SendQueue,
    pub backlog: Backlog,
    pub(super) objects: Objects,
    pub(super) frames: Frames,
    /// The DATA_ACK.
    pub acked: u64,
    pub window_end: u64,
    /// Sent on a subflow that failed, and waiting for another.
    pub reinjections: RangeSet<u64>,
    /// Nothing at or past this has been sent under two mappings.
    pub repeated_end: u64,
    pub duplicate_bytes: u64,
    /// The application has written its last byte.
    pub finishing: bool,
    pub fin_sent: bool,
    pub fin_acked: bool,
    pub writer_waits: bool,
    /// When the DATA_ACK last moved, or data began to wait for it.
    pub progress_at: Instant,
    /// When the peer last took data, or the application let go.
    pub taken_at: Instant,
    /// When to act on a DATA_ACK that does not move, and how often we have.
    pub stall_at: Option<Instant>,
    pub stalls: u32,
    /// Whether the last of them found the peer's window closed.
    pub window_was_closed: bool,
}

impl Outbound {
    /// Takes the peer's window, and returns whether more may be sent. Linux's own idea of its window
    /// can end short of what its headers said, by up to a unit of their scale, and it drops what
    /// arrives there out of order. So the very end stays unused.
    pub fn extend_window(&mut self, from: u64, window: u64) -> bool {
        let end = from + window - (window / 32).min(4096);
        let extends = end > self.window_end;
        self.window_end = self.window_end.max(end);
        extends
    }

    pub fn unacknowledged(&self) -> u64 {
        self.queue.end() - self.acked
    }

    /// Bytes that have never left, those of waiting frames included.
    pub fn unsent(&self) -> u64 {
        self.backlog.unsent() + self.frames.bytes()
    }

    /// The bytes that it keeps in memory.
    pub fn held(&self) -> u64 {
        self.queue.held() + self.frames.bytes()
    }

    /// Whether the peer has all that the application has handed over.
    pub fn is_delivered(&self) -> bool {
        self.unacknowledged() == 0 && self.frames.is_empty()
    }

    /// Adds `length` bytes to the stream with `push`. They `were_cut` if more were offered.
    pub fn append(
        &mut self,
        now: Instant,
        length: usize,
        were_cut: bool,
        push: impl FnOnce(&mut SendQueue),
    ) {
        if self.unacknowledged() == 0 {
            self.progress_at = now;
        }
        let start = self.queue.end();
        push(&mut self.queue);
        self.backlog.push(length as u64);
        (self.objects).on_write(now, start..self.queue.end(), were_cut);
    }

    pub(super) fn append_frame(&mut self, now: Instant, frame: Waiting) {
        let start = self.queue.end();
        self.append(now, frame.data.len(), false, |queue| queue.push(frame.data));
        (self.objects).claim(frame.id, start..self.queue.end(), frame.queued_at);
    }

    /// What is left of a send buffer of this size, and of the limit on unsent bytes.
    pub fn room(&self, buffer: u64, unsent_limit: Option<u64>) -> u64 {
        let free = buffer.saturating_sub(self.unacknowledged() + self.frames.bytes());
        unsent_limit.map_or(free, |limit| free.min(limit.saturating_sub(self.unsent())))
    }

    /// Whether the writer should be woken. Waking it for every ACK would make its writes tiny.
    fn has_ample_room(&self, buffer: u64, unsent_limit: Option<u64>) -> bool {
        let enough = (buffer / WAKE_PART).min(WAKE_BYTES);
        let enough = unsent_limit.map_or(enough, |limit| enough.min(limit.div_ceil(2)));
        self.room(buffer, unsent_limit) >= enough
    }

    /// For data that follows `ahead` unsent bytes on the `usable` subflows.
    pub(super) fn forecast<'a>(
        &self,
        now: Instant,
        usable: impl Iterator<Item = &'a Subflow>,
        class: Class,
        ahead: u64,
    ) -> Forecast {
        let mut oldest = now;
        let paths = usable.filter_map(|subflow| {
            oldest = oldest.min(subflow.oldest_carried().unwrap_or(now));
            Some((subflow.describe(class)?, subflow.bandwidth()))
        });
        let paths = paths.collect();
        // Data on a failed subflow is missing from `oldest`, but shows as a DATA_ACK that stands still.
        let stalled_since = (self.unacknowledged() > 0).then_some(self.progress_at);
        Forecast::new(
            paths,
            ahead,
            now.since(oldest.min(stalled_since.unwrap_or(now))),
        )
    }

    pub fn reinject(&mut self, range: Range<u64>) {
        (self.reinjections).insert(range.start.max(self.acked)..range.end);
    }

    /// Offers the other subflows what this one has not delivered.
    pub fn reinject_undelivered(&mut self, subflow: &Subflow) {
        (subflow.scoreboard().undelivered()).for_each(|range| self.reinject(range));
    }

    /// Takes that offer back.
    pub fn cancel_reinjection(&mut self, subflow: &Subflow) {
        (subflow.scoreboard().undelivered()).for_each(|range| self.reinjections.remove(range));
    }

    /// Whether everything is sent, and the peer has yet to confirm that no more will come.
    pub fn owes_fin(&self) -> bool {
        self.finishing && !self.fin_acked && self.backlog.unsent() == 0 && self.frames.is_empty()
    }
}

impl Connection {
    /// Three times what its share of the paths delivers in the slowest one's round trip, since
    /// acknowledgement waits for that and a loss takes two more to repair.
    pub(crate) fn send_buffer(&self, host: &Host) -> u64 {
        let claim = match self.config.send_buffer {
            Some(fixed) => Claim {
                needed: fixed,
                wanted: fixed,
            },
            None => self.tuned_send_buffer(host),
        };
        host.memory.allow(&self.loan, Buffer::Send, claim)
    }

    fn tuned_send_buffer(&self, host: &Host) -> Claim {
        let slowest = self.subflows.slowest_rtt();
        let (mut flight, mut rate, mut turn) = (0, 0, 0);
        for subflow in self.subflows.working() {
            let demand = subflow.tcb.sender.share.demand(Class::Bulk, slowest);
            flight += demand.0;
            turn = turn.max(subflow.tcb.sender.share.long_turn());
            rate += if demand.1 == 0 {
                UNKNOWN_RATE
            } else {
                demand.1
            };
        }
        let tuned = (3 * flight).max(2 * turn).min(MAX_TUNED_BUFFER);
        // What lies past the peer's window only waits, for ever if the peer has stopped reading.
        let window = self.outbound.window_end.saturating_sub(self.outbound.acked);
        let needed = tuned.min(window + window / 2 + GUARANTEED_BUFFER);
        let wanted = match self.config.group {
            None => tuned.max(OBJECT_BUFFER),
            Some(_) => {
                let for_objects = (rate / GROUP_BUFFERS_PER_SECOND).min(OBJECT_BUFFER);
                let part = for_objects / host.memory.senders(&self.loan);
                // A new flow's head start is worth little if it has to wait for ACKs to be written.
                let sent = self.outbound.unacknowledged() - self.outbound.backlog.unsent();
                let head_start = (self.flow.head_start()).map_or(0, |left| sent + left);
                (needed.max(part).max(head_start.min(for_objects))).max(GUARANTEED_BUFFER)
            }
        };
        Claim { needed, wanted }
    }

    /// The application's limit on unsent bytes. Without one, a group's connection above a gigabit
    /// takes only what it will soon send, which is then still in the processor's cache.
    pub(super) fn unsent_limit(&self) -> Option<u64> {
        let config = &self.config;
        if config.unsent_limit.is_some() || config.send_buffer.is_some() || config.group.is_none() {
            return config.unsent_limit;
        }
        let senders = || self.subflows.working().map(|subflow| &subflow.tcb.sender);
        let turn = senders().map(|sender| sender.share.long_turn()).max();
        let turn = turn.filter(|&turn| turn > 0)?;
        // A far path sends what the near ones would reach only after its round trip.
        let farthest = senders().map(|sender| sender.rtt.minimum()).max()?;
        let rate: u64 = senders()
            .map(|sender| sender.share.demand(Class::Bulk, farthest).1)
            .sum();
        Some(2 * turn + (2.0 * rate as f64 * farthest.as_secs_f64()) as u64)
    }

    /// Call before the stream grows.
    pub(super) fn prepare_to_append(&mut self, now: Instant, host: &mut Host) {
        if self.outbound.unacknowledged() == 0 {
            self.manager.on_activity(now);
            for subflow in self.subflows.working_mut() {
                host.paths.estimates.seed(now, &mut subflow.tcb);
            }
        }
        if self.outbound.backlog.unsent() == 0 {
            self.flow.on_resume(now);
        }
        self.planning.is_stale = true;
    }

    pub(super) fn wake_writer(&mut self, host: &mut Host) {
        if self.outbound.writer_waits
            && (self.outbound).has_ample_room(self.send_buffer(host), self.unsent_limit())
        {
            self.outbound.writer_waits = false;
            self.notify(host, Event::Writable);
        }
    }

    /// Drops the frames that are overdue, and lets the next into the stream if its first byte can leave.
    pub(super) fn admit_frames(&mut self, now: Instant, host: &mut Host) {
        let waiting = self.outbound.frames.len();
        if waiting == 0 {
            return;
        }
        self.outbound.frames.drop_overdue(now);
        while !self.outbound.frames.is_empty()
            && self.is_open()
            && self.outbound.backlog.unsent() == 0
            && self.outbound.reinjections.is_empty()
            && self.quickest_with_room(now).is_some()
        {
            let forecast = self.outbound.forecast(now, self.usable(), self.class(), 0);
            let is_idle = self.outbound.unacknowledged() == 0;
            if let Some(frame) = self.outbound.frames.next(now, &forecast, is_idle) {
                self.prepare_to_append(now, host);
                self.outbound.append_frame(now, frame);
                self.report_objects(now, host);
            }
        }
        for report in self.outbound.frames.take_dropped() {
            self.notify(host, Event::FrameDropped(report));
        }
        if self.outbound.frames.len() < waiting {
            self.wake_writer(host);
        }
    }

    /// The class in which data that the peer needs waits for a shared path.
    pub(super) fn class(&self) -> Class {
        let outbound = &self.outbound;
        self.flow
            .class(outbound.unsent(), outbound.unacknowledged())
    }

    /// Takes the peer's word that it has everything below `offset`.
    pub(super) fn on_data_acked(&mut self, now: Instant, host: &mut Host, offset: u64) {
        let outbound = &mut self.outbound;
        if outbound.fin_sent && offset == outbound.queue.end() + 1 {
            outbound.fin_acked = true;
        }
        // A peer cannot have what was never sent.
        let offset = offset.min(outbound.backlog.first_unsent());
        if offset <= outbound.acked {
            return;
        }
        (outbound.acked, outbound.taken_at) = (offset, now);
        outbound.reinjections.remove_below(offset);
        (outbound.progress_at, outbound.stall_at, outbound.stalls) = (now, None, 0);
        self.subflows
            .iter_mut()
            .for_each(|subflow| subflow.forget_below(offset));
        self.report_objects(now, host);
        self.planning.is_stale = true;
        self.wake_writer(host);
    }

    pub(super) fn report_objects(&mut self, now: Instant, host: &mut Host) {
        let (id, is_wanted) = (self.id, !self.released);
        self.outbound
            .objects
            .on_acked(now, self.outbound.acked, |report| {
                if is_wanted {
                    host.events.push_back((id, Event::ObjectDelivered(report)));
                }
            });
    }

    /// Frees what lies below both the DATA_ACK and anything that a subflow may resend (RFC 8684 3.3.6).
    pub(super) fn free_sent(&mut self) {
        let needed = self
            .subflows
            .iter()
            .filter_map(|subflow| subflow.scoreboard().lowest_offset());
        self.outbound
            .queue
            .free_below(needed.fold(self.outbound.acked, u64::min));
    }

    /// Sends the end of the stream once all data has left: a DATA_FIN, or after fallback a FIN.
    pub(super) fn send_fin_if_owed(&mut self) {
        if !self.outbound.owes_fin() || self.outbound.fin_sent {
            return;
        }
        match self.mode {
            Mode::Plain { .. } => self
                .subflows
                .iter_mut()
                .for_each(|subflow| subflow.tcb.close()),
            Mode::Multipath(session) if session.is_confirmed() => {
                self.outbound.fin_sent = true;
                for subflow in self
                    .subflows
                    .iter_mut()
                    .filter(|subflow| subflow.slot.is_some())
                {
                    subflow.data_fin_due = true;
                }
            }
            _ => {}
        }
    }
}
