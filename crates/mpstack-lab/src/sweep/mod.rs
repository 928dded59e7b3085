//! `mpstack-lab sweep`: schedulers against the best single path, over many link sets.

mod cases;
mod households;
mod score;
mod verdicts;

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args as _, Command, FromArgMatches, value_parser};
use mpstack_core::CongestionControl;
use mpstack_sched::{Auto, SchedulerFactory, SchedulerKind};

pub use cases::{Case, Group, Recipe};
pub use score::{Ranking, Ratio, Score, Times, Variant, WorstCase, rank};

use crate::sim::{Entrant, parse_schedulers};

/// The flags of `sweep`.
#[derive(clap::Args)]
pub struct Args {
    /// The schedulers to compare, or `all`
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = SchedulerKind::default().name())]
    scheduler: Vec<String>,
    /// Also run `auto` without each of its mechanisms in turn
    #[arg(long)]
    ablate: bool,
    /// How many random link sets to run [default: 200, or 300 households]
    #[arg(long, value_parser = value_parser!(u32).range(..=100_000))]
    sets: Option<u32>,
    /// Do not run each household again with independent connections, and so do not judge its chat
    #[arg(long)]
    no_baseline: bool,
    /// Give each connection of a household its own congestion control
    #[arg(long)]
    independent: bool,
    /// What happens on the random link sets
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        default_value = "steady",
        ignore_case = true
    )]
    group: Vec<Group>,
    /// Also run every ordered pair of the Mahimahi traces in this folder
    #[arg(long, value_name = "DIR")]
    traces: Option<PathBuf>,
    /// Another seed gives other link sets
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The congestion control of every scheduler, and of plain TCP
    #[arg(long, value_name = "NAME", default_value_t)]
    cc: CongestionControl,
    /// Timed objects in each set; a pair of traces gets five times as many
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// How many of each scheduler's worst cases to list
    #[arg(long, default_value_t = 3)]
    worst: usize,
    /// Print one case, such as `set-17`, as a scenario file, and run nothing
    #[arg(long, value_name = "CASE")]
    show: Option<String>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
}

/// Runs `sweep`.
pub fn run(args: Args) -> Result<()> {
    run_with(args, &[])
}

/// Runs `mpstack-lab sweep` with these flags, and with `entrants` beside the schedulers that they name.
pub fn run_beside<'a>(
    flags: impl IntoIterator<Item = &'a str>,
    entrants: &[Entrant],
) -> Result<()> {
    let command = Args::augment_args(Command::new("sweep").no_binary_name(true));
    run_with(
        Args::from_arg_matches(&command.try_get_matches_from(flags)?)?,
        entrants,
    )
}

fn run_with(args: Args, entrants: &[Entrant]) -> Result<()> {
    let kinds = parse_schedulers(&args.scheduler)?.into_iter();
    let mut variants: Vec<Variant> = kinds.map(|kind| (kind.to_string(), kind.into())).collect();
    if args.ablate {
        variants.extend(ablations());
    }
    let built_in = variants.iter().map(score::to_entrant);
    let entrants: Vec<_> = entrants.iter().cloned().chain(built_in).collect();
    let Args {
        seed, cc, count, ..
    } = args;
    let recipe = Recipe { seed, cc, count };
    let (mut groups, mut households) = (Vec::new(), Vec::new());
    for &group in args.group.iter().filter(|_| args.sets != Some(0)) {
        let sets = |usual| (0..args.sets.unwrap_or(usual)).map(|i| recipe.random_set(group, i));
        match group {
            Group::Households => households = sets(300).collect(),
            _ => groups.push((group.title(), sets(200).collect())),
        }
    }
    if let Some(folder) = &args.traces {
        groups.push(("trace pairs", recipe.trace_pairs(folder)?));
    }
    ensure!(
        !groups.is_empty() || !households.is_empty(),
        "nothing to run: --sets 0 needs --traces"
    );

    let mut out = std::io::stdout().lock();
    if let Some(name) = args.show {
        let mut cases = groups
            .iter()
            .flat_map(|(_, cases)| cases)
            .chain(&households);
        let case = cases.find(|case| case.name == name).with_context(|| {
            format!("no case is named {name:?} with these --sets, --group and --traces")
        })?;
        return Ok(out.write_all(case.text.as_bytes())?);
    }
    let rankings = (groups.iter())
        .map(|(title, cases)| score::rank_entrants(title, cases, &entrants, args.worst))
        .collect::<Result<Vec<_>>>()?;
    let rules = verdicts::Rules {
        baseline: !args.no_baseline,
        independent: args.independent,
        worst: args.worst,
    };
    let verdicts = (entrants.iter().filter(|_| !households.is_empty()))
        .map(|entrant| verdicts::judge(&households, entrant, rules))
        .collect::<Result<Vec<_>>>()?;
    if args.json {
        let mut json =
            serde_json::json!({ "cc": cc.to_string(), "seed": seed, "groups": rankings });
        if !verdicts.is_empty() {
            json["households"] = serde_json::to_value(verdicts)?;
        }
        return Ok(writeln!(out, "{json:#}")?);
    }
    let note = match rankings.is_empty() {
        true => "",
        false => "; times are geometric means over the cases",
    };
    writeln!(out, "{cc}, seed {seed}{note}")?;
    (rankings.iter()).try_for_each(|ranking| write!(out, "\n{ranking}"))?;
    Ok((verdicts.iter()).try_for_each(|verdicts| write!(out, "\n{verdicts}"))?)
}

fn ablations() -> impl Iterator<Item = Variant> {
    Auto::ablations().into_iter().map(|(mechanism, auto)| {
        let factory = SchedulerFactory::new(move || Box::new(auto.clone()));
        (format!("auto, no {mechanism}"), factory)
    })
}
