//! When data that is written now will have reached the peer.

use std::time::Duration;

use arrayvec::ArrayVec;
use mpstack_sched::{MAX_PATHS, Path};

/// In seconds and bytes.
#[derive(Clone, Copy, Debug)]
struct Pipe {
    rate: f64,
    /// When a byte that is sent now arrives.
    first_arrival: f64,
}

#[derive(Debug, Default)]
pub(super) struct Forecast {
    /// The quickest first.
    pipes: ArrayVec<Pipe, MAX_PATHS>,
    /// Bytes that must leave first.
    ahead: u64,
    /// When all that is in flight has arrived. The peer reads in order, so nothing is of use before.
    flight_arrives: f64,
}

impl Forecast {
    /// The oldest byte that the peer lacks has been out for `waited`.
    pub fn new(
        paths: ArrayVec<(Path, Option<u64>), MAX_PATHS>,
        ahead: u64,
        waited: Duration,
    ) -> Self {
        let mut forecast = Self {
            ahead,
            ..Self::default()
        };
        let slowest = paths.iter().map(|(path, _)| path.srtt).max();
        // An ACK that is late tends to take as long again, and the repair then takes its time too.
        let overdue = waited.saturating_sub(slowest.unwrap_or_default());
        for (path, bandwidth) in paths {
            let rtt = path.min_rtt.as_secs_f64();
            // A path that has carried nothing yet moves its first window in a round trip.
            let rate = bandwidth
                .map_or(path.cwnd as f64 / rtt, |rate| rate as f64)
                .max(1.0);
            let own_queue = path.in_flight as f64 / rate - rtt;
            let seen_queue = match path.in_flight {
                0 => 0.0,
                _ => path.latest_rtt.min(path.srtt).as_secs_f64() - rtt,
            };
            let first_arrival =
                rtt / 2.0 + own_queue.max(seen_queue).max(0.0) + 2.0 * overdue.as_secs_f64();
            if path.in_flight > 0 {
                forecast.flight_arrives = forecast.flight_arrives.max(first_arrival);
            }
            forecast.pipes.push(Pipe {
                rate,
                first_arrival,
            });
        }
        (forecast.pipes).sort_by(|a, b| a.first_arrival.total_cmp(&b.first_arrival));
        forecast
    }

    /// Splits the bytes so that all paths which help at all finish together. `None` without a path.
    pub fn delivery_time(&self, size: u64) -> Option<Duration> {
        let (mut bytes, mut rate) = (self.ahead as f64 + size as f64, 0.0);
        let mut finish = f64::INFINITY;
        for pipe in &self.pipes {
            if pipe.first_arrival >= finish {
                break;
            }
            bytes += pipe.rate * pipe.first_arrival;
            rate += pipe.rate;
            finish = bytes / rate;
        }
        let seconds = finish.max(self.flight_arrives);
        (!self.pipes.is_empty())
            .then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }
}
