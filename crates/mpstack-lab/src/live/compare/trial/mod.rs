//! The experiments that `compare` runs on a contender, and what they measure.

mod buffers;
mod bulk;
mod exchanges;
mod failover;
mod frames;
mod household;
mod objects;
mod piecemeal;
mod quic;

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::contender::Contender;
use super::session::Session;
use crate::household::Figures;
use crate::live::testbed::{Direction, Traffic};
use crate::scenario::{Bulk, Burst, Household, Objects, Origin, Scenario, Workload};
use crate::stats::{mean, quantile};
pub use buffers::STOPPED_READERS;
pub use failover::Interrupted;

/// The size of the response in an interactive exchange.
const EXCHANGE_BYTES: u64 = 200;

pub const AGGREGATION_BYTES: u64 = 16 << 20;

/// One experiment on real packets.
#[derive(Clone, Debug, PartialEq)]
pub enum Trial {
    Objects(Objects),
    Piecemeal(Objects, Origin),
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
    Household(Household),
    Burst(Burst),
    /// The proxies' memory beside downloads that nobody reads.
    StoppedReaders,
    /// How far an uploader gets ahead of the origin.
    Uploader,
    /// A video of this length, timed by its whole frames.
    Frames(Duration),
    Quic {
        bulk: Bulk,
        beside_tcp: bool,
    },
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
    #[serde(flatten)]
    pub household: Option<Figures>,
    /// The peak resident memory of the proxy at each end, in the trials from a LAN.
    pub client_peak_mb: Option<f64>,
    pub server_peak_mb: Option<f64>,
    /// The most that an uploader was ahead of the origin.
    pub ahead_s: Option<f64>,
    /// QUIC's part of its own and a TCP transfer's goodput.
    pub quic_share: Option<f64>,
}

impl Trial {
    /// Whether its connections come from a host on the client's LAN, through a proxy at each end.
    pub fn is_from_lan(&self) -> bool {
        matches!(
            self,
            Self::Household(_)
                | Self::Burst(_)
                | Self::StoppedReaders
                | Self::Uploader
                | Self::Frames(_)
                | Self::Quic { .. }
        )
    }

    pub fn has_datagrams(&self) -> bool {
        match self {
            Self::Household(household) => household.has_datagrams(),
            _ => matches!(self, Self::Frames(_) | Self::Quic { .. }),
        }
    }

    pub fn run(&self, scenario: &Scenario, contender: &Contender) -> Result<Measurement> {
        let in_session = |trial: &dyn Fn(&Session<'_>) -> Result<Measurement>| {
            let mut session = Session::start(scenario, contender, self.is_from_lan())?;
            let result = trial(&session);
            session.check_proxies()?;
            let [client, server] = session
                .peak_memory()
                .map(|peak| peak.filter(|_| self.is_from_lan()));
            Ok(Measurement {
                client_peak_mb: client,
                server_peak_mb: server,
                late_share: session.bed.late_share(),
                ..result?
            })
        };
        match self {
            Self::Objects(objects) => in_session(&|session| objects::run(session, objects)),
            Self::Piecemeal(objects, origin) => {
                in_session(&|session| piecemeal::run(session, objects, *origin))
            }
            Self::Bulk(bulk) => in_session(&|session| bulk::run(session, bulk)),
            Self::Aggregation => {
                in_session(&|session| objects::run(session, &aggregation_object()))
            }
            Self::Household(household) => in_session(&|session| household::run(session, household)),
            Self::Burst(burst) => in_session(&|session| household::run_burst(session, burst)),
            Self::StoppedReaders => in_session(&buffers::run_stopped_readers),
            Self::Quic { bulk, beside_tcp } => {
                in_session(&|session| quic::run(session, bulk, *beside_tcp))
            }
            Self::Frames(length) => in_session(&|session| frames::run(session, *length)),
            Self::Uploader => in_session(&buffers::run_uploader),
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
            Self::Objects(objects) | Self::Piecemeal(objects, _) => {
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
            // Many flows wake many threads, and a burst needs the cores all at once.
            Self::Household(household) => (
                peak * 3.0,
                (household.settle + household.duration).as_secs_f64(),
            ),
            Self::Burst(burst) => (peak * 4.0, burst.gap.as_secs_f64() * f64::from(burst.count)),
            Self::StoppedReaders | Self::Uploader => (peak, buffers::TIME.as_secs_f64()),
            Self::Quic { bulk, .. } => (peak * 3.0, bulk.duration.as_secs_f64()),
            Self::Frames(length) => (peak, length.as_secs_f64()),
            Self::UnderLoad => (peak, 12.0),
            Self::Fairness => (peak, bulk::FAIRNESS_TIME.as_secs_f64()),
        }
    }

    pub fn label(&self, scenario: &Scenario) -> String {
        match self {
            Self::Objects(objects) => Workload::Objects(objects.clone()).to_string(),
            Self::Piecemeal(objects, origin) => {
                format!("{} {origin}", Workload::Objects(objects.clone()))
            }
            Self::Bulk(bulk) => Workload::Bulk(bulk.clone()).to_string(),
            Self::Failover { path, during } => {
                format!("{} cut {during}", scenario.paths[*path].name)
            }
            Self::Household(household) => Workload::Household(household.clone()).to_string(),
            Self::Burst(burst) => Workload::Burst(burst.clone()).to_string(),
            Self::StoppedReaders => format!("{STOPPED_READERS} stopped readers"),
            Self::Frames(_) => "video frames".into(),
            Self::Quic { bulk, beside_tcp } => {
                let noun = if bulk.upload { "upload" } else { "download" };
                let company = if *beside_tcp { " beside TCP" } else { "" };
                format!("QUIC {noun}{company}")
            }
            Self::Uploader => "upload from a 64 kB buffer".into(),
            Self::UnderLoad => format!("{EXCHANGE_BYTES} B beside a download"),
            Self::Aggregation => "16 MiB from cold".into(),
            Self::Fairness => "download beside Linux TCP".into(),
        }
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
