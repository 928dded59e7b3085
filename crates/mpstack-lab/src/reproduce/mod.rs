//! `mpstack-lab reproduce`: the papers' results, on the real core in the simulator.
//!
//! Each paper has a file of experiments. An experiment states its claims, with the rule by which
//! each holds, and then measures them. `trial` runs it again with other algorithms and assumptions.

mod assumptions;
mod blest_sttf;
mod claim;
mod ecf;
mod etc;
mod lab;
mod qaware;
mod runs;
mod sos;
#[cfg(test)]
mod tests;
mod trial;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Args as _, Command, FromArgMatches};
use mpstack_sched::SchedulerKind;

use crate::{Entrant, scenario::Scenario};
use assumptions::Assumptions;
use claim::{Judgement, Replication};
use lab::{Algorithm, Lab};
use trial::Trial;

/// Measures some claims of one paper.
type Experiment = fn(&mut Lab) -> Result<()>;

/// The options of `mpstack-lab reproduce`.
#[derive(clap::Args)]
pub struct Args {
    /// One paper; by default all five
    #[arg(ignore_case = true)]
    paper: Option<Paper>,
    /// Use the papers' own lengths and repetitions, and vary a fragile claim further; takes hours
    #[arg(long)]
    full: bool,
    /// Take the congestion control, buffers and [tcp] table from this scenario, not the paper's
    #[arg(long, value_name = "FILE", requires = "paper")]
    conditions: Option<PathBuf>,
    /// Also run this scheduler in the place of each paper's own
    #[arg(long, value_name = "NAME")]
    scheduler: Option<SchedulerKind>,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
    /// Write the plots as SVG files into this directory
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Paper {
    BlestSttf,
    Ecf,
    Etc,
    Sos,
    Qaware,
}

/// What a paper's file provides.
struct Study {
    name: &'static str,
    /// The conditions of all its experiments, as a scenario file.
    conditions: &'static str,
    /// Those conditions in words, and what else the paper leaves open.
    assumed: &'static str,
    /// Varies those of the conditions that are assumptions.
    assume: fn(&Assumptions, &mut Scenario),
    /// The scheduler that the paper proposes.
    subject: SchedulerKind,
    /// What the product's defaults add to the published algorithms, if anything.
    refinements: Option<&'static str>,
    experiments: &'static [Experiment],
}

impl Study {
    fn conditions(&self) -> Result<Scenario> {
        Scenario::parse(self.conditions, Path::new(self.name))
    }
}

impl Paper {
    fn study(self) -> &'static Study {
        match self {
            Self::BlestSttf => &blest_sttf::STUDY,
            Self::Ecf => &ecf::STUDY,
            Self::Etc => &etc::STUDY,
            Self::Sos => &sos::STUDY,
            Self::Qaware => &qaware::STUDY,
        }
    }
}

/// Runs the command. A claim that does not hold is a result, not an error.
pub fn run(args: &Args) -> Result<()> {
    run_with(args, None)
}

pub(crate) fn run_beside<'a>(
    flags: impl IntoIterator<Item = &'a str>,
    entrant: &Entrant,
) -> Result<()> {
    let command = Args::augment_args(Command::new("reproduce").no_binary_name(true));
    run_with(
        &Args::from_arg_matches(&command.try_get_matches_from(flags)?)?,
        Some(entrant),
    )
}

fn run_with(args: &Args, entrant: Option<&Entrant>) -> Result<()> {
    if let Some(directory) = &args.plots {
        let cannot = || format!("cannot create {}", directory.display());
        fs::create_dir_all(directory).with_context(cannot)?;
    }
    let all = <Paper as clap::ValueEnum>::value_variants().iter().copied();
    let built_in = args
        .scheduler
        .map(|kind| Entrant::new(kind.name()).scheduler(kind));
    let substitutes = entrant
        .into_iter()
        .chain(&built_in)
        .cloned()
        .map(Algorithm::Substitute);
    let mut judgements = Vec::new();
    for paper in all.filter(|&paper| args.paper.is_none_or(|chosen| chosen == paper)) {
        let study = paper.study();
        let conditions =
            (args.conditions.as_ref()).map_or_else(|| study.conditions(), Scenario::load)?;
        let refined = study.refinements.map(|_| Algorithm::Refined);
        let others: Vec<_> = refined.into_iter().chain(substitutes.clone()).collect();
        let assumed = match args.conditions {
            Some(_) => "The conditions of the file given, on the paper's links and traffic.",
            None => study.assumed,
        };
        if !args.json {
            let assumed = claim::field("assumed", assumed);
            writeln!(io::stdout(), "== {} ==\n{assumed}\n", study.name)?;
        }
        for &experiment in study.experiments {
            let lab = Lab::new(study, conditions.clone(), args.full);
            let trial = Trial::run(lab, experiment, &others)
                .with_context(|| format!("reproducing {}", study.name))?;
            for mut judgement in trial.judgements {
                judgement.assumed[0] = assumed;
                if !args.json {
                    writeln!(io::stdout(), "{judgement}\n")?;
                }
                judgements.push(judgement);
            }
            if let Some(directory) = &args.plots {
                for (name, chart) in &trial.charts {
                    let file = directory.join(format!("{name}.svg"));
                    fs::write(&file, chart.svg()?)
                        .with_context(|| format!("cannot write {}", file.display()))?;
                }
            }
        }
    }

    let mut out = io::stdout().lock();
    if args.json {
        serde_json::to_writer_pretty(
            &mut out,
            &Report {
                claims: &judgements,
            },
        )?;
        writeln!(out)?;
    } else {
        let [holds, fragile, misses] = [
            Replication::Holds,
            Replication::Fragile,
            Replication::Misses,
        ]
        .map(|verdict| {
            judgements
                .iter()
                .filter(|judged| judged.verdict == verdict)
                .count()
        });
        let all = judgements.len();
        writeln!(
            out,
            "{holds} of {all} claims hold, {fragile} are fragile and {misses} miss."
        )?;
    }
    Ok(())
}

#[derive(serde::Serialize)]
struct Report<'a> {
    claims: &'a [Judgement],
}
