//! The Stochastic Object-aware Scheduler: Fahmi et al., "SOS: Stochastic Object-aware Scheduler
//! for low delay communication over multiple wireless paths", sections III and IV.
//!
//! `model::delay` learns each path's delay (equations 3 and 8 to 10) and `model::split` finds the
//! partition (equations 5 to 7). This file chooses the object to plan for and writes the tags.

use std::time::Duration;

use crate::model::{DelayEstimator, PathBound, Split, Unblocker, ranked, retag};
use crate::{Ack, Backlog, MAX_PATHS, Path, PathId, Scheduler, View};

/// On paths fast enough for bursts this long, objects that end within a few bursts of each other
/// are planned as one. Splitting each would cut the bursts short to gain microseconds.
const LONG_BURST: u64 = 32 * 1024;

/// Splits each object so that the time by which all of it has arrived, with probability 1 − ε,
/// is as low as possible. A path whose delay varies gets less, or nothing.
///
/// It plans for the whole of a declared object, also for bytes not yet written, and plans again
/// for everything unsent at each ACK.
#[derive(Clone, Debug)]
pub struct Sos {
    epsilon: f64,
    max_sample_age: Duration,
    delays: [Option<Box<DelayEstimator>>; MAX_PATHS],
    unblocker: Unblocker,
}

impl Default for Sos {
    fn default() -> Self {
        Self {
            epsilon: 0.05,
            max_sample_age: Duration::from_secs(10),
            delays: Default::default(),
            unblocker: Unblocker::default(),
        }
    }
}

impl Sos {
    /// ε, the accepted chance that an object arrives after its bound, between 0 and 1. The
    /// paper's is 0.05.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.epsilon = epsilon.clamp(f64::MIN_POSITIVE, 1.0);
        self
    }

    /// How long a delay sample counts. A path without samples looks as good as its lowest RTT,
    /// so this is also how soon an avoided path is tried again. The paper gives no value; the
    /// default is 10 s.
    #[must_use]
    pub fn max_sample_age(mut self, age: Duration) -> Self {
        self.max_sample_age = age;
        self
    }

    fn plan(&mut self, view: &View<'_>, backlog: &mut Backlog, burst: u64) {
        // Equation 2 shares ε out among the paths.
        let epsilon = self.epsilon / view.paths.len() as f64;
        let mut split = Split::default();
        for (slot, delays) in self.delays.iter_mut().enumerate() {
            if let Some(path) = view.path(PathId::new(slot)) {
                let delays = delays.get_or_insert_default();
                delays.refresh(view.now, path, epsilon, self.max_sample_age);
                split.add(PathBound::new(path, delays.curve()));
            }
        }

        let slack = if burst >= LONG_BURST {
            2 * view.paths.len() as u64 * burst
        } else {
            0
        };

        // Only paths with room can send before the next plan, so only their shares are needed.
        let first_arrival = |path: &Path| path.can_send().then(|| split.time(path.id, 1) as u64);
        for path in ranked(view.paths, first_arrival) {
            // The others deliver this much sooner, so the objects before that point leave nothing
            // for this path, and count as data in flight (section III-B2).
            let sooner = split.sooner(path.id, 1);
            let size = through_object_at(view, backlog, path.id, sooner.saturating_add(slack));
            if sooner >= size || backlog.untagged() == 0 {
                break;
            }
            let room = path.sendable() / path.segment();
            let share = split.share(path.id, size, room) * path.segment();
            // Any bytes of the object will do. Those that arrive in order need the least buffer;
            // if they are not written yet, the path takes the last that are.
            let in_order =
                sooner.saturating_add(share) <= backlog.unsent() || size <= backlog.unsent();
            let skip = if in_order {
                sooner
            } else {
                backlog.unsent().saturating_sub(share)
            };
            backlog.tag_at(path.id, skip, share);
        }
    }

    /// Section III-B1: resends what blocks the window, if it is late or a copy would overtake it.
    fn resend_on_blocking(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let Some(blocking) = Unblocker::blocking(view, backlog) else {
            return;
        };
        let expected = blocking.oldest.sent_at + blocking.holder.srtt;
        let late = view.now > expected + blocking.holder.rttvar.saturating_mul(4);
        if late || view.now + blocking.idle.srtt < expected {
            self.unblocker.resend(view, backlog, &blocking);
        }
    }
}

/// The bytes still to send up to the end of the object that holds the unsent byte number `skip`,
/// or the last one written.
#[inline]
fn through_object_at(view: &View<'_>, backlog: &Backlog, path: PathId, skip: u64) -> u64 {
    let offset = backlog
        .offset_after(skip, path)
        .unwrap_or(view.written.saturating_sub(1));
    let index = match view.objects {
        [.., last] if last.start <= offset => view.objects.len() - 1,
        objects => objects.partition_point(|object| object.end <= offset),
    };
    match view.objects.get(index) {
        Some(object) if object.end <= view.written && offset < object.end => {
            backlog.unsent_below(object.end, path)
        }
        // A size is trusted only as far as the buffers reach, so a wrong one does little harm.
        Some(object) if object.start <= offset => {
            let end = object.end.min(view.buffer_end).min(view.window_end);
            backlog
                .unsent()
                .saturating_add(end.saturating_sub(view.written))
        }
        _ => backlog.unsent(),
    }
}

impl Scheduler for Sos {
    fn name(&self) -> &str {
        "sos"
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        let burst = retag(view, backlog);
        if backlog.unsent() > 0 && view.paths.iter().any(Path::can_send) {
            self.plan(view, backlog, burst);
        }
        self.resend_on_blocking(view, backlog);
    }

    fn on_ack(&mut self, ack: &Ack) {
        if let Some(delays) = &mut self.delays[ack.path.index()] {
            delays.record(ack);
        }
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.delays[path.index()] = None;
    }
}
