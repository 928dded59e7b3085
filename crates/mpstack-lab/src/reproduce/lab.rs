//! What the experiments share: the papers' kind of TCP, and running a grid of setups.

use std::time::Duration;

use anyhow::Result;
use mpstack_core::{CongestionControl, IdleRestart};
use mpstack_sched::SchedulerKind;
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, LogNormal};

use super::{
    Study,
    claim::{Claim, Verdict},
};
use crate::{
    parallel,
    report::Chart,
    scenario::{Objects, PathSpec, Scenario, Workload},
    sim::{Delays, Outcome, Setup},
    stats,
};

/// The payload of a full segment over IPv4.
pub(super) const SEGMENT: u64 = 1428;

/// Collects one paper's verdicts and plots.
pub(super) struct Lab {
    paper: &'static str,
    assumed: &'static str,
    full: bool,
    pub verdicts: Vec<Verdict>,
    pub charts: Vec<(&'static str, Chart)>,
}

impl Lab {
    pub fn new(study: &Study, full: bool) -> Self {
        Self {
            paper: study.name,
            assumed: study.assumed,
            full,
            verdicts: Vec::new(),
            charts: Vec::new(),
        }
    }

    /// `short`, or with `--full` the paper's value.
    pub fn length<T>(&self, short: T, full: T) -> T {
        if self.full { full } else { short }
    }

    /// Runs every case with every contender, `runs` times. The result is by case, then contender.
    pub fn grid<C, K: Copy, const N: usize>(
        &self,
        cases: &[C],
        contenders: [K; N],
        runs: u32,
        setup: impl Fn(&C, K, u32) -> Setup,
    ) -> Result<Vec<[Runs; N]>> {
        let mut setups = Vec::new();
        for case in cases {
            for contender in contenders {
                setups.extend((0..runs).map(|run| Setup {
                    run,
                    ..setup(case, contender, run)
                }));
            }
        }
        let mut outcomes = parallel::run_all(self.paper, &setups, Setup::run)?.into_iter();
        let mut next = |_| Runs(outcomes.by_ref().take(runs as usize).collect());
        Ok(cases.iter().map(|_| contenders.map(&mut next)).collect())
    }

    pub fn judge(&mut self, claim: Claim, measured: String, holds: bool) {
        let given = |text: &'static str| Some(text).filter(|text| !text.is_empty());
        self.verdicts.push(Verdict {
            paper: self.paper,
            claim: claim.claim,
            published: claim.published,
            measured,
            holds,
            rule: claim.rule,
            assumed: [self.assumed, claim.assumed],
            shortened: given(claim.shortened).filter(|_| !self.full),
            reason: given(claim.reason).filter(|_| !holds),
        });
    }
}

/// The runs of one setup.
pub(super) struct Runs(Vec<Outcome>);

impl Runs {
    pub fn mean(&self, value: impl Fn(&Outcome) -> f64) -> f64 {
        stats::mean(&self.0.iter().map(value).collect::<Vec<_>>())
    }

    pub fn times_ms(&self) -> Vec<f64> {
        self.0
            .iter()
            .flat_map(|run| &run.times_ms)
            .copied()
            .collect()
    }

    pub fn mean_ms(&self) -> f64 {
        stats::mean(&self.times_ms())
    }

    /// The mean time of the objects within pages.
    pub fn object_ms(&self) -> f64 {
        self.mean(|run| stats::mean(&run.object_ms))
    }

    pub fn goodput(&self) -> f64 {
        self.mean(|run| run.goodput_mbit)
    }

    /// The first path's part of the traffic, in per cent.
    pub fn first_share(&self) -> f64 {
        self.mean(|run| {
            100.0 * run.path_bytes[0] as f64 / run.path_bytes.iter().sum::<u64>() as f64
        })
    }

    pub fn out_of_order_ms(&self) -> f64 {
        let mut all = Delays::default();
        self.0.iter().for_each(|run| all.merge(&run.out_of_order));
        all.mean_ms()
    }
}

/// TCP as the papers had it: no pacing, a window that restarts after idle time, and connections
/// that learn nothing from each other.
pub(super) fn classic(
    paths: Vec<PathSpec>,
    workload: Workload,
    scheduler: SchedulerKind,
    cc: CongestionControl,
) -> Setup {
    let mut setup = Setup::new(&Scenario::new("paper", paths), &workload, scheduler);
    setup.config = setup
        .config
        .congestion_control(cc)
        .pacing(false)
        .idle_restart(IdleRestart::Reset);
    setup.endpoint = setup.endpoint.share_path_estimates(false);
    setup
}

/// A path whose queue holds so many full frames.
pub(super) fn path(rate_mbit: f64, rtt_ms: f64, queue_packets: u32) -> PathSpec {
    let queue_ms = f64::from(queue_packets) * 1514.0 * 8e-3 / rate_mbit;
    PathSpec {
        queue_ms,
        ..PathSpec::new("path", rate_mbit, rtt_ms)
    }
}

/// One requested object, with nothing before it.
pub(super) fn once(size: u64) -> Objects {
    Objects {
        count: 1,
        warm: 0,
        ..Objects::new(size)
    }
}

/// One burst of full segments, timed one way, on a connection that has carried data on all its
/// paths and then been idle for long enough to restart its windows.
pub(super) fn burst(mut setup: Setup, segments: u64) -> Setup {
    let gap = Duration::from_secs(5);
    let objects = Objects {
        warm: 1,
        gap,
        request: false,
        ..once(segments * SEGMENT)
    };
    (setup.workload, setup.warm_up_bytes) = (Workload::Objects(objects), 100_000);
    setup
}

/// The draws of one run. Every contender gets the same.
pub(super) fn draws(case: usize, run: u32) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64((case as u64) << 32 | u64::from(run))
}

/// Object sizes that add up to about `total`: log-normal with σ = 1, in random order.
pub(super) fn page_sizes(count: usize, total: u64, rng: &mut ChaCha8Rng) -> Vec<u64> {
    let shape = LogNormal::new(0.0, 1.0).expect("σ is positive");
    let weight = |index: usize| shape.inverse_cdf((index as f64 + 0.5) / count as f64);
    let unit = total as f64 / (0..count).map(weight).sum::<f64>();
    let mut sizes: Vec<_> = (0..count)
        .map(|index| (weight(index) * unit).ceil() as u64)
        .collect();
    sizes.shuffle(rng);
    sizes
}
