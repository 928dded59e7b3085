//! The text of our nftables table.
//!
//! Interfaces appear in it only by index, so no name can be taken for nft syntax.

use super::sysctls::{self, Kind, Original};
use super::{Exposure, Host};
use crate::Snapshot;
use crate::addresses::{Family, NAME_PREFIX};
use crate::nft::{LAST_PRIORITY, Table, indices};

pub(super) fn table(host: &Host, snapshot: &Snapshot) -> Table {
    let mut table = Chains::default();
    if host.device.is_some() {
        table.guard_lanes(host);
        table.guard_device(host);
        host.exposures
            .iter()
            .for_each(|exposure| table.expose(host, exposure));
    }
    // An interception needs a LAN's new flows to pass the forward hook, and guards it afterwards.
    let lans = (host.interception.iter()).flat_map(|it| it.rules.lans(snapshot));
    (table.forward).extend(indices(lans).map(|lans| format!("iif {lans} accept")));
    let guards = unforwarded(host, snapshot).into_iter();
    table.forward.extend(guards.map(|test| test + " drop"));

    let mut written = Table::new(host.plan.name());
    let mut chain = |name: &str, hook: &str, rules: &[String]| {
        written.hook(name, hook, rules.iter().cloned());
    };
    let stacks = format!("\"{NAME_PREFIX}*\"");
    // A neighbour must not reach a port that listens on loopback.
    let mut arriving = vec![format!("ip daddr 127.0.0.0/8 iifname != {stacks} return")];
    // With a gate, only the stacks' own connections are translated here.
    let from = host
        .gate
        .map_or(String::new(), |_| format!("iifname {stacks}"));
    arriving.extend(table.exposed.iter().map(|rule| format!("{from} {rule}")));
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
    let late = format!("type filter hook input priority {LAST_PRIORITY};");
    chain("input", &late, &table.input);
    chain(
        "resets",
        "type filter hook output priority 0;",
        &table.resets,
    );
    host.record
        .iter()
        .for_each(|original| chain(&original.chain_name(), "", &[]));
    written
}

/// Tests for the packets to drop: where forwarding is on only for our sake, all but ours.
pub(super) fn unforwarded(host: &Host, snapshot: &Snapshot) -> Vec<String> {
    let stacks = format!("\"{NAME_PREFIX}*\"");
    let test = |original: &Original| {
        let link = original.setting.link;
        let (family, source) = match original.setting.kind {
            Kind::Ipv4Forwarding => (Family::V4, format!("iif {link}")),
            Kind::Ipv6ForceForwarding => (Family::V6, format!("iif {link}")),
            Kind::Ipv6AllForwarding => (Family::V6, format!("iifname != {stacks}")),
            _ => return None,
        };
        (!sysctls::became_router(&host.record, family, snapshot))
            .then(|| format!("{} {source} oifname != {stacks}", protocol(family)))
    };
    host.record.iter().filter_map(test).collect()
}

#[derive(Default)]
struct Chains {
    exposed: Vec<String>,
    postrouting: Vec<String>,
    forward: Vec<String>,
    input: Vec<String>,
    resets: Vec<String>,
}

impl Chains {
    fn guard_lanes(&mut self, host: &Host) {
        let stacks = format!("\"{NAME_PREFIX}*\"");
        for lane in &host.lanes {
            let (ip, private, link) = (lane.family().keyword(), lane.private, lane.link);
            if lane.source.needs_snat {
                self.postrouting.push(format!(
                    "{ip} saddr {private} oif {link} snat {ip} to {}",
                    lane.public
                ));
            }
        }
        if !host.uplinks.is_empty() {
            // Until we have overtaken a new routing rule it may lead into a VPN. The kernel would
            // then forget the translation, and reset the subflow.
            let uplinks: Vec<_> = host.uplinks.iter().map(u32::to_string).collect();
            self.forward.extend(Family::BOTH.map(|family| {
                format!(
                    "{} saddr {} oif != {{ {} }} oifname != {stacks} drop",
                    family.keyword(),
                    host.plan.lane_network(family),
                    uplinks.join(", ")
                )
            }));
            // A segment that conntrack calls invalid is not translated, so it reaches the kernel's
            // TCP, which answers with a reset that the peer takes for ours.
            let rule = "tcp flags & rst == rst tcp sport >= 1024 ct state invalid drop";
            self.resets.push(rule.to_owned());
        }
    }

    fn guard_device(&mut self, host: &Host) {
        let device = format!("\"{}\"", host.plan.name());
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
            if let Some(group) = host.gate {
                let outer = if family == Family::V6 {
                    routable
                } else {
                    "ip daddr != 127.0.0.0/8"
                };
                self.input.push(format!(
                    "{destination} {outer} ct state new ct status & dnat == 0 \
                     log prefix \"{private}\" group {group} drop"
                ));
            }
            self.input
                .push(format!("{destination} ct state new reject with tcp reset"));
        }
    }
}

fn protocol(family: Family) -> &'static str {
    if family == Family::V4 {
        "meta nfproto ipv4"
    } else {
        "meta nfproto ipv6"
    }
}
