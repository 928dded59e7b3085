//! Random households: running them, and judging each by goodput, drops and the chat.

use std::{fmt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use mpstack_core::CongestionControl;
use serde::Serialize;

use super::Case;
use crate::{
    calls::CallFigures,
    household::Figures,
    parallel::run_all,
    scenario::{Scenario, Workload},
    sim::{Entrant, Setup},
    stats::{quantile, rounded},
    table::Table,
    target::Target::{self, AtLeast, AtMost},
};

/// To pass, a household needs this share of the goodput that its links allow.
const MIN_GOODPUT: f64 = 0.85;
/// To pass, a household must have a smaller share of its frames dropped.
const MAX_DROPPED: f64 = 0.03;

/// How one scheduler did over the households.
#[derive(Clone, Debug, Serialize)]
pub struct Verdicts {
    scheduler: String,
    /// The share of the households that meet every criterion.
    passed: f64,
    criteria: Vec<Criterion>,
    households: Vec<HouseholdReport>,
}

#[derive(Clone, Debug, Serialize)]
struct Criterion {
    name: &'static str,
    passed: f64,
    median: f64,
    /// Indexes into the households, the worst first.
    worst: Vec<usize>,
}

#[derive(Clone, Debug, Serialize)]
struct HouseholdReport {
    case: String,
    summary: String,
    #[serde(flatten)]
    figures: Figures,
    /// The chat's p95 with independent connections and BBR.
    independent_p95_ms: Option<f64>,
}

/// How a sweep of households is run.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Whether to run each household with independent connections too, to judge the chat by.
    pub baseline: bool,
    /// Whether the judged connections are independent as well.
    pub independent: bool,
    /// How many of the worst cases to list for each criterion.
    pub worst: usize,
}

/// Runs every household with one scheduler.
pub fn judge(cases: &[Case], entrant: &Entrant, rules: Rules) -> Result<Verdicts> {
    let households = run_all("households", cases, |case| {
        run_case(case, entrant, rules).with_context(|| format!("{} ({})", case.name, case.summary))
    })?;
    let mut passes = vec![true; cases.len()];
    let mut criterion = |name, value: fn(&HouseholdReport) -> f64, target: Target| {
        let sign = if matches!(target, AtLeast(_)) {
            -1.0
        } else {
            1.0
        };
        let values: Vec<_> = households.iter().map(value).collect();
        let mut worst: Vec<_> = (0..values.len())
            .filter(|&i| !target.is_met(values[i]))
            .collect();
        worst.iter().for_each(|&index| passes[index] = false);
        let passed = rounded(1.0 - worst.len() as f64 / values.len() as f64);
        worst.sort_by(|&a, &b| (sign * values[b]).total_cmp(&(sign * values[a])));
        worst.truncate(rules.worst);
        Criterion {
            name,
            passed,
            median: rounded(quantile(&values, 0.5)),
            worst,
        }
    };
    let mut criteria = vec![
        criterion(
            "goodput at least 85% of what the links allow",
            |verdict| verdict.figures.allowed_share.unwrap_or_default(),
            AtLeast(MIN_GOODPUT),
        ),
        criterion(
            "under 3% dropped",
            |verdict| verdict.figures.dropped,
            AtMost(MAX_DROPPED.next_down()),
        ),
    ];
    if rules.baseline {
        criteria.push(criterion(
            "chat p95 at most 100% of independent connections'",
            |verdict| verdict.figures.chat_p95_ms / verdict.independent_p95_ms.unwrap_or_default(),
            AtMost(1.0),
        ));
    }
    let passed = passes.iter().filter(|&&passes| passes).count();
    Ok(Verdicts {
        scheduler: entrant.name.clone(),
        passed: rounded(passed as f64 / cases.len() as f64),
        criteria,
        households,
    })
}

fn run_case(case: &Case, entrant: &Entrant, rules: Rules) -> Result<HouseholdReport> {
    let scenario = Scenario::parse(&case.text, Path::new(&case.name))?;
    let run = |entrant: &Entrant, independent| {
        let Some(workload @ Workload::Household(household)) = &scenario.workload else {
            bail!("its workload is no household");
        };
        let setup = Setup {
            independent,
            ..entrant.setup(&scenario, workload)
        };
        let record = setup.run()?.household.unwrap_or_default();
        Ok(Figures::new(&scenario, household, &[&record]))
    };
    let figures = run(entrant, rules.independent)?;
    let mut datagrams = figures.calls.iter().chain(&figures.videos);
    ensure!(
        datagrams.all(|flows| flows.faulty == 0),
        "a datagram came back twice or changed"
    );
    let with_bbr = entrant.clone().congestion_control(CongestionControl::Bbr);
    let baseline = rules.baseline.then(|| run(&with_bbr, true));
    let baseline = baseline.transpose().context("independent connections")?;
    Ok(HouseholdReport {
        case: case.name.clone(),
        summary: case.summary.clone(),
        figures,
        independent_p95_ms: baseline.map(|figures| figures.chat_p95_ms),
    })
}

impl Verdicts {
    /// A line on one kind of flow, if any household has it.
    fn write_datagrams(
        &self,
        f: &mut fmt::Formatter<'_>,
        kind: &str,
        of: fn(&Figures) -> Option<&CallFigures>,
    ) -> fmt::Result {
        let households = self.households.iter();
        let all: Vec<_> = households
            .filter_map(|each| Some((each, of(&each.figures)?)))
            .collect();
        let Some((worst, most)) = all.iter().max_by(|a, b| a.1.lost.total_cmp(&b.1.lost)) else {
            return Ok(());
        };
        let lost: Vec<_> = all.iter().map(|(_, flows)| flows.lost * 100.0).collect();
        let delays = all
            .iter()
            .filter_map(|(each, flows)| Some(flows.p99_ms? - each.figures.idle_ms));
        writeln!(
            f,
            "{kind} in {}: the median loses {:.1}%, the 95th percentile {:.1}% and {} {:.1}%; \
             the median p99 is {:.0} ms over idle",
            all.len(),
            quantile(&lost, 0.5),
            quantile(&lost, 0.95),
            worst.case,
            most.lost * 100.0,
            quantile(&delays.collect::<Vec<_>>(), 0.5),
        )
    }
}

impl fmt::Display for Verdicts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        let mut table = Table::new(1, &["criterion", "households", "median"]);
        for criterion in &self.criteria {
            let figures = [criterion.passed, criterion.median].map(percent);
            table.row([criterion.name.into()].into_iter().chain(figures));
        }
        table.row(["all of these".into(), percent(self.passed)]);
        let count = self.households.len();
        write!(f, "{count} random households, {}\n{table}", self.scheduler)?;
        self.write_datagrams(f, "calls", |figures| figures.calls.as_ref())?;
        self.write_datagrams(f, "videos", |figures| figures.videos.as_ref())?;

        for criterion in self.criteria.iter().filter(|each| !each.worst.is_empty()) {
            let worst = criterion.worst.iter().map(|&index| &self.households[index]);
            let mut table = Figures::table("case", &["independent p95"]);
            for verdict in worst.clone() {
                let baseline = verdict.independent_p95_ms.map(|ms| format!("{ms:.0}"));
                let name = [verdict.case.clone()].into_iter();
                table.row(name.chain(verdict.figures.cells()).chain(baseline));
            }
            write!(f, "\nfarthest from {}:\n{table}", criterion.name)?;
            for HouseholdReport { case, summary, .. } in worst {
                writeln!(f, "  {case}: {summary}")?;
            }
        }
        Ok(())
    }
}
