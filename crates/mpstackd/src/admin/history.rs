//! The last hour of each link, and the latest outages. Times are seconds since the start, since a
//! router's clock may be wrong or step.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::Serialize;

use super::status::{ClientStatus, Outage, PathStatus, ServerStatus};

const KEPT_S: f64 = 3600.0;
const MAX_OUTAGES: usize = 50;
/// Shorter silences are common and harmless, so they are not listed.
const MIN_OUTAGE_S: f64 = 3.0;
/// What a link carried over this many samples in a row counts as its usual rate.
const USUAL_SAMPLES: usize = 5;
/// A link is slow when its capacity falls below this part of what it has lately carried.
const SLOW_SHARE: f32 = 1.0 / 3.0;

#[derive(Default)]
pub struct History {
    links: BTreeMap<String, LinkHistory>,
    clients: HashMap<String, Rates>,
    outages: VecDeque<Outage>,
}

/// Time, Mbit/s down and up, and the round trip in ms or 0.
#[derive(Clone, Copy, Serialize)]
struct Sample(f64, f32, f32, f32);

#[derive(Default)]
struct LinkHistory {
    rates: Rates,
    samples: VecDeque<Sample>,
    loaded_rtt_ms: Option<f64>,
}

/// Turns counts of bytes down and up into rates.
#[derive(Default)]
struct Rates {
    last: Option<(f64, [u64; 2])>,
    mbit: [f32; 2],
}

impl Rates {
    fn read(&mut self, time: f64, bytes: [u64; 2]) -> [f32; 2] {
        if let Some((then, before)) = self
            .last
            .replace((time, bytes))
            .filter(|last| last.0 < time)
        {
            let kbit =
                |way: usize| bytes[way].saturating_sub(before[way]) as f64 * 8e-3 / (time - then);
            self.mbit = [0, 1].map(|way| kbit(way).round() as f32 / 1e3);
        }
        self.mbit
    }
}

impl History {
    pub fn record_links(&mut self, time: f64, paths: &[PathStatus], servers: &[ServerStatus]) {
        for path in paths {
            let link = self.links.entry(path.name.clone()).or_default();
            let [down, up] = link
                .rates
                .read(time, [path.bytes_received, path.bytes_sent]);
            let rtt = if path.works() { path.rtt_ms } else { 0.0 };
            link.samples.push_back(Sample(time, down, up, rtt as f32));
            let is_loaded =
                |rate: f32, capacity: Option<f32>| capacity.is_some_and(|it| rate > it / 2.0);
            if is_loaded(down, path.down_capacity_mbit) || is_loaded(up, path.up_capacity_mbit) {
                link.loaded_rtt_ms = Some(path.rtt_ms);
            }
        }
        self.links.retain(|_, link| {
            link.samples.pop_front_if(|sample| sample.0 < time - KEPT_S);
            !link.samples.is_empty()
        });

        let is_out = |path: &&PathStatus| !path.works() && path.state != PathStatus::NO_SERVER;
        let links = paths
            .iter()
            .filter(is_out)
            .map(|path| (&path.name, &path.reason));
        let servers = servers.iter().map(|server| (&server.server, &server.error));
        let current = links
            .chain(servers)
            .filter_map(|(name, cause)| Some((name, cause.as_ref()?)));
        self.record_outages(time, current.collect());
    }

    /// Each with its bytes down and up.
    pub fn record_clients(&mut self, time: f64, clients: impl Iterator<Item = (String, [u64; 2])>) {
        let mut before = std::mem::take(&mut self.clients);
        for (name, bytes) in clients {
            let mut rates = before.remove(&name).unwrap_or_default();
            rates.read(time, bytes);
            self.clients.insert(name, rates);
        }
    }

    fn record_outages(&mut self, time: f64, mut current: BTreeMap<&String, &String>) {
        for outage in self
            .outages
            .iter_mut()
            .filter(|outage| outage.ended_s.is_none())
        {
            if current.remove(&outage.name).is_none() {
                outage.ended_s = Some(time);
            }
        }
        self.outages.retain(|outage| {
            outage
                .ended_s
                .is_none_or(|end| end - outage.began_s >= MIN_OUTAGE_S)
        });
        for (name, cause) in current {
            self.outages.push_front(Outage {
                name: name.clone(),
                cause: cause.clone(),
                began_s: time,
                ended_s: None,
            });
        }
        while self.outages.len() > MAX_OUTAGES
            && let Some(oldest) = self
                .outages
                .iter()
                .rposition(|outage| outage.ended_s.is_some())
        {
            self.outages.remove(oldest);
        }
    }

    /// The newest first.
    pub fn outages(&self) -> Vec<Outage> {
        self.outages.iter().cloned().collect()
    }

    pub fn complete_path(&self, path: &mut PathStatus) {
        let Some(link) = self.links.get(&path.name) else {
            return;
        };
        [path.down_mbit, path.up_mbit] = link.rates.mbit;
        path.loaded_rtt_ms = link.loaded_rtt_ms;
        // The stack forgets its minimum during a long transfer.
        let measured = link
            .samples
            .iter()
            .map(|sample| f64::from(sample.3))
            .filter(|&rtt| rtt > 0.0);
        path.idle_rtt_ms = measured
            .chain(path.idle_rtt_ms)
            .reduce(f64::min)
            .map(|rtt| (rtt * 1e3).round() / 1e3);
        let slow = |way, capacity: Option<f32>, rate: fn(&Sample) -> f32| {
            let rates: Vec<_> = link.samples.iter().map(rate).collect();
            let sums = rates
                .windows(USUAL_SAMPLES)
                .map(|rates| rates.iter().sum::<f32>());
            let usual = sums.fold(0.0, f32::max) / USUAL_SAMPLES as f32;
            let now = capacity.filter(|&now| now < SLOW_SHARE * usual)?;
            Some(format!(
                "slow: about {now:.1} Mbit/s {way}, where it carried {usual:.1} within the hour"
            ))
        };
        let down = slow("down", path.down_capacity_mbit, |sample| sample.1);
        let slow = down.or_else(|| slow("up", path.up_capacity_mbit, |sample| sample.2));
        path.warning = path.warning.take().or(slow);
    }

    pub fn complete_client(&self, client: &mut ClientStatus) {
        if let Some(rates) = self.clients.get(&client.name) {
            [client.down_mbit, client.up_mbit] = rates.mbit;
        }
    }

    /// Each link's samples, oldest first.
    pub fn to_json(&self) -> String {
        let links = self.links.iter().map(|(name, link)| (name, &link.samples));
        serde_json::to_string(&BTreeMap::from_iter(links)).unwrap_or_default()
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

    #[test]
    fn a_link_is_slow_beside_what_it_carried_within_the_hour() {
        let mut history = History::default();
        let warning = |history: &History, capacity| {
            let mut path = path("up", 0, capacity);
            history.complete_path(&mut path);
            path.warning
        };
        for second in 0..4000 {
            history.record_links(
                second as f64,
                &[path("up", second.min(10) * 3_750_000, 30.0)],
                &[],
            );
            if second == 100 {
                assert_eq!(warning(&history, 20.0), None);
                assert!(
                    warning(&history, 4.0)
                        .unwrap()
                        .contains("4.0 Mbit/s down, where it carried 30.0")
                );
            }
        }
        assert_eq!(warning(&history, 4.0), None);
        assert_eq!(history.links["wan1"].samples.len(), 3601);
    }

    #[test]
    fn an_outage_is_kept_with_its_times_and_a_blip_is_not() {
        let mut history = History::default();
        for second in 0..30 {
            let is_out = second == 3 || (10..20).contains(&second);
            history.record_links(
                second.into(),
                &[path(if is_out { "silent" } else { "up" }, 0, 1.0)],
                &[],
            );
        }
        let times: Vec<_> = history
            .outages()
            .iter()
            .map(|it| (it.began_s, it.ended_s))
            .collect();
        assert_eq!(times, [(10.0, Some(20.0))]);
    }
}
