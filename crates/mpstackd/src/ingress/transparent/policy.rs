//! What the transparent modes take, refuse and leave alone, as the servers come and go.

use ipnet::IpNet;
use mpstack::{InterceptRules, Verdict};

use crate::{
    config::{ClientSettings, WhenDown},
    net::{self, Reach, Rule},
    tunnel::{Servers, offer::Offer},
};

/// Whose traffic it is.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Lan,
    ThisHost,
}

pub struct Policy {
    pub origin: Origin,
    /// Where the traffic comes from, and what the user has excepted.
    fixed: InterceptRules,
    when_down: WhenDown,
    takes_datagrams: bool,
}

impl Policy {
    pub fn new(origin: Origin, settings: &ClientSettings) -> Self {
        let mut fixed = InterceptRules::new();
        fixed = match origin {
            Origin::Lan => settings
                .transparent
                .iter()
                .fold(fixed, InterceptRules::interface),
            Origin::ThisHost => fixed.own_traffic(true),
        };
        for range in &settings.bypass {
            fixed = add(fixed, *range, Verdict::Leave);
        }
        for range in &settings.bypass_source {
            fixed = fixed.source((range.addr(), range.prefix_len()), Verdict::Leave);
        }
        Self {
            origin,
            fixed,
            when_down: settings.when_down,
            takes_datagrams: settings.datagrams,
        }
    }

    /// Leaves alone what the server would refuse. What cannot be served is refused before the
    /// handshake completes, since only then does a browser try its other addresses (RFC 8305 5).
    pub fn for_tcp(&self, servers: &Servers) -> InterceptRules {
        let (active, when_down) = (servers.active(), self.when_down);
        let known = match latest_offer(servers) {
            Some(offer) => &offer.rules[..],
            // Keeps a modem's admin page reachable while no server answers.
            None if active.is_none() && when_down == WhenDown::Block => &[Rule::NO_HOME_NETWORKS],
            None => &[],
        };
        let verdict = |Rule { range, reach }| match (reach, active, when_down) {
            (Reach::Forbidden, ..) => Verdict::Leave,
            (Reach::Open, Some(_), _) => Verdict::Take,
            // A direct connection of ours is this host's traffic too, and would be intercepted again.
            (_, None, WhenDown::Direct) if self.origin == Origin::ThisHost => Verdict::Leave,
            (_, None, WhenDown::Direct) if net::has_route(range) => Verdict::Take,
            _ => Verdict::Refuse,
        };
        let all = known.iter().copied().chain(Rule::ALL_OPEN);
        all.fold(self.fixed.clone(), |rules, rule| {
            add(rules, rule.range, verdict(rule))
        })
    }

    /// Datagrams that no server takes still come to the switch, which applies `--when-down`.
    pub fn for_datagrams(&self, servers: &Servers) -> InterceptRules {
        let offer = latest_offer(servers);
        let is_carried = servers.active().is_some() && offer.is_none_or(|it| it.takes_datagrams);
        // What we send directly is this host's traffic too, and would be taken again.
        let stays_outside = self.origin == Origin::ThisHost && self.when_down == WhenDown::Direct;
        let take = match self.takes_datagrams && (is_carried || !stays_outside) {
            true => Verdict::Take,
            false => Verdict::Leave,
        };
        let mut rules = self.fixed.clone();
        // The outside ports of the LAN's other devices are there.
        if self.origin == Origin::Lan && is_carried {
            let addresses = servers.reports.iter().flat_map(|report| &report.addresses);
            rules = addresses.fold(rules, |rules, &ip| add(rules, ip.into(), take));
        }
        let known = offer.map_or(&[Rule::NO_HOME_NETWORKS][..], |offer| &offer.rules);
        known
            .iter()
            .copied()
            .chain(Rule::ALL_OPEN)
            .fold(rules, |rules, Rule { range, reach }| {
                let verdict = match reach {
                    Reach::Forbidden => Verdict::Leave,
                    Reach::NoRoute if is_carried && take == Verdict::Take => Verdict::Refuse,
                    _ => take,
                };
                add(rules, range, verdict)
            })
    }
}

/// That of the server in use, or while there is none, the first that was ever made.
fn latest_offer(servers: &Servers) -> Option<&Offer> {
    match servers.active() {
        Some(report) => report.offer.as_ref(),
        None => servers.reports.iter().find_map(|it| it.offer.as_ref()),
    }
}

fn add(rules: InterceptRules, range: IpNet, verdict: Verdict) -> InterceptRules {
    rules.destination((range.addr(), range.prefix_len()), verdict)
}
