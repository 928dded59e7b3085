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

/// Paths with these keys, and a household with no fetches.
fn household(paths: &[&str], rest: &str, workload: &str) -> Value {
    let paths = paths.iter().map(|keys| format!("[[path]]\n{keys}\n"));
    let text = format!(
        "runs = 1\n{}{rest}\n[workload]\nfetches = 0\n{workload}",
        String::from_iter(paths)
    );
    Folder::new().simulate(&text.replace(", ", "\n"))
}

#[test]
fn quic_that_watches_delay_fills_a_far_fast_link_beside_a_near_slow_one() {
    let paths = [
        "rate_mbit = 2, rtt_ms = 30, queue_ms = 200",
        "rate_mbit = 20, rtt_ms = 250, queue_ms = 250",
    ];
    let result = household(
        &paths,
        "",
        "downloads = 0, quic_downloads = 1, quic_cc = 'hystart'",
    );
    assert!(result["quic_down_mbit"].as_f64() > Some(18.0), "{result}");
}

/// The near link alone carries 9.5 Mbit/s.
#[test]
fn quics_bursts_do_not_pile_up_on_a_radio_that_they_never_keep_full() {
    let paths = [
        "rate_mbit = 30, up_mbit = 6, rtt_ms = 70, queue_ms = 200, radio = 'starlink'",
        "rate_mbit = 60, up_mbit = 10, rtt_ms = 12, queue_ms = 130",
    ];
    let upload = "downloads = 0, quic_uploads = 1, quic_cc = 'hystart', settle_s = 4, seconds = 10";
    let result = household(&paths, "", upload);
    assert!(result["quic_up_mbit"].as_f64() > Some(11.0), "{result}");
}

#[test]
fn quic_takes_no_radios_stall_for_congestion() {
    let lte = |rtt| {
        format!("[[path]], rate_mbit = 5, rtt_ms = {rtt}, queue_packets = 400, radio = 'lte', ")
    };
    let load = "[workload], downloads = 0, fetches = 0, quic_downloads = 1, seconds = 12";
    let folder = Folder::new();
    folder.write("s.toml", (lte(50) + &lte(70) + load).replace(", ", "\n"));
    let report = folder.json("promise s.toml");
    let quic = &report["cases"][0]["measures"][0];
    assert!(quic["bond"].as_f64() > quic["alone"].as_f64(), "{quic}");
}

#[test]
fn a_bad_second_link_does_not_delay_key_frames() {
    let good = "rate_mbit = 10, rtt_ms = 30, queue_ms = 200";
    let video = "downloads = 0, videos = 1, video_mbit = 6, key_frame_bytes = 120000";
    let p99 = |paths: &[&str]| {
        household(paths, "", video)["videos"]["p99_ms"]
            .as_f64()
            .unwrap()
    };
    let alone = p99(&[good]);
    for bad in [
        "rate_mbit = 0.1, rtt_ms = 60, queue_ms = 3000",
        "rate_mbit = 10, rtt_ms = 20, loss = 0.2",
        "rate_mbit = 10, rtt_ms = 40, loss = 0.05",
        "rate_mbit = 10, rtt_ms = 40, jitter_ms = 40",
    ] {
        let bonded = p99(&[good, bad]);
        assert!(bonded < 1.05 * alone, "{bad}: {bonded} against {alone}");
    }
}

#[test]
fn a_copy_on_a_far_link_does_not_replace_the_repair_on_a_near_one() {
    let paths = [
        "rate_mbit = 10, rtt_ms = 20, loss = 0.02",
        "rate_mbit = 10, rtt_ms = 600",
    ];
    let result = household(&paths, "", "downloads = 0, calls = 1, seconds = 20");
    let p99 = result["calls"]["p99_ms"].as_f64().unwrap();
    assert!(p99 < 100.0, "{result}");
}

/// The call leaves about 5.4 Mbit/s. Copies of a part of its video would take 0.7 of that.
#[test]
fn a_video_that_is_too_large_to_copy_leaves_the_second_link_to_uploads() {
    let paths = [20, 40].map(|rtt| format!("rate_mbit = 10, up_mbit = 4, rtt_ms = {rtt}"));
    let load = "downloads = 0, uploads = 1, webrtc = 1, seconds = 10";
    let result = household(&paths.each_ref().map(String::as_str), "", load);
    assert!(result["up_mbit"].as_f64() > Some(5.0), "{result}");
    assert!(result["webrtc_up_mbit"].as_f64() > Some(1.5), "{result}");
}

#[test]
fn queues_that_are_not_ours_do_not_starve_downloads() {
    let link = "name = 'a', rate_mbit = 15, rtt_ms = 30";
    let (download, upload) = (
        "[[rival]], path = 'a'",
        "[[rival]], path = 'a', upload = true",
    );
    for (keys, rest, calls, least) in [
        ("queue_ms = 200", download, 1, 0.33),
        ("queue_ms = 200, wander_ms = 40", "", 1, 0.85),
        ("queue_ms = 300, wander_ms = 35", "", 1, 0.85),
        ("queue_ms = 100, wander_ms = 20", "", 1, 0.85),
        ("queue_ms = 1000, up_mbit = 1", upload, 0, 0.85),
    ] {
        let load = format!("downloads = 4, calls = {calls}, settle_s = 10, seconds = 20");
        let result = household(&[&format!("{link}, {keys}")], rest, &load);
        assert!(
            result["down_share"].as_f64() > Some(least),
            "{keys}: {result}"
        );
    }
}

/// On these links CUBIC adds only a few milliseconds to the queue between two of `lowq`'s checks.
#[test]
fn a_rival_that_fills_the_queue_slowly_is_noticed_during_a_call() {
    for (mbit, rtt, queue) in [(10, 20, 300), (10, 30, 200), (25, 20, 100)] {
        let link = format!("name = 'a', rate_mbit = {mbit}, rtt_ms = {rtt}, queue_ms = {queue}");
        let load = "downloads = 4, calls = 1, settle_s = 10, seconds = 20";
        let result = household(&[&link], "[[rival]], path = 'a'", load);
        assert!(result["down_share"].as_f64() > Some(0.33), "{result}");
    }
}

#[test]
fn modems_that_share_a_cell_do_not_take_each_other_for_rivals() {
    let modems = [30, 45, 70].map(|rtt| format!("rate_mbit = 50, rtt_ms = {rtt}, jitter_ms = 3"));
    let cell = "[bottleneck], rate_mbit = 20, queue_ms = 300";
    let result = household(
        &modems.each_ref().map(String::as_str),
        cell,
        "downloads = 4, seconds = 25",
    );
    assert!(result["chat_p95_ms"].as_f64() < Some(70.0), "{result}");
    assert!(result["down_mbit"].as_f64() > Some(17.5), "{result}");
}
