//! The figures of several runs, as a table and as JSON.

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Delays, Entrant, Outcome, Setup};
use crate::{
    household::Figures,
    parallel::run_all,
    scenario::{Scenario, Workload},
    stats::{self, Estimate, rounded},
    table::Table,
};

/// Each path's share of the bytes follows these.
const HEADINGS: [&str; 11] = [
    "scheduler",
    "mean ms",
    "median ms",
    "p95 ms",
    "object ms",
    "Mbit/s",
    "video Mbit/s",
    "stalled s",
    "longest gap ms",
    "out of order ms",
    "duplicates",
];

/// Several schedulers on one workload.
pub struct Comparison<'a> {
    /// The links.
    pub scenario: &'a Scenario,
    /// The traffic.
    pub workload: Workload,
    /// In the order in which they were asked for.
    pub contenders: Vec<Contender>,
}

/// One scheduler's runs.
pub struct Contender {
    /// The scheduler's name, or `tcp:` and a path's.
    pub name: String,
    /// One for each seed.
    pub runs: Vec<Outcome>,
}

/// One entry of `sim --json`. Counts are means over the runs, and `_ci` is half the width of a 95%
/// confidence interval.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    scheduler: String,
    workload: String,
    runs: usize,
    samples: usize,
    mean_ms: f64,
    p50_ms: f64,
    p95_ms: f64,
    p99_ms: f64,
    goodput_mbit: f64,
    mean_ci_ms: Option<f64>,
    p50_ci_ms: Option<f64>,
    p95_ci_ms: Option<f64>,
    goodput_ci_mbit: Option<f64>,
    path_bytes: Vec<u64>,
    bytes: u64,
    duplicate_bytes: u64,
    retransmitted_bytes: u64,
    out_of_order_mean_ms: f64,
    out_of_order_p99_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    object_mean_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    longest_gap_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bitrate_mbit: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stalled_s: Option<f64>,
    #[serde(flatten)]
    household: Option<Figures>,
}

/// Runs each entrant on each of the scenario's workloads, as often as the scenario asks.
pub fn compare<'a>(scenario: &'a Scenario, entrants: &[Entrant]) -> Result<Vec<Comparison<'a>>> {
    scenario.check_size()?;
    let on_workload = |workload: Workload| {
        let contenders = run_all("simulating", entrants, |entrant| {
            let (name, setup) = (entrant.name.clone(), entrant.setup(scenario, &workload));
            let runs = (0..scenario.run_count()).map(|run| {
                Setup {
                    run,
                    ..setup.clone()
                }
                .run()
            });
            let runs =
                (runs.collect::<Result<_>>()).with_context(|| format!("{name}, {workload}"))?;
            Ok(Contender { name, runs })
        })?;
        Ok(Comparison {
            scenario,
            workload,
            contenders,
        })
    };
    scenario.workloads().into_iter().map(on_workload).collect()
}

impl Comparison<'_> {
    /// Each contender's figures.
    pub fn summaries(&self) -> Vec<Summary> {
        self.contenders
            .iter()
            .map(|contender| self.summary(contender))
            .collect()
    }

    /// The workload, with the best that the links allow where that is known.
    pub fn title(&self) -> String {
        let workload = &self.workload;
        if let Some(origin) = self.scenario.origin {
            return format!("{workload} {origin}");
        }
        match (workload, self.limit_ms()) {
            (_, Some(limit)) => format!("{workload} (limit {limit:.1} ms)"),
            (Workload::Bulk(bulk), _) if self.scenario.is_clean() => {
                let capacity = self.scenario.capacity_mbit(bulk.upload);
                format!("{workload} (capacity {capacity:.1} Mbit/s)")
            }
            _ => workload.to_string(),
        }
    }

    /// A row for each contender.
    pub fn table(&self) -> Table {
        if let Workload::Household(_) = self.workload {
            let mut table = Figures::table("scheduler", &[]);
            for summary in self.summaries() {
                let figures = summary.household.iter().flat_map(Figures::cells);
                table.row([summary.scheduler].into_iter().chain(figures));
            }
            return table;
        }
        let paths = self.scenario.paths.iter().map(|path| &path.name[..]);
        let mut table = Table::new(1, &HEADINGS.into_iter().chain(paths).collect::<Vec<_>>());
        for summary in self.summaries() {
            table.row(summary.cells());
        }
        table
    }

    fn limit_ms(&self) -> Option<f64> {
        match &self.workload {
            Workload::Objects(objects) if self.scenario.is_clean() => {
                Some(self.scenario.limit_ms(objects))
            }
            Workload::Burst(burst) if self.scenario.is_clean() => {
                Some(self.scenario.limit_ms(&burst.as_one_object()))
            }
            _ => None,
        }
    }

    fn summary(&self, Contender { name, runs }: &Contender) -> Summary {
        let times: Vec<_> = runs.iter().map(|run| &run.times_ms[..]).collect();
        let goodputs: Vec<_> = runs
            .iter()
            .map(|run| std::slice::from_ref(&run.goodput_mbit))
            .collect();
        let mean = Estimate::over_runs(&times, stats::mean);
        let [p50, p95, p99] =
            [0.5, 0.95, 0.99].map(|q| Estimate::over_runs(&times, |all| stats::quantile(all, q)));
        let goodput = Estimate::over_runs(&goodputs, stats::mean);

        let count =
            |of: &dyn Fn(&Outcome) -> u64| runs.iter().map(of).sum::<u64>() / runs.len() as u64;
        let average = |of: &dyn Fn(&Outcome) -> Option<f64>| {
            let values: Option<Vec<_>> = runs.iter().map(of).collect();
            values.map(|values| rounded(stats::mean(&values)))
        };
        let is_page = matches!(self.workload, Workload::Page(_) | Workload::Burst(_));
        let records: Vec<_> = runs.iter().flat_map(|run| &run.household).collect();
        let mut out_of_order = Delays::default();
        runs.iter()
            .for_each(|run| out_of_order.merge(&run.out_of_order));
        Summary {
            scheduler: name.clone(),
            workload: self.workload.to_string(),
            runs: runs.len(),
            samples: times.iter().map(|run| run.len()).sum(),
            mean_ms: rounded(mean.value),
            p50_ms: rounded(p50.value),
            p95_ms: rounded(p95.value),
            p99_ms: rounded(p99.value),
            goodput_mbit: rounded(goodput.value),
            mean_ci_ms: mean.margin.map(rounded),
            p50_ci_ms: p50.margin.map(rounded),
            p95_ci_ms: p95.margin.map(rounded),
            goodput_ci_mbit: goodput.margin.map(rounded),
            path_bytes: (0..self.scenario.paths.len())
                .map(|path| count(&|run| run.path_bytes[path]))
                .collect(),
            bytes: count(&|run| run.bytes),
            duplicate_bytes: count(&|run| run.duplicate_bytes),
            retransmitted_bytes: count(&|run| run.retransmitted_bytes),
            out_of_order_mean_ms: rounded(out_of_order.mean_ms()),
            out_of_order_p99_ms: rounded(out_of_order.quantile_ms(0.99)),
            limit_ms: self.limit_ms().map(rounded),
            object_mean_ms: average(&|run| is_page.then(|| stats::mean(&run.object_ms))),
            longest_gap_ms: average(&|run| run.longest_gap_ms),
            bitrate_mbit: average(&|run| run.playback.map(|video| video.bitrate_mbit)),
            stalled_s: average(&|run| run.playback.map(|video| video.stalled_s)),
            household: match &self.workload {
                Workload::Household(household) => {
                    Some(Figures::new(self.scenario, household, &records))
                }
                _ => None,
            },
        }
    }
}

impl Summary {
    fn cells(&self) -> impl Iterator<Item = String> {
        let timed = |value| (self.samples > 0).then_some(value);
        let figure = |value: Option<f64>, margin: Option<f64>, decimals: usize| {
            let margin = margin
                .map(|margin| format!(" ±{margin:.decimals$}"))
                .unwrap_or_default();
            value
                .map(|value| format!("{value:.decimals$}{margin}"))
                .unwrap_or_default()
        };
        let percent =
            |part: u64, whole: u64| format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64);
        let figures: [_; HEADINGS.len()] = [
            self.scheduler.clone(),
            figure(timed(self.mean_ms), self.mean_ci_ms, 1),
            figure(timed(self.p50_ms), self.p50_ci_ms, 1),
            figure(timed(self.p95_ms), self.p95_ci_ms, 1),
            figure(self.object_mean_ms, None, 1),
            figure(Some(self.goodput_mbit), self.goodput_ci_mbit, 2),
            figure(self.bitrate_mbit, None, 2),
            figure(self.stalled_s, None, 1),
            figure(self.longest_gap_ms, None, 1),
            figure(Some(self.out_of_order_mean_ms), None, 1),
            percent(self.duplicate_bytes, self.bytes),
        ];
        let total = self.path_bytes.iter().sum();
        let shares = self
            .path_bytes
            .iter()
            .map(move |&bytes| percent(bytes, total));
        figures.into_iter().chain(shares)
    }
}
