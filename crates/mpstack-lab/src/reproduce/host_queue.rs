//! Links that are shaped on the sender's own host, as `tc` did on the ECF paper's server.
//!
//! TCP Small Queues then bound what a subflow has queued, so the queue never overflows. The
//! simulated hosts have no such queue, so the scheduler is shown windows that end at that bound.

use std::time::Duration;

use mpstack_sched::{
    Ack, Backlog, Flight, Instant, Path, PathId, Paths, Scheduler, SchedulerFactory, View,
};

/// Each subflow may queue `segments` in the host. What a scheduler queues ahead of that waits in the
/// link's queue in place of the subflow's.
pub(super) fn bounded(factory: SchedulerFactory, segments: u64) -> SchedulerFactory {
    SchedulerFactory::new(move || {
        Box::new(Bounded {
            inner: factory.build(),
            segments,
        })
    })
}

struct Bounded {
    inner: Box<dyn Scheduler>,
    segments: u64,
}

impl Scheduler for Bounded {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let mut paths = Paths::new();
        for mut path in view.paths.iter().copied() {
            let rate = path.link_rate.max(path.delivery_rate) as f64;
            let on_the_wire = (rate * path.min_rtt.as_secs_f64()) as u64;
            path.cwnd = path.cwnd.min(on_the_wire + self.segments * path.mss);
            paths.push(path);
        }
        let mut view = view.clone();
        view.paths = paths.as_slice();
        self.inner.schedule(&view, backlog);
    }

    fn queues_ahead(&self) -> bool {
        self.inner.queues_ahead()
    }

    fn reads_local_queue(&self) -> bool {
        self.inner.reads_local_queue()
    }

    fn silence_limit(&self, path: &Path) -> Option<Duration> {
        self.inner.silence_limit(path)
    }

    fn on_resent(&mut self, flight: &Flight) {
        self.inner.on_resent(flight);
    }

    fn on_loss(&mut self, path: PathId, now: Instant) {
        self.inner.on_loss(path, now);
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.inner.on_sent(flight);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.inner.on_ack(ack);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.inner.on_path_removed(path);
    }
}
