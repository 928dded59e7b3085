//! The rules as they apply to the host now. The firewall's script and the interceptor both follow
//! this one reading, so they agree on every flow.

use std::net::IpAddr;

use ipnet::IpNet;

use super::rules::{InterceptRules, Side, Verdict};
use crate::netlink::Link;
use crate::snapshot::SAFE_MTU;
use crate::{Ends, Finding, Protocol, Snapshot};

/// DNS, and DNS over TLS (RFC 7858).
pub(super) const LOOKUP_PORTS: [u16; 2] = [53, 853];
const ETHERNET_MTU: u32 = 1500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Lan,
    ThisHost,
}

/// In order, and none overlaps another.
#[derive(Debug, Default)]
pub(super) struct Networks(pub Vec<IpNet>);

/// Neighbouring rules that differ only in their networks.
#[derive(Debug)]
pub(super) struct Run {
    pub side: Side,
    pub verdict: Verdict,
    pub networks: Networks,
}

/// Says what the rules in force mean for a flow.
#[derive(Debug, Default)]
pub struct Classifier {
    pub(super) rules: InterceptRules,
    pub(super) runs: Vec<Run>,
    own: Vec<IpAddr>,
    /// The subnets of the LANs and of interfaces without a default route.
    inner: Networks,
    /// All that the main table routes through those interfaces.
    behind: Networks,
    /// The subnets of all interfaces.
    pub(super) attached: Networks,
    mtu: u32,
    pub(super) obstacle: Option<Finding>,
}

impl Networks {
    fn new(networks: impl Iterator<Item = IpNet>) -> Self {
        let mut networks = IpNet::aggregate(&networks.collect());
        networks.sort();
        Self(networks)
    }

    fn of<'a>(links: impl Iterator<Item = &'a Link>) -> Self {
        Self::new(links.flat_map(|link| link.addresses.iter().copied()))
    }

    fn contains(&self, ip: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.addr() <= ip);
        self.0[..after].last().is_some_and(|it| it.contains(&ip))
    }
}

impl Classifier {
    pub(super) fn new(rules: &InterceptRules, host: &Snapshot) -> Self {
        let runs = rules.rules.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
        let runs = runs.map(|run| Run {
            side: run[0].0,
            verdict: run[0].1,
            networks: Networks::new(
                run.iter()
                    .flat_map(|&(.., (ip, bits))| IpNet::new(ip, bits)),
            ),
        });
        let unrouted = host.outer_links().filter(|it| !host.has_default_route(it));
        let inner: Vec<_> = rules.lans(host).chain(unrouted).collect();
        let routes = inner.iter().flat_map(|link| host.routes_through(link));
        // A VPN that takes everything does so by two halves.
        let behind = routes
            .map(|it| it.destination)
            .filter(|it| it.prefix_len() > 1);
        let mtu = rules.lans(host).map(|link| link.mtu).min();
        Self {
            rules: rules.clone(),
            runs: runs.collect(),
            own: host.addresses().collect(),
            inner: Networks::of(inner.iter().copied()),
            behind: Networks::new(behind),
            attached: Networks::of(host.outer_links()),
            mtu: mtu.unwrap_or(ETHERNET_MTU).max(SAFE_MTU),
            obstacle: None,
        }
    }

    /// The networks that are always left alone.
    pub(super) fn near(&self, origin: Origin) -> &Networks {
        match origin {
            Origin::Lan => &self.inner,
            Origin::ThisHost => &self.attached,
        }
    }

    /// What the flow is meant for.
    pub fn verdict(&self, flow: Ends) -> Verdict {
        let (source, destination) = (flow.inner.ip(), flow.outer.ip());
        let is_own = self.is_own(source);
        let near = self.near(if is_own {
            Origin::ThisHost
        } else {
            Origin::Lan
        });
        if near.contains(destination) || (is_own && !self.rules.own_traffic) {
            return Verdict::Leave;
        }
        let is_tcp = flow.protocol == Protocol::Tcp;
        let is_lookup = is_tcp && LOOKUP_PORTS.contains(&flow.outer.port());
        if is_own && is_lookup && self.rules.spares_own_lookups {
            return Verdict::Bypass;
        }
        let run = self.runs.iter().find(|run| match run.side {
            Side::Source => run.networks.contains(source),
            Side::Destination => run.networks.contains(destination),
            Side::DatagramDestination => !is_own && !is_tcp && run.networks.contains(destination),
        });
        match run.map_or(Verdict::Take, |run| run.verdict) {
            Verdict::Take | Verdict::Refuse if !is_tcp && !self.rules.takes_datagrams => {
                Verdict::Bypass
            }
            verdict => verdict,
        }
    }

    /// Whether `ip` is [behind this host](Self::is_behind) or in the subnet of an uplink.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.is_behind(ip) || self.attached.contains(ip)
    }

    /// Whether `ip` is this host's, or in a network that reaches the world through this host.
    pub fn is_behind(&self, ip: IpAddr) -> bool {
        self.is_own(ip) || self.behind.contains(ip)
    }

    /// Whether `ip` is in the subnet of an interface, so that no router lies between.
    pub fn is_on_link(&self, ip: IpAddr) -> bool {
        self.attached.contains(ip)
    }

    /// The largest packet that every LAN carries.
    pub fn mtu(&self) -> usize {
        self.mtu as usize
    }

    /// A rule of the host's firewall that stops a LAN's flows once they are taken.
    pub fn obstacle(&self) -> Option<&Finding> {
        self.obstacle.as_ref()
    }

    fn is_own(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.own.contains(&ip)
    }
}
