//! Routes and policy rules, reduced to the fields that we use.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, Parseable};
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags,
    RouteProtocol, RouteScope, RouteType, RouteVia,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::Netlink;
use crate::addresses::Family;
use crate::snapshot::Route;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub priority: u32,
    pub selector: Selector,
    pub table: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Selector {
    From(IpNet),
    To(IpNet),
    FromPort(IpNet, u16),
    Mark {
        family: Family,
        value: u32,
        mask: u32,
        /// The name of the link that the packet has arrived by.
        input: Option<String>,
    },
    /// Anything else, which only other programs' rules have.
    Other(Family),
}

/// The interface by which a packet arrives, or to which its socket is bound.
#[derive(Clone, Copy)]
pub(crate) enum Via {
    Input(u32),
    Output(u32),
}

impl Route {
    pub(crate) const LOCAL_TABLE: u32 = 255;

    /// One route for each next hop.
    pub(super) fn parse(payload: &[u8]) -> Option<Vec<Self>> {
        let message = RouteMessage::parse(payload).ok()?;
        let header = &message.header;
        let family = family_of(header.address_family)?;
        let mut route = Self::new(header.table.into(), family.everything(), None);
        route.metric = 0;
        route.on_link = header.flags.contains(RouteFlags::Onlink);
        route.read(&message.attributes, header.destination_prefix_length);
        match header.kind {
            _ if header.flags.contains(RouteFlags::Cloned) => return None,
            RouteType::Unicast => {}
            RouteType::Unreachable => route.link = None,
            _ => return None,
        }
        let hops = message
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                RouteAttribute::MultiPath(hops) => Some(hops),
                _ => None,
            });
        let Some(hops) = hops else {
            return Some(vec![route]);
        };
        let through = |hop: &netlink_packet_route::route::RouteNextHop| {
            let on_link = hop.flags.contains(RouteNextHopFlags::Onlink);
            let mut route = Self {
                link: Some(hop.interface_index),
                on_link,
                ..route
            };
            route.read(&hop.attributes, header.destination_prefix_length);
            route
        };
        Some(hops.iter().map(through).collect())
    }

    fn read(&mut self, attributes: &[RouteAttribute], prefix_len: u8) {
        for attribute in attributes {
            match attribute {
                RouteAttribute::Table(table) => self.table = *table,
                RouteAttribute::Priority(metric) => self.metric = *metric,
                RouteAttribute::Oif(link) => self.link = Some(*link),
                RouteAttribute::Gateway(gateway) => self.gateway = ip_of(gateway),
                RouteAttribute::PrefSource(source) => self.source = ip_of(source),
                RouteAttribute::Via(RouteVia::Inet6(via)) => self.gateway = Some((*via).into()),
                RouteAttribute::Destination(address) => {
                    let network = ip_of(address).and_then(|ip| IpNet::new(ip, prefix_len).ok());
                    self.destination = network.unwrap_or(self.destination);
                }
                RouteAttribute::Metrics(metrics) => {
                    self.mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
    }

    fn message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        let header = &mut message.header;
        header.address_family = address_family(self.family());
        header.destination_prefix_length = self.destination.prefix_len();
        header.protocol = RouteProtocol::Static;
        header.kind = if self.link.is_some() {
            RouteType::Unicast
        } else {
            RouteType::Unreachable
        };
        if self.link.is_some() && self.gateway.is_none() {
            header.scope = RouteScope::Link;
        }
        header.flags.set(RouteFlags::Onlink, self.on_link);
        message.attributes = vec![
            RouteAttribute::Table(self.table),
            RouteAttribute::Priority(self.metric),
            RouteAttribute::Destination(self.destination.addr().into()),
        ];
        message
            .attributes
            .extend(self.link.map(RouteAttribute::Oif));
        message
            .attributes
            .extend(self.gateway.map(|gateway| match (self.family(), gateway) {
                (Family::V4, IpAddr::V6(via)) => RouteAttribute::Via(RouteVia::Inet6(via)),
                _ => RouteAttribute::Gateway(gateway.into()),
            }));
        let metrics = self
            .mtu
            .map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
        message.attributes.extend(metrics);
        message
    }
}

impl Rule {
    pub(crate) fn family(&self) -> Family {
        match self.selector {
            Selector::From(network) | Selector::To(network) | Selector::FromPort(network, _) => {
                Family::of(network.addr())
            }
            Selector::Mark { family, .. } | Selector::Other(family) => family,
        }
    }

    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let RuleMessage {
            header, attributes, ..
        } = RuleMessage::parse(payload).ok()?;
        let (mut priority, mut selector, mut table) = (0, None, None);
        let (mut mark, mut mask, mut input, mut port) = (None, u32::MAX, None, None);
        for attribute in attributes {
            match attribute {
                RuleAttribute::Priority(value) => priority = value,
                RuleAttribute::FwMark(value) => mark = Some(value),
                RuleAttribute::FwMask(value) => mask = value,
                RuleAttribute::Iifname(name) => input = Some(name),
                RuleAttribute::SourcePortRange(ports) => port = Some(ports.start),
                RuleAttribute::Table(value) => table = Some(value),
                RuleAttribute::Source(ip) => {
                    selector = IpNet::new(ip, header.src_len).ok().map(Selector::From);
                }
                RuleAttribute::Destination(ip) => {
                    selector = IpNet::new(ip, header.dst_len).ok().map(Selector::To);
                }
                _ => {}
            }
        }
        let family = family_of(header.family)?;
        let selector = match (selector, mark, port) {
            (_, Some(value), _) => Selector::Mark {
                family,
                value,
                mask,
                input,
            },
            (Some(Selector::From(network)), _, Some(port)) => Selector::FromPort(network, port),
            (selector, ..) => selector.unwrap_or(Selector::Other(family)),
        };
        Some(Self {
            priority,
            selector,
            table: table.filter(|_| header.action == RuleAction::ToTable)?,
        })
    }

    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        if let Selector::FromPort(_, port) = self.selector {
            let (start, end) = (port, port);
            let ports = RuleAttribute::SourcePortRange(RulePortRange { start, end });
            message.attributes.push(ports);
        }
        match self.selector {
            Selector::From(network) | Selector::FromPort(network, _) => {
                message.header.src_len = network.prefix_len();
                message
                    .attributes
                    .push(RuleAttribute::Source(network.addr()));
            }
            Selector::To(network) => {
                message.header.dst_len = network.prefix_len();
                message
                    .attributes
                    .push(RuleAttribute::Destination(network.addr()));
            }
            Selector::Mark {
                value,
                mask,
                ref input,
                ..
            } => {
                let attributes = &mut message.attributes;
                attributes.extend([RuleAttribute::FwMark(value), RuleAttribute::FwMask(mask)]);
                attributes.extend(input.clone().map(RuleAttribute::Iifname));
            }
            Selector::Other(_) => {}
        }
        message.header.family = address_family(self.family());
        message.header.action = RuleAction::ToTable;
        message.attributes.extend([
            RuleAttribute::Priority(self.priority),
            RuleAttribute::Table(self.table),
        ]);
        message
    }
}

impl Netlink {
    pub(crate) fn routes(&mut self) -> io::Result<Vec<Route>> {
        let request = Message::GetRoute(RouteMessage::default());
        self.dump(request, |payload| Route::parse(payload).unwrap_or_default())
    }

    /// Where the kernel would send a packet, or its reason for dropping it. Nothing is sent.
    pub(crate) fn look_up(&mut self, from: IpAddr, to: IpAddr, via: Via) -> io::Result<Route> {
        let mut request = RouteMessage::default();
        let whole = IpNet::from(to).prefix_len();
        request.header.address_family = address_family(Family::of(to));
        request.header.source_prefix_length = whole;
        request.header.destination_prefix_length = whole;
        request.attributes = vec![
            RouteAttribute::Source(from.into()),
            RouteAttribute::Destination(to.into()),
            match via {
                Via::Input(link) => RouteAttribute::Iif(link),
                Via::Output(link) => RouteAttribute::Oif(link),
            },
        ];
        let mut route = Route::new(0, to.into(), None);
        self.request(Message::GetRoute(request), 0, |reply| {
            if let Ok(reply) = RouteMessage::parse(reply) {
                route.read(&reply.attributes, whole);
            }
        })?;
        Ok(route)
    }

    /// The rules that choose a table.
    pub(crate) fn rules(&mut self) -> io::Result<Vec<Rule>> {
        self.dump(Message::GetRule(RuleMessage::default()), Rule::parse)
    }

    pub(crate) fn add_route(&mut self, route: &Route) -> io::Result<()> {
        self.request(
            Message::NewRoute(route.message()),
            NLM_F_CREATE | NLM_F_REPLACE,
            |_| {},
        )
    }

    pub(crate) fn delete_route(&mut self, route: &Route) -> io::Result<()> {
        ignore_missing(self.request(Message::DelRoute(route.message()), 0, |_| {}))
    }

    pub(crate) fn add_rule(&mut self, rule: &Rule) -> io::Result<()> {
        self.request(
            Message::NewRule(rule.message()),
            NLM_F_CREATE | NLM_F_EXCL,
            |_| {},
        )
    }

    pub(crate) fn delete_rule(&mut self, rule: &Rule) -> io::Result<()> {
        ignore_missing(self.request(Message::DelRule(rule.message()), 0, |_| {}))
    }

    pub(crate) fn bring_up(&mut self, name: &str, mtu: u32, queue_length: u32) -> io::Result<()> {
        let mut message = LinkMessage::default();
        message.header.flags = LinkFlags::Up;
        message.header.change_mask = LinkFlags::Up;
        message.attributes = vec![
            LinkAttribute::IfName(name.to_owned()),
            LinkAttribute::Mtu(mtu),
            LinkAttribute::TxQueueLen(queue_length),
        ];
        self.request(Message::SetLink(message), 0, |_| {})
    }

    /// Adds an IPv4 address that is never chosen as a source.
    pub(crate) fn add_host_address(&mut self, link: u32, address: IpAddr) -> io::Result<()> {
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = 32;
        message.header.scope = AddressScope::Host;
        message.header.index = link;
        message.attributes = vec![AddressAttribute::Local(address)];
        self.request(Message::NewAddress(message), NLM_F_CREATE, |_| {})
    }

    /// Lets packets go straight to the link's driver.
    pub(crate) fn remove_qdisc(&mut self, link: u32) -> io::Result<()> {
        let mut message = TcMessage::with_index(link as i32);
        message.header.parent = TcHandle::ROOT;
        message.attributes = vec![TcAttribute::Kind("noqueue".to_owned())];
        self.request(
            Message::NewQueueDiscipline(message),
            NLM_F_CREATE | NLM_F_REPLACE,
            |_| {},
        )
    }
}

/// The kernel removes a link's routes by itself when the link goes down.
fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ESRCH | libc::ENOENT | libc::ENODEV)) => Ok(()),
        _ => result,
    }
}

fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}

fn family_of(family: AddressFamily) -> Option<Family> {
    Family::BOTH
        .into_iter()
        .find(|&ours| address_family(ours) == family)
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}
