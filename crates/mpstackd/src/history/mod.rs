//! Thirty days of each link's rates, delay and loss, and of outages. Times are seconds since 1970.

mod journal;
mod outages;
pub mod scenario;
mod series;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::SystemTime};

use serde::Serialize;

pub use journal::{Entry, Journal, parse};
pub use outages::Outage;
use outages::Outages;
pub use series::Sample;
use series::{MINUTE, Series};

/// Modems may get a new name each time that they are plugged in.
const MAX_LINKS: usize = 16;
/// A chart has at most so many points.
const POINTS: i64 = 240;
/// The wall clock has been set if it moves this much more than the time that has passed.
const STEP: f64 = 2.0;

pub fn now() -> f64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs_f64()
}

#[derive(Default)]
pub struct History {
    links: BTreeMap<String, Series>,
    outages: Outages,
    /// When this run began, by the clock as it is now.
    started_at: Option<f64>,
}

/// What the page draws.
#[derive(Serialize)]
pub struct Timeline<'a> {
    now: i64,
    step_s: i64,
    links: BTreeMap<&'a str, Vec<Sample>>,
}

impl History {
    /// Takes over what an earlier run has stored.
    pub fn restore(&mut self, entry: Entry) {
        match entry {
            Entry::Samples { link, samples } => self.series(&link).restore(samples),
            Entry::Outage(outage) => self.outages.restore(outage),
            Entry::Device(_) => {}
        }
    }

    /// A router may boot with any time, and be set right later. What this run has recorded moves with it.
    pub fn follow_clock(&mut self, now: f64, uptime_s: f64) {
        let started_at = now - uptime_s;
        let Some(before) = self.started_at else {
            self.started_at = Some(started_at);
            let last = self.links.values().filter_map(Series::end).max();
            return self.outages.end_restored(last);
        };
        if (started_at - before).abs() > STEP {
            let step = (started_at - before).round() as i64;
            self.links.values_mut().for_each(|link| link.shift(step));
            self.outages.shift(step);
            self.started_at = Some(started_at);
        }
    }

    pub fn record(&mut self, link: &str, sample: Sample) {
        self.series(link).push(sample);
    }

    /// `current` has the cause for each link or server that is out.
    pub fn record_outages(&mut self, now: i64, current: BTreeMap<&str, &str>) {
        self.outages.record(now, current);
    }

    fn series(&mut self, link: &str) -> &mut Series {
        if !self.links.contains_key(link) && self.links.len() >= MAX_LINKS {
            let stalest = self.links.iter().min_by_key(|(_, series)| series.end());
            let stalest = stalest.map(|(name, _)| name.clone());
            self.links.remove(&stalest.unwrap_or_default());
        }
        self.links.entry(link.into()).or_default()
    }

    /// The newest first.
    pub fn outages(&self) -> impl Iterator<Item = &Outage> {
        self.outages.newest_first()
    }

    /// This run's last hour, a sample a second.
    pub fn last_hour(&self, link: &str) -> impl Iterator<Item = &Sample> + Clone {
        self.links.get(link).into_iter().flat_map(Series::seconds)
    }

    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.links.keys().map(String::as_str)
    }

    /// Each link's samples that overlap the stretch, oldest first.
    pub fn between(&self, from: i64, to: i64) -> BTreeMap<&str, Vec<Sample>> {
        let all = self.links.iter();
        let all = all.map(|(name, series)| (&**name, series.between(from, to)));
        all.filter(|(_, samples)| !samples.is_empty()).collect()
    }

    pub fn timeline(&self, now: i64, seconds: i64) -> Timeline<'_> {
        let seconds = seconds.clamp(MINUTE, series::KEPT);
        let (step_s, mut links) = (
            (seconds + POINTS - 1) / POINTS,
            self.between(now - seconds, now),
        );
        for samples in links.values_mut() {
            *samples = series::merged(samples.iter().copied(), step_s);
        }
        Timeline { now, step_s, links }
    }

    /// Whether an outage has begun or ended since it was last stored.
    pub fn has_news(&self) -> bool {
        self.outages.has_news()
    }

    /// What has not been stored yet, or with `is_whole` all there is.
    pub fn take_entries(&mut self, is_whole: bool) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (link, series) in &mut self.links {
            let (link, samples) = (link.clone(), series.take_unstored(is_whole));
            entries.extend((!samples.is_empty()).then_some(Entry::Samples { link, samples }));
        }
        entries.extend(self.outages.take_unstored(is_whole).map(Entry::Outage));
        entries
    }
}
