//! A record of the first connection over time, for the report's plots.

use std::time::Duration;

use mpstack_sim::{Delivery, Network, Side, Socket};

use crate::stats::millis;

/// As many segments and samples as a plot can show.
const MAX_SEGMENTS: usize = 1500;
const MAX_SAMPLES: usize = 1000;

/// The first connection over time. Times count from the start of the timed part.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    /// The segments of the first timed object, page or chunk, up to 1,500.
    pub segments: Vec<SegmentTrip>,
    /// Each path's state, at even intervals over the whole run.
    pub paths: Vec<Vec<PathSample>>,
    origin: Duration,
    first_offset: u64,
    segments_ended: bool,
    interval: Duration,
}

/// One segment's trip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SegmentTrip {
    /// The path that it took.
    pub path: usize,
    /// Where it lies in the data.
    pub offset: u64,
    /// When it left.
    pub sent_ms: f64,
    /// When it arrived.
    pub arrived_ms: f64,
    /// Whether its data had been sent before.
    pub is_repeat: bool,
}

/// A path as the sender saw it at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PathSample {
    /// When.
    pub at_s: f64,
    /// The congestion window in bytes.
    pub cwnd: u64,
    /// The smoothed round-trip time.
    pub srtt_ms: f64,
    /// Packets in the link's queue, in the direction of the data.
    pub queue: usize,
}

pub(super) fn subflows_by_path(
    net: &mut Network,
    socket: Socket,
) -> Vec<(usize, mpstack_core::SubflowStats)> {
    let subflows = net
        .stats(socket)
        .into_iter()
        .flat_map(|stats| stats.subflows);
    let with_path = subflows.filter_map(|subflow| {
        let client = match socket.side() {
            Side::Client => subflow.local,
            Side::Server => subflow.remote,
        };
        Some((net.path_of(client.ip())?, subflow))
    });
    with_path.collect()
}

impl Timeline {
    pub(super) fn new(net: &mut Network, sender: Socket) -> Self {
        Self {
            paths: vec![Vec::new(); net.path_count()],
            origin: net.now(),
            first_offset: net.status(sender).queued,
            interval: Duration::from_millis(1),
            ..Self::default()
        }
    }

    /// Takes a sample and returns the time to the next. Past `MAX_SAMPLES` it drops every other
    /// sample and doubles the interval.
    pub(super) fn sample(&mut self, net: &mut Network, sender: Socket) -> Duration {
        for (path, subflow) in subflows_by_path(net, sender) {
            self.paths[path].push(PathSample {
                at_s: (net.now() - self.origin).as_secs_f64(),
                cwnd: subflow.cwnd,
                srtt_ms: millis(subflow.srtt),
                queue: net.queue_len(path, sender.side().other()),
            });
        }
        if self.paths.iter().any(|samples| samples.len() > MAX_SAMPLES) {
            self.interval *= 2;
            for samples in &mut self.paths {
                *samples = samples.iter().copied().step_by(2).collect();
            }
        }
        self.interval
    }

    pub(super) fn on_segment(&mut self, delivery: &Delivery<'_>, offset: u64) {
        let is_full = self.segments_ended || self.segments.len() == MAX_SEGMENTS;
        if let Some(offset) = offset.checked_sub(self.first_offset).filter(|_| !is_full) {
            self.segments.push(SegmentTrip {
                path: delivery.path,
                offset,
                sent_ms: millis(delivery.sent_at.saturating_sub(self.origin)),
                arrived_ms: millis(delivery.arrived_at - self.origin),
                is_repeat: delivery.is_repeat,
            });
        }
    }

    pub(super) fn end_segments(&mut self) {
        self.segments_ended = true;
    }
}
