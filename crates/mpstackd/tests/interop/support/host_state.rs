//! What a daemon may change on its host, to be compared before and after.

use anyhow::{Result, ensure};
use mpstack_lab::live::testbed::{Namespace, Testbed};

use super::eventually;

/// A host's devices, addresses, routes, rules, firewall and IP sysctls, one fact a line.
pub fn network_state(host: &Namespace) -> Result<Vec<String>> {
    let mut state = String::new();
    for command in [
        "ip -brief address",
        "ip -4 route show table all",
        "ip -6 route show table all",
        "ip -4 rule",
        "ip -6 rule",
        "nft list ruleset",
        "grep -rs . /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf --exclude=stable_secret",
    ] {
        state += &host.run(command)?;
    }
    // The kernel adds link-local addresses and routes in its own time.
    let settled = |line: &str| {
        let words = line
            .split_whitespace()
            .filter(|word| !word.starts_with("fe80:"));
        words.collect::<Vec<_>>().join(" ")
    };
    let is_automatic = |line: &&str| {
        line.contains("proto kernel") && (line.contains("fe80:") || line.contains("ff00:"))
    };
    let mut lines: Vec<_> = state
        .lines()
        .filter(|line| !is_automatic(line))
        .map(settled)
        .collect();
    lines.sort();
    Ok(lines)
}

pub fn expect_state(host: &Namespace, before: &[String]) -> Result<()> {
    let after = network_state(host)?;
    let gone: Vec<_> = before.iter().filter(|line| !after.contains(line)).collect();
    let new: Vec<_> = after.iter().filter(|line| !before.contains(line)).collect();
    ensure!(after == before, "the host lost {gone:?} and gained {new:?}");
    Ok(())
}

/// The state of a testbed's client and server, once their links have come up.
pub fn settled_states(bed: &Testbed) -> Result<[Vec<String>; 2]> {
    for host in [bed.client(), bed.server()] {
        eventually("the links", || {
            Ok(!host.run("ip -brief address")?.contains("DOWN"))
        })?;
    }
    Ok([network_state(bed.client())?, network_state(bed.server())?])
}
