//! The papers' conditions and piecemeal objects, as scenario files state them.

use super::{Folder, assert_near};

const NEAR_FAR: &str = "
[[path]]
rate_mbit = 100
rtt_ms = 10
[[path]]
rate_mbit = 100
rtt_ms = 100
queue_ms = 100
";

fn mean_ms(folder: &Folder, scheduler: &str, scenario: &str) -> f64 {
    folder.write("scenario.toml", scenario);
    let report = folder.json(&format!("sim scenario.toml --scheduler {scheduler}"));
    report["results"][0]["mean_ms"].as_f64().unwrap()
}

#[test]
fn declaring_a_piecemeal_object_pays_unless_the_near_path_keeps_up_and_guessing_it_does_in_tls() {
    let folder = Folder::new();
    for scheduler in ["auto", "sos"] {
        // A far path that joins after the first object has never been measured.
        let late_join = "[tcp]\nwait_for_joins = false";
        for (origin, most) in [
            (late_join, 0.85),
            ("", 0.85),
            ("rate_mbit = 80", 1.01),
            ("tls = true", 0.9),
            ("tls = true\nrate_mbit = 80", 1.01),
        ] {
            let [declared, undeclared] = [true, false].map(|declare| {
                let workload = "[workload]\nsize = 1000000\ncount = 4\nwarm = 5";
                let origin = format!("[origin]\ndeclare = {declare}\n{origin}");
                mean_ms(
                    &folder,
                    scheduler,
                    &format!("{NEAR_FAR}{workload}\n{origin}"),
                )
            });
            assert!(
                declared <= most * undeclared,
                "{scheduler} with {origin:?}: {declared} and {undeclared} ms"
            );
        }
    }
}

#[test]
fn declared_sizes_pay_on_links_that_send_in_grants() {
    let folder = Folder::new();
    for (near, far) in [(0, 1), (0, 5), (0, 8), (5, 0), (3, 3)] {
        let links = NEAR_FAR.replacen(
            "rtt_ms = 10\n",
            &format!("rtt_ms = 10\ngrant_ms = {near}\n"),
            1,
        );
        for scheduler in ["auto", "sos"] {
            let [declared, undeclared] = [true, false].map(|declare| {
                let workload = "[workload]\nsize = 1000000\ncount = 6\nwarm = 5";
                let scenario =
                    format!("{links}grant_ms = {far}\n{workload}\n[origin]\ndeclare = {declare}");
                mean_ms(&folder, scheduler, &scenario)
            });
            assert!(
                declared <= 0.88 * undeclared,
                "{scheduler}, {near} and {far} ms: {declared} and {undeclared} ms"
            );
        }
    }
}

#[test]
fn an_origin_sets_the_pace_and_needs_objects() {
    let folder = Folder::new();
    let with = |workload| format!("{NEAR_FAR}[workload]\n{workload}\n[origin]\nrate_mbit = 8");
    // 100 ms to write it, and a round trip.
    assert_near(
        &folder.simulate(&with("size = 100000"))["mean_ms"],
        110.0,
        0.03,
    );
    folder.write("bulk.toml", with("kind = 'bulk'"));
    let error = folder.run("sim bulk.toml").unwrap_err();
    assert!(error.contains("bulk.toml:11: [origin] needs"), "{error}");
}

#[test]
fn small_queues_push_minrtt_onto_the_far_path_and_linux_buffers_start_small() {
    let folder = Folder::new();
    let time = |size: u32, tcp: &str| {
        let workload = format!("[workload]\nsize = {size}\ncount = 1\nwarm = 0\nrequest = false");
        let scenario = format!("cc = 'reno'{NEAR_FAR}{workload}\n[tcp]\npacing = false\n{tcp}");
        mean_ms(&folder, "minrtt", &scenario)
    };
    assert!(time(14_000, "") < 10.0 && time(14_000, "small_queues = true") > 50.0);

    // The far path holds up a window of 58 kB, and later ones that are larger. A longer object would
    // overflow the near path's queue, and the repair would hide that.
    let (own, linux) = (time(1_000_000, ""), time(1_000_000, "linux_buffers = true"));
    assert!(
        linux > 1.1 * own && linux < 2.5 * own,
        "{linux} and {own} ms"
    );
}

#[test]
fn reproduce_takes_its_conditions_from_a_file_and_compare_refuses_them() {
    let folder = Folder::new();
    folder.write("old.toml", format!("{NEAR_FAR}[tcp]\npacing = false"));
    let error = folder.run("compare old.toml").unwrap_err();
    assert!(error.contains("only `sim` runs a [tcp] table"), "{error}");

    folder.write("typo.toml", format!("{NEAR_FAR}[tcp]\npace = false"));
    let error = folder
        .run("reproduce sos --conditions typo.toml")
        .unwrap_err();
    assert!(
        error.contains("typo.toml:10: unknown key `pace`"),
        "{error}"
    );
}
