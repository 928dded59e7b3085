//! `compare`: a scenario on real packets, for plain TCP, Linux's MPTCP and `mpstackd`.

mod args;
mod bounds;
mod cases;
mod contender;
mod demo;
mod plan;
mod plot;
mod pool;
mod proxies;
mod results;
mod rivals;
mod session;
mod targets;
#[cfg(test)]
mod tests;
mod trial;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::testbed::{acquire_privilege, find_tool, raise_descriptor_limit, raise_priority};
use crate::household::Figures;
use crate::scenario::{Household, Scenario};
pub use args::CompareArgs;
use contender::{Contender, Kind, Settings};
pub use demo::demo;
use results::Cell;
use trial::Trial;

/// Runs a comparison and prints it.
pub fn compare(args: &CompareArgs) -> Result<()> {
    let mut cells = args.plan()?;
    acquire_privilege()?;
    measure(
        &mut cells,
        args.jobs.map_or(usize::MAX, usize::from),
        Trial::run,
    )?;

    let is_judged = args.targets || !args.case.is_empty();
    let checks = if is_judged {
        targets::check(&cells)
    } else {
        Vec::new()
    };
    let mut out = std::io::stdout().lock();
    if args.json {
        let mut report = json!({ "results": results::to_json(&cells) });
        if is_judged {
            report["targets"] = json!(checks);
        }
        writeln!(out, "{report:#}")?;
    } else {
        write!(out, "{}", results::to_text(&cells))?;
        if is_judged {
            write!(out, "{}", targets::to_text(&checks))?;
        }
    }
    if let Some(file) = &args.svg {
        let written = std::fs::write(file, plot::to_svg(&cells)?);
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    ensure_all_ran(&cells)?;
    let missed = checks.iter().filter(|check| !check.met).count();
    ensure!(
        missed == 0,
        "{missed} of {} checks missed their bound",
        checks.len()
    );
    Ok(())
}

/// Runs a household through two daemons or, given a path, on that link alone with CUBIC.
pub fn run_household(
    scenario: &Scenario,
    household: &Household,
    only_path: Option<usize>,
    program: Option<String>,
) -> Result<Figures> {
    let contender = Contender {
        kind: only_path.map_or(Kind::Mpstack, |_| Kind::Tcp),
        only_path,
        settings: Settings {
            cc: scenario.cc,
            program,
            datagrams: true,
            ..Settings::default()
        },
        linux_cc: Some("cubic".into()),
        split_head: false,
    };
    raise_descriptor_limit()?;
    let measured = Trial::Household(household.clone()).run(scenario, &contender)?;
    measured.household.context("the household gave no figures")
}

fn measure(cells: &mut [Cell], jobs: usize, runner: pool::Runner) -> Result<()> {
    let mut rows = cells.iter().flat_map(|cell| &cell.rows);
    if let Some(row) = rows.find(|row| row.contender.kind.has_daemon()) {
        find_tool(row.contender.settings.program())?;
    }
    raise_descriptor_limit()?;
    raise_priority(15);
    pool::run(cells, jobs, runner);
    Ok(())
}

/// Plain TCP may fail, because a scenario may cut its only link. The others should not.
fn ensure_all_ran(cells: &[Cell]) -> Result<()> {
    let rows = cells.iter().flat_map(|cell| &cell.rows);
    let failed = rows
        .filter(|row| row.outcome.is_err() && row.contender.kind != Kind::Tcp)
        .count();
    ensure!(failed == 0, "{failed} of the trials failed");
    Ok(())
}
