//! Running the `nft` program.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::error::Context;

/// A chain of any table on the host.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Chain {
    pub family: String,
    pub table: String,
    pub name: String,
    /// It sees forwarded packets, and drops those that none of its own rules accepts.
    pub drops_forwarded: bool,
}

/// Runs `script` as one transaction.
pub(crate) fn apply(script: &str) -> io::Result<()> {
    run(&["-f", "-"], script).map(drop)
}

pub(crate) fn chains() -> io::Result<Vec<Chain>> {
    Ok(parse_chains(&run(&["list", "chains"], "")?))
}

/// Whether somebody else's table has a rule for the devices of stacks.
pub(crate) fn accepts_stacks(family: &str, table: &str) -> bool {
    run(&["list", "table", family, table], "").is_ok_and(|rules| rules.contains(super::NAME_PREFIX))
}

fn run(arguments: &[&str], input: &str) -> io::Result<String> {
    let spawn = |program| {
        let mut command = Command::new(program);
        command.args(arguments).env("LC_ALL", "C");
        // In a group of its own, so that the Ctrl-C that stops us does not stop the clean-up.
        command.process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
    };
    // The root of a user namespace keeps an ordinary user's PATH.
    let mut attempts = ["nft", "/usr/sbin/nft", "/sbin/nft"].into_iter().map(spawn);
    let missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
    let Some(child) = attempts.find(|attempt| !attempt.as_ref().is_err_and(missing)) else {
        let message = "the `nft` program is missing; install the nftables package \
            (`apt install nftables`), or use the UDP carrier (--carrier udp)";
        return Err(io::Error::new(io::ErrorKind::NotFound, message));
    };
    let mut child = child.doing("run nft")?;
    // If nft ends early its own complaint says more than the broken pipe does.
    let written = child
        .stdin
        .take()
        .map_or(Ok(()), |mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        return written.map(|()| String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let error = if complaint.contains("Operation not permitted") {
        io::Error::from_raw_os_error(libc::EPERM)
    } else {
        let fix = "the kernel needs nftables with its conntrack, NAT, fib and reject modules";
        io::Error::other(format!("{}\n{fix}", complaint.trim()))
    };
    Err(error).doing("use the firewall")
}

pub(crate) fn parse_chains(listing: &str) -> Vec<Chain> {
    let mut chains = Vec::new();
    let mut current = ("", "");
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["table", family, table, ..] => current = (family, table),
            ["chain", name, ..] => chains.push(Chain {
                family: current.0.to_owned(),
                table: current.1.to_owned(),
                name: name.to_owned(),
                drops_forwarded: false,
            }),
            ["type", _, "hook", "forward", .., "policy", "drop;"] => {
                if let Some(chain) = chains.last_mut() {
                    chain.drops_forwarded = matches!(current.0, "ip" | "ip6" | "inet");
                }
            }
            _ => {}
        }
    }
    chains
}
