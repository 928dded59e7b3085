//! Turns the command line into the trials to run.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::args::{Choice, CompareArgs};
use super::cases::{self, Case, failover_pair};
use super::contender::{Contender, Kind, Settings, kernel_cc};
use super::results::Cell;
use super::trial::{Interrupted, Trial};
use crate::scenario::{
    BUILT_IN, Bulk, Household, Objects, Origin, PathSpec, Scenario, Tcp, Workload, read_trace,
};

/// The cases in a run without arguments. Running all of them takes several minutes.
const USUAL_CASES: [&str; 3] = ["home-8+4", "burst", "policed"];

impl CompareArgs {
    /// The cells to run, those of one scenario together.
    pub(super) fn plan(&self) -> Result<Vec<Cell>> {
        let named = self.scenarios.iter().map(Scenario::load);
        let mut scenarios = named.collect::<Result<Vec<_>>>()?;
        let standard = scenarios.is_empty()
            && (self.traces.is_empty() && self.case.is_empty() || self.targets);
        if standard {
            scenarios = Scenario::all_built_in();
            scenarios.push(failover_pair());
            scenarios.extend(aggregation_pairs());
        }
        for pair in self.traces.chunks(2) {
            scenarios.push(trace_pair(pair)?);
        }

        let mut cells = Vec::new();
        for scenario in &scenarios {
            let mut trials = self.trials(scenario)?;
            if standard && scenario.paths.iter().all(|path| path.trace.is_none()) {
                trials.retain(|trial| is_standard(trial, &scenario.name));
            }
            cells.extend(self.cells(scenario, trials)?);
        }
        for case in cases::all() {
            let name = case.scenario.name.as_str();
            let is_named = |word: &String| case.answers_to(word);
            let is_usual = standard
                && !self.names_workloads()
                && (self.targets || USUAL_CASES.contains(&name));
            if is_usual || self.case.iter().any(is_named) {
                cells.extend(self.case_cells(case)?);
            }
        }
        ensure!(
            !cells.is_empty(),
            "none of these contenders can run these workloads"
        );
        Ok(cells)
    }

    fn names_workloads(&self) -> bool {
        !self.workload.is_empty() || !self.household.is_empty() || self.burst.is_some()
    }

    fn case_cells(&self, case: Case) -> Result<Vec<Cell>> {
        let mut args = self.clone();
        if args.contenders.is_empty() {
            args.contenders = case.contenders.into();
        }
        args.daemon_flags =
            Some(case.flags + " " + self.daemon_flags.as_deref().unwrap_or_default());
        if self.targets && self.case.is_empty() {
            // Here --count and --seconds apply only to the trials of one connection, not to the
            // cases.
            (args.count, args.seconds) = (None, None);
        }
        let mut cells = args.cells(&case.scenario, vec![case.trial])?;
        cells
            .iter_mut()
            .for_each(|cell| cell.bounds = case.bounds.clone());
        Ok(cells)
    }

    pub(crate) fn cells(&self, scenario: &Scenario, trials: Vec<Trial>) -> Result<Vec<Cell>> {
        ensure!(
            scenario.send_buffer.or(scenario.receive_buffer).is_none(),
            "{}: only `sim` runs fixed buffer sizes; live, every stack tunes its own",
            scenario.name
        );
        let has_many_flows = |trial: &Trial| matches!(trial, Trial::Household(_) | Trial::Burst(_));
        ensure!(
            scenario.tcp == Tcp::default(),
            "{}: only `sim` runs a [tcp] table",
            scenario.name
        );
        ensure!(
            scenario.clients.is_empty() || trials.iter().all(has_many_flows),
            "{}: [[client]] needs a household or a burst",
            scenario.name
        );
        let cells = trials.into_iter().map(|mut trial| {
            match (&mut trial, self.count, self.seconds) {
                (Trial::Objects(objects) | Trial::Piecemeal(objects, _), Some(count), _) => {
                    objects.count = count
                }
                (Trial::Bulk(bulk) | Trial::Quic { bulk, .. }, _, Some(seconds)) => {
                    bulk.duration = Duration::from_secs(seconds)
                }
                (Trial::Frames(length), _, Some(seconds)) => *length = Duration::from_secs(seconds),
                (Trial::Burst(burst), Some(count), _) => burst.count = count,
                (Trial::Household(household), _, Some(seconds)) => {
                    household.duration = Duration::from_secs(seconds)
                }
                _ => {}
            }
            let contenders = self.contenders(scenario, &trial);
            Cell::new(scenario, trial, contenders)
        });
        Ok(cells.filter(|cell| !cell.rows.is_empty()).collect())
    }

    pub(crate) fn trials(&self, scenario: &Scenario) -> Result<Vec<Trial>> {
        let mut workloads = Workload::many_flows(&self.household, self.burst);
        let mut choices = &self.workload[..];
        if !self.names_workloads() {
            workloads = scenario.workloads();
            if self.targets && self.scenarios.is_empty() && scenario.workload.is_none() {
                choices = &[
                    Choice::Failover,
                    Choice::Load,
                    Choice::Fairness,
                    Choice::Aggregation,
                ];
            }
        }
        let mut others = Vec::new();
        for &choice in choices {
            match choice {
                Choice::Size(size) => workloads.push(Workload::Objects(Objects::new(size))),
                Choice::Objects => {
                    let standard = Workload::standard().into_iter();
                    workloads.extend(standard.filter(|each| matches!(each, Workload::Objects(_))));
                }
                Choice::Bulk | Choice::Upload => workloads.push(Workload::Bulk(Bulk {
                    upload: choice == Choice::Upload,
                    ..Bulk::default()
                })),
                Choice::Failover => others.extend((0..scenario.paths.len()).flat_map(|path| {
                    Interrupted::ALL.map(|during| Trial::Failover { path, during })
                })),
                Choice::Piecemeal => others.extend(piecemeal_trials(scenario)),
                Choice::Aggregation => others.push(Trial::Aggregation),
                Choice::Call | Choice::Video => others.push(Trial::Household(Household {
                    fetches: 0,
                    calls: (choice == Choice::Call).into(),
                    videos: (choice == Choice::Video).into(),
                    ..Household::new(0, 0)
                })),
                Choice::Frames => others.push(Trial::Frames(Duration::from_secs(20))),
                Choice::Quic { upload } => others.push(Trial::Quic {
                    bulk: Bulk {
                        upload,
                        ..Bulk::default()
                    },
                    beside_tcp: false,
                }),
                Choice::Load => others.push(Trial::UnderLoad),
                Choice::Fairness => others.push(Trial::Fairness),
            }
        }
        let trials = workloads.into_iter().map(|workload| match workload {
            Workload::Objects(objects) => Ok(match scenario.origin {
                Some(origin) => Trial::Piecemeal(objects, origin),
                None => Trial::Objects(objects),
            }),
            Workload::Bulk(bulk) => Ok(Trial::Bulk(bulk)),
            Workload::Household(household) => Ok(Trial::Household(household)),
            Workload::Burst(burst) => Ok(Trial::Burst(burst)),
            other => bail!(
                "{}: only `sim` runs a {other}; choose another with --workload",
                scenario.name
            ),
        });
        trials.chain(others.into_iter().map(Ok)).collect()
    }

    fn contenders(&self, scenario: &Scenario, trial: &Trial) -> Vec<Contender> {
        let is_recorded = scenario.paths.iter().any(|path| path.trace.is_some());
        let kinds = match (&self.contenders[..], trial) {
            ([], Trial::Objects(_) | Trial::Aggregation) if self.targets && !is_recorded => &[
                Kind::Tcp,
                Kind::Linux,
                Kind::Mpstack,
                Kind::LinuxClient,
                Kind::LinuxServer,
            ][..],
            ([], _) if trial.has_datagrams() => &[Kind::Tcp, Kind::Mpstack],
            ([], _) if trial.is_from_lan() => &[Kind::Linux, Kind::Mpstack],
            ([], _) => &[Kind::Tcp, Kind::Linux, Kind::Mpstack],
            (chosen, _) => chosen,
        };
        let linux_cc = (self.linux_cc.as_deref())
            .or(scenario.cc.map(kernel_cc))
            .or_else(|| kernel_has_bbr().then_some("bbr"));
        let contender = |kind, only_path, settings| Contender {
            kind,
            only_path,
            settings,
            linux_cc: linux_cc.map(str::to_ascii_lowercase),
            split_head: self.split_head,
        };

        let mut contenders = Vec::new();
        for &kind in kinds {
            match (kind, trial) {
                (Kind::Tcp, Trial::Failover { .. } | Trial::Fairness | Trial::Aggregation) => {}
                (Kind::Tcp, _) => {
                    let paths = 0..scenario.paths.len();
                    contenders
                        .extend(paths.map(|path| contender(kind, Some(path), Settings::default())));
                }
                (Kind::Linux, _) => contenders.push(contender(kind, None, Settings::default())),
                _ => {
                    for scheduler in each_or(&self.scheduler, None) {
                        for cc in each_or(&self.cc, scenario.cc) {
                            let flags = self.daemon_flags.clone().unwrap_or_default();
                            contenders.push(contender(
                                kind,
                                None,
                                Settings {
                                    scheduler,
                                    cc,
                                    flags,
                                    program: self.mpstackd.clone(),
                                    datagrams: trial.has_datagrams(),
                                },
                            ));
                        }
                    }
                }
            }
        }
        contenders
    }
}

/// Objects of 1 MB that come at the links' rate: undeclared and declared, in clear and in TLS.
fn piecemeal_trials(scenario: &Scenario) -> [Trial; 4] {
    [(false, false), (false, true), (true, false), (true, true)].map(|(tls, declare)| {
        let origin = Origin {
            tls,
            declare,
            ..Origin::new(scenario.capacity_mbit(false))
        };
        Trial::Piecemeal(Objects::new(1_000_000), origin)
    })
}

fn each_or<T: Clone>(chosen: &[T], default: Option<T>) -> Vec<Option<T>> {
    match chosen {
        [] => vec![default],
        _ => chosen.iter().cloned().map(Some).collect(),
    }
}

fn kernel_has_bbr() -> bool {
    let available = fs::read_to_string("/proc/sys/net/ipv4/tcp_available_congestion_control");
    available.is_ok_and(|names| names.split_whitespace().any(|name| name == "bbr"))
}

/// With no scenario named, each special trial runs only on the links that its target is set for.
fn is_standard(trial: &Trial, scenario: &str) -> bool {
    match trial {
        Trial::Failover { .. } => scenario == "failover",
        Trial::UnderLoad => scenario == "dsl-bloated-lte",
        Trial::Fairness => scenario == "equal",
        Trial::Aggregation => scenario.starts_with("aggregation"),
        Trial::Objects(_) | Trial::Piecemeal(..) | Trial::Bulk(_) => {
            let is_for_households = ["home", "policed"].contains(&scenario);
            !is_for_households && BUILT_IN.iter().any(|&(name, _)| name == scenario)
        }
        Trial::Household(_)
        | Trial::Burst(_)
        | Trial::StoppedReaders
        | Trial::Uploader
        | Trial::Frames(_)
        | Trial::Quic { .. } => scenario == "home",
    }
}

/// 10 + 10 and 10 + 3 Mbit/s, with one-way delays of 1 and 25 ms in either order.
fn aggregation_pairs() -> [Scenario; 3] {
    let pairs = [
        ("equal", 2.0, 10.0, 50.0),
        ("slow-far", 2.0, 3.0, 50.0),
        ("slow-near", 50.0, 3.0, 2.0),
    ];
    pairs.map(|(name, first_rtt, second_mbit, second_rtt)| {
        let paths = vec![
            PathSpec::new("a", 10.0, first_rtt),
            PathSpec::new("b", second_mbit, second_rtt),
        ];
        Scenario::new(format!("aggregation-{name}"), paths)
    })
}

/// Two cellular links, which have deep queues.
fn trace_pair(files: &[PathBuf]) -> Result<Scenario> {
    let mut paths = Vec::new();
    for (file, rtt_ms) in files.iter().zip([40.0, 60.0]) {
        let trace = read_trace(file)?;
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        let steady = PathSpec::new(name, trace.mean_mbit(), rtt_ms);
        paths.push(PathSpec {
            trace: Some(trace),
            queue_ms: 500.0,
            ..steady
        });
    }
    let objects = Objects {
        count: 100,
        ..Objects::new(60_000)
    };
    Ok(Scenario {
        workload: Some(Workload::Objects(objects)),
        ..Scenario::new(format!("{}+{}", paths[0].name, paths[1].name), paths)
    })
}
