//! The host's links, addresses and routes at one moment.

#[cfg(any(feature = "portable", not(target_os = "linux")))]
mod portable;

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::addresses::{Family, MAX_MTU, NAME_PREFIX, slot_of_table};

/// What a link of unknown size is taken to carry: the least that IPv6 allows (RFC 8200 5).
pub(crate) const SAFE_MTU: u32 = 1280;

/// The host's links, addresses and routes at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub(crate) links: Vec<Link>,
    pub(crate) routes: Vec<Route>,
}

/// One of the host's network interfaces.
#[derive(Clone, Debug)]
pub struct Interface {
    /// As the system calls it.
    pub name: String,
    /// Other than link-local ones, with their prefix lengths.
    pub addresses: Vec<IpNet>,
    /// In any routing table.
    pub has_default_route: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub metric: u32,
    /// `None` makes the destination unreachable.
    pub link: Option<u32>,
    pub gateway: Option<IpAddr>,
    /// The gateway is a neighbour although no prefix of the link covers it.
    pub on_link: bool,
    pub mtu: Option<u32>,
    /// The address that it prefers to send from. Read, and never written.
    pub source: Option<IpAddr>,
}

impl Route {
    pub(crate) const MAIN_TABLE: u32 = 254;

    pub(crate) fn new(table: u32, destination: IpNet, link: Option<u32>) -> Self {
        Self {
            table,
            destination,
            metric: 1,
            link,
            gateway: None,
            on_link: false,
            mtu: None,
            source: None,
        }
    }

    pub(crate) fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    pub(crate) fn family(&self) -> Family {
        Family::of(self.destination.addr())
    }
}

impl Snapshot {
    /// The host's addresses, other than loopback and link-local ones.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.links
            .iter()
            .flat_map(|link| &link.addresses)
            .map(IpNet::addr)
    }

    /// Every interface but loopback and the devices of stacks.
    pub fn interfaces(&self) -> Vec<Interface> {
        let interface = |link: &Link| {
            let mut routes = Family::BOTH
                .into_iter()
                .flat_map(|family| self.uplink_routes(link, family));
            Interface {
                name: link.name.clone(),
                addresses: link.addresses.clone(),
                has_default_route: routes.any(|route| route.is_default()),
            }
        };
        self.outer_links().map(interface).collect()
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

    #[cfg(target_os = "linux")]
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
