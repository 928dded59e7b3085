//! A flow's bursts, placed on the paths by a [`Scheduler`](mpstack_sched::Scheduler).
//!
//! The flow's datagrams are laid end to end, so that the scheduler sees a stream with one object for
//! each burst. A datagram goes wherever its first byte is tagged for. It stays in the flow's queue
//! until then, which decides when it may leave and whether it is dropped.

use std::collections::VecDeque;
use std::ops::Range;

use mpstack_sched::{
    Ack, Backlog, Flight, Instant, Object, Path, PathId, Paths, SchedulerFactory, View,
};

use super::cadence::Position;
use crate::datagram::piece::{Piece, STALE_TIME, Treatment};
use crate::datagram::wire::SLOTS;
use crate::guarded::Guarded;

/// Only so many of the datagrams in flight can be copied, and so many bursts are told apart.
const MAX_REMEMBERED: usize = 512;
/// A declared size counts up to this.
const MAX_DECLARED: u64 = 4 << 20;

/// The bytes that a datagram takes in the stream. An empty one needs a place too.
pub(super) fn extent(length: usize) -> u64 {
    length.max(1) as u64
}

/// A datagram that no path has confirmed.
struct Sent {
    start: u64,
    piece: Piece,
    /// When it left on each path that carries it.
    left_at: [Option<Instant>; SLOTS],
    first_left_at: Instant,
}

pub(super) struct Placer {
    scheduler: Guarded,
    backlog: Backlog,
    objects: VecDeque<Object>,
    written: u64,
    /// What each path has pulled, until the datagrams that begin in it have left.
    pulled: [Range<u64>; SLOTS],
    /// In the order of leaving.
    sent: VecDeque<Sent>,
    in_recovery: [bool; SLOTS],
    wake_at: Option<Instant>,
}

impl Placer {
    pub fn new(scheduler: &SchedulerFactory) -> Self {
        Self {
            scheduler: Guarded::build(scheduler),
            backlog: Backlog::new(),
            objects: VecDeque::new(),
            written: 0,
            pulled: Default::default(),
            sent: VecDeque::new(),
            in_recovery: [false; SLOTS],
            wake_at: None,
        }
    }

    /// Appends a datagram, and returns its offset.
    pub fn push(&mut self, length: usize, position: Position) -> u64 {
        let start = self.written;
        self.written += extent(length);
        self.backlog.push(extent(length));
        let end = self.written + position.remaining.unwrap_or(0).min(MAX_DECLARED);
        let continues = !position.is_first || self.objects.len() == MAX_REMEMBERED;
        match self.objects.back_mut() {
            Some(last) if continues => last.end = end,
            last => {
                // The last burst may have been declared too large.
                last.into_iter().for_each(|last| last.end = start);
                (self.objects).push_back(Object::new(start..end, position.remaining.is_some()));
            }
        }
        start
    }

    /// Takes any acknowledgement on a path, since those of probes and other flows show its delay too.
    pub fn on_ack(&mut self, ack: &Ack) {
        self.scheduler.call(|scheduler| scheduler.on_ack(ack));
        // What left no later than that packet has arrived, or is left to the session's repair.
        (self.sent).retain(|sent| sent.left_at[ack.path.index()].is_none_or(|at| at > ack.sent_at));
    }

    /// Another route has taken the slot.
    pub fn on_path_removed(&mut self, slot: usize) {
        (self.scheduler).call(|scheduler| scheduler.on_path_removed(PathId::new(slot)));
    }

    /// Has the scheduler tag what waits, from the offset `queued` on, for `paths`. The first of them
    /// is the best. Gives `copy` each datagram that the scheduler wants on a second path too.
    pub fn schedule(
        &mut self,
        now: Instant,
        paths: &Paths,
        queued: Option<u64>,
        mut copy: impl FnMut(usize, Piece),
    ) {
        // What lies before the queue was dropped, or is the rest of a datagram that has left.
        let queued = queued.unwrap_or(self.written);
        while self.backlog.pull_first(u64::MAX, queued).is_some() {}
        let is_stale = |sent: &mut Sent| now.since(sent.first_left_at) > STALE_TIME;
        while self.sent.pop_front_if(is_stale).is_some() {}
        let acked = (self.sent.iter()).fold(queued, |acked, sent| acked.min(sent.start));
        while (self.objects.pop_front_if(|object| object.end <= acked)).is_some() {}
        self.review_paths(now, paths.as_slice());
        self.wake_at = None;
        let Some(best) = paths.as_slice().first().filter(|_| acked < self.written) else {
            return;
        };

        let mut view = View::new(now, paths);
        (view.acked, view.written) = (acked, self.written);
        view.objects = self.objects.make_contiguous();
        (self.scheduler).call(|scheduler| scheduler.schedule(&view, &mut self.backlog));
        self.wake_at = self.backlog.take_requests().wake_at.filter(|&at| at > now);
        let is_idle = |path: &Path| path.in_flight + self.backlog.tagged(path.id) == 0;
        let would_wait_for_ever = self.wake_at.is_none() && paths.as_slice().iter().all(is_idle);
        if would_wait_for_ever || self.scheduler.has_panicked() {
            self.backlog.tag(best.id, best.sendable());
        }

        for id in paths.as_slice().iter().map(|path| path.id) {
            while self.backlog.duplicates_waiting(id) > 0
                && let Some(range) = self.pull(now, id, u64::MAX)
            {
                let is_wanted = |sent: &&mut Sent| {
                    range.contains(&sent.start) && sent.left_at[id.index()].is_none()
                };
                for sent in self.sent.iter_mut().filter(is_wanted) {
                    sent.left_at[id.index()] = Some(now);
                    let treatment = Treatment::Copy;
                    copy(
                        id.index(),
                        Piece {
                            treatment,
                            ..sent.piece.clone()
                        },
                    );
                }
            }
        }
    }

    fn review_paths(&mut self, now: Instant, paths: &[Path]) {
        for id in (0..SLOTS).map(PathId::new) {
            let Some(path) = paths.iter().find(|path| path.id == id) else {
                self.backlog.untag_path(id);
                self.pulled[id.index()] = 0..0;
                continue;
            };
            let was = std::mem::replace(&mut self.in_recovery[id.index()], path.in_recovery);
            if path.in_recovery && !was {
                self.scheduler.call(|scheduler| scheduler.on_loss(id, now));
            }
        }
    }

    fn pull(&mut self, now: Instant, path: PathId, max: u64) -> Option<Range<u64>> {
        let pulled = self.backlog.pull(path, max, 0, u64::MAX)?;
        let mut flight = Flight::new(path, pulled.range, now);
        flight.is_repeat = pulled.duplicate;
        self.scheduler.call(|scheduler| scheduler.on_sent(&flight));
        Some(flight.range)
    }

    /// Whether the datagram at `offset` was pulled by a path that is no longer usable.
    pub fn is_orphan(&self, offset: u64) -> bool {
        offset < self.backlog.first_unsent() && !self.pulled.iter().any(|own| own.contains(&offset))
    }

    /// What the path in `slot` has pulled.
    pub fn pulled(&self, slot: usize) -> Range<u64> {
        self.pulled[slot].clone()
    }

    pub fn has_tags(&self, slot: usize) -> bool {
        self.backlog.tagged(PathId::new(slot)) > 0
    }

    /// Replaces [`pulled`](Self::pulled) with up to `max` further bytes, if any are tagged for `slot`.
    pub fn pull_next(&mut self, now: Instant, slot: usize, max: u64) -> Option<()> {
        self.pulled[slot] = self.pull(now, PathId::new(slot), max)?;
        Some(())
    }

    /// The datagram at `start` leaves on the path in `slot`.
    pub fn on_sent(&mut self, now: Instant, slot: usize, start: u64, piece: &Piece) {
        if self.sent.len() == MAX_REMEMBERED {
            self.sent.pop_front();
        }
        self.sent.push_back(Sent {
            start,
            piece: piece.clone(),
            left_at: std::array::from_fn(|other| (other == slot).then_some(now)),
            first_left_at: now,
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wake_at
    }
}
