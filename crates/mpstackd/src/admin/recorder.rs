//! Samples the status each second, and keeps the history and its file.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
};

use tracing::{info, warn};

use super::status::{ClientStatus, PathStatus, ServerStatus};
use crate::{
    devices::Devices,
    history::{self, Entry, History, Journal, Sample},
    lock,
    usage::CLOCK_IS_SET,
};

/// Flash wears with each write. A power cut loses the rates of this long at most.
const STORE_INTERVAL_S: f64 = 900.0;
/// An outage is stored at once, so many times between two of those writes.
const EARLY_STORES: u32 = 10;
/// What a link carried over this many samples in a row counts as its usual rate.
const USUAL_SAMPLES: usize = 5;
/// A link is slow when its capacity falls below this part of what it has lately carried.
const SLOW_SHARE: f32 = 1.0 / 3.0;

#[derive(Default)]
pub struct Recorder {
    history: Mutex<History>,
    recent: Mutex<Recent>,
    /// A client's, if it could be opened. It is held while the file is written.
    journal: Mutex<Option<Journal>>,
    devices: Option<Arc<Devices>>,
}

#[derive(Default)]
struct Recent {
    /// The uptime at the last sample.
    sampled_at: Option<f64>,
    links: HashMap<String, Rates>,
    clients: HashMap<String, Rates>,
    loaded_rtt_ms: HashMap<String, f64>,
    stored_at_s: f64,
    early_stores: u32,
    /// Why the last write failed.
    failure: Option<String>,
}

/// Turns counts of bytes down and up into rates.
#[derive(Clone, Copy)]
struct Rates {
    bytes: [u64; 2],
    mbit: [f32; 2],
}

/// The rates of those in `counts`, `seconds` after `before`.
fn advance(
    before: &mut HashMap<String, Rates>,
    seconds: f64,
    counts: impl Iterator<Item = (String, [u64; 2])>,
) {
    let rates = counts.map(|(name, bytes)| {
        let earlier = before.get(&name).map_or(bytes, |it| it.bytes);
        let kbit = |way: usize| bytes[way].saturating_sub(earlier[way]) as f64 * 8e-3 / seconds;
        let mbit = [0, 1].map(|way| kbit(way).round() as f32 / 1e3);
        (name, Rates { bytes, mbit })
    });
    *before = rates.collect();
}

impl Recorder {
    /// A folder that cannot be used leaves the history in memory.
    pub fn of_client(folder: &Path, devices: Arc<Devices>) -> Self {
        let opened = Journal::open(folder)
            .inspect_err(|cause| info!("{cause:#}; it lasts until the daemon stops"));
        let (journal, entries) = opened.ok().unzip();
        let mut history = History::default();
        for entry in entries.into_iter().flatten() {
            match entry {
                Entry::Device(stored) => devices.restore(stored),
                entry => history.restore(entry),
            }
        }
        Self {
            history: history.into(),
            recent: Mutex::default(),
            journal: journal.into(),
            devices: Some(devices),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    /// `clients` has each one's bytes down and up. Returns whether the file is due to be written.
    pub fn sample(
        &self,
        (uptime_s, now): (f64, f64),
        paths: &[PathStatus],
        servers: &[ServerStatus],
        clients: impl Iterator<Item = (String, [u64; 2])>,
    ) -> bool {
        let (mut history, recent) = (self.history(), &mut *lock(&self.recent));
        history.follow_clock(now, uptime_s);
        let before = recent.sampled_at.replace(uptime_s);
        let seconds = before.map_or(1.0, |then| (uptime_s - then).max(1e-3));
        let counts = paths
            .iter()
            .map(|it| (it.name.clone(), [it.bytes_received, it.bytes_sent]));
        advance(&mut recent.links, seconds, counts);
        advance(&mut recent.clients, seconds, clients);
        recent
            .loaded_rtt_ms
            .retain(|name, _| recent.links.contains_key(name));
        for path in paths.iter().filter(|_| before.is_some()) {
            let sample = Sample {
                start: (now - seconds).round() as i64,
                seconds: seconds.round().max(1.0) as u32,
                works: f32::from(u8::from(path.works())),
                mbit: recent.links[&path.name].mbit,
                rtt_ms: (path.works() && path.rtt_ms > 0.0).then_some(path.rtt_ms as f32),
                loss: [path.down_loss, path.up_loss].map(|it| Some(it? as f32)),
                capacity_mbit: [path.down_capacity_mbit, path.up_capacity_mbit],
            };
            if (0..2)
                .any(|way| sample.capacity_mbit[way].is_some_and(|it| sample.mbit[way] > it / 2.0))
            {
                recent.loaded_rtt_ms.insert(path.name.clone(), path.rtt_ms);
            }
            history.record(&path.name, sample);
        }
        let is_out = |path: &&PathStatus| !path.works() && path.state != PathStatus::NO_SERVER;
        let links = paths.iter().filter(is_out).map(|it| (&it.name, &it.reason));
        let all = links.chain(servers.iter().map(|it| (&it.server, &it.error)));
        let current = all.filter_map(|(name, cause)| Some((&**name, cause.as_deref()?)));
        history.record_outages(now.round() as i64, current.collect());

        if uptime_s - recent.stored_at_s >= STORE_INTERVAL_S {
            (recent.stored_at_s, recent.early_stores) = (uptime_s, 0);
            return true;
        }
        let is_early = history.has_news() && recent.early_stores < EARLY_STORES;
        recent.early_stores += u32::from(is_early);
        is_early
    }

    /// Blocks. Nothing is stored under a clock that has not been set.
    pub fn store(&self) {
        let mut journal = lock(&self.journal);
        let Some(journal) = journal
            .as_mut()
            .filter(|_| history::now() > CLOCK_IS_SET as f64)
        else {
            return;
        };
        let mut entries = self.history().take_entries(journal.wants_all());
        let devices = self
            .devices
            .iter()
            .flat_map(|it| it.take_unstored(journal.wants_all()));
        entries.extend(devices.map(Entry::Device));
        let failure = journal
            .write(&entries)
            .err()
            .map(|cause| format!("{cause:#}"));
        if let (None, Some(cause)) = (
            std::mem::replace(&mut lock(&self.recent).failure, failure.clone()),
            failure,
        ) {
            warn!("{cause}");
        }
    }

    pub fn complete_path(&self, path: &mut PathStatus) {
        let (history, recent) = (self.history(), lock(&self.recent));
        [path.down_mbit, path.up_mbit] =
            recent.links.get(&path.name).map_or([0.0; 2], |it| it.mbit);
        path.loaded_rtt_ms = recent.loaded_rtt_ms.get(&path.name).copied();
        let samples = history.last_hour(&path.name);
        // The stack forgets its minimum during a long transfer.
        let measured = samples.clone().filter_map(|it| it.rtt_ms.map(f64::from));
        let least = measured.chain(path.idle_rtt_ms).reduce(f64::min);
        path.idle_rtt_ms = least.map(|rtt| (rtt * 1e3).round() / 1e3);
        let slow = |way: usize, capacity: Option<f32>| {
            let rates = Vec::from_iter(samples.clone().map(|it| it.mbit[way]));
            let sums = rates
                .windows(USUAL_SAMPLES)
                .map(|rates| rates.iter().sum::<f32>());
            let usual = sums.fold(0.0, f32::max) / USUAL_SAMPLES as f32;
            let (now, way) = (
                capacity.filter(|&now| now < SLOW_SHARE * usual)?,
                ["down", "up"][way],
            );
            Some(format!(
                "slow: about {now:.1} Mbit/s {way}, where it carried {usual:.1} within the hour"
            ))
        };
        let slow = slow(0, path.down_capacity_mbit).or_else(|| slow(1, path.up_capacity_mbit));
        drop(samples);
        path.warning = path.warning.take().or(slow);
    }

    pub fn complete_client(&self, client: &mut ClientStatus) {
        if let Some(rates) = lock(&self.recent).clients.get(&client.name) {
            [client.down_mbit, client.up_mbit] = rates.mbit;
        }
    }

    /// `/history`: each link's last hour, on the axis of the uptime.
    pub fn last_hour(&self, uptime_s: f64) -> String {
        let (history, started_at) = (self.history(), history::now() - uptime_s);
        let row = |it: &Sample| {
            let time = ((it.end() as f64 - started_at) * 1e3).round() / 1e3;
            (time, it.mbit[0], it.mbit[1], it.rtt_ms.unwrap_or(0.0))
        };
        let links = history
            .links()
            .map(|name| (name, Vec::from_iter(history.last_hour(name).map(row))));
        let links = BTreeMap::from_iter(links.filter(|(_, rows)| !rows.is_empty()));
        serde_json::to_string(&links).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(state: &str, bytes_received: u64, capacity: f32) -> PathStatus {
        PathStatus {
            name: "wan1".into(),
            state: state.into(),
            reason: (state != "up").then(|| "why".into()),
            bytes_received,
            down_capacity_mbit: Some(capacity),
            ..PathStatus::default()
        }
    }

    fn sample(recorder: &Recorder, second: u64, path: PathStatus) -> bool {
        recorder.sample(
            (second as f64, second as f64),
            &[path],
            &[],
            std::iter::empty(),
        )
    }

    #[test]
    fn a_link_is_slow_beside_what_it_carried_within_the_hour() {
        let recorder = Recorder::default();
        let warning = |capacity| {
            let mut path = path("up", 0, capacity);
            recorder.complete_path(&mut path);
            path.warning.unwrap_or_default()
        };
        for second in 0..4000 {
            sample(
                &recorder,
                second,
                path("up", second.min(10) * 3_750_000, 30.0),
            );
            if second == 100 {
                assert_eq!(warning(20.0), "");
                assert!(warning(4.0).contains("4.0 Mbit/s down, where it carried 30.0"));
            }
        }
        assert_eq!(warning(4.0), "");
    }

    #[test]
    fn an_outage_is_stored_at_once_and_a_blip_is_forgotten() {
        let (recorder, mut stored_at) = (Recorder::default(), Vec::new());
        for second in 0..30 {
            let is_out = second == 3 || (10..20).contains(&second);
            if sample(
                &recorder,
                second,
                path(if is_out { "silent" } else { "up" }, 0, 1.0),
            ) {
                recorder.history().take_entries(false);
                stored_at.push(second);
            }
        }
        let history = recorder.history();
        let times = Vec::from_iter(history.outages().map(|it| (it.began, it.ended)));
        assert_eq!((times, stored_at), (vec![(10, Some(20))], vec![13, 20]));
    }
}
