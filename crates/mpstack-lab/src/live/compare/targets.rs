//! The project's own targets, checked against the figures of one run. `docs/live-lab.md` lists
//! them.

use serde::Serialize;

use super::bounds::{Bound, Figure, Limit};
use super::contender::{Kind, Settings};
use super::results::{Cell, Row};
use super::trial::{AGGREGATION_BYTES, Trial};
use crate::table::Table;
use crate::target::Target::{self, AtLeast, AtMost};

/// One figure against its bound.
#[derive(Debug, Serialize)]
pub struct Check {
    pub target: &'static str,
    pub case: String,
    /// `None` if the trial failed.
    pub measured: Option<f64>,
    pub bound: f64,
    pub met: bool,
}

const MEAN: Figure = |measured| measured.mean_ms;
const P95: Figure = |measured| measured.p95_ms;
const GOODPUT: Figure = |measured| measured.goodput_mbit;
const DUPLICATES: Figure = |measured| measured.duplicate_share.map(|share| share * 100.0);

/// Every check whose baseline is among the cells, ordered by target.
pub fn check(cells: &[Cell]) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut limit_ratios: Vec<(&Settings, String, Vec<f64>)> = Vec::new();
    for cell in cells {
        for row in cell
            .rows
            .iter()
            .filter(|row| row.contender.kind.has_daemon())
        {
            let mut judge = Judge {
                cell,
                row,
                checks: &mut checks,
            };
            if cell.trial.is_from_lan() {
                cell.bounds.iter().for_each(|bound| judge.bound(bound));
                continue;
            }
            if !matches!(row.contender.kind, Kind::Mpstack | Kind::Forward) {
                judge.mixed();
                continue;
            }
            judge.own();
            if let Some(limit) = cell.limit_ms().filter(|_| cell.scenario.is_clean()) {
                let ratio = figure(row, MEAN).unwrap_or(f64::INFINITY) / limit;
                let settings = &row.contender.settings;
                match limit_ratios.iter_mut().find(|known| known.0 == settings) {
                    Some(known) => known.2.push(ratio),
                    None => limit_ratios.push((
                        settings,
                        row.contender.label(&cell.scenario),
                        vec![ratio],
                    )),
                }
            }
        }
    }
    for (_, label, ratios) in limit_ratios {
        let mean = crate::stats::geometric_mean(&ratios);
        checks.push(Check {
            target: "near the limit: geometric mean, x limit",
            case: format!("{} clean cells, {label}", ratios.len()),
            measured: mean.is_finite().then_some(mean),
            bound: 1.15,
            met: mean <= 1.15,
        });
    }
    checks.sort_by_key(|check| check.target);
    checks
}

fn figure(row: &Row, which: Figure) -> Option<f64> {
    row.outcome.as_ref().ok().and_then(which)
}

struct Judge<'a> {
    cell: &'a Cell,
    row: &'a Row,
    checks: &'a mut Vec<Check>,
}

impl Judge<'_> {
    /// The targets for mpstack at both ends.
    fn own(&mut self) {
        let scenario = &self.cell.scenario;
        let clean = |bound: Option<f64>| bound.filter(|_| scenario.is_clean());
        match &self.cell.trial {
            Trial::Objects(_) if scenario.paths.iter().any(|path| path.trace.is_some()) => {
                for (target, which) in [
                    ("recorded links: mean ms", MEAN),
                    ("recorded links: p95 ms", P95),
                ] {
                    let linux = self.least(&[Kind::Linux], which);
                    self.at_most(target, which, linux.map(|linux| 0.8 * linux));
                }
            }
            Trial::Objects(objects) => {
                let bound = clean(self.cell.limit_ms()).map(|limit| 1.25 * limit + 2.0);
                self.at_most("near the limit: mean ms", MEAN, bound);
                for (target, which) in
                    [("never worse: mean ms", MEAN), ("never worse: p95 ms", P95)]
                {
                    let best = self.least(&[Kind::Linux, Kind::Tcp], which);
                    self.at_most(target, which, best.map(no_worse));
                }
                let bound = (objects.size >= 150_000).then_some(10.0);
                self.at_most("cheap: duplicates in objects, %", DUPLICATES, bound);
            }
            Trial::Bulk(_) => {
                let linux = self.least(&[Kind::Linux], GOODPUT);
                self.at_least(
                    "bulk: Mbit/s against Linux",
                    linux.map(|linux| 0.95 * linux),
                );
                let capacity = clean(self.cell.capacity_mbit());
                self.at_least(
                    "bulk: Mbit/s against capacity",
                    capacity.map(|all| 0.9 * all),
                );
                self.at_most("cheap: duplicates in bulk, %", DUPLICATES, Some(2.0));
            }
            Trial::Failover { .. } => {
                self.at_most("failover: gap ms", |m| m.longest_gap_ms, Some(200.0))
            }
            Trial::Aggregation => self.aggregation(),
            Trial::UnderLoad => self.at_most("under load: p95 ms", P95, Some(60.0)),
            Trial::Fairness => self.at_most("fair: x a Linux flow", |m| m.rival_ratio, Some(1.25)),
            Trial::Piecemeal(..)
            | Trial::Household(_)
            | Trial::Burst(_)
            | Trial::StoppedReaders
            | Trial::Uploader
            | Trial::Frames(_)
            | Trial::Quic { .. } => {}
        }
    }

    /// One bound of a named case.
    fn bound(&mut self, bound: &Bound) {
        let round_trips = self.cell.scenario.paths.iter().map(|path| path.rtt_ms);
        let limit = match bound.limit {
            Limit::Fixed(limit) => Some(limit),
            Limit::Linux(times, plus) => {
                (self.least(&[Kind::Linux], bound.figure)).map(|linux| linux * times + plus)
            }
            Limit::BestLink(times) => {
                let alone = self
                    .cell
                    .rows
                    .iter()
                    .filter(|row| row.contender.kind == Kind::Tcp);
                let figures = alone.filter_map(|row| figure(row, bound.figure));
                figures.reduce(f64::max).map(|best| best * times)
            }
            Limit::Physical(times) => (self.cell.limit_ms().zip(round_trips.reduce(f64::min)))
                .map(|(limit, round_trip)| limit * times + round_trip),
        };
        self.record(
            bound.target,
            figure(self.row, bound.figure),
            limit.map(bound.side),
        );
    }

    /// The time at 90% of the summed rates, and 450 ms to start.
    fn aggregation(&mut self) {
        let mbit: f64 = self
            .cell
            .scenario
            .paths
            .iter()
            .map(|path| path.rate_mbit)
            .sum();
        let bound = AGGREGATION_BYTES as f64 * 8e-3 / (0.9 * mbit) + 450.0;
        self.at_most("aggregation: ms", MEAN, Some(bound));
    }

    /// The targets with Linux at one end.
    fn mixed(&mut self) {
        if self.cell.trial == Trial::Aggregation {
            self.aggregation();
        }
        if matches!(self.cell.trial, Trial::Objects(_)) {
            let linux = self.least(&[Kind::Linux], MEAN);
            self.at_most("with Linux: mean ms", MEAN, linux.map(no_worse));
        }
    }

    fn least(&self, kinds: &[Kind], which: Figure) -> Option<f64> {
        let rows = self
            .cell
            .rows
            .iter()
            .filter(|row| kinds.contains(&row.contender.kind));
        rows.filter_map(|row| figure(row, which)).reduce(f64::min)
    }

    fn at_most(&mut self, target: &'static str, which: Figure, bound: Option<f64>) {
        self.record(target, figure(self.row, which), bound.map(AtMost));
    }

    fn at_least(&mut self, target: &'static str, mbit: Option<f64>) {
        self.record(target, figure(self.row, GOODPUT), mbit.map(AtLeast));
    }

    fn record(&mut self, target: &'static str, measured: Option<f64>, bound: Option<Target>) {
        let Cell {
            scenario, trial, ..
        } = self.cell;
        let (workload, contender) = (trial.label(scenario), self.row.contender.label(scenario));
        self.checks.extend(bound.map(|bound| Check {
            target,
            case: format!("{}, {workload}, {contender}", scenario.name),
            measured,
            bound: bound.bound(),
            met: measured.is_some_and(|measured| bound.is_met(measured)),
        }));
    }
}

fn no_worse(baseline_ms: f64) -> f64 {
    1.05 * baseline_ms + 2.0
}

/// For each target its count, then every miss or, if there is none, the closest case.
pub fn to_text(checks: &[Check]) -> String {
    let mut table = Table::new(
        3,
        &[
            "target",
            "met",
            "misses, or the closest case",
            "measured",
            "bound",
        ],
    );
    for checks in checks.chunk_by(|a, b| a.target == b.target) {
        let margin = |check: &&Check| (check.measured.unwrap_or(0.0) / check.bound).ln().abs();
        let mut shown: Vec<_> = checks.iter().filter(|check| !check.met).collect();
        let met = format!("{} of {}", checks.len() - shown.len(), checks.len());
        let mut names = [checks[0].target.to_owned(), met];
        if shown.is_empty() {
            shown.extend(checks.iter().min_by(|a, b| margin(a).total_cmp(&margin(b))));
        }
        for check in shown {
            let mark = if check.met { "" } else { "MISS " };
            let measured = check
                .measured
                .map_or("failed".into(), |value| format!("{value:.2}"));
            let figures = [
                format!("{mark}{}", check.case),
                measured,
                format!("{:.2}", check.bound),
            ];
            table.row(std::mem::take(&mut names).into_iter().chain(figures));
        }
    }
    format!("targets\n{table}")
}

#[cfg(test)]
mod tests {
    use super::super::contender::Contender;
    use super::super::trial::Measurement;
    use super::*;
    use crate::scenario::{Objects, Scenario};

    fn row(kind: Kind, mean_ms: Option<f64>) -> Row {
        let outcome = mean_ms.map(|mean_ms| Measurement {
            mean_ms: Some(mean_ms),
            p95_ms: Some(mean_ms),
            ..Measurement::default()
        });
        Row {
            contender: Contender {
                kind,
                only_path: None,
                settings: Settings::default(),
                linux_cc: None,
                split_head: false,
            },
            outcome: outcome.ok_or_else(String::new),
        }
    }

    /// The targets missed on `equal`, where the limit for 22 kB is 21.9 ms.
    fn misses(mean_ms: Option<f64>) -> Vec<&'static str> {
        let cell = Cell {
            scenario: Scenario::built_in("equal").unwrap(),
            trial: Trial::Objects(Objects::new(22_000)),
            bounds: Vec::new(),
            rows: vec![
                row(Kind::Tcp, Some(24.0)),
                row(Kind::Linux, Some(38.0)),
                row(Kind::Mpstack, mean_ms),
            ],
        };
        let checks = check(&[cell]).into_iter();
        checks
            .filter(|check| !check.met)
            .map(|check| check.target)
            .collect()
    }

    #[test]
    fn bounds_follow_the_limit_and_the_best_baseline() {
        assert_eq!(misses(Some(25.0)), [""; 0]);
        assert_eq!(
            misses(Some(27.0)),
            ["near the limit: geometric mean, x limit"]
        );
        assert_eq!(
            misses(Some(27.5))[1..],
            ["never worse: mean ms", "never worse: p95 ms"]
        );
        assert_eq!(misses(Some(29.5)).len(), 4);
        assert_eq!(misses(None).len(), 4);
    }
}
