//! Counts the instructions that a packet costs its sender and its receiver together, with valgrind's
//! callgrind. Unlike a time, that does not depend on the machine's speed or load.
//!
//!     cargo run --release -p mpstack-benches --bin packet-instructions

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpstack_benches::protocol::Rig;

const PACKETS: u64 = 50_000;

/// Callgrind counts only within a function of this name.
#[inline(never)]
fn counted_packets(rig: &mut Rig) -> u64 {
    rig.carry(PACKETS)
}

fn count(packets_per_ack: u64) -> Result<u64> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg("--toggle-collect=*counted_packets*")
        .arg(env::current_exe()?)
        .arg(packets_per_ack.to_string())
        .output()
        .context("cannot run valgrind")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "valgrind failed: {log}");
    let mut counts = log
        .lines()
        .filter_map(|line| line.split_once("Collected :"));
    let instructions: u64 = counts.next().context("no count")?.1.trim().parse()?;
    let packets: u64 = str::from_utf8(&output.stdout)?.trim().parse()?;
    Ok(instructions / packets)
}

fn main() -> Result<()> {
    if let Some(packets_per_ack) = env::args().nth(1) {
        let mut rig = Rig::new(Duration::from_millis(1), 0.0, packets_per_ack.parse()?);
        println!("{}", counted_packets(&mut rig));
        return Ok(());
    }
    for packets_per_ack in [2, 8] {
        let each = count(packets_per_ack)?;
        println!("an answer after {packets_per_ack} packets: {each} instructions a packet");
    }
    Ok(())
}
