//! Whether other firewalls on the host let the stack's packets be forwarded.
//!
//! A packet must pass every table, so our accept cannot override another's drop. Their rules are
//! followed here for a typical packet. A rule that asks something which that packet leaves open,
//! such as its port, is taken not to match.

mod legacy;
mod managers;
mod nftables;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use crate::addresses::{Family, NAME_PREFIX};
use crate::finding::quoted;
use crate::netlink::Link;
use crate::{Finding, Snapshot};

/// The kernel's own limit on nested jumps (`NFT_JUMP_STACK_SIZE`).
const MAX_DEPTH: usize = 16;
/// Chains that jump to each other many times over take exponential time to follow.
const MAX_STEPS: usize = 1_000_000;

/// The chains of everybody else's tables.
#[derive(Debug, Default)]
pub(crate) struct Ruleset(Vec<Chain>);

#[derive(Debug)]
struct Chain {
    table: Table,
    name: String,
    /// Whether the forward hook calls it.
    is_hooked: bool,
    drops_by_policy: bool,
    rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Table {
    /// `ip`, `ip6` or `inet`.
    family: String,
    name: String,
    is_legacy: bool,
}

#[derive(Debug)]
struct Rule {
    /// How a user finds it in its chain.
    label: String,
    tests: Vec<Test>,
    action: Action,
}

#[derive(Clone, Debug)]
struct Test {
    field: Field,
    negated: bool,
    /// Any one of them will do.
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
enum Field {
    Input,
    Output,
    State,
    Family,
    Protocol,
    Source,
    Destination,
}

#[derive(Debug)]
enum Action {
    Accept,
    Drop,
    Reject,
    Return,
    Jump(String),
    Goto(String),
}

/// A packet between a near link, where its address is known, and a far one.
#[derive(Clone, Copy)]
struct Packet<'a> {
    address: IpAddr,
    near: &'a str,
    far: &'a str,
    is_outbound: bool,
    /// By name and by number.
    protocol: [&'a str; 2],
    state: &'a str,
}

enum Outcome {
    Accepted,
    /// With a description of the rule.
    Stopped(String),
    Undecided,
}

impl Ruleset {
    pub(crate) fn read() -> io::Result<Self> {
        let mut ruleset = Self::from_nft(&crate::nft::ruleset()?)?;
        ruleset.0.extend(legacy::read());
        Ok(ruleset)
    }

    pub(crate) fn from_nft(json: &str) -> io::Result<Self> {
        nftables::parse(json).map(Self)
    }

    /// What stops TCP between `private` on `device` and the world behind `link`. A listener's
    /// connections are established before their first packet is forwarded, so `opens` is false.
    pub(crate) fn obstacles(
        &self,
        private: IpAddr,
        device: &str,
        link: &str,
        opens: bool,
    ) -> Vec<Finding> {
        let packet = |is_outbound, state| Packet {
            address: private,
            near: device,
            far: link,
            is_outbound,
            protocol: ["tcp", "6"],
            state,
        };
        let all = "the stack's packets from being forwarded";
        let cases = [
            (packet(true, "established"), all),
            (packet(false, "established"), all),
            (
                packet(true, "new"),
                "the connections that a client opens from being forwarded",
            ),
        ];
        self.first_stops(&cases[..2 + usize::from(opens)])
    }

    /// What stops the flows that an interception's `device` has taken from `lan`.
    pub(crate) fn obstacles_to_taken_flows(&self, lan: &Link, device: &str) -> Vec<Finding> {
        let what = format!(
            "the flows of {:?} from passing once they are taken",
            lan.name
        );
        let mut cases = Vec::new();
        for address in lan.addresses.iter().map(IpNet::addr) {
            for protocol in [["tcp", "6"], ["udp", "17"]] {
                cases.extend([true, false].map(|is_outbound| {
                    let packet = Packet {
                        address,
                        near: &lan.name,
                        far: device,
                        is_outbound,
                        protocol,
                        state: "established",
                    };
                    (packet, &*what)
                }));
            }
        }
        self.first_stops(&cases)
    }

    /// Warns if the host would let no new connection from `lan` out by any of its uplinks.
    pub(crate) fn obstacle_to_lan(&self, lan: &Link, host: &Snapshot) -> Option<Finding> {
        let what = format!(
            "new flows from {:?} from the uplinks, and so from the tunnel",
            lan.name
        );
        let uplinks = host.outer_links().filter(|it| host.has_default_route(it));
        let mut found = None;
        for uplink in uplinks {
            for address in lan.addresses.iter().map(IpNet::addr) {
                let packet = Packet {
                    address,
                    near: &lan.name,
                    far: &uplink.name,
                    is_outbound: true,
                    protocol: ["tcp", "6"],
                    state: "new",
                };
                let stop = self.first_stops(&[(packet, &what)]).into_iter().next()?;
                found = found.or(Some(stop));
            }
        }
        let fix = "unless that is meant, let the LAN out as for any router";
        found.map(|stop| Finding::warning(&stop.subject, stop.detail, fix))
    }

    /// For each hooked chain, the first of the packets that it stops, with what that means.
    fn first_stops(&self, cases: &[(Packet<'_>, &str)]) -> Vec<Finding> {
        let stop = |chain: &Chain, &(packet, what): &(Packet<'_>, &str)| {
            let families = [Family::of(packet.address).keyword(), "inet"];
            let rule = families
                .contains(&&*chain.table.family)
                .then(|| self.stopping_rule(chain, packet))??;
            Some(Finding::warning(
                "forwarding",
                format!("{rule} keeps {what}"),
                managers::fix(chain).unwrap_or_else(|| chain.fix()),
            ))
        };
        let hooked = self.0.iter().filter(|chain| chain.is_hooked);
        hooked
            .filter_map(|chain| cases.iter().find_map(|case| stop(chain, case)))
            .collect()
    }

    fn stopping_rule(&self, chain: &Chain, packet: Packet<'_>) -> Option<String> {
        let mut steps = MAX_STEPS;
        match self.follow(chain, packet, MAX_DEPTH, &mut steps) {
            Outcome::Stopped(rule) => Some(rule),
            Outcome::Undecided if chain.drops_by_policy => {
                Some(format!("the drop policy of {}", chain.describe()))
            }
            Outcome::Accepted | Outcome::Undecided => None,
        }
    }

    fn follow(
        &self,
        chain: &Chain,
        packet: Packet<'_>,
        depth: usize,
        steps: &mut usize,
    ) -> Outcome {
        for rule in &chain.rules {
            if depth == 0 || *steps == 0 {
                return Outcome::Accepted;
            }
            *steps -= 1;
            if !rule.tests.iter().all(|test| test.holds_for(packet)) {
                continue;
            }
            let mut enter = |name: &str| {
                let is_meant = |other: &&Chain| other.name == name && other.table == chain.table;
                let target = self.0.iter().find(is_meant);
                target.map_or(Outcome::Undecided, |t| {
                    self.follow(t, packet, depth - 1, steps)
                })
            };
            let stopped = |verb| {
                Outcome::Stopped(format!(
                    "the {verb} rule ({}) in {}",
                    rule.label,
                    chain.describe()
                ))
            };
            return match &rule.action {
                Action::Accept => Outcome::Accepted,
                Action::Drop => stopped("drop"),
                Action::Reject => stopped("reject"),
                Action::Return => Outcome::Undecided,
                Action::Goto(name) => enter(name),
                Action::Jump(name) => match enter(name) {
                    Outcome::Undecided => continue,
                    decided => decided,
                },
            };
        }
        Outcome::Undecided
    }
}

impl Chain {
    fn describe(&self) -> String {
        match self.iptables() {
            Some(program) if self.table.is_legacy => format!("chain {} of {program}", self.name),
            _ => format!(
                "chain {} of table {} {}",
                self.name, self.table.family, self.table.name
            ),
        }
    }

    /// The program that manages this chain, unless it is nft.
    fn iptables(&self) -> Option<String> {
        let Table {
            family,
            name,
            is_legacy,
        } = &self.table;
        match is_legacy {
            true => Some(format!("{family}tables-legacy")),
            false if family != "inet" && name == "filter" && self.name == "FORWARD" => {
                Some(format!("{family}tables"))
            }
            false => None,
        }
    }

    fn fix(&self) -> String {
        let [from, to] = match self.iptables() {
            Some(program) => ["-i", "-o"]
                .map(|side| format!("{program} -I FORWARD {side} {NAME_PREFIX}+ -j ACCEPT")),
            None => ["iifname", "oifname"].map(|side| {
                let (table, chain) = (quoted(&self.table.name), quoted(&self.name));
                let family = &self.table.family;
                format!(
                    "nft insert rule {family} {table} {chain} {side} '\"{NAME_PREFIX}*\"' accept"
                )
            }),
        };
        format!("run `{from}` and `{to}`, and add them to the firewall's saved rules")
    }
}

impl Test {
    fn new(field: Field, value: &str) -> Self {
        Self {
            field,
            negated: false,
            values: vec![value.to_owned()],
        }
    }

    fn holds_for(&self, packet: Packet<'_>) -> bool {
        let any = |holds: &dyn Fn(&str) -> bool| self.values.iter().any(|value| holds(value));
        let is_named = |is_near| {
            let name = if is_near { packet.near } else { packet.far };
            any(&|pattern| WildMatch::new(pattern).matches(name))
        };
        let is_one_of = |names: &[&str]| any(&|value| names.contains(&value));
        let matches = match (self.field, packet.is_outbound) {
            (Field::Input, outbound) => is_named(outbound),
            (Field::Output, outbound) => is_named(!outbound),
            (Field::State, _) => is_one_of(&[packet.state]),
            (Field::Family, _) if packet.address.is_ipv4() => is_one_of(&["ipv4", "ip"]),
            (Field::Family, _) => is_one_of(&["ipv6", "ip6"]),
            (Field::Protocol, _) => is_one_of(&packet.protocol),
            (Field::Source, true) | (Field::Destination, false) => any(&|value| {
                let network = value.parse().or(value.parse::<IpAddr>().map(IpNet::from));
                network.is_ok_and(|network| network.contains(&packet.address))
            }),
            // The peer could be anywhere.
            (Field::Source | Field::Destination, _) => return false,
        };
        matches != self.negated
    }
}
