//! The Stochastic Object-aware Scheduler: Fahmi et al., "SOS: Stochastic Object-aware Scheduler
//! for low delay communication over multiple wireless paths", sections III and IV.
//!
//! `model::delay` learns each path's delay (equations 3 and 8 to 10) and `model::split` finds the
//! partition (equations 5 to 7). This file chooses the object to plan for and writes the tags.

use std::time::Duration;

use crate::model::{
    Coming, DelayEstimator, Guess, Inflow, PathBound, Unblocker, can_send_new, measures_first,
    ranked, retag, unwritten,
};
use crate::{Ack, Backlog, Flight, Instant, MAX_PATHS, Object, Path, PathId, Scheduler, View};

/// On paths fast enough for bursts this long, objects that end within a few bursts of each other
/// are planned as one. Splitting each would cut the bursts short to gain microseconds.
const LONG_BURST: u64 = 32 * 1024;

/// The most segments that are copied to measure a path: enough to show how delay grows with them.
const PROBE_SEGMENTS: u64 = 16;

/// A path counts as steady beside one whose delay deviates this many times as much.
const STEADIER: f64 = 4.0;

/// Splits each object so that the time by which all of it has arrived, with probability 1 − ε,
/// is as low as possible. A path whose delay varies gets less, or nothing.
///
/// It plans for the whole of a declared object, also for bytes not yet written, and plans again
/// for everything unsent at each ACK. It measures an avoided path with copies.
#[derive(Clone, Debug)]
pub struct Sos {
    epsilon: f64,
    /// The number of paths that share ε.
    varying_paths: u8,
    max_sample_age: Duration,
    /// Whether an avoided path is measured with copies. Otherwise it is forgotten, and tried again.
    copies: bool,
    models: [Option<Box<(DelayEstimator, PathBound)>>; MAX_PATHS],
    /// What the last plan was made for, if it left nothing to decide.
    settled: Option<Situation>,
    /// The backlog at the last call.
    unsent: u64,
    /// For each path, where among the objects it last had a share.
    last_object: [usize; MAX_PATHS],
    inflow: Inflow,
    guess: Guess,
    /// What each path has sent of the object that is being written.
    carried: [u64; MAX_PATHS],
    /// The highest bytes sent, back to where another path's end, until a probe has been considered.
    tail: Option<Flight>,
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
        let paths = view.paths.iter().fold(0, |all, path| all | path.id.bit());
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
            varying_paths: 1,
            max_sample_age: Duration::from_secs(10),
            copies: true,
            models: Default::default(),
            settled: None,
            unsent: 0,
            last_object: [0; MAX_PATHS],
            inflow: Inflow::default(),
            guess: Guess::default(),
            carried: [0; MAX_PATHS],
            tail: None,
            unblocker: Unblocker::default(),
        }
    }
}

impl Sos {
    /// Sends no copies. As in section IV-A2, a path whose samples have all aged counts as having no
    /// delay beyond its lowest, and is tried with real data.
    pub fn published() -> Self {
        Self {
            copies: false,
            ..Self::default()
        }
    }

    /// ε, the accepted chance that an object arrives after its bound, between 0 and 1. The
    /// paper's is 0.05.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> Self {
        self.epsilon = epsilon.clamp(f64::MIN_POSITIVE, 1.0);
        self
    }

    /// How long a delay sample counts. This is also how soon an avoided path is measured again.
    /// The paper gives no value; the default is 10 s.
    #[must_use]
    pub fn max_sample_age(mut self, age: Duration) -> Self {
        self.max_sample_age = age;
        self
    }

    #[inline]
    fn update_models(&mut self, view: &View<'_>) {
        let mut refitted = false;
        let epsilon = self.epsilon / f64::from(self.varying_paths);
        for path in view.paths {
            let (delays, bound) = &mut **self.models[path.id.index()].get_or_insert_with(|| {
                let delays = DelayEstimator::default();
                let bound = PathBound::new(path, delays.curve());
                Box::new((delays, bound))
            });
            if !self.copies {
                delays.forget_if_aged(view.now, self.max_sample_age);
            }
            if delays.refresh(view.now, path, epsilon, self.max_sample_age) {
                bound.refit(path, delays.curve());
                refitted = true;
            }
            bound.advance(view.now, path);
        }
        if refitted {
            self.varying_paths = self.count_varying(view);
        }
    }

    /// Equation 2 shares ε out among all paths. One that is far steadier than another needs no share:
    /// it cannot be late by much.
    fn count_varying(&self, view: &View<'_>) -> u8 {
        let model = |path: &Path| self.models[path.id.index()].as_deref();
        let deviations =
            || (view.paths.iter().filter_map(model)).map(|(delays, _)| delays.curve().deviation);
        let widest = deviations().fold(0.0, f64::max);
        let varying = deviations().filter(|&deviation| STEADIER * deviation >= widest);
        varying.count().max(1) as u8
    }

    /// Tags the shares of up to `N` paths. Returns false if one has room left for a later object.
    #[inline(always)]
    fn plan<const N: usize>(
        &mut self,
        view: &View<'_>,
        paths: &[Path],
        backlog: &mut Backlog,
        burst: u64,
    ) -> Option<bool> {
        let bound = |path: &Path| {
            self.models[path.id.index()]
                .as_deref()
                .map(|model| &model.1)
        };
        let mut all = [bound(paths.first()?)?; N];
        for (slot, path) in all.iter_mut().zip(paths) {
            *slot = bound(path)?;
        }
        let all = all.get(..paths.len())?;
        // No path need start early on an object if one alone keeps up with its writer.
        let declared = self.inflow.observe(view);
        let coming = self.guess.coming().unwrap_or(declared);
        let unsent = backlog.unsent();
        let lags = || coming.bytes > 0 && !keeps_up(all, unsent, coming);
        let whole = || unsent + if lags() { coming.bytes } else { 0 };
        let admitted = backlog.unsent()
            - view
                .written
                .saturating_sub(view.window_end)
                .min(backlog.unsent());
        let slack = if burst >= LONG_BURST {
            2 * all.len() as u64 * burst
        } else {
            0
        };

        // Only paths with room can send before the next plan, so only their shares are needed.
        let alone = paths.iter().filter(|path| path.can_send()).count() == 1;
        let first_arrival = |path: &Path| {
            let bound = bound(path).filter(|_| path.can_send())?;
            Some(if alone { 0 } else { bound.time(1).to_bits() })
        };
        let (mut shares, mut count) = ([(PathId::new(0), 0, 0); N], 0);
        let mut settled = true;
        for path in ranked(paths, first_arrival) {
            // The others deliver this much sooner, so the objects before that point leave nothing
            // for this path, and count as data in flight (section III-B2).
            let sooner = bound(path)?.sooner(all, 1);
            if sooner >= admitted && admitted < backlog.unsent() {
                break;
            }
            let hint = &mut self.last_object[path.id.index()];
            let skip = sooner.saturating_add(slack);
            let size = through_object_at(view, backlog, path.id, skip, hint).unwrap_or_else(whole);
            if sooner >= size {
                break;
            }
            if sooner >= unsent && self.copies && measures_first(view, backlog, path, || u64::MAX) {
                settled = false;
                continue;
            }
            let room = bound(path)?.room().min(admitted + path.segment() - 1) / path.segment();
            if room == 0 && path.in_flight > 0 {
                continue;
            }
            // The quickest path needs no early start, and a later plan gives it more.
            let shared = if sooner == 0 { size.min(unsent) } else { size };
            let bytes = match bound(path)?.is_brief(room) {
                true => room.max(1) * path.segment(),
                false => bound(path)?.share(all, shared, room) * path.segment(),
            };
            let (sooner, bytes) = match size > backlog.unsent() && sooner > 0 {
                // It takes the last that is written, and leaves the rest to the quicker paths.
                true => {
                    let bytes = bytes.min(match coming.reserve > 0.0 {
                        true => surplus(all, bound(path)?, unsent, coming.reserve),
                        false => due(view, backlog, path, &self.carried),
                    });
                    (sooner.min(backlog.unsent().saturating_sub(bytes)), bytes)
                }
                false => (sooner, bytes),
            };
            shares[count] = (path.id, sooner, bytes);
            count += 1;
            settled &= size >= backlog.unsent() || bytes >= room * path.segment();
        }
        // The paper leaves open which bytes make up a share. Those that arrive in order need the
        // least buffer.
        let shares = &mut shares[..count];
        if count > 1 && lags() {
            shares.reverse();
        }
        for &mut (path, sooner, bytes) in shares {
            backlog.tag_at(path, sooner, bytes);
        }
        Some(settled)
    }

    /// Copies the end of an object onto each little-used path that might have brought it sooner. The
    /// paper measures such a path with the only copy, which is late if the path is still bad.
    fn probe(&self, view: &View<'_>, backlog: &mut Backlog, tail: &Flight) -> Option<()> {
        let bound = |path: &Path| Some(&self.models[path.id.index()].as_deref()?.1);
        let holder = view.path(tail.path)?;
        let finish = bound(holder)?.arrival_of(holder.in_flight);
        // A round trip does not show which way the delay varies, so a request or another lone
        // segment tries any nearer path.
        let is_lone = view.written.saturating_sub(view.acked) <= holder.segment();
        for path in (view.paths.iter()).filter(|path| path.id != holder.id && !path.metered) {
            let train = (PROBE_SEGMENTS * path.segment()).saturating_sub(path.in_flight);
            let is_nearer = path.min_rtt < holder.min_rtt;
            if (is_lone && is_nearer) || bound(path)?.at_best(path.in_flight) < finish {
                let start = tail.range.end.saturating_sub(train.min(path.sendable()));
                backlog.duplicate(path.id, start.max(tail.range.start)..tail.range.end);
            }
        }
        Some(())
    }

    /// A stream that never pauses has no end to copy, so a path that it has long avoided gets copies
    /// of the oldest data instead.
    fn probe_avoided(&self, view: &View<'_>, backlog: &mut Backlog) {
        for path in view.paths.iter().filter(|path| path.in_flight == 0) {
            if view.now.since(path.last_sent_at) > self.max_sample_age
                && path.bytes_acked > 0
                && !path.metered
                && backlog.tagged(path.id) + backlog.duplicates_waiting(path.id) == 0
            {
                let train = path.sendable().min(PROBE_SEGMENTS * path.segment());
                backlog.duplicate(path.id, view.acked..view.acked.saturating_add(train));
            }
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

/// Whether the nearest path alone sends the rest of an object as fast as it is written.
fn keeps_up(paths: &[&PathBound], unsent: u64, coming: Coming) -> bool {
    let nearest = (paths.iter()).min_by(|a, b| a.propagation().total_cmp(&b.propagation()));
    nearest
        .is_some_and(|path| path.rate() * coming.seconds() * 1e9 >= (unsent + coming.bytes) as f64)
}

/// What is written beyond the `reserve`, in seconds, of the paths that are nearer than `path`. Only
/// that is staked on a guessed size, so those paths never run dry.
fn surplus(paths: &[&PathBound], path: &PathBound, unsent: u64, reserve: f64) -> u64 {
    let nearer = paths
        .iter()
        .filter(|other| other.propagation() < path.propagation());
    let kept: f64 = nearer.map(|other| other.rate() * reserve * 1e9).sum();
    unsent.saturating_sub(kept as u64) / path.mss() * path.mss()
}

/// How much of what is written `path` may take, so that all carry the object in the ratio of their
/// rates. A far path then works while that costs nothing, and the nearest has no queue at the end.
fn due(view: &View<'_>, backlog: &Backlog, path: &Path, carried: &[u64; MAX_PATHS]) -> u64 {
    let rate = |path: &Path| match path.link_rate.max(path.delivery_rate) {
        0 => path.cwnd.max(1) as f64 * 1e9 / path.rtt() as f64,
        rate => rate as f64,
    };
    let part = rate(path) / view.paths.iter().map(rate).sum::<f64>();
    let written = carried.iter().sum::<u64>() + backlog.unsent();
    let owed = part * written as f64 - carried[path.id.index()] as f64;
    (owed / path.segment() as f64 + 0.5) as u64 * path.segment()
}

/// The bytes still to send up to the end of the object that holds the unsent byte number `skip`,
/// if all of that object is written.
#[inline(always)]
fn through_object_at(
    view: &View<'_>,
    backlog: &Backlog,
    path: PathId,
    skip: u64,
    hint: &mut usize,
) -> Option<u64> {
    let offset = backlog.offset_after(skip, path)?;
    // A path moves through the objects about as fast as they are acknowledged.
    let holds = |object: &Object| (object.start..object.end).contains(&offset);
    if !view.objects.get(*hint).is_some_and(holds) {
        *hint = view.objects.partition_point(|object| object.end <= offset);
    }
    let object = view.objects.get(*hint)?;
    (object.end <= view.written && offset < object.end)
        .then(|| backlog.unsent_below(object.end, path))
}

impl Scheduler for Sos {
    fn name(&self) -> &str {
        "sos"
    }

    fn queues_ahead(&self) -> bool {
        true
    }

    fn schedule(&mut self, view: &View<'_>, backlog: &mut Backlog) {
        if self.copies && self.guess.update(view, backlog) {
            return;
        }
        let situation = Situation::of(view);
        let only_sent = backlog.unsent() < std::mem::replace(&mut self.unsent, backlog.unsent());
        if !only_sent || self.settled != Some(situation) {
            let burst = retag(view, backlog);
            self.settled = None;
            if can_send_new(view, backlog) {
                self.update_models(view);
                // Two paths are the usual case, and the compiler unrolls their loops.
                let settled = match view.paths {
                    paths @ [_, _] => self.plan::<2>(view, paths, backlog, burst),
                    paths => self.plan::<MAX_PATHS>(view, paths, backlog, burst),
                };
                self.settled = (settled == Some(true)).then_some(situation);
            }
        }
        if self.copies && backlog.untagged() > 0 {
            self.probe_avoided(view, backlog);
        }
        if unwritten(view) == 0 {
            self.carried = [0; MAX_PATHS];
            if let Some(tail) = self.tail.take_if(|_| self.copies && backlog.unsent() == 0) {
                self.probe(view, backlog, &tail);
            }
        }
        self.resend_on_blocking(view, backlog);
    }

    fn on_sent(&mut self, flight: &Flight) {
        self.guess.on_sent(flight);
        self.carried[flight.path.index()] += flight.range.end - flight.range.start;
        match &mut self.tail {
            _ if flight.is_repeat => {}
            Some(tail) if (tail.path, tail.range.end) == (flight.path, flight.range.start) => {
                tail.range.end = flight.range.end;
            }
            Some(tail) if tail.range.end > flight.range.end => {}
            tail => *tail = Some(flight.clone()),
        }
    }

    fn on_ack(&mut self, ack: &Ack) {
        self.settled = None;
        if let Some((delays, bound)) = self.models[ack.path.index()].as_deref_mut() {
            delays.record(ack);
            bound.on_ack(ack.sent_at);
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
