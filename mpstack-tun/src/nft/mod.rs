//! Running the `nft` program.

mod table;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::error::Context;
pub(crate) use table::{Installed, LAST_PRIORITY, Table, indices, remove, set};

/// One entry of a listing. At most one field is set, and none for the kinds that we do not read.
#[derive(Default)]
pub(crate) struct Object {
    pub table: Option<ListedTable>,
    pub chain: Option<Chain>,
    pub rule: Option<Rule>,
}

pub(crate) struct ListedTable {
    pub family: String,
    pub name: String,
    pub flags: Value,
}

#[derive(Debug)]
pub(crate) struct Chain {
    pub family: String,
    pub table: String,
    pub name: String,
    /// Empty, like the policy, unless it is a base chain.
    pub hook: String,
    pub policy: String,
}

pub(crate) struct Rule {
    pub family: String,
    pub table: String,
    pub chain: String,
    pub handle: u64,
    pub expr: Vec<Value>,
}

/// Runs `script` as one transaction.
fn apply(script: &str) -> io::Result<()> {
    run(&["-f", "-"], script).map(drop)
}

/// The chains of every table on the host.
pub(crate) fn chains() -> io::Result<Vec<Chain>> {
    let objects = parse(&run(&["--json", "list", "chains"], "")?)?;
    Ok(objects.into_iter().filter_map(|o| o.chain).collect())
}

/// Every rule on the host as JSON, without the members of named sets, which can be millions.
pub(crate) fn ruleset() -> io::Result<String> {
    run(&["--json", "--terse", "list", "ruleset"], "")
}

pub(crate) fn parse(json: &str) -> io::Result<Vec<Object>> {
    let objects = serde_json::from_str::<Value>(json)
        .map_err(io::Error::from)
        .and_then(|mut listing| {
            let entries = listing.get_mut("nftables").and_then(Value::as_array_mut);
            let objects = entries.and_then(|entries| entries.drain(..).map(Object::read).collect());
            objects
                .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "an entry lacks a field"))
        });
    objects.doing("read nft's listing")
}

impl Object {
    /// By hand, because serde's derive would add its build time to every program that uses the crate.
    fn read(mut entry: Value) -> Option<Self> {
        let text = |fields: &Value, key: &str| fields[key].as_str().map(str::to_owned);
        let mut object = Self::default();
        if let Some(table) = entry.get("table") {
            object.table = Some(ListedTable {
                family: text(table, "family")?,
                name: text(table, "name")?,
                flags: table["flags"].clone(),
            });
        } else if let Some(chain) = entry.get("chain") {
            object.chain = Some(Chain {
                family: text(chain, "family")?,
                table: text(chain, "table")?,
                name: text(chain, "name")?,
                hook: text(chain, "hook").unwrap_or_default(),
                policy: text(chain, "policy").unwrap_or_default(),
            });
        } else if let Some(rule) = entry.get_mut("rule") {
            object.rule = Some(Rule {
                family: text(rule, "family")?,
                table: text(rule, "table")?,
                chain: text(rule, "chain")?,
                handle: rule["handle"].as_u64()?,
                expr: std::mem::take(rule.get_mut("expr")?.as_array_mut()?),
            });
        }
        Some(object)
    }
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
        let fix =
            "the kernel needs nftables with conntrack and its labels, NAT, fib, log and reject";
        io::Error::other(format!("{}\n{fix}", complaint.trim()))
    };
    Err(error).doing("use the firewall")
}
