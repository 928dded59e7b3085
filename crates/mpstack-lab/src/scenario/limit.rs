//! The best that any transport could do on a scenario's links.

use std::time::Duration;

use super::{Objects, PathSpec, Scenario};

/// A 1,514-byte frame carries 1,420 bytes after the IPv4, TCP, timestamp and DSS headers.
const PAYLOAD_SHARE: f64 = 1420.0 / 1514.0;

impl Scenario {
    /// Whether the limit and the capacity bind: they ignore loss, jitter, traces and events.
    pub fn is_clean(&self) -> bool {
        !self.changes_over_time() && !self.paths.iter().any(PathSpec::is_random)
    }

    /// The payload rate of all regular paths together, in Mbit/s.
    pub fn capacity_mbit(&self, upload: bool) -> f64 {
        let paths = self.paths.iter().filter(|path| !path.backup);
        paths.map(|path| payload_mbit(path, upload)).sum()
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
    let link = match upload {
        true => path.uplink(Duration::ZERO),
        false => path.downlink(Duration::ZERO),
    };
    link.mean_mbit() * PAYLOAD_SHARE
}
