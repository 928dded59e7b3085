//! What the experiments share: a study's conditions, and running a grid of setups under them.

use std::time::Duration;

use anyhow::Result;
use mpstack_sched::SchedulerFactory;
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, LogNormal};

use super::{
    Study,
    claim::{Cause, Claim, UNEXPLAINED, Verdict},
    runs::Runs,
};
use crate::{
    parallel,
    report::Chart,
    scenario::{Objects, PathSpec, Scenario, Workload, frames_ms},
    sim::Setup,
};

/// The payload of a full segment over IPv4.
pub(super) const SEGMENT: u64 = 1424;

/// Collects one paper's verdicts and plots.
pub(super) struct Lab {
    paper: &'static str,
    assumed: &'static str,
    /// The settings of every run. Each experiment replaces the paths, events and workload.
    conditions: Scenario,
    full: bool,
    pub verdicts: Vec<Verdict>,
    pub charts: Vec<(&'static str, Chart)>,
}

impl Lab {
    pub fn new(study: &Study, conditions: Scenario, full: bool) -> Self {
        Self {
            paper: study.name,
            assumed: study.assumed,
            conditions,
            full,
            verdicts: Vec::new(),
            charts: Vec::new(),
        }
    }

    /// A lab with one condition changed, to test a suspected cause.
    pub fn varied(&self, change: impl FnOnce(&mut Scenario)) -> Self {
        let mut conditions = self.conditions.clone();
        change(&mut conditions);
        Self {
            conditions,
            verdicts: Vec::new(),
            charts: Vec::new(),
            ..*self
        }
    }

    /// A run under the study's conditions.
    pub fn setup(
        &self,
        paths: Vec<PathSpec>,
        workload: Workload,
        scheduler: impl Into<SchedulerFactory>,
    ) -> Setup {
        let scenario = Scenario {
            paths,
            events: Vec::new(),
            ..self.conditions.clone()
        };
        Setup::new(&scenario, &workload, scheduler)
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
            reason: (!holds).then(|| UNEXPLAINED.into()),
        });
    }

    /// If the last claim missed, runs an experiment on why.
    pub fn explain(&mut self, experiment: impl FnOnce(&Self) -> Result<Cause>) -> Result<()> {
        if let Some(index) = self.verdicts.len().checked_sub(1)
            && !self.verdicts[index].holds
        {
            self.verdicts[index].reason = Some(experiment(self)?.to_string());
        }
        Ok(())
    }
}

/// A path whose queue holds so many full frames.
pub(super) fn path(rate_mbit: f64, rtt_ms: f64, queue_packets: u32) -> PathSpec {
    let queue_ms = frames_ms(queue_packets.into(), rate_mbit);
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

/// The random numbers of one run. Every contender gets the same.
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
