//! Links that are shaped on the sender's own host, as `tc` did on the ECF paper's server.
//!
//! TCP Small Queues then bound what a subflow has queued, so the queue never overflows. The
//! simulated hosts have no such queue, so the scheduler is shown windows that end at that bound.

use mpstack_sched::{Backlog, Paths, Scheduler, SchedulerFactory, SchedulerKind, View};

/// The paper's table 2 shows 19 to 28 packets queued, whatever the rate.
const QUEUED_SEGMENTS: u64 = 24;

/// Only for schedulers that keep no state about ACKs and tag no more than a window admits.
pub(super) fn bounded(kind: SchedulerKind) -> SchedulerFactory {
    SchedulerFactory::new(move || Box::new(Bounded(kind.build())))
}

struct Bounded(Box<dyn Scheduler>);

impl Scheduler for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let mut paths = Paths::new();
        for mut path in view.paths.iter().copied() {
            let rate = path.link_rate.max(path.delivery_rate) as f64;
            let on_the_wire = (rate * path.min_rtt.as_secs_f64()) as u64;
            path.cwnd = path.cwnd.min(on_the_wire + QUEUED_SEGMENTS * path.mss);
            paths.push(path);
        }
        let mut view = view.clone();
        view.paths = paths.as_slice();
        self.0.schedule(&view, backlog);
    }
}
