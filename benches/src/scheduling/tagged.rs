//! A scheduler on the tagged send queue, called as the core calls it.

use std::ops::Range;

use mpstack_sched::{Ack, Backlog, Etc, Flight, Instant, PathId, Scheduler, SchedulerKind, View};

use super::rig::Queue;

pub struct Tagged {
    backlog: Backlog,
    scheduler: Box<dyn Scheduler>,
}

impl Tagged {
    pub fn new(kind: SchedulerKind) -> Self {
        Self {
            backlog: Backlog::new(),
            scheduler: match kind {
                // At these rates the nearest path takes all of the paper's 4 MB before a far one's first ACK.
                SchedulerKind::Etc => Box::new(Etc::default().unit(200_000_000)),
                kind => kind.build(),
            },
        }
    }
}

impl Queue for Tagged {
    fn write(&mut self, bytes: u64) {
        self.backlog.push(bytes);
    }

    fn unsent(&self) -> u64 {
        self.backlog.unsent()
    }

    fn first_unsent(&self) -> u64 {
        self.backlog.first_unsent()
    }

    fn schedule(&mut self, view: &View<'_>) {
        self.scheduler.schedule(view, &mut self.backlog);
        std::hint::black_box(self.backlog.take_requests());
    }

    fn pull(
        &mut self,
        path: PathId,
        max: u64,
        window: Range<u64>,
        now: Instant,
    ) -> Option<(Range<u64>, bool)> {
        let pulled = self.backlog.pull(path, max, window.start, window.end)?;
        let mut flight = Flight::new(path, pulled.range, now);
        flight.is_repeat = pulled.duplicate;
        self.scheduler.on_sent(&flight);
        Some((flight.range, flight.is_repeat))
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.scheduler.on_ack(ack);
    }

    fn on_repair(&mut self, resent: &Flight, is_first: bool) {
        if is_first {
            self.scheduler.on_loss(resent.path, resent.sent_at);
        }
        self.scheduler.on_resent(resent);
    }
}
