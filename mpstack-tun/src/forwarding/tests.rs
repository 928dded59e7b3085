//! What iptables leaves behind. Rules written for nft itself are tested live.

use super::*;

/// The details of what stops a client, and of what stops a listener.
fn verdicts(ruleset: &Ruleset) -> [Vec<String>; 2] {
    [true, false].map(|opens| {
        let found = ruleset.obstacles([198, 19, 66, 0].into(), "mpstack0", "eth0", opens);
        found.iter().map(Finding::to_string).collect()
    })
}

fn legacy(policy: &str, rules: &str) -> [Vec<String>; 2] {
    let listing = format!("-P INPUT DROP\n-P FORWARD {policy}\n-N user\n{rules}");
    verdicts(&Ruleset(legacy::parse("ip", &listing)))
}

#[test]
fn a_legacy_reject_at_the_end_is_named_unless_an_earlier_rule_accepts() {
    let reject = "-A FORWARD -j REJECT --reject-with icmp-host-prohibited";
    let [client, server] = legacy("ACCEPT", &format!("-A FORWARD -p icmp -j ACCEPT\n{reject}"));
    assert_eq!(client, server);
    assert!(client[0].contains("reject rule (number 2) in chain FORWARD of iptables-legacy"));
    assert!(client[0].contains("`iptables-legacy -I FORWARD -i mpstack+ -j ACCEPT`"));

    let fix = "-A FORWARD -o mpstack+ -j ACCEPT\n-A FORWARD -i mpstack+ -j ACCEPT";
    assert!(legacy("ACCEPT", &format!("{fix}\n{reject}"))[0].is_empty());
    assert_eq!(legacy("ACCEPT", &format!("{reject}\n{fix}"))[0].len(), 1);
}

#[test]
fn a_stateful_firewall_stops_only_a_client() {
    let rules = "-A FORWARD -j user\n-A user -i docker0 ! -o docker0 -j ACCEPT\n\
        -A user -m conntrack --ctstate RELATED,ESTABLISHED -m comment --comment \"a -j DROP\" -j ACCEPT";
    let [client, server] = legacy("DROP", rules);
    assert!(client[0].contains("drop policy of chain FORWARD"));
    assert!(server.is_empty());
}

#[test]
fn rules_for_other_traffic_are_no_obstacle() {
    let rules = "-A FORWARD -s 10.0.0.0/8 -j DROP\n-A FORWARD -p tcp -m tcp --dport 25 -j REJECT\n\
        -A FORWARD -m state --state INVALID -j DROP\n-A FORWARD -j user\n-A user -j user";
    assert_eq!(legacy("ACCEPT", rules), [[""; 0]; 2]);
}

#[test]
fn the_extensions_of_iptables_nft_are_understood() {
    let listing = r#"{"nftables": [{"metainfo": {"json_schema_version": 1}},
        {"chain": {"family": "ip", "table": "filter", "name": "FORWARD", "hook": "forward", "policy": "accept"}},
        {"rule": {"family": "ip", "table": "filter", "chain": "FORWARD", "handle": 4,
            "expr": [{"xt": {"type": "match", "name": "conntrack"}}, {"accept": null}]}},
        {"rule": {"family": "ip", "table": "filter", "chain": "FORWARD", "handle": 6,
            "expr": [{"counter": {"packets": 0, "bytes": 0}}, {"xt": {"type": "target", "name": "REJECT"}}]}}]}"#;
    let [client, server] = verdicts(&Ruleset::from_nft(listing).unwrap());
    assert!(client[0].contains("reject rule (handle 6) in chain FORWARD of table ip filter"));
    assert!(client[0].contains("`iptables -I FORWARD -o mpstack+ -j ACCEPT`"));
    assert!(server.is_empty());
}
