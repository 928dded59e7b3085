//! Checks of the host that change nothing and say how to fix what they find.

use std::process::Command;
use std::{fmt, fs};

use crate::addresses::Family;
use crate::error::PRIVILEGE_FIX;
use crate::host::nft::{self, Chain};
use crate::host::{NAME_PREFIX, abandoned_slots, sysctls};
use crate::netlink::Netlink;
use crate::{AddressPlan, LinkProblem, PathSpec, Queue, Snapshot, Uplink, Uplinks};

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Nothing is wrong.
    Ok,
    /// The stack starts, but may work poorly or not at all.
    Warning,
    /// The stack cannot start.
    Error,
}

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub subject: String,
    /// How much it matters.
    pub severity: Severity,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub fix: Option<String>,
}

impl Finding {
    fn ok(subject: &str, detail: impl Into<String>) -> Self {
        Self {
            subject: subject.to_owned(),
            severity: Severity::Ok,
            detail: detail.into(),
            fix: None,
        }
    }

    fn warning(subject: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            fix: Some(fix.into()),
            ..Self::ok(subject, detail)
        }
    }

    /// Our errors read "cause; fix".
    fn error(subject: &str, error: impl fmt::Display) -> Self {
        let text = error.to_string();
        let (detail, fix) = text
            .split_once("; ")
            .map_or((&*text, None), |(d, f)| (d, Some(f)));
        Self {
            severity: Severity::Error,
            fix: fix.map(str::to_owned),
            ..Self::ok(subject, detail)
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.detail)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}

/// Checks what the TUN carrier needs: privilege, the device, nft and forwarding.
pub fn diagnose_tun() -> Vec<Finding> {
    let mut findings = Vec::new();
    let privileged = has_net_admin();
    findings.push(match privileged {
        true => Finding::ok("privileges", "CAP_NET_ADMIN is held"),
        false => Finding::error(
            "privileges",
            format!("CAP_NET_ADMIN is missing; {PRIVILEGE_FIX}"),
        ),
    });
    let untested = |error: &std::io::Error| {
        !privileged && error.kind() == std::io::ErrorKind::PermissionDenied
    };

    // The device is never brought up, and vanishes as it is closed.
    findings.push(
        match Queue::open_all(&format!("{NAME_PREFIX}-t%d"), true, 1) {
            Ok(queues) if queues.iter().all(Queue::offloads) => Finding::ok("TUN", "has offloads"),
            Ok(_) => Finding::warning(
                "TUN",
                "offloads are refused",
                "expect about 1 Gbit/s at most",
            ),
            Err(error) if untested(&error) => {
                Finding::ok("TUN", "present, untested without privilege")
            }
            Err(error) => Finding::error("TUN", error),
        },
    );

    match nft::chains() {
        Ok(chains) => {
            findings.push(Finding::ok("nft", "works"));
            let conflicts = forwarding_conflicts(&chains);
            if conflicts.is_empty() {
                findings.push(Finding::ok("forwarding", "no firewall drops it by default"));
            }
            findings.extend(conflicts);
            let abandoned = Netlink::open().and_then(|mut n| abandoned_slots(&chains, &mut n));
            if abandoned.is_ok_and(|slots| !slots.is_empty()) {
                let detail = "a killed process has left routing and firewall rules";
                findings.push(Finding::warning(
                    "leftovers",
                    detail,
                    "the next start removes them",
                ));
            }
        }
        Err(error) if untested(&error) => {
            findings.push(Finding::ok("nft", "installed, untested without privilege"));
        }
        Err(error) => findings.push(Finding::error("nft", error)),
    }

    let ipv6 = |name| sysctls::read(&sysctls::path(Family::V6, "all", name));
    if ipv6("forwarding") == Some(0) && ipv6("force_forwarding").is_none() {
        let detail = "this kernel has only a global switch, which is on while IPv6 is in use; \
            other traffic is still not forwarded";
        findings.push(Finding::ok("IPv6 forwarding", detail));
    }
    findings
}

/// Checks each interface that `specs` select.
pub fn diagnose_uplinks(specs: &[PathSpec]) -> Vec<Finding> {
    let host = match Snapshot::take() {
        Ok(host) => host,
        Err(error) => return vec![Finding::error("uplinks", error)],
    };
    let mut selection = Uplinks::new(AddressPlan::default(), specs.to_vec());
    selection.update(&host);
    let mut findings: Vec<_> = selection
        .uplinks()
        .iter()
        .map(|u| check_uplink(u, &host))
        .collect();
    let usable = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Ok)
        .count();
    if usable == 0 {
        let fix = "give each uplink an address and a default route, each with its own metric";
        findings.push(Finding::warning("uplinks", "none is usable", fix));
    }
    findings
}

fn check_uplink(uplink: &Uplink, host: &Snapshot) -> Finding {
    let name = &uplink.name;
    let subject = format!("uplink {name}");
    if let Err(error) = host.require(name) {
        return Finding::error(&subject, error);
    }
    let Some(problem) = uplink.problem else {
        let addresses: Vec<_> = uplink.addresses.iter().map(ToString::to_string).collect();
        return Finding::ok(&subject, format!("up, with {}", addresses.join(", ")));
    };
    let detail = match problem {
        LinkProblem::Absent | LinkProblem::Down => "is down",
        LinkProblem::NoAddress => "has no address",
        LinkProblem::NoRoute => "has no default route",
    };
    Finding::warning(&subject, detail, problem.fix())
}

/// A packet must pass every table, so our accept cannot override another's drop (Docker's, ufw's).
pub(crate) fn forwarding_conflicts(chains: &[Chain]) -> Vec<Finding> {
    let iptables_fix = |program: &str| {
        let rule = |direction| format!("{program} -I FORWARD {direction} {NAME_PREFIX}+ -j ACCEPT");
        format!("run `{}` and `{}`", rule("-i"), rule("-o"))
    };
    let mut findings = Vec::new();
    for Chain {
        family,
        table,
        name,
        ..
    } in chains.iter().filter(|chain| chain.drops_forwarded)
    {
        let fix = match (family.as_str(), table.as_str(), name.as_str()) {
            ("ip", "filter", "FORWARD") => iptables_fix("iptables"),
            ("ip6", "filter", "FORWARD") => iptables_fix("ip6tables"),
            _ => {
                let insert = format!("nft insert rule {family} {table} {name}");
                let rule = |direction| format!("{insert} {direction} '\"{NAME_PREFIX}*\"' accept");
                let (from, to) = (rule("iifname"), rule("oifname"));
                format!("run `{from}` and `{to}`")
            }
        };
        if !nft::accepts_stacks(family, table) {
            let detail = format!("chain {name} of table {family} {table} drops forwarded packets");
            findings.push(Finding::warning("forwarding", detail, fix));
        }
    }
    let legacy = [("ip", "iptables-legacy"), ("ip6", "ip6tables-legacy")];
    for (_, program) in legacy
        .into_iter()
        .filter(|&(ip, program)| legacy_drops(ip, program))
    {
        let detail = format!("the FORWARD chain of {program} drops forwarded packets");
        findings.push(Finding::warning(
            "forwarding",
            detail,
            iptables_fix(program),
        ));
    }
    findings
}

fn legacy_drops(family: &str, program: &str) -> bool {
    // Asking the program about a table that is not loaded would load it.
    let tables = fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names"));
    tables.is_ok_and(|tables| tables.lines().any(|table| table == "filter"))
        && Command::new(program)
            .args(["-S", "FORWARD"])
            .output()
            .is_ok_and(|output| {
                let rules = String::from_utf8_lossy(&output.stdout);
                rules.contains("-P FORWARD DROP") && !rules.contains(NAME_PREFIX)
            })
}

fn has_net_admin() -> bool {
    const CAP_NET_ADMIN: u32 = 12;
    let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> CAP_NET_ADMIN & 1 == 1)
}
