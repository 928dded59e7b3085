//! Checks of the host that change nothing and say how to fix what they find.

use std::net::SocketAddr;

use socket2::Type;

use crate::addresses::{Family, NAME_PREFIX};
use crate::error::PRIVILEGE_FIX;
use crate::finding::quoted;
use crate::forwarding::Ruleset;
use crate::host::abandoned_slots;
use crate::intercept::left_behind;
use crate::netlink::{Link, Netlink, Route, Via};
use crate::privilege::has_net_admin;
use crate::{
    AddressPlan, Finding, Lane, LinkProblem, PathSpec, Queue, Severity, Snapshot, Uplink, Uplinks,
    nft, procfs,
};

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
            findings.extend(check_forwarding().unwrap_or_else(|error| {
                let fix = "check by hand that FORWARD lets the stack pass";
                vec![Finding::warning("forwarding", error.to_string(), fix)]
            }));
            let abandoned = Netlink::open().and_then(|mut n| abandoned_slots(&chains, &mut n));
            if abandoned.is_ok_and(|slots| !slots.is_empty()) {
                let detail = "a killed process has left routing and firewall rules";
                findings.push(Finding::warning(
                    "leftovers",
                    detail,
                    "the next start removes them",
                ));
            }
            let blocks = Netlink::open().and_then(|mut n| left_behind(&Snapshot::take()?, &mut n));
            if blocks.is_ok_and(|slots| !slots.is_empty()) {
                let detail = "a client has ended without lifting its block on what it took";
                let fix = "start it again, or run `mpstackd unblock`";
                findings.push(Finding::warning("block", detail, fix));
            }
        }
        Err(error) if untested(&error) => {
            findings.push(Finding::ok("nft", "installed, untested without privilege"));
        }
        Err(error) => findings.push(Finding::error("nft", error)),
    }

    let ipv6 = |name| procfs::read(&procfs::path(Family::V6, "all", name));
    if ipv6("forwarding") == Some(0) && ipv6("force_forwarding").is_none() {
        let detail = "this kernel has only a global switch, which is on while IPv6 is in use; \
            other traffic is still not forwarded";
        findings.push(Finding::ok("IPv6 forwarding", detail));
    }
    findings
}

/// Checks that the firewall lets the flows of these interfaces be intercepted.
pub fn diagnose_lans(names: &[String]) -> Vec<Finding> {
    let (Ok(firewall), Ok(host)) = (Ruleset::read(), Snapshot::take()) else {
        return Vec::new();
    };
    let device = AddressPlan::default().interception_name();
    let lans = host.outer_links().filter(|link| names.contains(&link.name));
    let check = |lan| {
        let obstacles = firewall.obstacles_to_taken_flows(lan, &device).into_iter();
        obstacles.chain(firewall.obstacle_to_lan(lan, &host))
    };
    lans.flat_map(check).collect()
}

/// Checks each interface that `specs` select, for the TUN carrier.
pub fn diagnose_uplinks(specs: &[PathSpec]) -> Vec<Finding> {
    check_uplinks(specs, true)
}

/// Checks each interface that `specs` select, for the UDP carrier.
pub fn diagnose_udp(specs: &[PathSpec]) -> Vec<Finding> {
    check_uplinks(specs, false)
}

fn check_uplinks(specs: &[PathSpec], has_own_tables: bool) -> Vec<Finding> {
    let host = match Snapshot::take() {
        Ok(host) => host,
        Err(error) => return vec![Finding::error("uplinks", error)],
    };
    let mut selection =
        Uplinks::new(AddressPlan::default(), specs.to_vec()).remember_gateways(has_own_tables);
    selection.update(&host);
    let check = |uplink: &Uplink| {
        let lanes = selection.lanes().iter();
        let mut sockets = lanes.filter(|lane| !has_own_tables && lane.name == uplink.name);
        let obstacle = selection.obstacle(&uplink.name).cloned();
        obstacle
            .or_else(|| sockets.find_map(|lane| lane.socket_obstacle()))
            .unwrap_or_else(|| check_uplink(uplink, &host))
    };
    let mut findings: Vec<_> = selection.uplinks().iter().map(check).collect();
    let usable = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Ok)
        .count();
    if usable == 0 {
        let fix = "give each uplink an address and a default route, each with its own metric";
        findings.push(Finding::warning("uplinks", "none is usable", fix));
    }
    if specs.is_empty() {
        let left_out = |link: &&Link| {
            !host.has_default_route(link) && routed_families(&host, link).next().is_some()
        };
        for link in host.outer_links().filter(left_out) {
            let detail =
                "left out, as its default route is in a policy table; name it as a path to use it";
            findings.push(Finding::ok(&format!("interface {}", link.name), detail));
        }
    }
    findings
}

fn check_uplink(uplink: &Uplink, host: &Snapshot) -> Finding {
    let name = &uplink.name;
    let subject = format!("uplink {name}");
    if let (Some(LinkProblem::Absent), Err(error)) = (uplink.problem, host.require(name)) {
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

impl Lane {
    /// What keeps a kernel socket on this uplink, as the UDP carrier has, from the internet.
    pub fn socket_obstacle(&self) -> Option<Finding> {
        let route = self.default_route()?;
        let (mut netlink, far) = (Netlink::open().ok()?, self.family().far_away());
        let subject = format!("uplink {}", self.name);

        // Connecting sends nothing. Without a route it fails in IPv6, while IPv4 takes every
        // address for a neighbour on the bound interface.
        let socket = self.socket_at(Type::DGRAM, self.public).ok()?;
        let found = netlink.look_up(self.public, far, Via::Output(self.link));
        let is_routed = socket.connect(&SocketAddr::new(far, 1).into()).is_ok()
            && found.is_ok_and(|found| found.gateway.is_some() || route.gateway.is_none());
        if !is_routed && route.table != Route::MAIN_TABLE {
            let (table, ip) = (route.table, self.public);
            let flag = if ip.is_ipv4() { "" } else { " -6" };
            let detail =
                format!("no routing rule leads from {ip} to its default route in table {table}");
            let fix = format!("run `ip{flag} rule add from {ip} lookup {table}`");
            return Some(Finding::warning(&subject, detail, fix));
        }

        // The larger of the two settings counts, and 1 is strict (RFC 3704 2.2).
        let mode = |link| procfs::read(&procfs::path(Family::V4, link, "rp_filter"));
        let is_strict = self.public.is_ipv4() && mode("all").max(mode(&self.name)) == Some(1);
        (is_strict
            && netlink
                .look_up(far, self.public, Via::Input(self.link))
                .is_err())
        .then(|| {
            let setting = quoted(&format!("net/ipv4/conf/{}/rp_filter", self.name));
            let detail = "strict rp_filter drops the answers that arrive on it";
            let fix = format!("switch to loose mode with `sysctl -w {setting}=2`");
            Finding::warning(&subject, detail, fix)
        })
    }
}

/// The families in which any table has a default route through `link`.
fn routed_families(host: &Snapshot, link: &Link) -> impl Iterator<Item = Family> {
    let is_routed = |family: &Family| {
        host.uplink_routes(link, *family)
            .iter()
            .any(Route::is_default)
    };
    Family::BOTH.into_iter().filter(is_routed)
}

fn check_forwarding() -> std::io::Result<Vec<Finding>> {
    let (firewall, host, plan) = (Ruleset::read()?, Snapshot::take()?, AddressPlan::default());
    let mut findings = Vec::new();
    for link in host.outer_links() {
        for family in routed_families(&host, link) {
            let private = plan.lane_network(family).addr();
            for finding in firewall.obstacles(private, &plan.name(), &link.name, true) {
                if !findings.contains(&finding) {
                    findings.push(finding);
                }
            }
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok("forwarding", "no firewall rule is in the way"));
    }
    Ok(findings)
}
