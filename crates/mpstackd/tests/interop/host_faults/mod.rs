//! Faults in which the host takes part.

mod changes;
mod doctor;
mod firewalls;
mod routes;

use anyhow::{Context, Result, ensure};
use mpstack_lab::live::testbed::Namespace;
use serde_json::Value;

use crate::support::*;

/// Waits until the client's status shows the uplink `name` in `state`, and returns its entry.
fn wait_for_state(rig: &Rig, name: &str, state: &str) -> Result<Value> {
    let mut found = None;
    eventually(&format!("{name} to be {state}"), || {
        let status = status(rig.bed.client())?;
        let mut paths = status["paths"].as_array().context("no paths")?.iter();
        found = paths.find(|path| path["name"] == name).cloned();
        Ok(found.as_ref().is_some_and(|path| path["state"] == state))
    })?;
    found.context("no such path")
}

/// Whether `mpstackd doctor` passed, and its report.
fn doctor(host: &Namespace, flags: &str) -> Result<(bool, String)> {
    let arguments: Vec<_> = ["doctor"]
        .into_iter()
        .chain(flags.split_whitespace())
        .collect();
    let mut doctor = host.spawn("mpstackd", &arguments)?;
    let passed = doctor.wait(PATIENCE)?.success();
    Ok((passed, doctor.stdout()))
}

/// Runs the commands that a report gives as its first fix.
fn apply_fix(host: &Namespace, report: &str) -> Result<()> {
    let (_, fix) = report.split_once("fix: ").context(report.to_owned())?;
    for command in fix
        .lines()
        .take(1)
        .flat_map(|line| line.split('`').skip(1).step_by(2))
    {
        let mut shell = host.spawn(
            "sh",
            &["-c", &format!("PATH=$PATH:/usr/sbin:/sbin {command}")],
        )?;
        ensure!(
            shell.wait(PATIENCE)?.success(),
            "{command}: {}",
            shell.stderr()
        );
    }
    Ok(())
}

fn expect_words(text: &str, words: &[&str]) -> Result<()> {
    ensure!(
        words.iter().all(|word| text.contains(word)),
        "expected {words:?} in: {text}"
    );
    Ok(())
}
