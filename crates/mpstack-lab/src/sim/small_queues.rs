//! TCP Small Queues, as the Linux schedulers met them (Hurtig et al., section IV-C).
//!
//! A subflow that had just filled its share of the host's queue counted as unavailable, so the next
//! segments of a burst went to a slower one. The simulated hosts have no such queue. This follows
//! the trace in the paper's figure 6a instead: six segments, two elsewhere, and so on.

use std::time::Duration;

use mpstack_sched::{
    Ack, Backlog, Flight, Instant, Path, PathId, Paths, Scheduler, SchedulerFactory, View,
};

/// From figure 6a: the segments that the nearest path sends in a row, and those that then go to
/// another.
const SEGMENTS_BEFORE: u64 = 6;
const SEGMENTS_ELSEWHERE: u64 = 2;
/// A subflow may queue a millisecond of data at its pacing rate of two windows per round trip, if
/// that is more than `SEGMENTS_BEFORE`.
const QUEUE_SECONDS: f64 = 0.001;

/// Leaves alone a scheduler that [queues ahead](Scheduler::queues_ahead).
pub(super) fn throttled(factory: SchedulerFactory) -> SchedulerFactory {
    SchedulerFactory::new(move || match factory.build() {
        inner if !inner.queues_ahead() => Throttled::boxed(inner, None),
        inner => inner,
    })
}

/// For links that are shaped on the sender's own host, as `tc` did on the ECF paper's server. Each
/// subflow may queue `segments` there, so the scheduler is shown windows that end at that bound. What
/// it queues ahead of that waits in the link's queue in place of the subflow's.
pub(crate) fn bounded(factory: SchedulerFactory, segments: u64) -> SchedulerFactory {
    SchedulerFactory::new(move || Throttled::boxed(factory.build(), Some(segments)))
}

struct Throttled {
    inner: Box<dyn Scheduler>,
    /// See [`bounded`].
    bound: Option<u64>,
    /// The instant and the path of the last transmissions, and their bytes.
    burst: Option<(Instant, PathId, u64)>,
}

impl Throttled {
    fn boxed(inner: Box<dyn Scheduler>, bound: Option<u64>) -> Box<dyn Scheduler> {
        let burst = None;
        Box::new(Self {
            inner,
            bound,
            burst,
        })
    }

    /// Runs the scheduler on paths that `edit` has changed.
    fn show(&mut self, view: &View<'_>, backlog: &mut Backlog, edit: impl Fn(&mut Path)) {
        let mut paths = Paths::new();
        for mut path in view.paths.iter().copied() {
            edit(&mut path);
            paths.push(path);
        }
        let mut view = view.clone();
        view.paths = paths.as_slice();
        self.inner.schedule(&view, backlog);
    }

    /// Runs the scheduler with each path's room cut to `room`.
    fn run(&mut self, view: &View<'_>, backlog: &mut Backlog, room: impl Fn(&Path) -> u64) {
        self.show(view, backlog, |path| {
            path.in_flight = path.in_flight.max(path.cwnd.saturating_sub(room(path)));
        });
    }
}

impl Scheduler for Throttled {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        if let Some(segments) = self.bound {
            return self.show(view, backlog, |path| {
                let rate = path.link_rate.max(path.delivery_rate) as f64;
                let on_the_wire = (rate * path.min_rtt.as_secs_f64()) as u64;
                path.cwnd = path.cwnd.min(on_the_wire + segments * path.mss);
            });
        }
        let with_room = view.paths.iter().filter(|path| path.can_send());
        let Some(first) = with_room.min_by_key(|path| path.srtt) else {
            return self.inner.schedule(view, backlog);
        };
        let by_rate = 2.0 * first.cwnd as f64 * QUEUE_SECONDS / first.srtt.as_secs_f64();
        let limit = (by_rate as u64 / first.mss).max(SEGMENTS_BEFORE) * first.mss;
        let mut left = match self.burst {
            Some((at, path, bytes)) if (at, path) == (view.now, first.id) => {
                limit.saturating_sub(bytes)
            }
            _ => limit,
        };
        if left < first.mss {
            (self.burst, left) = (None, limit);
            let segments = |path: &Path| SEGMENTS_ELSEWHERE * u64::from(path.id != first.id);
            self.run(view, backlog, |path| segments(path) * path.mss);
            if view.paths.iter().any(|path| backlog.tagged(path.id) > 0) {
                return;
            }
        }
        if first.sendable() <= left {
            return self.inner.schedule(view, backlog);
        }
        self.run(view, backlog, |path| left * u64::from(path.id == first.id));
    }

    fn on_sent(&mut self, flight: &Flight) {
        let before = match self.burst {
            Some((at, path, bytes)) if (at, path) == (flight.sent_at, flight.path) => bytes,
            _ => 0,
        };
        let bytes = before + flight.range.end - flight.range.start;
        self.burst = Some((flight.sent_at, flight.path, bytes));
        self.inner.on_sent(flight);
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

    fn on_ack(&mut self, ack: &Ack) {
        self.inner.on_ack(ack);
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.inner.on_path_removed(path);
    }
}

#[cfg(test)]
mod tests {
    use mpstack_sched::{MinRtt, SchedulerKind};

    use super::*;

    /// The paths of a burst of 15 segments, in the order of sending.
    fn order(kind: impl Into<SchedulerFactory>) -> String {
        let mut scheduler = throttled(kind.into()).build();
        let (mut paths, mut backlog) = (Paths::new(), Backlog::new());
        for (slot, rtt_ms) in [(0, 10), (1, 100)] {
            let mut path = Path::new(PathId::new(slot));
            path.srtt = Duration::from_millis(rtt_ms);
            paths.push(path);
        }
        backlog.push(15 * 1460);
        let mut order = String::new();
        for _ in 0..15 {
            scheduler.schedule(&View::new(Instant::ZERO, &paths), &mut backlog);
            for path in paths.as_mut_slice() {
                while path.can_send()
                    && let Some(pulled) = backlog.pull(path.id, 1460, 0, u64::MAX)
                {
                    path.in_flight += 1460;
                    order += &(path.id.index() + 1).to_string();
                    scheduler.on_sent(&Flight::new(path.id, pulled.range, Instant::ZERO));
                }
            }
        }
        order
    }

    #[test]
    fn a_burst_goes_as_in_figure_6() {
        assert_eq!(order(SchedulerKind::MinRtt), "111111221111222");
        assert_eq!(order(SchedulerKind::Sttf), "1111111111");
    }

    #[test]
    fn a_name_changes_nothing() {
        struct Renamed(MinRtt);
        impl Scheduler for Renamed {
            fn name(&self) -> &str {
                "sttf"
            }

            fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
                self.0.schedule(view, backlog);
            }
        }
        let renamed = SchedulerFactory::new(|| Box::new(Renamed(MinRtt::default())));
        assert_eq!(order(renamed), order(SchedulerKind::MinRtt));
    }
}
