//! Real QUIC and WebRTC, and the promise that they are no worse off than on the best link alone.

use mpstack_lab::live::testbed::live_test;
use serde_json::Value;

use crate::{Folder, assert_near};

fn stored() -> Folder {
    let folder = Folder::new();
    folder.write("s.toml", include_str!("../stored/senders.toml"));
    folder.write("link.delay", include_str!("../stored/link.delay"));
    folder
}

/// Every kind of flow gets through, and no more than the bottleneck allows.
fn check_stored(result: &Value) {
    for (key, most) in [
        ("quic_down_mbit", 5.0),
        ("quic_up_mbit", 4.0),
        ("webrtc_down_mbit", 0.5),
        ("webrtc_up_mbit", 0.5),
    ] {
        let mbit = result[key].as_f64().unwrap();
        assert!(0.0 < mbit && mbit < most, "{key}: {result}");
    }
    assert!(result["idle_ms"].as_f64().unwrap() > 29.0, "{result}");
}

#[test]
fn a_stored_household_of_real_senders_opens_whole() {
    check_stored(&stored().json("sim s.toml")["results"][0]);
}

#[test]
fn real_senders_run_on_sockets_too() {
    live_test(|| {
        check_stored(&stored().json("compare s.toml --contenders linux")["results"][0]);
        Ok(())
    });
}

#[test]
fn a_bad_delay_trace_is_reported_with_its_line() {
    let folder = stored();
    folder.write("link.delay", "10\n\n-3\n");
    let error = folder.run("sim s.toml").unwrap_err();
    assert!(error.contains("link.delay:3: expected a delay"), "{error}");
}

/// The bond leaves a backup unused, so it must come out worse than that link alone.
#[test]
fn the_promise_is_judged_against_the_best_link_with_no_tunnel() {
    let folder = Folder::new();
    folder.write(
        "s.toml",
        "[[path]]\nrate_mbit = 2\nrtt_ms = 20\n[[path]]\nname = 'fast'\nrate_mbit = 10\nrtt_ms = 20\nbackup = true\n\
         [workload]\ndownloads = 0\nfetches = 0\nquic_downloads = 1\nsettle_s = 2\nseconds = 3",
    );
    let report = folder.json("promise s.toml");
    let quic = &report["cases"][0]["measures"][0];
    assert!(
        report["kept"] == 0 && quic["kept"] == false && quic["link"] == "fast",
        "{report}"
    );
    assert_near(&quic["alone"], 9.5, 0.03);
    assert_near(&quic["bond"], 1.7, 0.15);
}
