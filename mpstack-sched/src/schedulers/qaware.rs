//! QueueAware: Shreedhar et al., "More Than The Sum Of Its Parts: Exploiting Cross-Layer and
//! Joint-Flow Information in MPTCP", 2017, section 3.
//!
//! Each path is a service facility: a finite local queue of n packets in front of a server whose
//! service time S is the round trip without the local wait. Packets go, first come first served,
//! to the facility with the least (n + 1)·S.

use crate::model::{Limits, Unblocker, keep_tags, starved};
use crate::time::nanos;
use crate::{Ack, Backlog, MAX_PATHS, Path, PathId, Scheduler, View};

/// Sends each segment where it expects the shortest wait, judging by the host's own queues, which
/// show congestion a round trip before the RTT does.
#[derive(Clone, Debug)]
pub struct QAware {
    alpha: f64,
    queue_limit: u64,
    servers: [Option<Server>; MAX_PATHS],
    unblocker: Unblocker,
}

/// Times are nanoseconds.
#[derive(Clone, Copy, Debug)]
struct Server {
    service_time: f64,
    min_rtt: u64,
    mss: u64,
    rate: u64,
}

#[derive(Clone, Copy, Default)]
struct Facility {
    /// S.
    service_time: f64,
    /// The segments that are tagged for the path.
    tagged: u64,
    /// (n + 1)·S.
    wait: f64,
}

impl Default for QAware {
    fn default() -> Self {
        Self {
            alpha: 0.8,
            queue_limit: 16,
            servers: [None; MAX_PATHS],
            unblocker: Unblocker::default(),
        }
    }
}

impl QAware {
    /// α, the weight of the old average in equation 2, from 0 to 1. The default of 0.8 is not
    /// verified: the value is missing from our copy of the paper.
    #[must_use]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.alpha = alpha.clamp(0.0, 1.0);
        self
    }

    /// The most segments that wait for one path inside the transport: at least one, by default
    /// 16. When the best path has that many, another gets data only if its window has room and its
    /// own queue is shorter than that. Lower values keep the uplinks' queues shorter, and higher
    /// ones allow longer bursts.
    #[must_use]
    pub fn queue_limit(mut self, segments: u32) -> Self {
        self.queue_limit = segments.max(1).into();
        self
    }

    /// Notes what `on_ack` needs to know about `path`, and returns its S.
    #[inline]
    fn observe(&mut self, path: &Path) -> f64 {
        let server = &mut self.servers[path.id.index()];
        let service_time = server.map_or_else(|| path.rtt() as f64, |server| server.service_time);
        let min_rtt = nanos(path.min_rtt).max(1);
        *server = Some(Server {
            service_time,
            min_rtt,
            mss: path.mss,
            rate: path.delivery_rate,
        });
        service_time
    }

    /// The place in the view of the path with the least wait or, if its queue is full, of the best
    /// that would otherwise stand idle.
    #[inline(always)]
    fn choose(&self, paths: &[Path], backlog: &Backlog, all: &[Facility]) -> Option<usize> {
        let indices = 0..all.len();
        let better = |best: usize, next: usize| {
            if all[next].wait < all[best].wait {
                next
            } else {
                best
            }
        };
        let best = indices.clone().reduce(better)?;
        if all[best].tagged < self.queue_limit {
            return Some(best);
        }
        let would_idle = |&index: &usize| {
            let path = &paths[index];
            all[index].tagged + u64::from(path.local_queue) < self.queue_limit
                && starved(path, backlog)
        };
        // The best path's queue is still to be sent, unless its window holds it up.
        if starved(&paths[best], backlog) {
            return None;
        }
        let mut idle = None;
        for index in indices.filter(|&index| index != best).filter(would_idle) {
            idle = Some(idle.map_or(index, |other| better(other, index)));
        }
        idle
    }

    /// Equation 3, for up to `N` paths.
    #[inline(always)]
    fn assign<const N: usize>(&mut self, paths: &[Path], backlog: &mut Backlog) {
        let mut facilities = [Facility::default(); N];
        let facilities = &mut facilities[..paths.len().min(N)];
        for (facility, path) in facilities.iter_mut().zip(paths) {
            let service_time = self.observe(path);
            let tagged = backlog.tagged(path.id).div_ceil(path.segment());
            let n = tagged + u64::from(path.local_queue);
            *facility = Facility {
                service_time,
                tagged,
                wait: (n + 1) as i64 as f64 * service_time,
            };
        }
        while backlog.untagged() > 0
            && let Some(index) = self.choose(paths, backlog, facilities)
        {
            let (facility, path) = (&mut facilities[index], &paths[index]);
            backlog.tag(path.id, path.segment());
            facility.tagged += 1;
            facility.wait += facility.service_time;
        }
    }
}

impl Scheduler for QAware {
    fn name(&self) -> &str {
        "qaware"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn reads_local_queue(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        keep_tags(view, backlog);
        // Two paths are the usual case, and the compiler unrolls their loops.
        match view.paths {
            paths @ [_, _] => self.assign::<2>(paths, backlog),
            paths => self.assign::<MAX_PATHS>(paths, backlog),
        }
        self.unblocker.run(view, backlog, true);
    }

    /// Equation 2. The host reports queue lengths and not waits, so the wait is the queue that
    /// the segment found, drained at the path's rate.
    fn on_ack(&mut self, ack: &Ack) {
        let Some(server) = &mut self.servers[ack.path.index()] else {
            return;
        };
        let queued = f64::from(ack.local_queue_at_send) * server.mss as f64;
        let wait = if ack.local_queue_at_send > 0 && server.rate > 0 {
            queued * 1e9 / server.rate as f64
        } else {
            0.0
        };
        let rtt = ack.now.as_nanos().saturating_sub(ack.sent_at.as_nanos()) as f64;
        let sample = (rtt - wait).at_least(server.min_rtt as f64);
        server.service_time = self.alpha * server.service_time + (1.0 - self.alpha) * sample;
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.servers[path.index()] = None;
    }
}
