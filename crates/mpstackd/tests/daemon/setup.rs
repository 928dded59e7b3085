//! `invite` and `join`.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::Result;
use mpstack_lab::live::{
    http::HttpClient,
    testbed::{Namespace, Process, Transport, find_tool, live_test},
};

use crate::{
    rig::{PATIENCE, Rig},
    udp::{ECHO, bind, is_bonded, outside, serve_echo},
};

struct Outcome {
    succeeded: bool,
    stdout: String,
    stderr: String,
}

/// Runs `mpstackd ARGUMENTS --config CONFIG` with `input` on stdin.
fn command(rig: &Rig, host: &Namespace, line: &str, config: &str, input: &str) -> Result<Outcome> {
    let (daemon, stdin) = (find_tool("mpstackd")?, rig.file("stdin"));
    fs::write(&stdin, input)?;
    let script = format!(
        "{} {line} --config {} <{stdin}",
        daemon.display(),
        rig.file(config)
    );
    let mut process = host.spawn("sh", &["-c", &script])?;
    Ok(Outcome {
        succeeded: process.wait(PATIENCE)?.success(),
        stdout: process.stdout(),
        stderr: process.stderr(),
    })
}

fn invite(rig: &Rig, name: &str) -> Result<Outcome> {
    let line = format!("invite {name} --address 10.9.0.2:4500");
    command(rig, rig.bed.server(), &line, "vps/config", "")
}

fn join(rig: &Rig, flags: &str, invitation: &str) -> Result<Outcome> {
    command(
        rig,
        rig.bed.client(),
        &format!("join {flags}"),
        "home/config",
        invitation,
    )
}

fn run(rig: &Rig, host: &Namespace, config: &str) -> Result<Process> {
    host.mpstackd(&format!("run --config {}", rig.file(config)))
}

fn files(rig: &Rig, folder: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(rig.file(folder))? {
        let entry = entry?;
        all.push((
            entry.file_name().display().to_string(),
            fs::read(entry.path())?,
        ));
    }
    all.sort();
    Ok(all)
}

#[test]
fn two_commands_bond_a_lan() {
    live_test(|| {
        let rig = Rig::new()?;
        rig.make_router()?;
        serve_echo(rig.bed.server(), "[::]:7")?;
        assert!(invite(&rig, "north")?.succeeded);
        let own = format!(
            "allow = '10.9.0.2' # mine\n{}",
            fs::read_to_string(rig.file("vps/config"))?
        );
        fs::write(rig.file("vps/config"), &own)?;
        let _server = run(&rig, rig.bed.server(), "vps/config")?;

        // The server that runs learns of this one.
        let invited = invite(&rig, "'south \"side\"/..'")?;
        assert!(
            invited.succeeded && invited.stdout.lines().count() == 1,
            "{}",
            invited.stderr
        );
        assert!(fs::read_to_string(rig.file("vps/config"))?.starts_with(&own));
        let joined = join(&rig, "", &invited.stdout)?;
        assert!(joined.succeeded, "{}", joined.stderr);
        assert!(
            joined.stderr.contains("LAN:    lan0 (10.7.0.1/24"),
            "{}",
            joined.stderr
        );
        assert_eq!(joined.stderr.matches("reaches 10.9.0.2:4500 in").count(), 2);

        let key = fs::read_to_string(rig.file("home/tunnel.key"))?;
        let secret = &key.trim()[key.len() - 20..];
        for shown in [
            invited.stderr,
            joined.stdout,
            joined.stderr,
            fs::read_to_string(rig.file("home/config"))?,
        ] {
            assert!(!shown.contains(secret), "{shown}");
        }
        for file in ["vps/south__side____.key", "home/tunnel.key"] {
            assert_eq!(
                fs::metadata(rig.file(file))?.permissions().mode() & 0o777,
                0o600
            );
        }

        let _client = run(&rig, rig.bed.client(), "home/config")?;
        HttpClient::new(
            rig.lan()
                .connect(Transport::Tcp, "10.9.0.2:8000".parse()?)?,
        )
        .get(100_000)?;
        assert!(is_bonded(outside(
            &bind(rig.lan(), "0.0.0.0:0")?,
            ECHO,
            100
        )?));
        let status: serde_json::Value =
            serde_json::from_str(&rig.bed.server().run("mpstackd status --json")?)?;
        assert_eq!(status["connections"]["total"], 1);
        assert!(status["clients"][1]["online_s"].is_u64());
        Ok(())
    });
}

#[test]
fn nothing_is_overwritten_unasked() {
    live_test(|| {
        let rig = Rig::new()?;
        let (north, south) = (invite(&rig, "north")?.stdout, invite(&rig, "south")?.stdout);
        let before = files(&rig, "vps")?;
        let twice = invite(&rig, "north")?;
        assert!(!twice.succeeded && twice.stdout.is_empty() && twice.stderr.contains("--again"));
        assert_eq!(invite(&rig, "north --again")?.stdout, north);
        assert!(
            !command(
                &rig,
                rig.bed.client(),
                "join --replace",
                "vps/config",
                &north
            )?
            .succeeded
        );
        assert_eq!(files(&rig, "vps")?, before);

        for (flags, input, cause) in [
            ("", &north[..60], "cut short"),
            ("--transparent lan9", &north, "lan9"),
            (north.trim(), "", "is a secret"),
        ] {
            let refused = join(&rig, flags, input)?;
            assert!(
                !refused.succeeded && refused.stderr.contains(cause),
                "{}",
                refused.stderr
            );
            assert!(
                !refused.stderr.contains(&north[40..60])
                    && files(&rig, "home").unwrap_or_default().is_empty()
            );
        }

        // With no server the files are written, and a second try needs no flag.
        let early = join(&rig, "", &north)?;
        assert!(
            !early.succeeded && early.stderr.contains("no link reaches"),
            "{}",
            early.stderr
        );
        let own =
            fs::read_to_string(rig.file("home/config"))? + "[[path]]\ninterface = 'wan*' # mine\n";
        fs::write(rig.file("home/config"), &own)?;
        let _server = run(&rig, rig.bed.server(), "vps/config")?;
        let before = files(&rig, "home")?;
        assert!(join(&rig, "", &north)?.succeeded);
        assert!(join(&rig, "", &south)?.stderr.contains("--replace"));
        assert_eq!(files(&rig, "home")?, before);

        rig.bed.unplug(1)?;
        assert!(join(&rig, "--replace", &south)?.succeeded);
        assert_eq!(
            fs::read_to_string(rig.file("home/config"))?,
            own.replace("tunnel.key", "tunnel-2.key")
        );
        assert_eq!(
            fs::read(rig.file("home/tunnel.key"))?,
            fs::read(rig.file("vps/north.key"))?
        );
        Ok(())
    });
}
