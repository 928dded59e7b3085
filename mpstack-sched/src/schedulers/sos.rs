//! The Stochastic Object-aware Scheduler: Fahmi et al., "SOS: Stochastic Object-aware Scheduler
//! for low delay communication over multiple wireless paths", sections III and IV.
//!
//! `model::delay` learns each path's delay (equations 3 and 8 to 10) and `model::split` finds the
//! partition (equations 5 to 7). This file chooses the object to plan for and writes the tags.

use std::time::Duration;

use crate::model::{DelayEstimator, PathBound, Unblocker, ranked, retag};
use crate::{Ack, Backlog, Instant, MAX_PATHS, Object, Path, PathId, Scheduler, View};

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
    models: [Option<Box<(DelayEstimator, PathBound)>>; MAX_PATHS],
    /// What the last plan was made for, if it left nothing to decide.
    settled: Option<Situation>,
    /// The backlog at the last call.
    unsent: u64,
    /// For each path, where among the objects it last had a share.
    last_object: [usize; MAX_PATHS],
    unblocker: Unblocker,
}

/// What can change without an ACK or a loss. Sending what was planned is not part of it: that
/// moves packets from the plan into flight, and leaves every bound as it was.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Situation {
    now: Instant,
    written: u64,
    window_end: u64,
    objects: usize,
    paths: u8,
}

impl Situation {
    #[inline]
    fn of(view: &View<'_>) -> Self {
        let View {
            now,
            written,
            window_end,
            ..
        } = *view;
        let paths = view
            .paths
            .iter()
            .fold(0, |all, path| all | 1 << path.id.index());
        Self {
            now,
            written,
            window_end,
            objects: view.objects.len(),
            paths,
        }
    }
}

impl Default for Sos {
    fn default() -> Self {
        Self {
            epsilon: 0.05,
            max_sample_age: Duration::from_secs(10),
            models: Default::default(),
            settled: None,
            unsent: 0,
            last_object: [0; MAX_PATHS],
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

    fn update_models(&mut self, view: &View<'_>) {
        // Equation 2 shares ε out among the paths.
        let epsilon = self.epsilon / f64::from(view.paths.len() as u8);
        for path in view.paths {
            let (delays, bound) = &mut **self.models[path.id.index()].get_or_insert_with(|| {
                let delays = DelayEstimator::default();
                let bound = PathBound::new(path, delays.curve());
                Box::new((delays, bound))
            });
            if delays.refresh(view.now, path, epsilon, self.max_sample_age) {
                *bound = PathBound::new(path, delays.curve());
            } else {
                bound.update(path);
            }
        }
    }

    /// Tags each path's share. Returns false if a path has room left for a later object.
    fn plan(&mut self, view: &View<'_>, backlog: &mut Backlog, burst: u64) -> Option<bool> {
        let bound = |path: &Path| {
            self.models[path.id.index()]
                .as_deref()
                .map(|model| &model.1)
        };
        let mut all = [bound(view.paths.first()?)?; MAX_PATHS];
        for (slot, path) in all.iter_mut().zip(view.paths) {
            *slot = bound(path)?;
        }
        let all = all.get(..view.paths.len())?;
        let slack = if burst >= LONG_BURST {
            2 * all.len() as u64 * burst
        } else {
            0
        };

        // Only paths with room can send before the next plan, so only their shares are needed.
        let alone = view.paths.iter().filter(|path| path.can_send()).count() == 1;
        let first_arrival = |path: &Path| {
            let bound = bound(path).filter(|_| path.can_send())?;
            Some(if alone { 0 } else { bound.time(1).to_bits() })
        };
        let (mut shares, mut count) = ([Share::NONE; MAX_PATHS], 0);
        let mut settled = true;
        for path in ranked(view.paths, first_arrival) {
            // The others deliver this much sooner, so the objects before that point leave nothing
            // for this path, and count as data in flight (section III-B2).
            let sooner = bound(path)?.sooner(all, 1);
            let hint = &mut self.last_object[path.id.index()];
            let size =
                through_object_at(view, backlog, path.id, sooner.saturating_add(slack), hint);
            if sooner >= size {
                break;
            }
            let room = path.room() / path.segment();
            let bytes = bound(path)?.share(all, size, room) * path.segment();
            let unwritten = size > backlog.unsent();
            shares[count] = Share {
                path: path.id,
                mss: path.segment(),
                sooner,
                bytes,
                unwritten,
            };
            count += 1;
            settled &= size >= backlog.unsent() || bytes >= room * path.segment();
        }
        tag(&shares[..count], backlog);
        Some(settled)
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

/// What a path can send now of its part of an object.
#[derive(Clone, Copy)]
struct Share {
    path: PathId,
    mss: u64,
    /// The bytes that other paths deliver before its first.
    sooner: u64,
    bytes: u64,
    /// Whether the object has bytes still to be written.
    unwritten: bool,
}

impl Share {
    const NONE: Self = Self {
        path: PathId::new(0),
        mss: 1,
        sooner: 0,
        bytes: 0,
        unwritten: false,
    };
}

/// The paper leaves open which bytes make up a share.
#[inline]
fn tag(shares: &[Share], backlog: &mut Backlog) {
    let written = backlog.unsent();
    let wanted = shares
        .iter()
        .fold(0, |sum: u64, share| sum.saturating_add(share.bytes));
    match shares {
        // Too little is written for all. Each gets its part of that, so that the far paths work
        // while it costs nothing, and the nearest has no queue when the end comes.
        [first, others @ ..] if first.unwritten && wanted > written => {
            let mut end = written;
            for share in others.iter().rev() {
                let part = share.bytes as f64 * written as f64 / wanted as f64;
                let bytes = (part / share.mss as f64 + 0.5) as u64 * share.mss;
                end = end.saturating_sub(bytes);
                backlog.tag_at(share.path, end, bytes);
            }
            backlog.tag(first.path, first.bytes);
        }
        // Bytes that arrive in order need the least buffer. If they are not written yet, the path
        // takes the last that are.
        _ => {
            for share in shares {
                let latest = if share.unwritten {
                    written.saturating_sub(share.bytes)
                } else {
                    written
                };
                backlog.tag_at(share.path, share.sooner.min(latest), share.bytes);
            }
        }
    }
}

/// The bytes still to send up to the end of the object that holds the unsent byte number `skip`,
/// or the last one written.
#[inline]
fn through_object_at(
    view: &View<'_>,
    backlog: &Backlog,
    path: PathId,
    skip: u64,
    hint: &mut usize,
) -> u64 {
    let offset = backlog
        .offset_after(skip, path)
        .unwrap_or(view.written.saturating_sub(1));
    // A path moves through the objects about as fast as they are acknowledged.
    let holds = |object: &Object| (object.start..object.end).contains(&offset);
    if !view.objects.get(*hint).is_some_and(holds) {
        *hint = view.objects.partition_point(|object| object.end <= offset);
    }
    match view.objects.get(*hint) {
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
        let situation = Situation::of(view);
        let only_sent = backlog.unsent() < std::mem::replace(&mut self.unsent, backlog.unsent());
        if !only_sent || self.settled != Some(situation) {
            let burst = retag(view, backlog);
            self.settled = None;
            if backlog.unsent() > 0 && view.paths.iter().any(Path::can_send) {
                self.update_models(view);
                self.settled = (self.plan(view, backlog, burst) == Some(true)).then_some(situation);
            }
        }
        self.resend_on_blocking(view, backlog);
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.settled = None;
        if let Some((delays, _)) = self.models[ack.path.index()].as_deref_mut() {
            delays.record(ack);
        }
    }

    fn on_loss(&mut self, _path: PathId, _now: Instant) {
        self.settled = None;
    }

    fn on_path_removed(&mut self, path: PathId) {
        self.settled = None;
        self.models[path.index()] = None;
    }
}
