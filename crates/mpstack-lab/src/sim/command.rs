//! The command line of `sim`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mpstack_core::CongestionControl;
use mpstack_sched::{SchedulerFactory, SchedulerKind};

use super::{Comparison, Contender, Setup, Summary, html};
use crate::{
    parallel::run_all,
    scenario::{Household, Scenario, Workload},
    table::printable,
};

/// The flags of `sim`.
#[derive(clap::Args)]
pub struct Args {
    /// A scenario file, or the name of a built-in scenario
    file: PathBuf,
    /// The schedulers to compare, or `all`
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = SchedulerKind::default().name())]
    scheduler: Vec<String>,
    /// Also run plain TCP on each path alone
    #[arg(long)]
    tcp: bool,
    /// Run households in place of the file's workload: `8` is eight downloads, and `8+4` adds four
    /// uploads
    #[arg(long, value_name = "DOWN[+UP],...", value_delimiter = ',')]
    household: Vec<Household>,
    /// Run bursts of this many new connections of 30 kB in place of the file's workload
    #[arg(long, value_name = "CONNECTIONS", value_parser = clap::value_parser!(u16).range(1..=1000))]
    burst: Option<u16>,
    /// Give each connection of a household or burst its own congestion control
    #[arg(long)]
    independent: bool,
    /// Print each link's rate, queue and drops for every 100 ms of the first run
    #[arg(long, conflicts_with = "json")]
    links: bool,
    /// The congestion control, in place of the file's
    #[arg(long, value_name = "NAME")]
    cc: Option<CongestionControl>,
    /// The first run's seed, in place of the file's
    #[arg(long)]
    seed: Option<u64>,
    /// How many seeds to run, in place of the file's
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000))]
    runs: Option<u32>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Write a self-contained report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Capture the client's packets in the first run. With several schedulers or workloads, each
    /// gets a file with its name added
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct Json<'a> {
    cc: String,
    seed: u64,
    paths: Vec<&'a str>,
    results: Vec<Summary>,
}

/// The schedulers of these names, where `all` stands for every one.
pub fn parse_schedulers(names: &[String]) -> Result<Vec<SchedulerKind>> {
    let mut kinds = Vec::new();
    for name in names {
        match name.trim().eq_ignore_ascii_case("all") {
            true => kinds.extend(SchedulerKind::ALL),
            false => kinds.push(name.parse()?),
        }
    }
    Ok(kinds)
}

/// Runs `sim`.
pub fn run(args: Args) -> Result<()> {
    let schedulers = parse_schedulers(&args.scheduler)?;
    let mut scenario = Scenario::load(&args.file)?;
    scenario.cc = args.cc.or(scenario.cc);
    scenario.seed = args.seed.unwrap_or(scenario.seed);
    scenario.runs = args.runs.or(scenario.runs);
    let mut workloads = Workload::many_flows(&args.household, args.burst);
    if workloads.is_empty() {
        workloads = scenario.workloads();
    } else if scenario.tcp.linux_buffers {
        anyhow::bail!(
            "{}: linux_buffers does not apply to --household and --burst",
            args.file.display()
        );
    }
    for workload in &workloads {
        scenario.workload = Some(workload.clone());
        (scenario.check_size()).with_context(|| args.file.display().to_string())?;
    }
    let cannot_write = |path: &Path| format!("cannot write {}", path.display());
    let report = args.html.as_deref().map(|path| {
        let file = std::fs::File::create(path).with_context(|| cannot_write(path))?;
        anyhow::Ok((path, file))
    });
    let report = report.transpose()?;

    let comparisons = simulate(&args, &scenario, workloads, &schedulers)?;
    if let Some((path, mut file)) = report {
        let page = html::page(&scenario, &comparisons)?;
        file.write_all(page.as_bytes())
            .with_context(|| cannot_write(path))?;
    }
    let mut out = std::io::stdout().lock();
    if args.json {
        let json = Json {
            cc: scenario.cc.unwrap_or_default().to_string(),
            seed: scenario.seed,
            paths: scenario.paths.iter().map(|path| &path.name[..]).collect(),
            results: comparisons.iter().flat_map(Comparison::summaries).collect(),
        };
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&json)?)?);
    }
    writeln!(out, "{}", printable(&html::caption(&scenario)))?;
    for comparison in &comparisons {
        write!(out, "\n{}\n{}", comparison.title(), comparison.table())?;
        for Contender { name, runs } in comparison.contenders.iter().filter(|_| args.links) {
            write!(
                out,
                "\nlinks under {}\n{}",
                printable(name),
                runs[0].link_log
            )?;
        }
    }
    Ok(())
}

fn simulate<'a>(
    args: &Args,
    scenario: &'a Scenario,
    workloads: Vec<Workload>,
    schedulers: &[SchedulerKind],
) -> Result<Vec<Comparison<'a>>> {
    let entries = |workload: &Workload| {
        let mut entries: Vec<_> = (schedulers.iter())
            .map(|&kind| (kind.to_string(), Setup::new(scenario, workload, kind)))
            .collect();
        for (index, path) in scenario.paths.iter().enumerate().filter(|_| args.tcp) {
            let setup = Setup::new(scenario, workload, SchedulerFactory::default());
            entries.push((format!("tcp:{}", path.name), setup.plain_tcp(index)));
        }
        entries
    };
    let entries: Vec<Vec<_>> = workloads.iter().map(entries).collect();
    let flat: Vec<_> = entries.iter().flatten().collect();
    let runs = scenario.run_count();
    let jobs: Vec<_> = (0..flat.len())
        .flat_map(|entry| (0..runs).map(move |run| (entry, run)))
        .collect();

    let outcomes = run_all("simulating", &jobs, |&(entry, run)| {
        let (name, setup) = flat[entry];
        let label = match (workloads.len(), flat.len()) {
            (_, 1) => None,
            (1, _) => Some(name.clone()),
            _ => Some(format!("{name} {}", setup.workload)),
        };
        let pcap = args.pcap.as_deref().filter(|_| run == 0);
        let setup = Setup {
            run,
            timeline: run == 0 && args.html.is_some(),
            independent: args.independent,
            link_log: run == 0 && args.links,
            pcap: pcap.map(|path| labelled(path, label)),
            ..setup.clone()
        };
        let seed = scenario.seed.wrapping_add(run.into());
        setup
            .run()
            .with_context(|| format!("{}, {}, seed {seed}", printable(name), setup.workload))
    })?;

    let mut outcomes = outcomes.into_iter();
    let comparisons = workloads
        .into_iter()
        .zip(entries)
        .map(|(workload, entries)| {
            let contender = |(name, _)| Contender {
                name,
                runs: outcomes.by_ref().take(runs as usize).collect(),
            };
            Comparison {
                scenario,
                workload,
                contenders: entries.into_iter().map(contender).collect(),
            }
        });
    Ok(comparisons.collect())
}

/// `out.pcap` and `sttf` give `out-sttf.pcap`.
fn labelled(path: &Path, label: Option<String>) -> PathBuf {
    let Some(label) = label else {
        return path.into();
    };
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(
        "-{}",
        label.replace(|c: char| !c.is_alphanumeric(), "-")
    ));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}
