//! The named cases of `--case`: loads of many flows, each with its links and its bounds.

use std::time::Duration;

use super::bounds::{self, Bound};
use super::contender::Kind;
use super::trial::Trial;
use crate::scenario::{Action, Burst, Event, Household, PathSpec, Rival, Scenario};

/// The time at which a link changes, when the flows have long reached its first rate.
const CHANGE: Duration = Duration::from_secs(4);
/// The daemons' `--max-memory` beside stopped readers.
const SMALL_MEMORY_MIB: u32 = 32;

#[derive(Clone)]
pub struct Case {
    /// Its name is the case's.
    pub scenario: Scenario,
    pub trial: Trial,
    pub contenders: &'static [Kind],
    /// For both daemons.
    pub flags: String,
    pub bounds: Vec<Bound>,
}

pub fn all() -> Vec<Case> {
    let mut cases = at_home();
    cases.extend(on_hard_links());
    cases.extend(of_buffers());
    cases
}

/// A case's name as it is spelt here, or `all`.
pub fn parse_name(text: &str) -> Result<String, String> {
    let names = all().into_iter().map(|case| case.scenario.name);
    let names: Vec<_> = names.chain(["all".into()]).collect();
    let name = names
        .iter()
        .find(|name| name.eq_ignore_ascii_case(text.trim()));
    (name.cloned()).ok_or_else(|| format!("the cases are {}", names.join(", ")))
}

fn at_home() -> Vec<Case> {
    let home = |name: &str, trial, bounds| Case::new(name, built_in("home"), trial, bounds);
    let household = |downloads, uploads| Trial::Household(Household::new(downloads, uploads));
    let responsive = |within_ms| {
        [
            bounds::chat_within(within_ms),
            bounds::fetch(160.0),
            bounds::dropped(1.0),
            bounds::jain(0.9),
        ]
    };
    let downloads = [1, 8, 32, 128].map(|count| {
        let bounds = [&[bounds::down(88.0)][..], &responsive(25.0)].concat();
        home(&format!("home-{count}"), household(count, 0), bounds)
    });
    let both_ways = [
        &[bounds::down(80.0), bounds::up(65.0)][..],
        &responsive(40.0),
    ]
    .concat();
    let others = [
        home("home-8+4", household(8, 4), both_ways),
        home(
            "burst",
            Trial::Burst(Burst::default()),
            vec![bounds::near_the_limit()],
        ),
        Case {
            contenders: &[Kind::Linux, Kind::Forward, Kind::LinuxClient],
            ..home("no-tunnel", household(32, 0), bounds::no_worse_than_linux())
        },
    ];
    downloads.into_iter().chain(others).collect()
}

fn on_hard_links() -> Vec<Case> {
    let timed = |downloads, settle, seconds| {
        Trial::Household(Household {
            fetches: 0,
            settle,
            duration: Duration::from_secs(seconds),
            ..Household::new(downloads, 0)
        })
    };
    let after_change = || timed(1, CHANGE + Duration::from_secs(1), 7);
    let full = || vec![bounds::down(88.0), bounds::dropped(5.0)];
    let one_link = |mbit, queue_ms| {
        let path = PathSpec {
            queue_ms,
            ..PathSpec::new("a", mbit, 20.0)
        };
        Scenario::new("", vec![path])
    };
    let half_lost = |name, path: usize| {
        let scenario = changed(failover_pair(), path, Action::Loss(0.5));
        let good_link = Scenario::new("", vec![scenario.paths[1 - path].clone()]);
        let bound = bounds::down_mbit(0.95 * good_link.capacity_mbit(false));
        Case::new(name, scenario, after_change(), vec![bound])
    };
    let collapse = |name, path: usize| {
        let home = built_in("home");
        let action = Action::Rates {
            down_mbit: Some(home.paths[path].rate_mbit / 20.0),
            up_mbit: home.paths[path].up_mbit.map(|mbit| mbit / 20.0),
            keep_queue: true,
        };
        let (scenario, trial) = (changed(home, path, action), timed(8, CHANGE, 22));
        Case::new(name, scenario, trial, vec![bounds::stall_as_linux()])
    };
    let contested = Scenario {
        rivals: vec![Rival {
            path: 0,
            upload: false,
            start: Duration::ZERO,
        }],
        ..one_link(30.0, 100.0)
    };
    let falling = changed(one_link(100.0, 5.0), 0, Action::Rate(20.0));
    vec![
        Case::new("policed", built_in("policed"), after_change(), full()),
        Case::new("rate-falls", falling, after_change(), full()),
        half_lost("first-half-lost", 0),
        half_lost("second-half-lost", 1),
        collapse("first-collapses", 0),
        collapse("second-collapses", 1),
        Case::new(
            "rival",
            contested,
            timed(8, Duration::from_secs(5), 15),
            bounds::beside_rival(30.0, 75.0),
        ),
    ]
}

fn of_buffers() -> Vec<Case> {
    let pair = |first, second| {
        let paths = vec![
            PathSpec::new("a", first, 20.0),
            PathSpec::new("b", second, 40.0),
        ];
        Scenario::new("", paths)
    };
    let uploads = Trial::Household(Household {
        fetches: 0,
        ..Household::new(0, 100)
    });
    let within_limit = bounds::within_max_memory(SMALL_MEMORY_MIB);
    vec![
        Case::new(
            "uploads",
            pair(4.0, 2.0),
            uploads,
            vec![bounds::client_memory(32.0)],
        ),
        Case {
            flags: format!("--max-memory {SMALL_MEMORY_MIB}"),
            ..Case::new(
                "stopped-readers",
                pair(150.0, 150.0),
                Trial::StoppedReaders,
                within_limit,
            )
        },
        Case::new(
            "uploader",
            pair(1.0, 1.0),
            Trial::Uploader,
            vec![bounds::ahead(3.0)],
        ),
    ]
}

impl Case {
    fn new(name: &str, scenario: Scenario, trial: Trial, bounds: Vec<Bound>) -> Self {
        Self {
            scenario: Scenario {
                name: name.into(),
                ..scenario
            },
            trial,
            contenders: &[Kind::Linux, Kind::Mpstack],
            flags: String::new(),
            bounds,
        }
    }
}

pub fn failover_pair() -> Scenario {
    let paths = vec![
        PathSpec::new("a", 50.0, 20.0),
        PathSpec::new("b", 30.0, 60.0),
    ];
    Scenario::new("failover", paths)
}

fn built_in(name: &str) -> Scenario {
    Scenario::built_in(name).expect("the scenario is built in")
}

fn changed(mut scenario: Scenario, path: usize, action: Action) -> Scenario {
    scenario.events.push(Event {
        at: CHANGE,
        path,
        action,
    });
    scenario
}
