//! The named cases of `--case`: loads from a LAN, each with its links and its bounds. The bounds
//! are the project's own targets, listed in `docs/live-lab.md`.

use std::time::Duration;

use super::bounds::{self, Bound};
use super::contender::Kind;
use super::trial::Trial;
use crate::scenario::{Action, Bulk, Burst, Event, Household, PathSpec, Rival, Scenario};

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
    cases.extend(of_calls());
    cases.extend(of_quic());
    cases
}

/// Parses a value of `--case`, which must select at least one case.
pub fn parse_name(text: &str) -> Result<String, String> {
    let (word, cases) = (text.trim().to_ascii_lowercase(), all());
    if cases.iter().any(|case| case.answers_to(&word)) {
        return Ok(word);
    }
    let names: Vec<_> = cases.into_iter().map(|case| case.scenario.name).collect();
    Err(format!(
        "the cases are {}; or tcp, datagrams or all",
        names.join(", ")
    ))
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

fn of_calls() -> Vec<Case> {
    let alone = Household {
        fetches: 0,
        settle: CHANGE / 2,
        ..Household::new(0, 0)
    };
    let with_call = |household: &Household| Household {
        calls: 1,
        ..household.clone()
    };
    let case = |name, scenario, household, lost_percent, more: &[Bound]| Case {
        contenders: &[Kind::Tcp, Kind::Mpstack],
        ..Case::new(
            name,
            scenario,
            Trial::Household(household),
            [&bounds::delivered(lost_percent), more].concat(),
        )
    };
    let cut = |name, path| Case {
        // Plain TCP's chat would not survive the cut. Linux's does, and its call takes the default
        // route, which gives the baseline.
        contenders: &[Kind::Linux, Kind::Mpstack],
        ..case(
            name,
            changed(built_in("home"), path, Action::Cut),
            with_call(&alone),
            0.0,
            &[bounds::gap(80.0)],
        )
    };
    let mut lossy = built_in("home");
    lossy.paths.iter_mut().for_each(|path| path.loss = 0.03);
    // A loss of under 0.5% shows only over some thousand datagrams.
    let long = |household| Household {
        duration: Duration::from_secs(30),
        ..with_call(household)
    };
    let busy = Household::new(8, 4);
    let video = Household {
        videos: 1,
        ..alone.clone()
    };
    vec![
        cut("call-first-cut", 0),
        cut("call-second-cut", 1),
        case("call-lossy", lossy, long(&alone), 0.5, &[bounds::p99(60.0)]),
        case(
            "call-loaded",
            built_in("home"),
            long(&busy),
            0.3,
            &[bounds::p99(60.0), bounds::down(80.0)],
        ),
        case(
            "video",
            built_in("home"),
            video,
            0.5,
            &[bounds::p99(90.0), bounds::reordered(1.0)],
        ),
    ]
}

fn of_quic() -> Vec<Case> {
    let trial = |upload, beside_tcp| Trial::Quic {
        bulk: Bulk {
            upload,
            ..Bulk::default()
        },
        beside_tcp,
    };
    let mut cases = Vec::new();
    for (way, upload) in [("down", false), ("up", true)] {
        for scenario in Scenario::all_built_in() {
            let mut bounds = vec![bounds::quic_as_best_link(0.95)];
            if ["home", "equal", "lossy-wifi-lte"].contains(&scenario.name.as_str()) {
                bounds.push(bounds::quic_mbit(0.75 * scenario.capacity_mbit(upload)));
            }
            let name = format!("quic-{way}-{}", scenario.name);
            cases.push(Case {
                contenders: &[Kind::Tcp, Kind::Mpstack],
                ..Case::new(&name, scenario, trial(upload, false), bounds)
            });
        }
    }
    let shares = bounds::quic_beside_tcp(35.0, 65.0);
    cases.push(Case {
        contenders: &[Kind::Mpstack],
        ..Case::new(
            "quic-beside-tcp",
            built_in("home"),
            trial(false, true),
            shares,
        )
    });
    cases
}

impl Case {
    /// Whether the word is its name, its name up to a hyphen, its kind of traffic, or `all`.
    pub fn answers_to(&self, word: &str) -> bool {
        let kind = if self.trial.has_datagrams() {
            "datagrams"
        } else {
            "tcp"
        };
        let rest = self.scenario.name.strip_prefix(word);
        [kind, "all"].contains(&word)
            || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    }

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
