//! The best that any transport could do on a scenario's links.

use std::time::Duration;

use super::{Action, Household, Objects, PathSpec, Scenario};

/// A full Ethernet frame without its checksum, as the link model counts it.
pub(crate) const FRAME_BYTES: f64 = 1514.0;
/// A full frame carries 1,420 bytes after the IPv4, TCP, timestamp and DSS headers.
const PAYLOAD_SHARE: f64 = 1420.0 / FRAME_BYTES;
/// What acknowledgements take of the opposite link: a 78-byte frame for every two full ones.
const ACK_SHARE: f64 = 78.0 / (2.0 * FRAME_BYTES);
/// However much the rivals take, the clients are held to this fraction of an equal share of the
/// link. With one rival that is 35%, so the sweep's pass mark of 85% asks for 30% against CUBIC.
const DUE_BESIDE_RIVALS: f64 = 0.7;

impl Scenario {
    /// Whether [`Self::limit_ms`] and [`Self::capacity_mbit`] describe these links exactly. They
    /// ignore loss, jitter, traces, events, other people's traffic and a policer's burst.
    pub fn is_clean(&self) -> bool {
        let is_plain = |path: &PathSpec| !path.is_random() && path.policer.is_none();
        let is_alone =
            self.rivals.is_empty() && self.clients.is_empty() && self.bottleneck.is_none();
        is_alone && !self.changes_over_time() && self.paths.iter().all(is_plain)
    }

    /// The payload rate of all regular paths together, in Mbit/s.
    pub fn capacity_mbit(&self, upload: bool) -> f64 {
        let paths = self.paths.iter().filter(|path| !path.backup);
        let sum: f64 = paths.map(|path| payload_mbit(path, upload)).sum();
        sum.min(self.bottleneck_mbit(upload))
    }

    fn bottleneck_mbit(&self, upload: bool) -> f64 {
        self.bottleneck.map_or(f64::INFINITY, |shared| {
            shared.links()[usize::from(upload)].mean_mbit() * PAYLOAD_SHARE
        })
    }

    /// Whether any client has an endless transfer in this direction.
    pub fn is_loaded(&self, household: &Household, upload: bool) -> bool {
        let mut loads = self.clients.iter().chain([&household.load]);
        loads.any(|load| load.flows(upload) > 0)
    }

    /// Each path's payload rate in Mbit/s, less its random loss, as a mean over the household's
    /// timed part with its events. A trace counts with its mean, and a backup not at all.
    pub fn mean_capacities(&self, household: &Household, upload: bool) -> Vec<f64> {
        let (start, end) = (household.settle, household.settle + household.duration);
        let mean = |(index, path): (usize, &PathSpec)| {
            let (mut link, mut is_cut) = (path.link(upload, Duration::ZERO), false);
            let (mut since, mut megabits) = (start, 0.0);
            let events = self.events.iter().filter(|event| event.path == index);
            let events = events.map(|event| (event.at.clamp(start, end), event.action));
            for (at, action) in events.chain([(end, Action::Mend)]) {
                if !is_cut && !path.backup {
                    let mbit = link.sustained_mbit() * (1.0 - link.loss_share());
                    megabits += mbit * (at - since).as_secs_f64();
                }
                is_cut = action == Action::Cut || (is_cut && action != Action::Mend);
                (link, since) = (action.change(upload, link), at);
            }
            megabits * PAYLOAD_SHARE / household.duration.as_secs_f64()
        };
        let each: Vec<f64> = self.paths.iter().enumerate().map(mean).collect();
        let share = (self.bottleneck_mbit(upload) / each.iter().sum::<f64>()).min(1.0);
        each.iter().map(|mbit| mbit * share).collect()
    }

    /// The goodput that the links allow all clients, summed over the directions that they load. On
    /// each link it is the mean capacity, less the ACKs of the opposite direction, less the rivals'
    /// goodput (`rival_mbit`), but never under 70% of an equal share with the rivals.
    pub fn allowed_mbit(&self, household: &Household, rival_mbit: &[f64]) -> f64 {
        let capacities = [false, true].map(|upload| self.mean_capacities(household, upload));
        let allowed = |path: usize, upload: bool| {
            let rivals = |upload| {
                let all = self.rivals.iter().zip(rival_mbit);
                let here = all.filter(move |(r, _)| (r.path, r.upload) == (path, upload));
                here.map(|(_, mbit)| *mbit)
            };
            let opposite = match self.is_loaded(household, !upload) {
                true => capacities[usize::from(!upload)][path],
                false => rivals(!upload).sum(),
            };
            let room = (capacities[usize::from(upload)][path] - opposite * ACK_SHARE).max(0.0);
            let due = room * DUE_BESIDE_RIVALS / (rivals(upload).count() + 1) as f64;
            due.max(room - rivals(upload).sum::<f64>())
        };
        let loaded = [false, true].into_iter();
        let loaded = loaded.filter(|&upload| self.is_loaded(household, upload));
        let links = loaded.flat_map(|upload| (0..self.paths.len()).map(move |path| (path, upload)));
        links.map(|(path, upload)| allowed(path, upload)).sum()
    }

    /// The limit for one object, in milliseconds: the request's trip on the nearest path, plus the
    /// time at which the paths, each at full rate after its one-way delay, have delivered it.
    pub fn limit_ms(&self, objects: &Objects) -> f64 {
        let mut paths: Vec<_> = self.paths.iter().filter(|path| !path.backup).collect();
        paths.sort_by(|a, b| a.rtt_ms.total_cmp(&b.rtt_ms));

        // With the k nearest paths at work, the object is done when sum(rate * (t - delay)) = size.
        let (mut kilobits, mut mbit) = (objects.size as f64 * 8.0 / 1e3, 0.0);
        let mut done = f64::INFINITY;
        for path in &paths {
            let rate = payload_mbit(path, objects.upload);
            kilobits += rate * path.rtt_ms / 2.0;
            mbit += rate;
            done = done.min(kilobits / mbit);
        }
        let nearest = paths.first().filter(|_| objects.request);
        done + nearest.map_or(0.0, |path| path.rtt_ms / 2.0)
    }
}

fn payload_mbit(path: &PathSpec, upload: bool) -> f64 {
    path.link(upload, Duration::ZERO).sustained_mbit() * PAYLOAD_SHARE
}

/// The milliseconds in which a link of `mbit` sends so many full frames.
pub(crate) fn frames_ms(frames: f64, mbit: f64) -> f64 {
    frames * FRAME_BYTES * 8e-3 / mbit
}
