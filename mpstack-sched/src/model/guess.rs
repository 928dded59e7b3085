//! Guessing the size of an object that TLS hides, and taking the guess back.
//!
//! Object sizes have a long tail, so a writer that has not paused is expected to write as much again.
//! After two objects of about one size, as a video's segments are, it is expected to repeat that.
//!
//! That starts a far path early, but only on what the nearer ones do not need to stay busy. When the
//! writer stops, they run out of data and repeat what the far one would deliver later. They then carry
//! no more than they would have alone, so a wrong guess costs copies and little time.

use std::collections::VecDeque;
use std::time::Duration;

use super::Coming;
use crate::{Backlog, Flight, Instant, MAX_PATHS, Path, View};

/// A writer has stopped after this many of its mean gaps without a write, and at least this long.
const GAPS: u32 = 3;
const MIN_PAUSE: Duration = Duration::from_millis(2);
/// A pause this long separates two objects. Smaller ones than this say nothing about the next large one.
const OBJECT_GAP: Duration = Duration::from_millis(20);
const MIN_OBJECT: u64 = 32_000;
/// Sizes count as alike if they differ by no more than one part in this many.
const ALIKE: u64 = 5;
/// Only so much of a burst is guessed at. A download gains little, and would pay at each of its pauses.
const MAX_BURST: u64 = 2_000_000;
/// Older transmissions are forgotten. They are the first to arrive.
const MAX_FLIGHTS: usize = 512;
/// Copies are queued for this long at a time, and must save as much.
const STEP: Duration = Duration::from_millis(1);

/// When a write was seen, and where it ended.
type Write = (Instant, u64);

/// In bytes per second. A path that has not been measured counts as slow.
fn rate(path: &Path) -> f64 {
    path.link_rate.max(path.delivery_rate).max(path.segment()) as f64
}

/// When what a path is given will arrive.
#[derive(Clone, Copy, Debug, Default)]
struct Forecast {
    one_way: Duration,
    rate: f64,
    /// When it will have sent all that it has been given.
    free_at: Instant,
}

impl Forecast {
    fn arrival(&self, now: Instant, bytes: u64) -> Instant {
        self.free_at.max(now)
            + Duration::from_secs_f64(bytes as f64 / self.rate.max(1.0))
            + self.one_way
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Guess {
    /// Where the stream stood when all of it was last acknowledged.
    burst_start: u64,
    /// The first and the latest write since the last pause, and how many followed the first.
    first: Write,
    last: Write,
    gaps: u32,
    /// Where the present object began, and the sizes of the last two.
    object_start: u64,
    sizes: [u64; 2],
    coming: Option<Coming>,
    is_on: bool,
    forecasts: [Forecast; MAX_PATHS],
    /// What was sent on a guess, oldest first, and when it will arrive.
    flights: VecDeque<(Flight, Instant)>,
}

impl Guess {
    /// What the writer is expected to add, if there is a guess.
    #[inline]
    pub fn coming(&self) -> Option<Coming> {
        self.coming
    }

    /// Call before each plan. Returns whether it is taking a guess back.
    #[inline]
    pub fn update(&mut self, view: &View<'_>, backlog: &mut Backlog) -> bool {
        (self.coming, self.is_on) = (None, view.guess_sizes);
        self.is_on && self.follow_writer(view, backlog)
    }

    #[inline]
    pub fn on_sent(&mut self, flight: &Flight) {
        if self.is_on {
            self.record(flight);
        }
    }

    fn record(&mut self, flight: &Flight) {
        let forecast = &mut self.forecasts[flight.path.index()];
        let arrival = forecast.arrival(flight.sent_at, flight.range.end - flight.range.start);
        forecast.free_at = arrival.saturating_sub(forecast.one_way);
        if self.coming.is_some() && !flight.is_repeat {
            if self.flights.len() == MAX_FLIGHTS {
                self.flights.pop_front();
            }
            self.flights.push_back((flight.clone(), arrival));
        }
    }

    /// When the writer counts as having stopped.
    fn lapses_at(&self) -> Instant {
        let mean_gap = self.last.0.since(self.first.0) / self.gaps.max(1);
        self.last.0 + (mean_gap * GAPS).max(MIN_PAUSE)
    }

    /// The bytes that the writer is expected to add.
    fn expected(&self) -> u64 {
        let [last, before] = self.sizes;
        let (least, most) = (last.min(before), last.max(before));
        let so_far = self.last.1 - self.object_start;
        match most - least <= most / ALIKE && so_far <= most + most / ALIKE {
            true => least.saturating_sub(so_far),
            false => self.last.1 - self.first.1,
        }
    }

    fn follow_writer(&mut self, view: &View<'_>, backlog: &mut Backlog) -> bool {
        for path in view.paths {
            let forecast = &mut self.forecasts[path.id.index()];
            (forecast.one_way, forecast.rate) = (path.min_rtt / 2, rate(path));
            // What is in flight bounds the queue, whatever the rate was taken to be.
            let drained = Duration::from_secs_f64(path.in_flight as f64 / forecast.rate);
            forecast.free_at = forecast.free_at.min(view.now + drained);
        }
        if view.written > self.last.1 {
            if view.now.since(self.last.0) >= OBJECT_GAP {
                let size = self.last.1 - std::mem::replace(&mut self.object_start, self.last.1);
                if size >= MIN_OBJECT {
                    self.sizes = [size, self.sizes[0]];
                }
            }
            let is_new_burst = view.acked >= self.last.1 || self.last.1 == 0;
            if is_new_burst {
                (self.burst_start, self.flights) = (view.acked, VecDeque::new());
            }
            // A pause is no end while the paths still have earlier writes to send.
            let was_drained = backlog.first_unsent() >= self.last.1;
            if is_new_burst || (was_drained && view.now >= self.lapses_at()) {
                (self.first, self.gaps) = ((view.now, view.written), 0);
            } else {
                self.gaps = self.gaps.saturating_add(1);
            }
            self.last = (view.now, view.written);
        }
        if view.now >= self.lapses_at() {
            return backlog.unsent() == 0 && self.take_back(view, backlog).is_some();
        }
        if !self.flights.is_empty() {
            backlog.wake_at(self.lapses_at());
        }
        let written = self.last.1 - self.first.1;
        let room = (view.buffer_end.min(view.window_end)).saturating_sub(view.written);
        let may_guess = written > 0
            && view.written.saturating_sub(self.burst_start) <= MAX_BURST
            && view.paths.len() > 1
            && view.paths.iter().all(|path| !path.metered);
        let pace = (view.now.since(self.first.0), written);
        // The quicker paths must not run dry before the writer is known to have stopped.
        let reserve = self.lapses_at().since(self.last.0);
        self.coming = may_guess.then(|| Coming::guessed(self.expected().min(room), pace, reserve));
        false
    }

    /// Repeats, last bytes first, what another path would deliver sooner. Returns `None` once
    /// nothing is left that one would.
    fn take_back(&mut self, view: &View<'_>, backlog: &mut Backlog) -> Option<()> {
        while let Some((flight, arrival)) = self.flights.back().cloned() {
            let after = |path: &Path, bytes: u64| {
                let bytes = bytes + backlog.duplicates_waiting(path.id);
                self.forecasts[path.id.index()].arrival(view.now, bytes)
            };
            let next = |path: &Path| after(path, path.segment());
            let quicker = || {
                (view.paths.iter())
                    .filter(|path| path.id != flight.path && next(path) + STEP < arrival)
            };
            let is_open = flight.range.end > flight.range.start.max(view.acked);
            let Some(best) = quicker().min_by_key(|path| next(path)).filter(|_| is_open) else {
                self.flights.pop_back();
                continue;
            };
            // A slower path helps only if the best one could not repeat all that is as late by then.
            let helps = |path: &&Path| {
                let late = self.flights.iter().filter(|(_, at)| *at > next(path));
                let bytes = late.map(|(flight, _)| flight.range.end - flight.range.start);
                path.id == best.id || next(path) < after(best, bytes.sum())
            };
            let step = |path: &Path| {
                ((rate(path) * STEP.as_secs_f64()) as u64 / path.segment()).max(1) * path.segment()
            };
            let is_free = |path: &&Path| backlog.duplicates_waiting(path.id) < step(path);
            let Some(helper) = quicker().filter(is_free).find(helps) else {
                return Some(());
            };
            let start = (flight.range.end.saturating_sub(step(helper))).max(flight.range.start);
            backlog.duplicate(helper.id, start..flight.range.end);
            self.flights.back_mut()?.0.range.end = start;
        }
        None
    }
}
