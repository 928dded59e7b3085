//! What the transparent modes take, refuse and leave alone, as the servers and links come and go.

use std::net::IpAddr;

use ipnet::IpNet;
use mpstack::{InterceptRules, Verdict};

use crate::{
    config::{ClientSettings, Service, WhenDown},
    ingress::Exit,
    net::{Reach, Rule},
    tunnel::{Health, Servers, offer::Offer},
};

pub fn rules(exit: &Exit) -> InterceptRules {
    let (settings, servers) = (exit.settings.borrow().clone(), exit.tunnel.servers());
    let mut rules = InterceptRules::new();
    for service in &settings.services {
        if let Service::Publish(spec) = service
            && !spec.masquerade
        {
            rules = rules.visited_port(spec.to.port());
        }
    }
    if !settings.is_transparent() {
        return rules;
    }
    for link in exit.shared.links.watch().borrow().iter() {
        rules = rules.uplink(&link.name, link.works);
    }
    let servers = servers.borrow();
    follow_servers(follow_settings(rules, &settings), &servers)
}

fn follow_settings(mut rules: InterceptRules, settings: &ClientSettings) -> InterceptRules {
    for &range in &settings.bypass {
        rules = rules.destination(network(range), Verdict::Bypass);
    }
    for &range in &settings.bypass_source {
        rules = rules.source(network(range), Verdict::Bypass);
    }
    (settings.transparent.iter())
        .fold(rules, InterceptRules::interface)
        .own_traffic(settings.transparent_host)
        .datagrams(settings.datagrams)
        .show_answers(!settings.bypass_domains.is_empty())
        .fail_closed(settings.when_down == WhenDown::Block)
}

/// Leaves alone what the server would refuse. While no server answers the rest is taken all the same,
/// and `--when-down` decides on each flow.
fn follow_servers(mut rules: InterceptRules, servers: &Servers) -> InterceptRules {
    let (reports, has_server) = (&servers.reports, servers.active().is_some());
    let offer = latest_offer(servers);
    // The outside ports of the LAN's other devices are at the server's own addresses.
    if has_server && offer.is_some_and(|offer| offer.takes_datagrams) {
        for &ip in reports.iter().flat_map(|report| &report.addresses) {
            rules = rules.datagram_destination(network(ip.into()), Verdict::Take);
        }
    }
    // Until a server has been heard, a modem's admin page stays reachable.
    let known = offer.map_or(&[Rule::NO_HOME_NETWORKS][..], |offer| &offer.rules);
    for &Rule { range, reach } in known {
        let verdict = match reach {
            Reach::Forbidden => Verdict::Leave,
            Reach::NoRoute if has_server => Verdict::Refuse,
            _ => Verdict::Take,
        };
        rules = rules.destination(network(range), verdict);
    }
    let needs_lookup = reports.iter().any(|it| it.server.literal().is_none());
    rules.spare_own_lookups(needs_lookup && reports.iter().all(|it| it.health != Health::Up))
}

/// That of the server in use, or while there is none, the first that was ever made.
fn latest_offer(servers: &Servers) -> Option<&Offer> {
    match servers.active() {
        Some(report) => report.offer.as_ref(),
        None => servers.reports.iter().find_map(|it| it.offer.as_ref()),
    }
}

fn network(range: IpNet) -> (IpAddr, u8) {
    (range.addr(), range.prefix_len())
}
