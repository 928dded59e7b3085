//! What the experiments share: a study's conditions, and running a grid of setups under them.

use std::{
    cell::RefCell,
    collections::HashMap,
    fmt::Debug,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    rc::Rc,
    time::Duration,
};

use anyhow::Result;
use mpstack_sched::{
    Blest, Daps, Ecf, QAware, Scheduler, SchedulerFactory, SchedulerKind, Sos, Sttf,
};
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, LogNormal};

use super::{
    Study,
    assumptions::Assumptions,
    claim::{Cause, Claim, Judgement, Replication, UNEXPLAINED},
    runs::Runs,
};
use crate::{
    Entrant, parallel,
    report::Chart,
    scenario::{Objects, PathSpec, Scenario, Workload, frames_ms},
    sim::{Outcome, Setup},
};

/// The payload of a full segment over IPv4.
pub(super) const SEGMENT: u64 = 1424;

/// What runs under a scheduler's name.
#[derive(Clone)]
pub(super) enum Algorithm {
    Published,
    /// The product's defaults, with later refinements and our own.
    Refined,
    /// This takes the place of the scheduler that the paper proposes.
    Substitute(Entrant),
}

impl Algorithm {
    pub fn label(&self, study: &Study) -> String {
        match self {
            Self::Published => "the published algorithm".into(),
            Self::Refined => study.refinements.unwrap_or_default().into(),
            Self::Substitute(entrant) => format!("{} for {}", entrant.name, study.subject),
        }
    }
}

/// One run of one experiment, and the judgements and plots that it makes.
pub(super) struct Lab {
    pub study: &'static Study,
    /// The settings of every run. Each experiment replaces the paths, events and workload.
    conditions: Scenario,
    pub full: bool,
    algorithm: Algorithm,
    pub assumed: Assumptions,
    /// Whether this is the run that decides, and not one beside it.
    is_first: bool,
    /// By the hash of their setups. A rerun simulates only what its change affects.
    outcomes: Rc<RefCell<HashMap<u64, Outcome>>>,
    pub judgements: Vec<Judgement>,
    pub charts: Vec<(&'static str, Chart)>,
}

impl Lab {
    pub fn new(study: &'static Study, conditions: Scenario, full: bool) -> Self {
        Self {
            study,
            conditions,
            full,
            algorithm: Algorithm::Published,
            assumed: Assumptions::default(),
            is_first: true,
            outcomes: Rc::default(),
            judgements: Vec::new(),
            charts: Vec::new(),
        }
    }

    /// A lab for the same experiment again.
    pub fn rerun(&self, algorithm: Algorithm, assumed: Assumptions) -> Self {
        Self {
            algorithm,
            assumed,
            is_first: false,
            outcomes: self.outcomes.clone(),
            ..Self::new(self.study, self.conditions.clone(), self.full)
        }
    }

    /// A lab with one condition changed, to test a suspected cause.
    pub fn varied(&self, change: impl FnOnce(&mut Scenario)) -> Self {
        let mut lab = self.rerun(Algorithm::Published, Assumptions::default());
        change(&mut lab.conditions);
        lab
    }

    /// The scheduler of that name, with the settings that its paper leaves open as assumptions. The
    /// entrant's name tells any two settings apart.
    pub fn entrant(&self, kind: SchedulerKind) -> Entrant {
        fn of(scheduler: impl Scheduler + Clone + Debug + Sync + 'static) -> Entrant {
            let name = format!("{scheduler:?}");
            Entrant::new(name).scheduler(SchedulerFactory::new(move || Box::new(scheduler.clone())))
        }
        let scaled = |name, value| self.assumed.scaled(name, value);
        let seconds = |name, value| Duration::from_secs_f64(scaled(name, value));
        match (&self.algorithm, kind) {
            (Algorithm::Substitute(entrant), _) if kind == self.study.subject => entrant.clone(),
            (Algorithm::Refined, _) => Entrant::new(kind.name()).scheduler(kind),
            (_, SchedulerKind::Blest) => {
                let step = scaled("BLEST's steps of λ", 0.01);
                let highest = 1.0 + scaled("BLEST's range of λ", 0.3);
                of(Blest::published()
                    .lambda_steps(4.0 * step, step)
                    .lambda_range(1.0..=highest))
            }
            (_, SchedulerKind::Sttf) => {
                of(Sttf::published().stale_after(seconds("STTF's age of a stale RTT", 0.2)))
            }
            (_, SchedulerKind::Daps) => {
                of(Daps::default().longest_schedule(scaled("DAPS's longest schedule", 4.0) as u32))
            }
            (_, SchedulerKind::Ecf) => of(Ecf::published()),
            (_, SchedulerKind::Sos) => {
                of(Sos::published().max_sample_age(seconds("SOS's lifetime of a sample", 10.0)))
            }
            (_, SchedulerKind::QAware) => of(QAware::default()
                .alpha(1.0 - scaled("QAware's weight of a new sample", 0.2))
                .queue_limit(scaled("QAware's own queue", 16.0) as u32)),
            _ => Entrant::new(kind.name()).scheduler(kind),
        }
    }

    /// A run under the study's conditions.
    pub fn setup(&self, paths: Vec<PathSpec>, workload: Workload, kind: SchedulerKind) -> Setup {
        self.setup_of(paths, workload, &self.entrant(kind))
    }

    pub fn setup_of(&self, paths: Vec<PathSpec>, workload: Workload, entrant: &Entrant) -> Setup {
        let mut scenario = Scenario {
            // A setup cannot print its scheduler's settings, and `outcomes` must tell them apart.
            name: entrant.name.clone(),
            paths,
            events: Vec::new(),
            ..self.conditions.clone()
        };
        (self.study.assume)(&self.assumed, &mut scenario);
        entrant.setup(&scenario, &workload)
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
        let first = match runs {
            1 => 0,
            _ => self.assumed.one_of("seeds", 0, &[("changed", runs)]),
        };
        let mut outcomes = self.outcomes.borrow_mut();
        let (mut keys, mut new) = (Vec::new(), Vec::new());
        for case in cases {
            for contender in contenders {
                for run in first..first + runs {
                    let setup = Setup {
                        run,
                        ..setup(case, contender, run)
                    };
                    let key =
                        BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{setup:?}"));
                    keys.push(key);
                    new.extend((!outcomes.contains_key(&key)).then_some((key, setup)));
                }
            }
        }
        outcomes.extend(parallel::run_all(self.study.name, &new, |(key, setup)| {
            Ok((*key, setup.run()?))
        })?);
        let mut all = keys.iter().map(|key| outcomes[key].clone());
        let mut next = |_| Runs(all.by_ref().take(runs as usize).collect());
        Ok(cases.iter().map(|_| contenders.map(&mut next)).collect())
    }

    pub fn judge(&mut self, claim: Claim, measured: String, holds: bool) {
        let given = |text: &'static str| Some(text).filter(|text| !text.is_empty());
        self.judgements.push(Judgement {
            paper: self.study.name,
            claim: claim.claim,
            published: claim.published,
            measured,
            verdict: if holds {
                Replication::Holds
            } else {
                Replication::Misses
            },
            holds,
            rule: claim.rule,
            assumed: [self.study.assumed, claim.assumed],
            shortened: given(claim.shortened).filter(|_| !self.full),
            reason: (!holds).then(|| UNEXPLAINED.into()),
            beside: Vec::new(),
            varied: Vec::new(),
        });
    }

    /// If the last claim missed and no cause has been confirmed yet, runs an experiment on why.
    pub fn explain(&mut self, experiment: impl FnOnce(&Self) -> Result<Cause>) -> Result<()> {
        let lab = self.varied(|_| {});
        if let Some(reason) = self
            .judgements
            .last_mut()
            .and_then(|last| last.reason.as_mut())
            && let Some(earlier) = reason.strip_prefix(UNEXPLAINED).filter(|_| self.is_first)
        {
            let cause = experiment(&lab)?;
            *reason = if cause.confirmed {
                cause.to_string()
            } else {
                format!("{UNEXPLAINED}{earlier} {cause}")
            };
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

/// The think times that are tried as a cause: one below the idle time that restarts a window, and one above.
pub(super) const THINK_TIMES: [(Duration, &str); 2] = [
    (Duration::from_millis(50), "with 50 ms before each request,"),
    (Duration::from_millis(500), "with 500 ms,"),
];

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

/// Object sizes that add up to about `total`: log-normal, in random order.
pub(super) fn page_sizes(lab: &Lab, count: usize, total: u64, rng: &mut ChaCha8Rng) -> Vec<u64> {
    let sigma = lab.assumed.scaled("the spread of object sizes", 1.0);
    let shape = LogNormal::new(0.0, sigma).expect("σ is positive");
    let weight = |index: usize| shape.inverse_cdf((index as f64 + 0.5) / count as f64);
    let unit = total as f64 / (0..count).map(weight).sum::<f64>();
    let mut sizes: Vec<_> = (0..count)
        .map(|index| (weight(index) * unit).ceil() as u64)
        .collect();
    sizes.shuffle(rng);
    sizes
}
