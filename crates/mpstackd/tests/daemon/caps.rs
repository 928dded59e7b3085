//! Links that cost by the byte.

use std::fs;

use anyhow::Result;
use mpstack_lab::live::{
    http::{HttpClient, Transfer},
    testbed::{Link, Process, Signal, live_test},
};

use crate::rig::{PATIENCE, Rig, WEB, status};

fn client(rig: &Rig, paths: &str) -> Result<Process> {
    rig.client(&format!(
        "--warm 1 --state-dir {} {paths}",
        rig.file("state")
    ))
}

#[test]
fn a_link_stops_at_its_cap_and_stays_stopped_after_a_kill() {
    const CAP: u64 = 5_000_000;
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(10.0, 20), Link::emulated(10.0, 20)])?;
        let carried = || {
            rig.bed
                .uplink_bytes(0)
                .map(|bytes| bytes.sent + bytes.received)
        };
        let paths = "--path wan1,cap=5MB --path wan2";
        let (_server, mut killed) = (rig.server("")?, client(&rig, paths)?);
        let download = Transfer::download(HttpClient::new(rig.socks(WEB)?))?;
        rig.client_until(|status| status["paths"][0]["state"] == "capped")?;
        killed.wait_for_log("80% of its cap", PATIENCE)?;
        download.wait_for_more(1_000_000)?;
        download.stop()?;
        let (at_cap, used) = (
            carried()?,
            &status(rig.bed.client())?["paths"][0]["used_bytes"],
        );
        let payload = status(rig.bed.client())?["paths"][0]["bytes_received"].as_u64();
        assert!(payload > Some(CAP / 2), "{payload:?}");
        assert!((CAP..CAP * 6 / 5).contains(&at_cap), "{at_cap}");
        assert!(
            at_cap.abs_diff(used.as_u64().unwrap()) < CAP / 20,
            "{used} of {at_cap}"
        );

        killed.signal(Signal::SIGKILL)?;
        killed.wait(PATIENCE)?;
        let mut again = client(&rig, paths)?;
        rig.fetch(500_000)?;
        again.terminate()?;
        // With no link left, the daemon does not fall back on every link.
        let _alone = client(&rig, "--path wan1,cap=5MB")?;
        assert_eq!(rig.socks_reply(WEB)?.0, 1);
        assert!(carried()? - at_cap < 50_000);
        Ok(())
    });
}

#[test]
fn a_stored_count_goes_on_and_a_damaged_one_is_reported_and_kept() {
    live_test(|| {
        let (rig, stored) = (Rig::new()?, include_str!("../stored/usage.json"));
        let (file, paths) = (rig.file("state/usage.json"), "--path wan2,cap=20GB");
        fs::create_dir(rig.file("state"))?;
        fs::write(&file, stored)?;
        let mut daemon = client(&rig, paths)?;
        let path = &status(rig.bed.client())?["paths"][0];
        assert!(
            path["used_bytes"].as_u64() >= Some(17_000_000_000),
            "{path}"
        );
        assert_eq!(path["warning"], "85% of its cap is used");
        daemon.terminate()?;

        fs::write(&file, &stored[..90])?;
        client(&rig, paths)?.wait_for_log("usage.json is damaged", PATIENCE)?;
        assert_eq!(
            fs::read_to_string(format!("{file}.damaged1"))?,
            stored[..90]
        );

        fs::write(&file, stored.replace("\"version\": 1", "\"version\": 2"))?;
        assert!(format!("{:#}", client(&rig, paths).unwrap_err()).contains("in version 2"));
        Ok(())
    });
}

#[test]
fn neither_end_sends_copies_to_a_metered_link() {
    live_test(|| {
        let rig = Rig::with_links([Link::emulated(20.0, 20), Link::emulated(20.0, 30)])?;
        rig.bed.reconfigure(0, |_, link| link.loss(0.02))?;
        let _server = rig.server("--duplicates 100")?;
        let _client = client(&rig, "--duplicates 100 --path wan*,metered")?;
        rig.warmed(1)?;
        let mut web = HttpClient::new(rig.socks(WEB)?);
        (0..40).try_for_each(|_| web.get(10_000).and_then(|()| web.post(10_000)))?;
        for host in [rig.bed.client(), rig.bed.server()] {
            // What was lost is still sent again, on either link.
            let copied = &status(host)?["counters"]["duplicate_bytes"];
            assert!(copied.as_u64() < Some(80_000), "{copied}");
        }
        Ok(())
    });
}

#[test]
fn a_state_folder_that_cannot_be_written_leaves_the_count_in_memory() {
    live_test(|| {
        let rig = Rig::new()?;
        fs::write(rig.file("state"), "not a folder")?;
        let _server = rig.server("")?;
        let daemon = client(&rig, "--path wan1,cap=1GB")?;
        daemon.wait_for_log("kept in memory", PATIENCE)?;
        rig.fetch(1_000_000)?;
        let status =
            rig.client_until(|it| it["paths"][0]["used_bytes"].as_u64() > Some(1_000_000))?;
        let warning = status["paths"][0]["warning"].as_str().unwrap_or_default();
        assert!(warning.contains("kept in memory"), "{warning}");
        Ok(())
    });
}

#[test]
fn a_state_folder_in_ram_is_noticed() {
    live_test(|| {
        let (rig, ram) = (Rig::new()?, tempfile::tempdir_in("/dev/shm")?);
        std::os::unix::fs::symlink(ram.path(), rig.file("state"))?;
        let _server = rig.server("")?;
        client(&rig, "--path wan1,cap=5MB")?.wait_for_log("a reboot resets the count", PATIENCE)
    });
}
