//! One link's samples: by the second for an hour, by the minute for a day, and then by the quarter hour.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

pub const MINUTE: i64 = 60;
const QUARTER: i64 = 900;
pub const KEPT: i64 = 30 * 86_400;
/// They are bounded by number, so that a wrong clock erases nothing.
const MAX_SECONDS: usize = 3600;
const MAX_MINUTES: usize = 1440;
const MAX_QUARTERS: usize = (KEPT / QUARTER) as usize;

/// Means over a span of time. Pairs are down and up, and what was not measured is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(from = "Row", into = "Row")]
pub struct Sample {
    pub start: i64,
    pub seconds: u32,
    /// The share of that time in which the link worked.
    pub works: f32,
    /// Payload.
    pub mbit: [f32; 2],
    pub rtt_ms: Option<f32>,
    pub loss: [Option<f32>; 2],
    pub capacity_mbit: [Option<f32>; 2],
}

/// A sample as it is stored and sent.
type Row = (
    u32,
    u32,
    f32,
    [f32; 2],
    Option<f32>,
    [Option<f32>; 2],
    [Option<f32>; 2],
);

impl From<Row> for Sample {
    fn from((start, seconds, works, mbit, rtt_ms, loss, capacity_mbit): Row) -> Self {
        let (start, seconds) = (start.into(), seconds.clamp(1, KEPT as u32));
        Self {
            start,
            seconds,
            works,
            mbit,
            rtt_ms,
            loss,
            capacity_mbit,
        }
    }
}

impl From<Sample> for Row {
    fn from(it: Sample) -> Self {
        (
            it.start as u32,
            it.seconds,
            it.works,
            it.mbit,
            it.rtt_ms,
            it.loss,
            it.capacity_mbit,
        )
    }
}

impl Sample {
    pub fn end(&self) -> i64 {
        self.start + i64::from(self.seconds)
    }

    /// For samples in order, of which there is one at least. A gap between them counts for nothing.
    fn mean(all: &[Self]) -> Self {
        let mean = |figure: &dyn Fn(&Self) -> Option<f32>| {
            let known = all
                .iter()
                .filter_map(|it| Some((figure(it)?, it.seconds as f32)));
            let (sum, weight) = known.fold((0.0, 0.0), |(sum, all), (it, weight)| {
                (sum + it * weight, all + weight)
            });
            // Four digits keep the file small.
            let scale = 10f32.powi(3 - (sum / weight).max(1e-6).log10().floor() as i32);
            (weight > 0.0).then(|| (sum / weight * scale).round() / scale)
        };
        Self {
            start: all[0].start,
            seconds: (all[all.len() - 1].end() - all[0].start).max(1) as u32,
            works: mean(&|it| Some(it.works)).unwrap_or(0.0),
            mbit: [0, 1].map(|way| mean(&|it| Some(it.mbit[way])).unwrap_or(0.0)),
            rtt_ms: mean(&|it| it.rtt_ms),
            loss: [0, 1].map(|way| mean(&|it| it.loss[way])),
            capacity_mbit: [0, 1].map(|way| mean(&|it| it.capacity_mbit[way])),
        }
    }
}

/// One sample for each span of `step` seconds on the clock.
pub fn merged(samples: impl Iterator<Item = Sample>, step: i64) -> Vec<Sample> {
    let samples = Vec::from_iter(samples);
    let spans = samples.chunk_by(|a, b| a.start / step == b.start / step);
    spans.map(Sample::mean).collect()
}

#[derive(Default)]
pub struct Series {
    /// Of this run.
    seconds: VecDeque<Sample>,
    minutes: VecDeque<Sample>,
    quarters: VecDeque<Sample>,
    /// How many of the latest samples are of this run, and how many of those are not stored yet.
    own_minutes: usize,
    unstored_minutes: usize,
    unstored_seconds: usize,
}

impl Series {
    pub fn restore(&mut self, samples: Vec<Sample>) {
        samples.into_iter().for_each(|it| self.push_minute(it));
    }

    pub fn push(&mut self, sample: Sample) {
        self.seconds.push_back(sample);
        self.unstored_seconds += 1;
        if self.seconds.len() >= MAX_SECONDS + MINUTE as usize {
            let oldest = Self::take_span(&mut self.seconds, MINUTE);
            self.own_minutes += 1;
            self.unstored_minutes += usize::from(self.unstored_seconds > self.seconds.len());
            self.unstored_seconds = self.unstored_seconds.min(self.seconds.len());
            self.push_minute(oldest);
        }
    }

    fn push_minute(&mut self, sample: Sample) {
        self.minutes.push_back(sample);
        if self.minutes.len() > MAX_MINUTES + (QUARTER / MINUTE) as usize {
            self.quarters
                .push_back(Self::take_span(&mut self.minutes, QUARTER));
            self.quarters
                .drain(..self.quarters.len().saturating_sub(MAX_QUARTERS));
        }
    }

    /// Takes the oldest samples, as far as they lie in one span.
    fn take_span(samples: &mut VecDeque<Sample>, span: i64) -> Sample {
        let first = samples[0].start / span;
        let count = samples
            .iter()
            .take_while(|it| it.start / span == first)
            .count();
        Sample::mean(&Vec::from_iter(samples.drain(..count)))
    }

    /// Moves this run's samples.
    pub fn shift(&mut self, step: i64) {
        let minutes = self.minutes.iter_mut().rev().take(self.own_minutes);
        minutes
            .chain(&mut self.seconds)
            .for_each(|it| it.start += step);
    }

    pub fn end(&self) -> Option<i64> {
        self.seconds.back().or(self.minutes.back()).map(Sample::end)
    }

    pub fn seconds(&self) -> impl Iterator<Item = &Sample> + Clone {
        self.seconds.iter()
    }

    pub fn between(&self, from: i64, to: i64) -> Vec<Sample> {
        let all = self
            .quarters
            .iter()
            .chain(&self.minutes)
            .chain(&self.seconds);
        let mut found = Vec::from_iter(all.filter(|it| it.end() > from && it.start < to).copied());
        // A run may have begun with its clock behind the last one's.
        found.sort_by_key(|it| it.start);
        found
    }

    /// By the minute at best.
    pub fn take_unstored(&mut self, is_whole: bool) -> Vec<Sample> {
        let stored = |all: &VecDeque<_>, unstored| {
            if is_whole {
                0
            } else {
                all.len().saturating_sub(unstored)
            }
        };
        let seconds = self
            .seconds
            .iter()
            .skip(stored(&self.seconds, self.unstored_seconds));
        let minutes = self
            .minutes
            .iter()
            .skip(stored(&self.minutes, self.unstored_minutes));
        let older = self.quarters.iter().filter(|_| is_whole).chain(minutes);
        let samples = older
            .copied()
            .chain(merged(seconds.copied(), MINUTE))
            .collect();
        (self.unstored_minutes, self.unstored_seconds) = (0, 0);
        samples
    }
}
