use std::time::Duration;

use clap::Parser;

use super::args::Choice;
use super::trial::Measurement;
use super::*;
use crate::household::{Figures, Record};
use crate::live::testbed::live_test;
use crate::scenario::{Action, Event};

fn plan(arguments: &str) -> Result<Vec<Cell>> {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: CompareArgs,
    }
    let words = ["compare"].into_iter().chain(arguments.split_whitespace());
    Command::try_parse_from(words)?.args.plan()
}

fn labels(cell: &Cell) -> Vec<String> {
    let rows = cell.rows.iter();
    rows.map(|row| row.contender.label(&cell.scenario))
        .collect()
}

#[test]
fn the_default_is_four_workloads_on_six_scenarios_and_three_cases() {
    let cells = plan("").unwrap();
    assert_eq!(cells.len(), 27);
    assert_eq!(
        labels(&cells[0]),
        ["TCP on a", "TCP on b", "Linux MPTCP", "mpstack"]
    );
}

#[test]
fn every_scheduler_meets_every_congestion_control() {
    let cells = plan("equal --contenders mpstack --scheduler STTF,sos --cc reno,BBR").unwrap();
    let expected = ["sttf reno", "sttf bbr", "sos reno", "sos bbr"];
    assert_eq!(
        labels(&cells[0]),
        expected.map(|name| format!("mpstack {name}"))
    );
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for text in ["150000", "150k", "150kB", "0.15M"] {
        assert_eq!(text.parse(), Ok(Choice::Size(150_000)));
    }
    for text in ["0", "-1", "nan", "11G", "bluk", ""] {
        assert!(text.parse::<Choice>().is_err(), "{text}");
    }
    assert!(plan("equal --contenders tcp --workload failover").is_err());
}

#[test]
fn cases_run_singly_and_bring_their_own_contenders() {
    let cells = plan("--case HOME-32,no-tunnel").unwrap();
    assert_eq!(cells.len(), 2);
    assert_eq!(labels(&cells[0]), ["Linux MPTCP", "mpstack"]);
    assert_eq!(
        labels(&cells[1])[1..],
        ["mpstack, no tunnel", "mpstack, Linux client"]
    );
    assert_eq!(
        labels(&plan("--case rival --contenders mpstack").unwrap()[0]),
        ["mpstack"]
    );
    let count = |word| plan(&format!("--case {word}")).unwrap().len();
    assert_eq!(["home-8", "home", "quic-up"].map(count), [1, 5, 8]);
    assert_eq!(count("tcp") + count("datagrams"), count("all"));
    let error = plan("--case home-33").err().unwrap().to_string();
    assert!(error.contains("the cases are home-1, home-8"), "{error}");
}

#[test]
fn a_case_is_judged_against_linux_and_missed_if_it_failed() {
    let misses = |ours: Option<f64>| {
        let mut cells = plan("--case first-collapses").unwrap();
        let Cell {
            scenario,
            trial: Trial::Household(household),
            rows,
            ..
        } = &mut cells[0]
        else {
            panic!("it is no household");
        };
        for (row, stall_s) in rows.iter_mut().zip([Some(6.0), ours]) {
            let measure = |stall_s| {
                let record = Record {
                    flow_bytes: vec![Default::default()],
                    longest_stall: Duration::from_secs_f64(stall_s),
                    ..Record::default()
                };
                Measurement {
                    household: Some(Figures::new(scenario, household, &[&record])),
                    ..Measurement::default()
                }
            };
            row.outcome = stall_s.map(measure).ok_or_else(String::new);
        }
        targets::check(&cells)
            .iter()
            .filter(|check| !check.met)
            .count()
    };
    assert_eq!([Some(5.9), Some(6.1), None].map(misses), [0, 1, 1]);
}

/// A busy machine can only make these slower, so the bounds hold on any.
#[test]
fn nothing_is_measured_faster_than_the_links_allow() {
    live_test(|| {
        let mut cells =
            plan("wifi-3g --contenders tcp,linux --workload 22k,bulk --count 3 --seconds 1")?;
        measure(&mut cells, usize::MAX, Trial::run)?;
        let rows = results::to_json(&cells);
        assert_eq!(rows.len(), 6);
        assert_eq!(plot::to_svg(&cells)?.matches(" ms\n").count(), 3);
        for row in &rows {
            let figure = |name: &str| row[name].as_f64();
            let is_plausible = match figure("limit_ms") {
                Some(limit) => figure("mean_ms") > Some(0.98 * limit),
                None => figure("goodput_mbit").is_some_and(|mbit| mbit > 0.0 && mbit < 58.0),
            };
            assert!(is_plausible, "{row}");
        }
        assert_eq!(
            rows[1]["path_bytes"][0], 0,
            "TCP on the second link used the first"
        );
        Ok(())
    });
}

/// A busy machine can only lose more and take longer, so the bounds hold on any.
#[test]
fn a_call_and_quic_cross_one_link_and_show_its_faults() {
    live_test(|| {
        let mut cells = plan("home --contenders tcp --workload call,quic-upload --seconds 2")?;
        for cell in &mut cells {
            cell.rows.remove(0);
            if let Trial::Household(household) = &mut cell.trial {
                household.settle = Duration::ZERO;
                cell.scenario.events.push(Event {
                    at: Duration::from_secs(1),
                    path: 1,
                    action: Action::Cut,
                });
            }
        }
        measure(&mut cells, usize::MAX, Trial::run)?;
        let rows = results::to_json(&cells);
        assert_eq!(rows[0]["contender"], "lte alone");
        let call = |name: &str| rows[0]["calls"][name].as_f64();
        assert!(
            call("lost") > Some(0.1) && call("p50_ms") > Some(50.0),
            "{}",
            rows[0]
        );
        assert!(call("longest_gap_ms") > Some(200.0) && call("faulty") == Some(0.0));
        let mbit = rows[1]["goodput_mbit"].as_f64();
        assert!(mbit > Some(0.0) && mbit < Some(15.0), "{}", rows[1]);
        Ok(())
    });
}

#[test]
fn a_piecemeal_object_arrives_whole_and_no_sooner_than_it_is_written() {
    live_test(|| {
        let mut cells = plan("near-far --contenders linux --workload piecemeal --count 1")?;
        for cell in &mut cells {
            if let Trial::Piecemeal(objects, origin) = &mut cell.trial {
                (objects.size, objects.warm, origin.rate_mbit) = (100_000, 0, 4.0);
            }
        }
        measure(&mut cells, usize::MAX, Trial::run)?;
        let rows = results::to_json(&cells);
        assert_eq!(rows.len(), 4);
        for row in &rows {
            assert!(row["mean_ms"].as_f64() > Some(195.0), "{row}");
        }
        Ok(())
    });
}
