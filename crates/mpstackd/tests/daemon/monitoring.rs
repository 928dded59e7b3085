//! The status as a table, as metrics and as a page.

use anyhow::Result;
use mpstack_lab::live::{
    http::HttpClient,
    testbed::{Direction, Link, Process, live_test},
};
use serde_json::Value;

use crate::rig::{Rig, WEB};

/// Ends a quoted string and opens a tag, wherever it is not kept as text.
const NAME: &str = "w\"<img>&'2";

/// A tunnel whose second uplink has a hostile name, and whose first is down. Returns the reason.
fn troubled(rig: &Rig) -> Result<([Process; 2], String)> {
    let host = rig.bed.client();
    for command in [
        "link set wan2 down",
        "link set wan2 name NAME",
        "link set NAME up",
        "route add default via 10.1.2.1 metric 200",
    ] {
        host.run(&format!("ip {}", command.replace("NAME", NAME)))?;
    }
    let daemons = [
        rig.server("")?,
        rig.client(&format!("--path wan1 --path {NAME}"))?,
    ];
    rig.warmed(8)?;
    rig.bed.unplug(0)?;
    HttpClient::new(rig.socks(WEB)?).get(2_000_000)?;
    let status = rig.client_until(|status| status["paths"][0]["state"] == "down")?;
    let working = &status["paths"][1];
    assert!(
        working["name"] == NAME && working["state"] == "up",
        "{working}"
    );
    assert!(
        working["rtt_ms"].as_f64() > Some(0.0)
            && working["bytes_received"].as_u64() > Some(2_000_000)
    );
    Ok((
        daemons,
        status["paths"][0]["reason"].as_str().unwrap().to_owned(),
    ))
}

#[test]
fn the_table_and_the_metrics_say_why_a_link_is_unused() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_daemons, reason) = troubled(&rig)?;
        let table = rig.bed.client().run("mpstackd status --admin 9100")?;
        assert!(
            table
                .lines()
                .any(|line| line.starts_with("wan1") && line.ends_with(&reason)),
            "{table}"
        );
        let metrics = rig
            .bed
            .client()
            .run("env -i curl -qsSf http://127.0.0.1:9100/metrics")?;
        for line in [
            format!("mpstackd_path_state{{path=\"wan1\",state=\"down\",reason=\"{reason}\"}} 1"),
            "mpstackd_path_up{path=\"w\\\"<img>&'2\"} 1".into(),
            "mpstackd_connections_total 1".into(),
        ] {
            assert!(metrics.contains(&line), "{line} is not in {metrics}");
        }
        Ok(())
    });
}

/// The page's nodes once its script has run, in a window of this size.
pub fn page(rig: &Rig, size: &str) -> Result<String> {
    rig.bed.client().run(&format!(
        "env {} --window-size={size} --virtual-time-budget=4000 --dump-dom http://127.0.0.1:9100/",
        rig.chromium().join(" "),
    ))
}

#[test]
fn the_page_draws_the_bond_and_each_link_in_a_browser() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_daemons, reason) = troubled(&rig)?;
        rig.client_until(|status| status["uptime_s"].as_f64() > Some(3.0))?;
        for size in ["390,844", "1280,800"] {
            let page = page(&rig, size)?;
            for part in [
                "<span class=\"name\">w\"&lt;img&gt;&amp;'2</span>",
                "<span class=\"name\">this host</span>",
                &format!("Unused: {reason}"),
                ">wan1 is down</h1>",
                "<path class=\"area\" d=\"M",
                "<path class=\"line\" d=\"M",
                "<path class=\"outage\" d=\"M",
            ] {
                assert!(page.contains(part), "{part} is not in {page}");
            }
            assert!(!page.contains("<img>"), "{page}");
        }
        Ok(())
    });
}

#[test]
fn the_speed_test_fills_each_link_and_the_status_keeps_its_figures() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(2.0, 100), Link::emulated(2.0, 100)])?;
        // So slow and far that a busy machine's pauses are small beside a packet's own time.
        rig.bed.reconfigure(0, |way, link| {
            let link = link.queue(std::time::Duration::from_millis(300));
            link.rate(if way == Direction::Up { 0.5 } else { 2.0 })
        })?;
        let (_server, _client) = (
            rig.server("")?,
            rig.client("--warm 1 --path wan1 --path wan2,metered")?,
        );
        rig.warmed(1)?;
        let speeds = rig.bed.client().run("mpstackd speedtest --json")?;
        let speeds: Value = serde_json::from_str(&speeds)?;
        assert!(speeds["paths"][1]["skipped"].is_string() && speeds["bond"]["skipped"].is_string());
        assert!(rig.bed.uplink_bytes(1)?.received < 100_000);

        let is_near = |figure: &Value, rate: f64| {
            (rate / 2.0..rate * 1.9).contains(&figure.as_f64().unwrap_or(0.0))
        };
        let link = &speeds["paths"][0];
        assert!(
            is_near(&link["down_mbit"], 2.0) && is_near(&link["up_mbit"], 0.5),
            "{speeds}"
        );
        rig.client_until(|status| {
            let link = &status["paths"][0];
            let gauges = [
                "down_capacity_mbit",
                "up_capacity_mbit",
                "down_loss",
                "idle_rtt_ms",
            ];
            gauges.iter().all(|gauge| link[gauge].is_number())
        })?;
        let history = rig
            .bed
            .client()
            .run("env -i curl -qsSf http://127.0.0.1:9100/history")?;
        let samples = serde_json::from_str::<Value>(&history)?["wan1"].take();
        assert!(
            samples
                .as_array()
                .unwrap()
                .iter()
                .any(|sample| is_near(&sample[1], 2.0))
        );
        Ok(())
    });
}

#[test]
fn a_web_page_cannot_read_the_status_under_its_own_name() {
    live_test(|| {
        let rig = Rig::new()?;
        let _client = rig.client("--admin-host Router.LAN")?;
        for (host, expected) in [
            ("rebind.example", "403"),
            ("127.0.0.1.rebind.example:9100", "403"),
            ("router.lan.:9100", "200"),
            ("localhost:9100", "200"),
            ("[::1]:9100", "200"),
        ] {
            let ask = "env -i curl -qs -o /dev/null -w %{http_code} http://127.0.0.1:9100/status";
            let code = rig.bed.client().run(&format!("{ask} -H Host:{host}"))?;
            assert_eq!(code, expected, "{host}");
        }
        Ok(())
    });
}
