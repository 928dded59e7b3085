//! `mpstack-lab promise`: households through the bond, and on each of their links alone without it.

mod cases;
mod measures;

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mpstack_sched::SchedulerFactory;
use serde::Serialize;
use serde_json::json;

use self::measures::{Measure, compare};
use crate::{
    household::Figures,
    live::{run_household, testbed::acquire_privilege},
    parallel::run_all,
    scenario::{Household, Scenario, Workload},
    sim::Setup,
    table::Table,
};

/// The flags of `mpstack-lab promise`.
#[derive(clap::Args)]
pub struct Args {
    /// Scenario files with a household, in place of random cases
    files: Vec<PathBuf>,
    /// How many random cases to draw [default: 100, or 12 with --live]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100_000), conflicts_with = "files")]
    cases: Option<u32>,
    /// Another seed gives other cases
    #[arg(long, default_value_t = 1, conflicts_with = "files")]
    seed: u32,
    /// Run on real packets, through two daemons and with Linux's TCP
    #[arg(long)]
    live: bool,
    /// The daemon to run [default: the mpstackd beside this program, or on PATH]
    #[arg(long, value_name = "PROGRAM", requires = "live")]
    mpstackd: Option<String>,
    /// List every measure, not only those on which the bond is worse
    #[arg(long)]
    all: bool,
    /// Write each random case in which the bond is worse to this folder, as a scenario file
    #[arg(long, value_name = "FOLDER", conflicts_with = "files")]
    out: Option<PathBuf>,
    /// Print JSON with every measure
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct CaseReport {
    name: String,
    kept: bool,
    measures: Vec<Measure>,
}

/// Runs the cases and prints where the bond is worse.
pub fn run(args: &Args) -> Result<()> {
    if args.live {
        acquire_privilege()?;
    }
    let judge = |scenario: &Scenario| judge(scenario, args).with_context(|| scenario.name.clone());
    let random = |&index: &u32| {
        let (text, file) = (cases::draw(args.seed, index), format!("case-{index}.toml"));
        let report = judge(&Scenario::parse(&text, file.as_ref())?)?;
        if let Some(folder) = args.out.as_ref().filter(|_| !report.kept) {
            let written = std::fs::create_dir_all(folder)
                .and_then(|()| std::fs::write(folder.join(file), text));
            written.with_context(|| format!("cannot write to {}", folder.display()))?;
        }
        Ok(report)
    };
    let reports = if args.files.is_empty() {
        let count = args.cases.unwrap_or(if args.live { 12 } else { 100 });
        each(args, &Vec::from_iter(0..count), random)?
    } else {
        let scenarios = args.files.iter().map(Scenario::load);
        each(args, &scenarios.collect::<Result<Vec<_>>>()?, judge)?
    };
    print(args, &reports)
}

/// Live cases run one at a time, since they would disturb each other's timing.
fn each<J: Sync>(
    args: &Args,
    jobs: &[J],
    work: impl Fn(&J) -> Result<CaseReport> + Sync,
) -> Result<Vec<CaseReport>> {
    match args.live {
        true => jobs.iter().map(work).collect(),
        false => run_all("cases", jobs, work),
    }
}

fn judge(scenario: &Scenario, args: &Args) -> Result<CaseReport> {
    let Some(Workload::Household(household)) = &scenario.workload else {
        bail!("it needs a [workload] of kind \"household\"");
    };
    ensure!(
        scenario.clients.is_empty(),
        "a [[client]] has no link alone to compare with"
    );
    let run = |only_path| match args.live {
        true => run_household(scenario, household, only_path, args.mpstackd.clone()),
        false => simulate(scenario, household, only_path),
    };
    let bond = run(None)?;
    let alone = (0..scenario.paths.len()).map(|path| run(Some(path)));
    let measures = compare(
        scenario,
        household,
        &bond,
        &alone.collect::<Result<Vec<_>>>()?,
    );
    Ok(CaseReport {
        name: scenario.name.clone(),
        kept: measures.iter().all(|measure| measure.kept),
        measures,
    })
}

fn simulate(
    scenario: &Scenario,
    household: &Household,
    only_path: Option<usize>,
) -> Result<Figures> {
    let workload = Workload::Household(household.clone());
    let setup = Setup::new(scenario, &workload, SchedulerFactory::default());
    let outcome = only_path.into_iter().fold(setup, Setup::link_alone).run()?;
    let record = outcome.household.context("the household gave no figures")?;
    Ok(Figures::new(scenario, household, &[&record]))
}

fn print(args: &Args, reports: &[CaseReport]) -> Result<()> {
    let kept = reports.iter().filter(|report| report.kept).count();
    let mut out = std::io::stdout().lock();
    if args.json {
        return Ok(writeln!(
            out,
            "{:#}",
            json!({ "kept": kept, "cases": reports })
        )?);
    }
    let mut table = Table::new(3, &["case", "measure", "best link", "alone", "bond", ""]);
    for CaseReport { name, measures, .. } in reports {
        for measure in measures.iter().filter(|measure| args.all || !measure.kept) {
            let [alone, bond] = [measure.alone, measure.bond].map(|value| format!("{value:.2}"));
            let note = if args.all && !measure.kept {
                "worse"
            } else {
                ""
            };
            table.row([
                name.clone(),
                measure.name.into(),
                measure.link.clone(),
                alone,
                bond,
                note.into(),
            ]);
        }
    }
    let count = reports.len();
    Ok(writeln!(
        out,
        "{table}In {kept} of {count} cases no flow is worse off with the bond than on its best link alone."
    )?)
}
