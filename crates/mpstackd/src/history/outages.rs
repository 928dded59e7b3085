//! The times in which a link or a server was out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Those of a link that flaps push out its own, and no other's.
const MAX_OUTAGES: usize = 500;
/// Shorter silences are common and harmless, so they are not listed.
const MIN_SECONDS: i64 = 3;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Outage {
    pub name: String,
    pub cause: String,
    pub began: u32,
    pub ended: Option<u32>,
}

struct Record {
    outage: Outage,
    is_of_this_run: bool,
    /// It has lasted long enough to be kept.
    counts: bool,
    is_stored: bool,
}

/// Oldest first.
#[derive(Default)]
pub struct Outages(Vec<Record>);

impl Outages {
    /// A later entry for the same outage tells its end.
    pub fn restore(&mut self, outage: Outage) {
        let is_same = |old: &Outage| (old.began, &old.name) == (outage.began, &outage.name);
        self.0.retain(|old| !is_same(&old.outage));
        self.push(Record {
            outage,
            is_of_this_run: false,
            counts: true,
            is_stored: true,
        });
    }

    /// Those that the last run never saw end are taken to end with its `last` sample.
    pub fn end_restored(&mut self, last: Option<i64>) {
        for Record {
            outage, is_stored, ..
        } in self.0.iter_mut().filter(|it| it.outage.ended.is_none())
        {
            let known = outage.began.saturating_add(MIN_SECONDS as u32);
            (outage.ended, *is_stored) = (Some(known.max(last.unwrap_or(0) as u32)), false);
        }
    }

    pub fn shift(&mut self, step: i64) {
        for Record { outage, .. } in self.0.iter_mut().filter(|it| it.is_of_this_run) {
            for time in [&mut outage.began].into_iter().chain(&mut outage.ended) {
                *time = (i64::from(*time) + step) as u32;
            }
        }
    }

    pub fn record(&mut self, now: i64, mut current: BTreeMap<&str, &str>) {
        for record in self.0.iter_mut().filter(|it| it.outage.ended.is_none()) {
            record.counts |= now - i64::from(record.outage.began) >= MIN_SECONDS;
            if current.remove(&*record.outage.name).is_none() {
                (record.outage.ended, record.is_stored) = (Some(now as u32), false);
            }
        }
        self.0.retain(|it| it.counts || it.outage.ended.is_none());
        for (name, cause) in current {
            let outage = Outage {
                name: name.into(),
                cause: cause.into(),
                began: now as u32,
                ended: None,
            };
            self.push(Record {
                outage,
                is_of_this_run: true,
                counts: false,
                is_stored: false,
            });
        }
    }

    fn push(&mut self, record: Record) {
        self.0.push(record);
        if self.0.len() > MAX_OUTAGES {
            let mut counts = BTreeMap::<&str, usize>::new();
            for record in &self.0 {
                *counts.entry(&record.outage.name).or_default() += 1;
            }
            let most = self
                .0
                .iter()
                .enumerate()
                .rev()
                .max_by_key(|(_, it)| counts[&*it.outage.name]);
            self.0.remove(most.map_or(0, |(oldest, _)| oldest));
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Outage> {
        self.0.iter().rev().map(|record| &record.outage)
    }

    pub fn has_news(&self) -> bool {
        self.0.iter().any(|it| it.counts && !it.is_stored)
    }

    pub fn take_unstored(&mut self, is_whole: bool) -> impl Iterator<Item = Outage> {
        self.0
            .iter_mut()
            .filter(|it| it.counts)
            .filter_map(move |record| {
                let was_stored = std::mem::replace(&mut record.is_stored, true);
                (is_whole || !was_stored).then(|| record.outage.clone())
            })
    }
}
