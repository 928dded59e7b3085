//! The text of our nftables table.
//!
//! Interfaces appear in it only by index, so no name can be taken for nft syntax.

use super::sysctls::{self, Kind};
use super::{Exposure, Host, Interception, NAME_PREFIX, name_of};
use crate::Snapshot;
use crate::addresses::Family;

/// A script that removes the slot's table, whether or not it exists.
pub(super) fn removal(slot: u8) -> String {
    let table = name_of(slot);
    format!("add table inet {table}\ndelete table inet {table}\n")
}

/// A script that replaces the table in one transaction.
pub(super) fn script(host: &Host, snapshot: &Snapshot) -> String {
    let mut table = Table::default();
    if host.device.is_some() {
        table.guard_device(host);
        table.guard_host(host, snapshot);
        host.exposures
            .iter()
            .for_each(|exposure| table.expose(host, exposure));
    }
    host.interceptions
        .iter()
        .for_each(|interception| table.intercept(interception, snapshot));

    let mut script = removal(host.plan.slot);
    script += &format!("table inet {} {{\n", name_of(host.plan.slot));
    let mut chain = |name: &str, hook: &str, rules: &[String]| {
        script += &format!("chain {name} {{\n{hook}\n{}\n}}\n", rules.join("\n"));
    };
    let stacks = format!("\"{NAME_PREFIX}*\"");
    // A neighbour must not reach a port that listens on loopback.
    let mut arriving = vec![format!("ip daddr 127.0.0.0/8 iifname != {stacks} return")];
    arriving.extend(table.exposed.iter().chain(&table.intercepted).cloned());
    // Just ahead of the usual priorities, so that a general masquerade does not come first.
    chain(
        "prerouting",
        "type nat hook prerouting priority -101;",
        &arriving,
    );
    chain(
        "output",
        "type nat hook output priority -101;",
        &table.exposed,
    );
    chain(
        "postrouting",
        "type nat hook postrouting priority 99;",
        &table.postrouting,
    );
    chain(
        "forward",
        "type filter hook forward priority 0;",
        &table.forward,
    );
    chain("input", "type filter hook input priority 0;", &table.input);
    for interception in &host.interceptions {
        chain(
            &interception.chain_name(),
            "",
            &interception.chain(snapshot),
        );
    }
    host.record
        .iter()
        .for_each(|original| chain(&original.chain_name(), "", &[]));
    script + "}\n"
}

#[derive(Default)]
struct Table {
    exposed: Vec<String>,
    intercepted: Vec<String>,
    postrouting: Vec<String>,
    forward: Vec<String>,
    input: Vec<String>,
}

impl Table {
    fn guard_device(&mut self, host: &Host) {
        let device = format!("\"{}\"", name_of(host.plan.slot));
        self.postrouting
            .push(format!("oifname \"{NAME_PREFIX}*\" accept"));
        self.postrouting.extend(Family::BOTH.map(|family| {
            format!(
                "{} saddr {} masquerade",
                family.keyword(),
                host.plan.network(family)
            )
        }));
        self.forward.extend([
            // Nearly every packet ends here. The rules below decide what can become established.
            "ct state established accept".to_owned(),
            format!("iifname {device} ct state related,new accept"),
            // A packet without a conntrack entry skips NAT and would leak its private address.
            format!("iifname {device} drop"),
            format!("oifname {device} ct state related accept"),
            format!("oifname {device} ct status dnat accept"),
            format!("oifname {device} drop"),
        ]);
    }

    /// Where forwarding is on only for our sake, nothing else may be forwarded.
    fn guard_host(&mut self, host: &Host, snapshot: &Snapshot) {
        let stacks = format!("\"{NAME_PREFIX}*\"");
        for original in &host.record {
            let link = original.setting.link;
            let (family, source) = match original.setting.kind {
                Kind::Ipv4Forwarding => (Family::V4, format!("iif {link}")),
                Kind::Ipv6ForceForwarding => (Family::V6, format!("iif {link}")),
                Kind::Ipv6AllForwarding => (Family::V6, format!("iifname != {stacks}")),
                _ => continue,
            };
            if !sysctls::became_router(&host.record, family, snapshot) {
                let family = protocol(family);
                self.forward
                    .push(format!("{family} {source} oifname != {stacks} drop"));
            }
        }
    }

    fn expose(&mut self, host: &Host, exposure: &Exposure) {
        let (public, port) = (exposure.public.ip(), exposure.public.port());
        for private in host.private_addresses(exposure) {
            let family = Family::of(private);
            let ip = family.keyword();
            let destination = match public.is_unspecified() {
                true => format!("{} tcp dport {port} fib daddr type local", protocol(family)),
                false => format!("{ip} daddr {public} tcp dport {port}"),
            };
            // The kernel cannot forward these.
            let routable = if family == Family::V6 {
                "ip6 saddr != { ::1, fe80::/10 }"
            } else {
                ""
            };
            self.exposed
                .push(format!("{destination} {routable} dnat {ip} to {private}"));
            // What escapes translation reaches the socket that reserves the port. It must neither
            // reset one of our connections nor accept one that nobody will serve.
            self.input
                .push(format!("{destination} ct state invalid drop"));
            self.input
                .push(format!("{destination} ct state new reject with tcp reset"));
        }
    }

    fn intercept(&mut self, interception: &Interception, snapshot: &Snapshot) {
        let port = interception.port;
        self.input.push(format!(
            "tcp dport {port} ct direction original ct status & dnat == 0 drop"
        ));
        self.intercepted.extend(interception.entry(snapshot));
    }
}

fn protocol(family: Family) -> &'static str {
    if family == Family::V4 {
        "meta nfproto ipv4"
    } else {
        "meta nfproto ipv6"
    }
}
