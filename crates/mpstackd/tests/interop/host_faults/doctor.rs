//! `doctor --config` tries the server over each link.

use std::fs;

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Link, Testbed, live_test};
use tempfile::TempDir;

use super::{doctor, expect_words};
use crate::support::*;

fn expect_line(report: &str, words: &[&str]) -> Result<()> {
    let found = report.lines().any(|line| expect_words(line, words).is_ok());
    ensure!(found, "no line has {words:?} in: {report}");
    Ok(())
}

#[test]
fn doctor_fails_a_dead_link_and_a_wrong_key_and_leaves_the_host_as_it_was() {
    live_test(|| {
        for_each(["tun", "udp"], |carrier| {
            let bed = Testbed::builder()
                .path(Link::Veth)
                .path(Link::Veth)
                .build()?;
            let folder = TempDir::new()?;
            let file = |name: &str| folder.path().join(name).display().to_string();
            let examine = |key: &str| {
                let config = format!(
                    "role = 'client'\ncarrier = '{carrier}'\nserver = '10.9.0.2:4500'\n\
                     socks = 1080\ndatagrams = true\nkey_file = '{key}'"
                );
                fs::write(file("client.toml"), config)?;
                doctor(bed.client(), &format!("--config {}", file("client.toml")))
            };
            for key in ["key", "other"] {
                bed.server()
                    .run(&format!("mpstackd keygen {}", file(key)))?;
            }
            let flags = format!("--carrier {carrier} --key-file {}", file("key"));
            let _server = bed
                .server()
                .mpstackd(&format!("server --listen 10.9.0.2:4500 {flags}"))?;
            if carrier == "tun" {
                for link in ["all", "wan2"] {
                    bed.client()
                        .set_sysctl(&format!("net.ipv4.conf.{link}.rp_filter"), "1")?;
                }
            }
            let [before, _] = settled_states(&bed)?;

            let (passed, report) = examine("key")?;
            ensure!(passed, "{report}");
            expect_line(&report, &["ok ", "wan2", "reaches 10.9.0.2:4500"])?;

            let (passed, report) = examine("other")?;
            ensure!(!passed, "{report}");
            expect_line(&report, &["error ", "wan1", "key"])?;

            if carrier == "tun" {
                expect_line(&report, &["UDP on uplink wan2", "rp_filter"])?;
            }

            bed.cut(1)?;
            let (passed, report) = examine("key")?;
            ensure!(
                !passed && expect_line(&report, &["ok ", "wan2"]).is_err(),
                "{report}"
            );
            expect_line(&report, &["ok ", "wan1"])?;
            expect_line(&report, &["error ", "wan2", "nothing answers"])?;
            expect_state(bed.client(), &before)
        })
    });
}
