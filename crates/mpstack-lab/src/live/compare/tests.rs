use clap::Parser;

use super::plan::Choice;
use super::*;
use crate::live::testbed::live_test;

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
fn the_default_is_four_workloads_on_six_scenarios() {
    let cells = plan("").unwrap();
    assert_eq!(cells.len(), 24);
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
