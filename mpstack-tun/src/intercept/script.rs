//! The firewall table of an interception.
//!
//! A LAN's new flow takes the ordinary route through all of the host's rules. Just before source
//! NAT we log its packet to the [`Handover`](super::Handover) and drop it. Once the flow is
//! answered it has a conntrack entry with our label, and the label leads its packets to the device.
//! This host's own packets can be rerouted after the output hook, so they need no log.
//!
//! Interfaces appear only by index, so no name can be taken for nft syntax.

use ipnet::IpNet;

use super::classifier::{Classifier, LOOKUP_PORTS, Networks, Origin, Run};
use super::handover::prefix;
use super::marks::{ALIVE_LABEL, MARK_BITS, Mark, label};
use super::rules::{Side, Verdict};
use crate::AddressPlan;
use crate::addresses::{Family, OWN_SOCKET_MARK};
use crate::netlink::Link;
use crate::nft::{LAST_PRIORITY, Table, indices, set};

const SYN: &str = "tcp flags & (syn | ack | rst) == syn";
const DATAGRAMS: [&str; 3] = [
    "meta l4proto udp",
    "icmp type echo-request",
    "icmpv6 type echo-request",
];
/// Where most modems have their pages, which only their own link leads to.
const MODEMS: &str = "192.168.0.0/16";

pub(super) struct Script<'a> {
    pub plan: AddressPlan,
    pub classifier: &'a Classifier,
    pub lans: &'a [&'a Link],
    /// Those of the LANs that are uplinks too.
    pub one_armed: &'a [&'a Link],
    /// Each with whether it is known to work.
    pub uplinks: &'a [(&'a Link, bool)],
    /// For TCP, and for datagrams.
    pub log_groups: [u16; 2],
    /// The slots of dead processes, whose flows we answer with resets.
    pub adopted: &'a [AddressPlan],
    /// Tests for the packets that the host must not forward.
    pub unforwarded: &'a [String],
}

impl Script<'_> {
    pub(super) fn table(&self) -> Table {
        let mut table = Table::new(self.plan.interception_name());
        let hook = |kind, hook, priority| format!("type {kind} hook {hook} priority {priority};");
        let (device, ours) = (self.device(), self.is_marked());

        // Right after conntrack, and before anybody else sets marks.
        table.hook("arrive", hook("filter", "prerouting", -199), self.arrive());
        let last = |kind, name| hook(kind, name, LAST_PRIORITY);
        table.hook("steer", last("filter", "prerouting"), self.steer());
        // The route is chosen, and the host's own rules must see only their own marks.
        let unmark = format!("{ours} meta mark set meta mark & {:#x}", !MARK_BITS);
        // The device has gone with its process, which can send no resets.
        let orphans = format!(
            "{} ct direction original oifname != {device} meta l4proto tcp reject with tcp reset",
            self.is_taken()
        );
        table.hook("unmark", hook("filter", "forward", -500), [orphans, unmark]);
        table.hook("steer_own", last("route", "output"), self.steer_own());
        table.hook("depart", hook("filter", "postrouting", 98), self.depart());
        // A translation that changes nothing, so that no masquerade ties the flow to an uplink.
        let keep = |ip| format!("oifname {device} snat {ip} to {ip} saddr");
        let keep = Family::BOTH.map(|family| keep(family.keyword()));
        table.hook("keep_source", hook("nat", "postrouting", -150), keep);

        let unrouted = self.mark(Mark::Unrouted);
        let judge = self.judge(Origin::Lan, |verdict| match verdict {
            Verdict::Take | Verdict::Refuse => "goto take_unrouted".to_owned(),
            _ => "return".to_owned(),
        });
        table.chain("judge_unrouted", judge);
        let take = self.taken_kinds().map(|kind| format!("{kind} {unrouted}"));
        table.chain("take_unrouted", self.unless_dead().into_iter().chain(take));
        self.add_verdicts(&mut table, Origin::Lan);
        self.add_verdicts(&mut table, Origin::ThisHost);
        table.chain("hand_over", self.hand_over());
        self.add_witness(&mut table);
        table
    }

    fn arrive(&self) -> Vec<String> {
        let (device, mut rules) = (self.device(), self.adopt());
        rules.extend([
            // Its answers would take the ordinary route.
            format!("iifname {device} ct state new drop"),
            // Reverse-path filters then find that its source lies behind the device.
            format!("iifname {device} {} return", self.mark(Mark::Offered)),
        ]);
        let Some(lans) = indices(self.lans.iter().copied()) else {
            return rules;
        };
        let alive = format!("ct label set {ALIVE_LABEL}");
        rules.extend([
            format!("iif != {lans} return"),
            format!("{} return", self.is_taken()),
            format!("ct label {ALIVE_LABEL} return"),
            "ct direction reply return".to_owned(),
            "tcp flags & syn == 0 return".to_owned(),
            format!("meta mark & {MARK_BITS:#x} != 0 {alive} return"),
            // The device and its route vanish with a killed process.
            format!(
                "{} fib saddr . mark oifname {device} {alive}",
                self.mark(Mark::Offered)
            ),
            format!("meta mark set meta mark & {:#x}", !MARK_BITS),
        ]);
        rules
    }

    fn steer(&self) -> Vec<String> {
        let mut rules = vec![
            "ct direction reply return".to_owned(),
            format!("{} {} return", self.is_taken(), self.mark(Mark::Taken)),
        ];
        rules.extend(indices(self.lans.iter().copied()).map(|lans| {
            format!("iif {lans} ct state new fib daddr . mark oif missing goto judge_unrouted")
        }));
        rules
    }

    fn steer_own(&self) -> Vec<String> {
        let mut rules = self.adopt();
        // They would tell the LAN to go to the modem, past us.
        let redirects = ["icmp type redirect", "icmpv6 type nd-redirect"];
        if let Some(links) = indices(self.one_armed.iter().copied()) {
            rules.extend(redirects.map(|kind| format!("oif {links} {kind} drop")));
        }
        rules.extend([
            "ct direction reply return".to_owned(),
            format!("{} {} return", self.is_taken(), self.mark(Mark::Taken)),
            "meta l4proto tcp ct state established return".to_owned(),
            "ct state related return".to_owned(),
            format!("meta mark & {MARK_BITS:#x} == {OWN_SOCKET_MARK:#x} return"),
            // DHCP renews a lease with a server that need not be on the link.
            "udp dport { 67, 547 } return".to_owned(),
        ]);
        if self.classifier.rules.own_traffic {
            rules.extend([
                "fib daddr type { local, broadcast, multicast, anycast } return".to_owned(),
                "ip6 daddr { fe80::/10, ff00::/8 } return".to_owned(),
                "goto judge_own".to_owned(),
            ]);
        } else {
            let [plain, tls] = LOOKUP_PORTS;
            rules.push(format!("tcp dport {{ {plain}, {tls} }} goto bypass_own"));
            rules.push("goto leave_own".to_owned());
        }
        rules
    }

    fn depart(&self) -> Vec<String> {
        let (device, taken, marked) = (self.device(), self.is_taken(), self.is_marked());
        let mut rules = vec![
            format!("iifname {device} return"),
            // Our own neighbour discovery seems to have come in by the link that it leaves by.
            "meta l4proto ipv6-icmp ct state untracked return".to_owned(),
            format!("{taken} oifname {device} return"),
            // The device has gone with its process.
            format!("{taken} ct direction original drop"),
            format!("oif \"lo\" {marked} drop"),
            format!("oifname {device} ip saddr 127.0.0.0/8 drop"),
            format!(
                "oifname {device} {marked} ct label set {} return",
                label(self.plan)
            ),
        ];
        if let Some(lans) = indices(self.lans.iter().copied()) {
            let is_inner = |lan: &&Link| self.one_armed.iter().all(|it| it.index != lan.index);
            let inner = indices(self.lans.iter().copied().filter(is_inner));
            let outward = inner.map_or(String::new(), |inner| format!("oif != {inner}"));
            rules.push(format!("iif {lans} {outward} jump outward"));
        }
        rules.extend(self.unforwarded.iter().map(|test| format!("{test} drop")));
        rules
    }

    /// The chains that judge a flow, and one for each verdict.
    fn add_verdicts(&self, table: &mut Table, origin: Origin) {
        let from = match origin {
            Origin::Lan => "lan",
            Origin::ThisHost => "own",
        };
        let judge = self.judge(origin, |verdict| match verdict {
            Verdict::Take | Verdict::Refuse => format!("goto take_{from}"),
            Verdict::Leave => format!("goto leave_{from}"),
            Verdict::Bypass => format!("goto bypass_{from}"),
        });
        table.chain(&format!("judge_{from}"), judge);

        let (mut take, mut offer) = (Vec::new(), Vec::new());
        let (taken, offered) = match origin {
            Origin::Lan => {
                let outward = [
                    "ct direction reply return",
                    "meta l4proto tcp ct state established return",
                    "goto judge_lan",
                ];
                table.chain("outward", outward.map(str::to_owned));
                take.extend(self.unless_dead());
                // What is left of a flow whose entry has expired.
                take.push("meta l4proto tcp ct state invalid drop".to_owned());
                take.push("meta l4proto tcp ct state untracked goto hand_over".to_owned());
                offer.push(Self::return_if_dead());
                ("goto hand_over".to_owned(), "goto hand_over".to_owned())
            }
            Origin::ThisHost => {
                let marked = |mark| format!("{} return", self.mark(mark));
                match self.classifier.rules.fails_closed {
                    true => (marked(Mark::Taken), marked(Mark::Offered)),
                    false => (marked(Mark::Offered), marked(Mark::Offered)),
                }
            }
        };
        take.extend(self.taken_kinds().map(|kind| format!("{kind} {taken}")));
        take.push(format!("meta l4proto != tcp goto bypass_{from}"));
        table.chain(&format!("take_{from}"), take);
        let kinds = [SYN].into_iter().chain(DATAGRAMS);
        offer.extend(kinds.map(|kind| format!("{kind} {offered}")));
        table.chain(&format!("offer_{from}"), offer);

        let (mut bypass, mut leave) = (Vec::new(), Vec::new());
        let uplinks = self.uplinks.iter().filter(|_| self.uplinks.len() > 1);
        if let Some(all) = indices(uplinks.clone().map(|&(link, _)| link)) {
            let (left, offer) = (format!("goto leave_{from}"), format!("goto offer_{from}"));
            let doubtful = uplinks.filter(|(_, works)| !works).map(|&(link, _)| link);
            bypass.push("ct state != new return".to_owned());
            bypass.push(format!("ip daddr {MODEMS} {left}"));
            bypass.extend(matching(
                Side::Destination,
                &self.classifier.attached,
                &left,
            ));
            bypass.extend(indices(doubtful).map(|links| format!("oif {links} {offer}")));
            bypass.push(format!("oif {all} {SYN} ct status confirmed {offer}"));
            bypass.push(left);
            leave.push(format!("oif {all} udp dport 53 ct state new {offer}"));
        }
        table.chain(&format!("bypass_{from}"), bypass);
        table.chain(&format!("leave_{from}"), leave);
    }

    fn judge(&self, origin: Origin, statement: impl Fn(Verdict) -> String) -> Vec<String> {
        let near = self.classifier.near(origin);
        let mut rules = matching(Side::Destination, near, &statement(Verdict::Leave));
        let applies = |run: &&Run| origin == Origin::Lan || run.side != Side::DatagramDestination;
        for run in self.classifier.runs.iter().filter(applies) {
            rules.extend(matching(run.side, &run.networks, &statement(run.verdict)));
        }
        rules.push(statement(Verdict::Take));
        rules
    }

    /// A flow's sender is logged to its own group and before it, so it is known by the time that the flow
    /// is handed over. After routing the hardware address is gone, if the uplink is no Ethernet.
    fn add_witness(&self, table: &mut Table) {
        let [tcp, datagrams] = self.log_groups;
        let lans = indices(self.lans.iter().copied());
        let log = |prefix: &str, group| format!("log prefix \"{prefix}\" group {group}");
        let hook = |name| format!("type filter hook {name} priority {LAST_PRIORITY};");
        let senders = lans.iter().flat_map(|lans| {
            [("", tcp), ("!=", datagrams)].map(|(is, group)| {
                let log = log(prefix::SENDER, group);
                format!("iif {lans} ct state new meta pkttype host meta l4proto {is} tcp {log} snaplen 40")
            })
        });
        table.hook("show_senders", hook("prerouting"), senders);
        if self.classifier.rules.shows_answers {
            let answer = format!(
                "udp sport 53 ct direction reply {}",
                log(prefix::ANSWER, datagrams)
            );
            let to_lans = lans.iter().map(|lans| format!("oif {lans} {answer}"));
            table.hook("show_answers", hook("postrouting"), to_lans);
            table.hook("show_own_answers", hook("input"), [answer]);
        }
    }

    /// The log carries no conntrack entry. So a translated packet is logged once more with the
    /// destination that it had, and the entry's mark travels as the packet's.
    fn hand_over(&self) -> Vec<String> {
        let [tcp, datagrams] = self.log_groups;
        let log = |test: &str, prefix: &str, verdict: &str| {
            [("", tcp), ("!=", datagrams)].map(|(is, group)| {
                format!(
                    "{test} meta l4proto {is} tcp log prefix \"{prefix}\" group {group} {verdict}"
                )
            })
        };
        let restore = [
            "ip daddr set ct original ip daddr",
            "ip6 daddr set ct original ip6 daddr",
            "meta l4proto { tcp, udp } th dport set ct original proto-dst",
        ];
        let mut rules = Vec::from(log("ct status dnat", prefix::TRANSLATED, ""));
        rules.extend(restore.map(|rule| format!("ct status dnat {rule}")));
        rules.push("meta mark set ct mark".to_owned());
        rules.extend(log("ct status confirmed", prefix::TRACKED, "drop"));
        rules.extend(log("", prefix::NEW, "drop"));
        rules
    }

    /// Conntrack also calls a connection new when it picks up one that is older than our table, so
    /// TCP is taken by its SYN.
    fn taken_kinds(&self) -> impl Iterator<Item = &'static str> {
        let takes_datagrams = self.classifier.rules.takes_datagrams;
        let datagrams = DATAGRAMS.into_iter().filter(move |_| takes_datagrams);
        [SYN].into_iter().chain(datagrams)
    }

    fn unless_dead(&self) -> Option<String> {
        (!self.classifier.rules.fails_closed).then(Self::return_if_dead)
    }

    fn return_if_dead() -> String {
        format!("ct label & {ALIVE_LABEL} != {ALIVE_LABEL} return")
    }

    fn adopt(&self) -> Vec<String> {
        let adopt = |&old| format!("ct label {} ct label set {}", label(old), label(self.plan));
        self.adopted.iter().map(adopt).collect()
    }

    fn device(&self) -> String {
        format!("\"{}\"", self.plan.interception_name())
    }

    fn is_taken(&self) -> String {
        format!("ct label {}", label(self.plan))
    }

    fn is_marked(&self) -> String {
        let first = Mark::Taken.value(self.plan);
        format!("meta mark & {:#x} == {first:#x}", Mark::ANY)
    }

    fn mark(&self, mark: Mark) -> String {
        let value = mark.value(self.plan);
        format!("meta mark set meta mark & {:#x} | {value:#x}", !MARK_BITS)
    }
}

/// One rule for each family among `networks`.
fn matching(side: Side, networks: &Networks, statement: &str) -> Vec<String> {
    let (test, field) = match side {
        Side::Source => ("", "saddr"),
        Side::Destination => ("", "daddr"),
        Side::DatagramDestination => ("meta l4proto != tcp ", "daddr"),
    };
    let rule = |family: Family| {
        let members = networks
            .0
            .iter()
            .filter(|it| Family::of(it.addr()) == family);
        let members = set(members.map(IpNet::to_string))?;
        Some(format!(
            "{test}{} {field} {members} {statement}",
            family.keyword()
        ))
    };
    Family::BOTH.into_iter().filter_map(rule).collect()
}
