//! Many flows at once, simulated and live.

use mpstack_lab::live::testbed::live_test;
use serde_json::Value;

use crate::{Folder, assert_near};

const STORED: &str = include_str!("../stored/household.toml");
const LINK: &str = "[[path]]\nname = 'a'\nrate_mbit = 10\nup_mbit = 2\nrtt_ms = 40\n";
/// What that link carries in Mbit/s, with 1,420 bytes to a frame.
const DOWN: f64 = 10.0 * 1420.0 / 1514.0;

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

#[test]
fn one_transfer_fills_its_direction_and_delays_the_chat() {
    let folder = Folder::new();
    for (load, key, mbit) in [("downloads", "down", DOWN), ("uploads", "up", DOWN / 5.0)] {
        let result = folder.simulate(&format!(
            "cc = 'reno'\n{LINK}queue_ms = 200\n[workload]\n{load} = 1\nfetches = 0"
        ));
        assert_near(&result[format!("{key}_mbit")], mbit, 0.06);
        assert_near(&result[format!("{key}_share")], 1.0, 0.06);
        assert_near(&result["idle_ms"], 41.4, 0.02);
        let p95 = number(&result["chat_p95_ms"]);
        assert!(p95 > 50.0 && result["fetch_p50_ms"].is_null(), "{result}");
    }
}

#[test]
fn a_policer_holds_the_rate_and_its_drops_count() {
    let result = Folder::new().simulate(&format!(
        "cc = 'reno'\n{LINK}policer_mbit = 2\npolicer_bytes = 30000\n[workload]\ndownloads = 4"
    ));
    assert!(number(&result["allowed_share"]) < 1.05, "{result}");
    assert!(number(&result["down_mbit"]) < DOWN / 5.0, "{result}");
    assert!(number(&result["dropped"]) > 0.001, "{result}");
}

#[test]
fn a_cut_shows_as_a_stall_and_an_unanswered_chat_counts() {
    let result = Folder::new().simulate(&format!(
        "{LINK}[[event]]\nat_s = 1.9\npath = 'a'\naction = 'cut'\n\
         [workload]\ndownloads = 2\nsettle_s = 2\nseconds = 3"
    ));
    for key in ["longest_stall_ms", "chat_p95_ms"] {
        assert_near(&result[key], 3100.0, 0.05);
    }
    assert!(result["down_mbit"] == 0.0 && number(&result["fetch_p50_ms"]) > 1000.0);
}

#[test]
fn rivals_and_clients_divide_the_link_between_them() {
    let result = Folder::new().simulate(&format!(
        "cc = 'cubic'\n{LINK}[[rival]]\npath = 'a'\n[[client]]\n\
         [workload]\ndownloads = 1\nfetches = 0\nseconds = 30"
    ));
    let (ours, rival) = (number(&result["down_mbit"]), number(&result["rival_share"]));
    assert_near(&(ours / (1.0 - rival)).into(), DOWN, 0.05);
    assert!((0.1..0.6).contains(&rival), "{result}");
    assert_near(&result["client_shares"][1], 0.5, 0.5);
}

#[test]
fn a_burst_is_no_faster_than_its_limit_and_has_a_log_of_the_links() {
    let folder = Folder::new();
    let result = &folder.json("sim home --burst 40")["results"][0];
    assert_near(&result["limit_ms"], 175.0, 0.01);
    assert!(
        (175.0..700.0).contains(&number(&result["mean_ms"])),
        "{result}"
    );
    assert_eq!(result["bytes"], 5 * 40 * 30_000);

    folder.write("s.toml", format!("{LINK}[workload]\nseconds = 3"));
    let text = folder.run("sim s.toml --links").unwrap();
    let line = text.lines().find(|line| line.trim().starts_with("2.0 |"));
    let mbit = line.unwrap().split_whitespace().nth(2).unwrap();
    assert_near(&mbit.parse().unwrap(), 10.0, 0.3);
}

#[test]
fn calls_and_videos_come_back_unless_the_links_cannot_carry_them() {
    let folder = Folder::new();
    let light = folder.simulate(include_str!("../stored/calls.toml"));
    for kind in ["calls", "videos"] {
        assert!(
            light[kind]["lost"] == 0.0 && light[kind]["faulty"] == 0,
            "{light}"
        );
        assert!(
            (40.0..70.0).contains(&number(&light[kind]["p50_ms"])),
            "{light}"
        );
    }
    let heavy = folder.simulate(&format!(
        "{LINK}[workload]\ndownloads = 0\nfetches = 0\nvideos = 1\nvideo_mbit = 8\nseconds = 3"
    ));
    assert!(
        (0.75..0.95).contains(&number(&heavy["videos"]["lost"])),
        "{heavy}"
    );
    assert!(heavy["calls"].is_null());
}

#[test]
fn a_stored_household_opens_whole_and_repeats() {
    let folder = Folder::new();
    let result = folder.simulate(STORED);
    assert_eq!(result["workload"], "household of 3 down, 2 up");
    assert!(
        (0.3..1.1).contains(&number(&result["allowed_share"])),
        "{result}"
    );
    assert!(number(&result["rival_share"]) > 0.0 && number(&result["client_shares"][1]) > 0.0);
    assert_eq!(result, folder.simulate(STORED));
}

#[test]
fn a_random_household_gives_the_same_figures_as_a_scenario_file() {
    let folder = Folder::new();
    let flags = "sweep --group households --sets 1 --seed 1";
    let verdicts = folder.json(flags)["households"][0].take();
    let verdict = &verdicts["households"][0];
    let text = folder.run(&format!("{flags} --show household-0")).unwrap();
    let alone = folder.simulate(&text);
    for key in ["allowed_share", "dropped", "chat_p95_ms"] {
        assert_eq!(verdict[key], alone[key]);
    }
    let baseline = folder.json("sim scenario.toml --cc bbr --independent");
    let baseline = &baseline["results"][0]["chat_p95_ms"];
    assert_eq!(&verdict["independent_p95_ms"], baseline);
    let passes = number(&alone["allowed_share"]) >= 0.85
        && number(&alone["dropped"]) < 0.03
        && number(&alone["chat_p95_ms"]) <= number(baseline);
    assert_eq!(verdicts["passed"], f64::from(passes));
}

/// A busy machine can only make these slower, so the bounds hold on any.
#[test]
fn linux_runs_a_household_on_the_emulated_links() {
    live_test(|| {
        let folder = Folder::new();
        folder.write("s.toml", STORED);
        let result = folder.json("compare s.toml --contenders linux")["results"][0].take();
        let within = |value: &Value, most: f64| number(value) > 0.0 && number(value) < most;
        assert!(
            within(&result["down_mbit"], 16.0) && within(&result["up_mbit"], 4.0),
            "{result}"
        );
        assert!(
            within(&result["rival_share"], 1.0) && within(&result["dropped"], 1.0),
            "{result}"
        );
        assert!(within(&result["client_shares"][1], 1.0), "{result}");
        assert!(number(&result["idle_ms"]) > 20.0 && number(&result["fetch_p50_ms"]) > 40.0);
        assert!(number(&result["client_peak_mb"]) > 1.0, "{result}");
        Ok(())
    });
}
