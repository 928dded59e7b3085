//! The experiments that `compare` runs on a contender, and what they measure.

mod bulk;
mod failover;
mod objects;

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::contender::Contender;
use super::session::Session;
use crate::live::testbed::{Direction, Traffic};
use crate::scenario::{Bulk, Objects, Scenario, Workload};
use crate::stats::{mean, quantile};
pub use failover::Interrupted;

/// The size of the response in an interactive exchange.
const EXCHANGE_BYTES: u64 = 200;

pub const AGGREGATION_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Trial {
    Objects(Objects),
    Bulk(Bulk),
    /// The longest gap after a path silently fails.
    Failover {
        path: usize,
        during: Interrupted,
    },
    /// Small exchanges beside a bulk download on another connection.
    UnderLoad,
    /// A bulk download beside a Linux TCP flow on each path.
    Fairness,
    /// One large object on a new connection, as in the kernel's test of bandwidth aggregation.
    Aggregation,
}

/// The figures of one trial. Each kind of trial fills those that apply to it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Measurement {
    pub mean_ms: Option<f64>,
    pub p50_ms: Option<f64>,
    pub p95_ms: Option<f64>,
    pub goodput_mbit: Option<f64>,
    pub longest_gap_ms: Option<f64>,
    /// The largest ratio of a subflow's bytes to those of the Linux flow on its path.
    pub rival_ratio: Option<f64>,
    /// Payload sent on each path, retransmissions left out.
    pub path_bytes: Vec<u64>,
    /// The share of that payload that had been sent on some subflow before.
    pub duplicate_share: Option<f64>,
    /// Payload that a flow sent again, relative to `path_bytes`.
    pub retransmitted_share: Option<f64>,
    /// The share of the emulator's wake-ups that were over a millisecond late.
    pub late_share: f64,
    pub samples_ms: Vec<f64>,
}

impl Trial {
    pub fn run(&self, scenario: &Scenario, contender: &Contender) -> Result<Measurement> {
        let in_session = |trial: &dyn Fn(&Session<'_>) -> Result<Measurement>| {
            let mut session = Session::start(scenario, contender)?;
            let result = trial(&session);
            session.check_daemons()?;
            Ok(Measurement {
                late_share: session.bed.late_share(),
                ..result?
            })
        };
        match self {
            Self::Objects(objects) => in_session(&|session| objects::run(session, objects)),
            Self::Bulk(bulk) => in_session(&|session| bulk::run(session, bulk)),
            Self::Aggregation => {
                in_session(&|session| objects::run(session, &aggregation_object()))
            }
            Self::UnderLoad => in_session(&objects::run_under_load),
            Self::Fairness => in_session(&bulk::run_beside_rivals),
            &Self::Failover { path, during } => {
                // The gap depends on the instant of the cut, so the worst of a few counts.
                let mut worst = Measurement::default();
                for round in 0..failover::ROUNDS {
                    let next = in_session(&|session| failover::run(session, path, during, round))?;
                    let mut gaps = worst.samples_ms.clone();
                    gaps.extend(next.longest_gap_ms);
                    if next.longest_gap_ms > worst.longest_gap_ms {
                        worst = next;
                    }
                    worst.samples_ms = gaps;
                }
                Ok(worst)
            }
        }
    }

    /// Rough guesses, for packing trials onto the cores: its mean Mbit/s and its seconds.
    pub fn load(&self, scenario: &Scenario, contender: &Contender) -> (f64, f64) {
        let peak = contender.peak_mbit(scenario);
        match self {
            Self::Objects(objects) => {
                let megabits = objects.size as f64 * 8.0 / 1e6;
                let rtt = scenario.paths[contender.only_path.unwrap_or(0)].rtt_ms / 1e3;
                let each = megabits / peak + rtt + objects.gap.as_secs_f64();
                (
                    megabits / each,
                    each * f64::from(objects.count + objects.warm),
                )
            }
            Self::Bulk(bulk) => (peak, bulk.duration.as_secs_f64()),
            Self::Failover { during, .. } => match during {
                Interrupted::Download => (peak * 0.7, 12.0),
                _ => (0.0, 7.0),
            },
            Self::Aggregation => (peak, AGGREGATION_BYTES as f64 * 8e-6 / peak),
            Self::UnderLoad => (peak, 12.0),
            Self::Fairness => (peak, bulk::FAIRNESS_TIME.as_secs_f64()),
        }
    }

    pub fn label(&self, scenario: &Scenario) -> String {
        match self {
            Self::Objects(objects) => Workload::Objects(objects.clone()).to_string(),
            Self::Bulk(bulk) => Workload::Bulk(bulk.clone()).to_string(),
            Self::Failover { path, during } => {
                format!("{} cut {during}", scenario.paths[*path].name)
            }
            Self::UnderLoad => format!("{EXCHANGE_BYTES} B beside a download"),
            Self::Aggregation => "16 MiB from cold".into(),
            Self::Fairness => "download beside Linux TCP".into(),
        }
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Download => "in a download",
            Self::Exchanges => "in exchanges",
            Self::LastWrite => "after the last write",
        })
    }
}

impl Measurement {
    pub fn of_times(samples_ms: Vec<f64>) -> Self {
        Self {
            mean_ms: Some(mean(&samples_ms)),
            p50_ms: Some(quantile(&samples_ms, 0.5)),
            p95_ms: Some(quantile(&samples_ms, 0.95)),
            samples_ms,
            ..Self::default()
        }
    }

    fn with_traffic(self, paths: &[Traffic]) -> Self {
        let all = paths
            .iter()
            .fold(Traffic::default(), |all, &path| all + path);
        let share = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        Self {
            path_bytes: paths.iter().map(Traffic::payload).collect(),
            duplicate_share: share(all.duplicate, all.multipath),
            retransmitted_share: share(all.retransmitted, all.payload()),
            ..self
        }
    }
}

fn aggregation_object() -> Objects {
    Objects {
        count: 1,
        warm: 0,
        ..Objects::new(AGGREGATION_BYTES)
    }
}

fn direction(upload: bool) -> Direction {
    if upload {
        Direction::Up
    } else {
        Direction::Down
    }
}

pub fn millis(time: std::time::Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
