//! Figures that can be worked out by hand, and the other outputs.

use crate::{Folder, assert_near};

const ONE_PATH: &str = "[[path]]\nname = 'a'\nrate_mbit = 10\nrtt_ms = 40\n";
const SECOND_PATH: &str = "[[path]]\nname = 'b'\nrate_mbit = 5\nrtt_ms = 40\n";
/// Of a frame, at the least.
const PAYLOAD: f64 = 1420.0 / 1514.0;

#[test]
fn a_small_object_takes_a_round_trip_or_half_of_one() {
    let folder = Folder::new();
    for (keys, expected) in [
        ("", 41.0),
        ("request = false", 20.9),
        ("kind = 'upload'", 20.9),
    ] {
        let result = folder.simulate(&format!(
            "{ONE_PATH}[workload]\nsize = 1000\ncount = 4\n{keys}"
        ));
        for key in ["mean_ms", "p50_ms", "p95_ms", "limit_ms"] {
            assert_near(&result[key], expected, 0.01);
        }
        assert_eq!(result["path_bytes"][0], 4000);
    }
}

#[test]
fn bulk_fills_the_paths_in_proportion() {
    let folder = Folder::new();
    for kind in ["bulk", "upload"] {
        let result = folder.simulate(&format!(
            "{ONE_PATH}{SECOND_PATH}[workload]\nkind = '{kind}'\nseconds = 8"
        ));
        assert_near(&result["goodput_mbit"], 15.0 * PAYLOAD, 0.05);
        assert_near(
            &result["path_bytes"][0],
            2.0 * result["path_bytes"][1].as_f64().unwrap(),
            0.1,
        );
    }
}

#[test]
fn goodput_never_exceeds_what_the_links_carry() {
    let folder = Folder::new();
    let paths = folder.run("scenarios near-far").unwrap();
    folder.write(
        "s.toml",
        format!("{paths}[workload]\nkind = 'bulk'\nseconds = 4"),
    );
    for result in folder.json("sim s.toml --scheduler minrtt,sttf")["results"]
        .as_array()
        .unwrap()
    {
        assert!(
            (170.0..190.0).contains(&result["goodput_mbit"].as_f64().unwrap()),
            "{result}"
        );
    }
}

#[test]
fn events_and_traces_change_the_rate() {
    let folder = Folder::new();
    let bulk = "[workload]\nkind = 'bulk'\nseconds = 10\n";
    let event = |at, action| format!("[[event]]\nat_s = {at}\npath = 'a'\naction = {action}\n");

    let slowed = folder.simulate(&[ONE_PATH, &event(5, "'rate'\nrate_mbit = 2"), bulk].concat());
    assert_near(&slowed["goodput_mbit"], 6.0 * PAYLOAD, 0.07);
    let cut = folder.simulate(&[ONE_PATH, SECOND_PATH, &event(5, "'cut'"), bulk].concat());
    assert_near(&cut["goodput_mbit"], 10.0 * PAYLOAD, 0.1);
    let mended =
        folder.simulate(&[ONE_PATH, &event(2, "'cut'"), &event(4, "'mend'"), bulk].concat());
    assert!(
        (2000.0..4000.0).contains(&mended["longest_gap_ms"].as_f64().unwrap()),
        "{mended}"
    );

    folder.write("link.trace", "2\n");
    let traced = folder.simulate(&format!(
        "[[path]]\ntrace = 'link.trace'\nrtt_ms = 20\n{bulk}"
    ));
    assert_near(&traced["goodput_mbit"], 6.0 * 1420.0 / 1500.0, 0.05);
}

#[test]
fn a_page_takes_as_many_round_trips_as_its_requests_need() {
    let folder = Folder::new();
    let sizes = format!("sizes = {:?}", [100; 13]);
    for (keys, round_trips) in [
        ("kind = 'page'", 2.0),
        ("kind = 'parallel'", 3.0),
        ("kind = 'page'\noutstanding = 3", 5.0),
    ] {
        let result = folder.simulate(&format!("{ONE_PATH}[workload]\n{keys}\n{sizes}"));
        assert_near(&result["mean_ms"], round_trips * 41.0, 0.04);
        assert_near(&result["object_mean_ms"], 41.0, 0.04);
    }
}

#[test]
fn video_settles_near_the_links_rate() {
    let scenario = "[[path]]\nrate_mbit = 2\nrtt_ms = 40\n[workload]\nkind = 'dash'\nseconds = 200";
    let result = Folder::new().simulate(scenario);
    assert_near(&result["bitrate_mbit"], 2.0 * PAYLOAD * 0.93, 0.1);
    assert_eq!(result["samples"], 40);
}

#[test]
fn output_repeats_byte_for_byte_and_seeds_differ() {
    let folder = Folder::new();
    folder.write(
        "s.toml",
        format!("{ONE_PATH}loss = 0.03\n{SECOND_PATH}[workload]\nsize = 50000"),
    );
    let run = |flags: &str| {
        let out = folder.run(&format!(
            "sim s.toml --scheduler minrtt,sttf --json --html r.html{flags}"
        ));
        (out.unwrap(), folder.read("r.html"))
    };
    assert!(run("") == run("") && run("") != run(" --seed 9"));

    let plain = folder.json("sim s.toml --scheduler minrtt,sttf");
    assert_eq!(
        plain,
        serde_json::from_str::<serde_json::Value>(&run("").0).unwrap()
    );
    assert_eq!(plain["results"][1]["samples"], 150);
    assert!(plain["results"][1]["mean_ci_ms"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_paths_name_stays_text_in_the_report_and_the_terminal() {
    let folder = Folder::new();
    let path = ONE_PATH.replace("'a'", r#""<script>\u001b&""#);
    folder.write(
        "s.toml",
        format!("{path}[workload]\nsize = 50000\ncount = 2"),
    );
    let table = folder.run("sim s.toml --tcp --html r.html").unwrap();
    let page = String::from_utf8(folder.read("r.html")).unwrap();
    assert!(table.contains("tcp:<script>") && !table.contains('\u{1b}'));
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script"));
    assert_eq!(page.matches("<svg").count(), 1 + 2 * 4);
}

#[test]
fn each_scheduler_gets_a_capture_with_all_its_packets() {
    let folder = Folder::new();
    folder.write(
        "s.toml",
        format!("{ONE_PATH}[workload]\nsize = 100000\ncount = 1\nwarm = 0"),
    );
    folder
        .run("sim s.toml --scheduler minrtt,sttf --pcap out.pcap")
        .unwrap();
    for name in ["out-minrtt.pcap", "out-sttf.pcap"] {
        let capture = folder.read(name);
        // After the file's header and the record's comes the client's SYN.
        let first = &capture[24 + 16..];
        assert!(
            mpstack_sim::Segment::parse(first)
                .unwrap()
                .has(mpstack_sim::Segment::SYN)
        );
        assert!((100_000..120_000).contains(&capture.len()));
    }
}

#[test]
fn a_run_that_cannot_finish_is_an_error() {
    let folder = Folder::new();
    let cut = "[[event]]\nat_s = 1\npath = 'a'\naction = 'cut'\n";
    folder.write("s.toml", format!("{ONE_PATH}{cut}[workload]\nsize = 1000"));
    assert!(folder.run("sim s.toml").unwrap_err().contains("timed out"));
}
