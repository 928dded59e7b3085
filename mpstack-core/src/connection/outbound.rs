//! The outgoing stream: what is written, tagged, acknowledged and owed again.

use std::ops::Range;

use mpstack_sched::{Backlog, Instant};

use super::forecast::Forecast;
use super::frames::{FrameQueue, Waiting};
use super::mode::Mode;
use super::objects::Objects;
use crate::congestion::{Class, Classifier, Demand, Entitlement};
use crate::range_set::RangeSet;
use crate::send_queue::SendQueue;
use crate::subflow::{Subflow, Subflows};
use crate::{Priority, Tenant};

#[derive(Default)]
pub(crate) struct Outbound {
    pub queue: SendQueue,
    pub backlog: Backlog,
    pub(super) objects: Objects,
    pub(super) frames: FrameQueue,
    pub classifier: Classifier,
    pub entitlement: Entitlement,
    pub tenant: Tenant,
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
}

impl Outbound {
    pub fn new(priority: Priority) -> Self {
        Self {
            classifier: Classifier::new(priority),
            entitlement: Entitlement::default(),
            ..Self::default()
        }
    }

    /// The class in which data that the peer needs waits for a shared path.
    pub fn class(&self) -> Class {
        self.classifier.class(self.unsent(), self.unacknowledged())
    }

    pub fn review_entitlement(&mut self, now: Instant) {
        let demand = match self.unsent() {
            0 => Demand::Idle,
            _ if self.backlog.first_unsent() >= self.window_end => Demand::HeldBack,
            _ => Demand::Waiting,
        };
        self.entitlement.review(now, demand);
    }

    /// Takes the peer's word that it has everything below `offset`. Returns whether that is news.
    pub fn acknowledge(&mut self, now: Instant, offset: u64) -> bool {
        if self.fin_sent && offset == self.queue.end() + 1 {
            self.fin_acked = true;
        }
        // A peer cannot have what was never sent.
        let offset = offset.min(self.backlog.first_unsent());
        if offset <= self.acked {
            return false;
        }
        (self.acked, self.taken_at, self.progress_at) = (offset, now, now);
        self.reinjections.remove_below(offset);
        true
    }

    /// Frees what lies below both the DATA_ACK and anything that a subflow may resend (RFC 8684 3.3.6).
    pub fn free_sent(&mut self, subflows: &Subflows) {
        let needed = (subflows.iter()).filter_map(|subflow| subflow.scoreboard().lowest_offset());
        self.queue.free_below(needed.fold(self.acked, u64::min));
    }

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
        if self.backlog.unsent() == 0 {
            self.classifier.on_resume(now);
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

    /// For data that follows `ahead` unsent bytes on the `usable` subflows.
    pub(super) fn forecast<'a>(
        &self,
        now: Instant,
        usable: impl Iterator<Item = &'a Subflow>,
        ahead: u64,
    ) -> Forecast {
        let (class, mut oldest) = (self.class(), now);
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

    /// Sends the end of the stream once all data has left: a DATA_FIN, or after fallback a FIN.
    pub(super) fn send_fin_if_owed(&mut self, mode: &Mode, subflows: &mut Subflows) {
        if !self.owes_fin() || self.fin_sent {
            return;
        }
        match mode {
            Mode::Plain { .. } => subflows.iter_mut().for_each(|subflow| subflow.tcb.close()),
            Mode::Multipath(mpcb) if mpcb.is_confirmed() => {
                self.fin_sent = true;
                for subflow in subflows.iter_mut().filter(|s| s.slot.is_some()) {
                    subflow.data_fin_due = true;
                }
            }
            _ => {}
        }
    }
}
