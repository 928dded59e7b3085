//! The host's links, addresses and routes at one moment.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkMessage};

use super::{Netlink, Route, attribute, word};
use crate::addresses::{Family, MAX_MTU, NAME_PREFIX, slot_of_table};
use crate::error::Context;

/// The host's links, addresses and routes at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub(crate) links: Vec<Link>,
    pub(crate) routes: Vec<Route>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// Switched on, with a carrier.
    pub up: bool,
    pub loopback: bool,
    /// Usable addresses that reach beyond the link, with their prefix lengths.
    pub addresses: Vec<IpNet>,
    /// Those of them whose preferred lifetime is over (RFC 4862 5.5.4).
    pub deprecated: Vec<IpAddr>,
}

impl Snapshot {
    /// Reads the state of the calling thread's network namespace. Needs no privilege.
    pub fn take() -> io::Result<Self> {
        let read = || {
            let mut netlink = Netlink::open()?;
            // Routes first: a link that goes down meanwhile must not look up and without them.
            let routes = netlink.routes()?;
            let mut links = netlink.dump(Message::GetLink(LinkMessage::default()), Link::parse)?;
            let request = Message::GetAddress(AddressMessage::default());
            for (index, address, is_deprecated) in netlink.dump(request, parse_address)? {
                if let Some(link) = links.iter_mut().find(|link| link.index == index) {
                    link.addresses.push(address);
                    link.deprecated
                        .extend(is_deprecated.then(|| address.addr()));
                }
            }
            Ok(Self { links, routes })
        };
        read().doing("read the host's interfaces and routes")
    }

    /// The host's addresses, other than loopback and link-local ones.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.links
            .iter()
            .flat_map(|link| &link.addresses)
            .map(IpNet::addr)
    }

    /// The MTU for a listener: the smallest among the links that have a default route.
    pub fn listener_mtu(&self) -> u16 {
        let routed = self
            .outer_links()
            .filter(|link| self.has_default_route(link));
        let smallest = routed.map(|link| link.mtu).min().unwrap_or(1500);
        smallest.min(MAX_MTU.into()) as u16
    }

    /// Fails with an error that lists the interfaces unless one is called `name`.
    pub fn require(&self, name: &str) -> io::Result<()> {
        if self.outer_links().any(|link| link.name == name) {
            return Ok(());
        }
        let names: Vec<_> = self.outer_links().map(|link| link.name.as_str()).collect();
        let fix = match names[..] {
            [] => "this host has none but loopback".to_owned(),
            _ => format!("choose from {}", names.join(", ")),
        };
        let message = format!("there is no usable network interface called {name:?}; {fix}");
        Err(io::Error::new(io::ErrorKind::NotFound, message))
    }

    /// Every link but loopback and the devices of stacks.
    pub(crate) fn outer_links(&self) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| !link.loopback && !link.name.starts_with(NAME_PREFIX))
    }

    pub(crate) fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    /// The main table's routes through `link`.
    pub(crate) fn routes_through(&self, link: &Link) -> impl Iterator<Item = &Route> {
        let index = Some(link.index);
        self.routes
            .iter()
            .filter(move |r| r.table == Route::MAIN_TABLE && r.link == index)
    }

    /// The routes of `family` through `link`, the best first: the main table's and, if that has no
    /// default among them, those of the first policy table that has.
    pub(crate) fn uplink_routes(&self, link: &Link, family: Family) -> Vec<Route> {
        let all = || {
            let fits = |route: &&Route| route.link == Some(link.index) && route.family() == family;
            self.routes.iter().filter(fits)
        };
        let defaults =
            all().filter(|route| route.is_default() && slot_of_table(route.table).is_none());
        let rank = |table: &u32| (*table != Route::MAIN_TABLE, *table);
        let table = defaults.map(|route| route.table).min_by_key(rank);
        let chosen = all().filter(|r| r.table == Route::MAIN_TABLE || Some(r.table) == table);
        let mut routes: Vec<_> = chosen.copied().collect();
        routes.sort_by_key(|route| (route.destination, route.metric));
        routes
    }

    /// Whether the main table has a default route through `link`.
    pub(crate) fn has_default_route(&self, link: &Link) -> bool {
        self.routes_through(link).any(Route::is_default)
    }
}

impl Link {
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(payload).ok()?;
        let attributes = payload.get(header.buffer_len()..)?;
        let name = attribute(attributes, libc::IFLA_IFNAME)?
            .split(|&byte| byte == 0)
            .next()?;
        Some(Self {
            index: header.index,
            name: String::from_utf8_lossy(name).into_owned(),
            mtu: word(attribute(attributes, libc::IFLA_MTU)?, 0)?,
            // `Running` would say the same, but up to a second later.
            up: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp)
                && !header.flags.contains(LinkFlags::Dormant),
            loopback: header.flags.contains(LinkFlags::Loopback),
            ..Self::default()
        })
    }
}

pub(super) fn parse_address(payload: &[u8]) -> Option<(u32, IpNet, bool)> {
    let AddressMessage {
        header, attributes, ..
    } = AddressMessage::parse(payload).ok()?;
    let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    if matches!(header.scope, AddressScope::Link | AddressScope::Host)
        || header.flags.intersects(unusable)
    {
        return None;
    }
    // On a point-to-point link `Address` is the peer's and `Local` is ours.
    let mut ip = None;
    for attribute in attributes {
        match attribute {
            AddressAttribute::Local(local) => ip = Some(local),
            AddressAttribute::Address(address) => ip = ip.or(Some(address)),
            _ => {}
        }
    }
    let is_deprecated = header.flags.contains(AddressHeaderFlags::Deprecated);
    Some((
        header.index,
        IpNet::new(ip?, header.prefix_len).ok()?,
        is_deprecated,
    ))
}
