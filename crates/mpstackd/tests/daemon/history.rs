//! The history across restarts, on the page and as a scenario.

use std::{fs, thread, time::Duration};

use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::{Link, Signal, live_test},
};
use mpstack_lab::{Entrant, Scenario, compare};
use serde_json::Value;

use crate::{monitoring::page, rig::*};

#[test]
fn yesterdays_outage_is_on_the_page_after_a_restart() {
    live_test(|| {
        let rig = Rig::new()?;
        let flags = format!(
            "--path wan1,name=DSL --path wan2 --state-dir {}",
            rig.file("state")
        );
        let (_server, mut client) = (rig.server("")?, rig.client(&flags)?);
        rig.warmed(1)?;
        rig.bed.unplug(0)?;
        let file = rig.file("state/history.jsonl");
        let stored = eventually(|| {
            let text = fs::read_to_string(&file)?;
            let line = text.lines().find(|line| line.starts_with("{\"outage"));
            Ok(serde_json::from_str::<Value>(line.unwrap_or_default())?)
        })?;
        client.signal(Signal::SIGKILL)?;
        client.wait(PATIENCE)?;
        rig.bed.plug(0)?;
        let began = stored["outage"]["began"].as_u64().unwrap();
        let yesterday = fs::read_to_string(&file)?.replace(
            &format!("\"began\":{began},\"ended\":null"),
            &format!("\"began\":{},\"ended\":{}", began - 86_400, began - 86_100),
        );
        fs::write(&file, yesterday)?;

        let _client = rig.client(&flags)?;
        let status = rig.warmed(1)?;
        assert_eq!(status["outages"][0]["began"], began - 86_400);
        assert_eq!(status["paths"][0]["up_loss"], Value::Null);
        let page = page(&rig, "1280,800")?;
        let (_, outages) = page.split_once("<section id=\"outages\">").expect(&page);
        assert!(
            outages.contains(">DSL</span>") && outages.contains(">5 min</span>"),
            "{outages}"
        );
        Ok(())
    });
}

#[test]
fn a_stretch_under_load_replays_at_the_rate_that_was_seen() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(2.0, 60), Link::emulated(5.0, 100)])?;
        let _daemons = (rig.server("")?, rig.client("--warm 1")?);
        rig.warmed(1)?;
        let download = Transfer::download(HttpClient::new(rig.socks(WEB)?))?;
        download.wait_for_more(3_000_000)?;
        let (before, start) = (download.received(), std::time::Instant::now());
        thread::sleep(Duration::from_secs(12));
        let seen = (download.received() - before) as f64 * 8e-6 / start.elapsed().as_secs_f64();
        let (host, folder) = (rig.bed.client(), rig.file("replay"));
        let write = format!("mpstackd status --admin 9100 --scenario {folder} --from 12s");
        host.run(&write)?;
        assert!(
            host.run(&write)
                .is_err_and(|it| format!("{it:#}").contains("exists"))
        );
        download.stop()?;

        let scenario = Scenario::load(format!("{folder}/scenario.toml"))?;
        let replay = &compare(&scenario, &[Entrant::new("auto")])?[0];
        let replayed = replay.contenders[0].runs[0].goodput_mbit;
        assert!(
            (replayed / seen - 1.0).abs() < 0.15,
            "{replayed} for {seen}"
        );
        Ok(())
    });
}
