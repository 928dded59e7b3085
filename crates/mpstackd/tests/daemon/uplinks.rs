//! The tunnel while its uplinks come, go and change.

use mpstack_lab::live::{http::HttpClient, testbed::live_test};

use crate::rig::{CARRIERS, PATIENCE, Rig, WEB, status};

#[test]
fn a_flow_follows_uplinks_that_are_added_removed_and_renumbered() {
    live_test(|| {
        for (carrier, paths) in CARRIERS.into_iter().zip(["", "--path wan*"]) {
            let rig = Rig::new()?;
            rig.bed.unplug(1)?;
            let _server = rig.server(&format!("--carrier {carrier}"))?;
            let _client = rig.client(&format!("--carrier {carrier} --warm 0 {paths}"))?;
            let mut web = HttpClient::new(rig.socks(WEB)?);

            rig.bed.plug(1)?;
            rig.client_until(|status| status["paths"][1]["subflows"] == 1)?;
            rig.bed.unplug(0)?;
            web.get(1_000_000)?;

            rig.bed.client().ip(
                "address del 10.1.2.2/24 dev wan2\naddress add 10.1.2.77/24 dev wan2\n\
                 route add default via 10.1.2.1 dev wan2 metric 200",
            )?;
            web.get(1_000_000)?;
            rig.fetch(1000)?;
        }
        Ok(())
    });
}

#[test]
fn a_backup_is_held_back_in_both_directions_until_it_is_needed() {
    live_test(|| {
        for carrier in CARRIERS {
            let rig = Rig::new()?;
            let _server = rig.server(&format!("--carrier {carrier}"))?;
            let _client = rig.client(&format!(
                "--carrier {carrier} --warm 1 --path wan1 --path wan2,backup"
            ))?;
            rig.warmed(1)?;
            let mut web = HttpClient::new(rig.socks(WEB)?);
            web.get(5_000_000)?;
            web.post(5_000_000)?;
            let backup = &status(rig.bed.client())?["paths"][1];
            assert!(
                backup["state"] == "backup" && backup["reason"].is_string(),
                "{backup}"
            );
            // Not zero: a busy machine can make the other link look silent for a moment.
            let little = |key: &str| backup[key].as_u64().unwrap() < 250_000;
            assert!(little("bytes_sent") && little("bytes_received"), "{backup}");
            rig.bed.cut(0)?;
            web.get(1_000_000)?;
            web.post(1_000_000)?;
        }
        Ok(())
    });
}

#[test]
fn a_link_that_dies_and_returns_gets_one_line_each_time() {
    live_test(|| {
        let rig = Rig::new()?;
        let (_server, client) = (rig.server("")?, rig.client("--warm 1")?);
        rig.warmed(1)?;
        rig.bed.cut(1)?;
        client.wait_for_log("link wan2 is silent: ", PATIENCE)?;
        rig.bed.mend(1)?;
        rig.client_until(|status| status["paths"][1]["state"] == "up")?;
        let states = || {
            let log = client.stderr();
            let lines = log
                .lines()
                .filter_map(|line| line.split_once("link wan2 is "));
            Vec::from_iter(lines.filter_map(|(_, rest)| Some(rest.split_once(':')?.0.to_owned())))
        };
        rig.client_until(|_| states().len() > 1)?;
        assert_eq!(states(), ["silent", "up"]);
        assert!(!client.stderr().contains("is down"), "{}", client.stderr());
        Ok(())
    });
}
