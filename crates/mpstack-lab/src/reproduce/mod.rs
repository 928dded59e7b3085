//! `mpstack-lab reproduce`: the papers' results, on the real core in the simulator.
//!
//! Each paper has a file of experiments. An experiment states its claims, with the rule by which
//! each holds, and then measures them.

mod blest_sttf;
mod claim;
mod ecf;
mod etc;
mod host_queue;
mod lab;
mod qaware;
mod runs;
mod sos;
#[cfg(test)]
mod tests;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::scenario::Scenario;
use claim::Verdict;
use lab::Lab;

/// Measures some claims of one paper.
type Experiment = fn(&mut Lab) -> Result<()>;

/// The options of `mpstack-lab reproduce`.
#[derive(clap::Args)]
pub struct Args {
    /// One paper; by default all five
    #[arg(ignore_case = true)]
    paper: Option<Paper>,
    /// Use the papers' own lengths and repetitions, which takes far longer
    #[arg(long)]
    full: bool,
    /// Take the congestion control, buffers and [tcp] table from this scenario, not the paper's
    #[arg(long, value_name = "FILE", requires = "paper")]
    conditions: Option<PathBuf>,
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
    experiments: &'static [Experiment],
}

impl Study {
    fn conditions(&self) -> Result<Scenario> {
        Scenario::parse(self.conditions, Path::new(self.name))
    }
}

impl Paper {
    fn study(self) -> Study {
        match self {
            Self::BlestSttf => blest_sttf::STUDY,
            Self::Ecf => ecf::STUDY,
            Self::Etc => etc::STUDY,
            Self::Sos => sos::STUDY,
            Self::Qaware => qaware::STUDY,
        }
    }
}

/// Runs the command. A claim that does not hold is a result, not an error.
pub fn run(args: &Args) -> Result<()> {
    if let Some(directory) = &args.plots {
        let cannot = || format!("cannot create {}", directory.display());
        fs::create_dir_all(directory).with_context(cannot)?;
    }
    let all = <Paper as clap::ValueEnum>::value_variants().iter().copied();
    let mut verdicts = Vec::new();
    for paper in all.filter(|&paper| args.paper.is_none_or(|chosen| chosen == paper)) {
        let mut study = paper.study();
        let conditions = match &args.conditions {
            Some(file) => {
                study.assumed =
                    "The conditions of the file given, on the paper's links and traffic.";
                Scenario::load(file)?
            }
            None => study.conditions()?,
        };
        let mut lab = Lab::new(&study, conditions, args.full);
        for experiment in study.experiments {
            experiment(&mut lab).with_context(|| format!("reproducing {}", study.name))?;
        }
        if !args.json {
            print(&study, &lab.verdicts)?;
        }
        if let Some(directory) = &args.plots {
            for (name, chart) in &lab.charts {
                let file = directory.join(format!("{name}.svg"));
                fs::write(&file, chart.svg()?)
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
        }
        verdicts.append(&mut lab.verdicts);
    }

    let mut out = io::stdout().lock();
    if args.json {
        serde_json::to_writer_pretty(&mut out, &Report { claims: &verdicts })?;
        writeln!(out)?;
    } else {
        let held = verdicts.iter().filter(|verdict| verdict.holds).count();
        writeln!(out, "{held} of {} claims hold.", verdicts.len())?;
    }
    Ok(())
}

#[derive(serde::Serialize)]
struct Report<'a> {
    claims: &'a [Verdict],
}

fn print(study: &Study, verdicts: &[Verdict]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "== {} ==\n{}\n",
        study.name,
        claim::field("assumed", study.assumed)
    )?;
    verdicts
        .iter()
        .try_for_each(|verdict| writeln!(out, "{verdict}\n"))
}
