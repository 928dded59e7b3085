//! Running a sweep's cases, and ranking the schedulers.

use std::{fmt, path::Path};

use anyhow::{Context, Result};
use mpstack_sched::SchedulerFactory;
use serde::Serialize;

use super::Case;
use crate::{
    parallel::run_all,
    scenario::Scenario,
    sim::{Entrant, Outcome, Setup},
    stats::{self, Estimate, geometric_mean, rounded},
    table::{Table, printable},
};

/// How much slower than the best single path still counts as keeping up with it.
const TOLERANCE: f64 = 1.1;

/// A scheduler under a name: a built-in one, or one with other settings.
pub type Variant = (String, SchedulerFactory);

/// How the schedulers did over a group of cases.
#[derive(Clone, Debug, Serialize)]
pub struct Ranking {
    /// What the cases are.
    pub group: String,
    /// How many there are.
    pub cases: usize,
    /// Plain TCP on whichever path had the lowest mean in each case.
    pub best_single_path: Times,
    /// In the order of the entrants.
    pub results: Vec<Score>,
}

/// Object times of one case, or their geometric means over several.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Times {
    /// The mean.
    pub mean_ms: f64,
    /// The 95th percentile.
    pub p95_ms: f64,
}

/// How one scheduler did.
#[derive(Clone, Debug, Serialize)]
pub struct Score {
    /// The entrant's name.
    pub scheduler: String,
    /// Geometric means over the cases.
    #[serde(flatten)]
    pub times: Times,
    /// Its mean over the best single path's, case by case.
    pub mean_ratio: Ratio,
    /// The same for the 95th percentile.
    pub p95_ratio: Ratio,
    /// The share of cases in which its mean was at most 10% above the best single path's.
    pub within_10_percent: f64,
    /// Duplicated bytes over object bytes, as a mean over the cases.
    pub duplicate_share: f64,
    /// The cases in which it did worst against the best single path.
    pub worst: Vec<WorstCase>,
}

/// The geometric mean of a ratio over the cases.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    /// That mean.
    pub value: f64,
    /// Its 95% confidence interval. One case gives none.
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    fn of(ratios: impl Iterator<Item = f64>) -> Self {
        let logs: Vec<_> = ratios.map(f64::ln).collect();
        let Estimate { value, margin } =
            Estimate::over_runs(&logs.chunks(1).collect::<Vec<_>>(), stats::mean);
        Self {
            value: rounded(value.exp()),
            interval: margin.map(|by| [value - by, value + by].map(|log| rounded(log.exp()))),
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}", self.value)?;
        (self.interval).map_or(Ok(()), |[low, high]| write!(f, " ({low:.2}-{high:.2})"))
    }
}

/// One scheduler on one case.
#[derive(Clone, Debug, Serialize)]
pub struct WorstCase {
    /// The case's name.
    pub case: String,
    /// Its links and objects.
    pub summary: String,
    /// The scheduler's mean over the best single path's.
    pub ratio: f64,
    /// The scheduler's mean.
    pub mean_ms: f64,
}

struct CaseResult {
    best_single_path: Times,
    /// Each entrant's times and share of duplicates.
    entrants: Vec<(Times, f64)>,
}

/// Runs every variant, and plain TCP on every path, on each case. Keeps each variant's `worst` cases.
pub fn rank(group: &str, cases: &[Case], variants: &[Variant], worst: usize) -> Result<Ranking> {
    let entrants: Vec<_> = variants.iter().map(to_entrant).collect();
    rank_entrants(group, cases, &entrants, worst)
}

pub(super) fn to_entrant((name, scheduler): &Variant) -> Entrant {
    Entrant::new(name).scheduler(scheduler.clone())
}

pub(super) fn rank_entrants(
    group: &str,
    cases: &[Case],
    entrants: &[Entrant],
    worst: usize,
) -> Result<Ranking> {
    let results = run_all(group, cases, |case| {
        run_case(case, entrants).with_context(|| format!("{} ({})", case.name, case.summary))
    })?;
    let score = |(index, Entrant { name, .. }): (usize, &Entrant)| {
        let mut all: Vec<_> = (cases.iter().zip(&results))
            .map(|(case, result)| WorstCase {
                case: case.name.clone(),
                summary: case.summary.clone(),
                ratio: rounded(result.entrants[index].0.mean_ms / result.best_single_path.mean_ms),
                mean_ms: rounded(result.entrants[index].0.mean_ms),
            })
            .collect();
        all.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
        let kept_up = all.iter().filter(|case| case.ratio <= TOLERANCE).count();
        let (times, duplicates): (Vec<_>, Vec<_>) =
            results.iter().map(|result| result.entrants[index]).unzip();
        all.truncate(worst);
        let ratio = |time: fn(&Times) -> f64| {
            let pairs = times.iter().zip(&results);
            Ratio::of(pairs.map(|(ours, result)| time(ours) / time(&result.best_single_path)))
        };
        Score {
            scheduler: name.clone(),
            times: Times::combined(&times),
            mean_ratio: ratio(|times| times.mean_ms),
            p95_ratio: ratio(|times| times.p95_ms),
            within_10_percent: rounded(kept_up as f64 / cases.len() as f64),
            duplicate_share: rounded(stats::mean(&duplicates)),
            worst: all,
        }
    };
    let singles: Vec<_> = results
        .iter()
        .map(|result| result.best_single_path)
        .collect();
    Ok(Ranking {
        group: group.into(),
        cases: cases.len(),
        best_single_path: Times::combined(&singles),
        results: entrants.iter().enumerate().map(score).collect(),
    })
}

fn run_case(case: &Case, entrants: &[Entrant]) -> Result<CaseResult> {
    let scenario = Scenario::parse(&case.text, Path::new(&case.name))?;
    let workload = &scenario.workloads()[0];
    let mut singles = Vec::new();
    for path in 0..scenario.paths.len() {
        let setup = Setup::new(&scenario, workload, SchedulerFactory::default()).plain_tcp(path);
        singles.push(Times::of(
            &setup
                .run()
                .with_context(|| format!("plain TCP on path {}", path + 1))?,
        ));
    }
    let entrants = entrants.iter().map(|entrant| {
        let outcome = (entrant.setup(&scenario, workload).run()).context(entrant.name.clone())?;
        Ok((
            Times::of(&outcome),
            outcome.duplicate_bytes as f64 / outcome.bytes as f64,
        ))
    });
    let best = singles
        .into_iter()
        .min_by(|a, b| a.mean_ms.total_cmp(&b.mean_ms));
    Ok(CaseResult {
        best_single_path: best.context("the case has no path")?,
        entrants: entrants.collect::<Result<_>>()?,
    })
}

impl Times {
    fn of(outcome: &Outcome) -> Self {
        let times = if outcome.object_ms.is_empty() {
            &outcome.times_ms
        } else {
            &outcome.object_ms
        };
        Self {
            mean_ms: stats::mean(times),
            p95_ms: stats::quantile(times, 0.95),
        }
    }

    fn combined(cases: &[Self]) -> Self {
        let (means, tails): (Vec<_>, Vec<_>) =
            cases.iter().map(|case| (case.mean_ms, case.p95_ms)).unzip();
        Self {
            mean_ms: rounded(geometric_mean(&means)),
            p95_ms: rounded(geometric_mean(&tails)),
        }
    }
}

impl fmt::Display for Ranking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headings = [
            "scheduler",
            "mean ms",
            "p95 ms",
            "mean over best path's",
            "p95 over best path's",
            "within 10% of best path",
            "duplicates",
        ];
        let mut table = Table::new(1, &headings);
        let mut row =
            |name: &str, times: Times, [mean, p95]: [String; 2], within: f64, duplicates: f64| {
                table.row([
                    name.to_owned(),
                    format!("{:.1}", times.mean_ms),
                    format!("{:.1}", times.p95_ms),
                    mean,
                    p95,
                    format!("{:.1}%", within * 100.0),
                    format!("{:.1}%", duplicates * 100.0),
                ]);
            };
        row(
            "best path alone",
            self.best_single_path,
            Default::default(),
            1.0,
            0.0,
        );
        for score in &self.results {
            row(
                &score.scheduler,
                score.times,
                [score.mean_ratio, score.p95_ratio].map(|ratio| ratio.to_string()),
                score.within_10_percent,
                score.duplicate_share,
            );
        }
        write!(f, "{} {}\n{table}", self.cases, self.group)?;
        for score in self.results.iter().filter(|score| !score.worst.is_empty()) {
            writeln!(
                f,
                "\nworst for {}, against the best path alone:",
                score.scheduler
            )?;
            for WorstCase {
                case,
                summary,
                ratio,
                mean_ms,
            } in &score.worst
            {
                writeln!(
                    f,
                    "  {case:8} {ratio:5.2}x {mean_ms:7.1} ms  {}",
                    printable(summary)
                )?;
            }
        }
        Ok(())
    }
}
