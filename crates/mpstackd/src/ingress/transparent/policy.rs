//! What the transparent modes take, refuse and leave alone, as the servers come and go.

use ipnet::IpNet;
use mpstack::{InterceptRules, Verdict};

use crate::{
    config::{Range, Settings, WhenDown},
    net::{self, Reach, Rule},
    tunnel::{Servers, greeting::Offer},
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
}

impl Policy {
    pub fn new(origin: Origin, settings: &Settings) -> Self {
        let mut fixed = InterceptRules::new();
        fixed = match origin {
            Origin::Lan => settings
                .transparent
                .iter()
                .fold(fixed, InterceptRules::interface),
            Origin::ThisHost => fixed.own_traffic(true),
        };
        for Range(range) in &settings.bypass {
            fixed = add(fixed, *range, Verdict::Leave);
        }
        for Range(range) in &settings.bypass_source {
            fixed = fixed.source((range.addr(), range.prefix_len()), Verdict::Leave);
        }
        Self {
            origin,
            fixed,
            when_down: settings.when_down.unwrap_or_default(),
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

    /// The same, unless the server takes none.
    pub fn for_datagrams(&self, servers: &Servers) -> InterceptRules {
        let is_declined = match latest_offer(servers) {
            Some(offer) => !offer.takes_datagrams,
            None => servers.active().is_some(),
        };
        let leave = |rules, rule: Rule| add(rules, rule.range, Verdict::Leave);
        match is_declined {
            true => Rule::ALL_OPEN.into_iter().fold(self.fixed.clone(), leave),
            false => self.for_tcp(servers),
        }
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
