//! Which of the host's interfaces are uplinks, as they come, go and change their addresses.

mod spec;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

use crate::addresses::{Family, LANE_NUMBERS};
use crate::netlink::{Link, Route};
use crate::{AddressPlan, Snapshot};
pub use spec::PathSpec;

/// The largest packet that a lane carries.
pub(crate) const MAX_MTU: u16 = 9000;

/// How many former uplinks are still reported, so that the list cannot grow without bound.
const MAX_REMEMBERED: usize = 32;

/// An interface that is, or should be, an uplink.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    /// The interface's name.
    pub name: String,
    /// Whether it is held in reserve.
    pub backup: bool,
    /// The host's addresses on it.
    pub addresses: Vec<IpAddr>,
    /// What keeps it from reaching the internet.
    pub problem: Option<LinkProblem>,
}

/// What keeps an interface from reaching the internet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkProblem {
    /// No interface has its name.
    Absent,
    /// It is switched off or has no carrier.
    Down,
    /// It has no address.
    NoAddress,
    /// It has no default route.
    NoRoute,
}

impl LinkProblem {
    /// What to do about it.
    pub fn fix(self) -> &'static str {
        match self {
            Self::Absent => "plug it in, or correct its name (`ip link` lists them)",
            Self::Down => "check its cable or radio, and switch it on with `ip link set`",
            Self::NoAddress => "run a DHCP client on it",
            Self::NoRoute => "add one with `ip route add default via GATEWAY metric N`",
        }
    }
}

/// One way out of the host: an uplink in one address family, for as long as it keeps its address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// The address that the stack sends from. A renumbered uplink gets a new one.
    pub private: IpAddr,
    /// The host's address on the uplink.
    pub public: IpAddr,
    /// The uplink's name.
    pub name: String,
    /// The largest IP packet that it carries.
    pub mtu: u16,
    /// Whether it is held in reserve.
    pub backup: bool,
    pub(crate) link: u32,
    pub(crate) number: u16,
    pub(crate) routes: Vec<Route>,
}

/// Follows the host's interfaces and keeps a [`Lane`] for each usable uplink.
#[derive(Clone, Debug, Default)]
pub struct Uplinks {
    plan: AddressPlan,
    specs: Vec<PathSpec>,
    uplinks: Vec<Uplink>,
    lanes: Vec<Lane>,
    /// Lanes whose link went down and took its routes along. Nobody may put them back.
    interrupted: Vec<Lane>,
    remember_gateways: bool,
    lanes_made: usize,
}

impl Uplinks {
    /// Selects by `specs`, or with none every interface that has a default route.
    pub fn new(plan: AddressPlan, specs: Vec<PathSpec>) -> Self {
        Self {
            plan,
            specs,
            ..Self::default()
        }
    }

    /// Keeps using the gateway of a link that went down and came back without its default route.
    /// Only a carrier with routing tables of its own can do that.
    #[must_use]
    pub fn remember_gateways(self, remember_gateways: bool) -> Self {
        Self {
            remember_gateways,
            ..self
        }
    }

    /// Replaces the selection, from the next [`update`](Self::update) on, and returns the old one.
    pub fn select(&mut self, specs: Vec<PathSpec>) -> Vec<PathSpec> {
        self.uplinks.clear();
        std::mem::replace(&mut self.specs, specs)
    }

    /// The selected interfaces, usable or not, the preferred one first.
    pub fn uplinks(&self) -> &[Uplink] {
        &self.uplinks
    }

    /// The usable lanes, the preferred one first.
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// Catches up with the state of the host.
    pub fn update(&mut self, host: &Snapshot) {
        if self.remember_gateways {
            self.note_interruptions(host);
        }
        let mut lanes = Vec::new();
        let mut uplinks = Vec::new();
        for spec in self.candidates(host) {
            let name = spec.interface().to_owned();
            let link = host.outer_links().find(|link| link.name == name);
            let addresses = link
                .iter()
                .flat_map(|link| &link.addresses)
                .map(IpNet::addr)
                .collect();
            let problem = match link {
                None => Some(LinkProblem::Absent),
                Some(link) if !link.up => Some(LinkProblem::Down),
                Some(link) if link.addresses.is_empty() => Some(LinkProblem::NoAddress),
                Some(link) => {
                    let before = lanes.len();
                    for family in Family::BOTH {
                        let lane = self.lane(host, link, family, spec.is_backup(), &lanes);
                        lanes.extend(lane);
                    }
                    let routed = lanes[before..].iter().any(Lane::has_default_route);
                    (!routed).then_some(LinkProblem::NoRoute)
                }
            };
            uplinks.push(Uplink {
                name,
                backup: spec.is_backup(),
                addresses,
                problem,
            });
        }
        lanes.sort_by_key(|lane| !lane.has_default_route());
        (self.lanes, self.uplinks) = (lanes, uplinks);
    }

    fn note_interruptions(&mut self, host: &Snapshot) {
        let link_of = |lane: &Lane| host.links.iter().find(|link| link.index == lane.link);
        let down = self
            .lanes
            .iter()
            .filter(|lane| link_of(lane).is_some_and(|link| !link.up));
        for lane in down {
            self.interrupted
                .retain(|old| (old.link, old.family()) != (lane.link, lane.family()));
            self.interrupted.push(lane.clone());
        }
        self.interrupted.retain(|lane| {
            let routed_again = |link: &Link| {
                let mut routes = host.routes_through(link);
                link.up && routes.any(|route| route.is_default() && route.family() == lane.family())
            };
            link_of(lane).is_some_and(|link| !routed_again(link))
        });
    }

    /// One spec for each interface to report, without patterns.
    fn candidates(&self, host: &Snapshot) -> Vec<PathSpec> {
        let mut links: Vec<_> = host.outer_links().collect();
        links.sort_by_key(|link| {
            let defaults = host.routes_through(link).filter(|route| route.is_default());
            defaults
                .map(|route| (route.family() == Family::V6, route.metric))
                .min()
                .ok_or(())
        });
        let mut chosen: Vec<PathSpec> = Vec::new();
        let mut choose = |name: &str, backup| {
            if chosen.iter().all(|spec| spec.interface() != name) {
                chosen.push(PathSpec::new(name).backup(backup));
            }
        };
        for spec in &self.specs {
            if !spec.is_pattern() {
                choose(spec.interface(), spec.is_backup());
            }
            for link in links.iter().filter(|link| spec.matches(&link.name)) {
                choose(&link.name, spec.is_backup());
            }
        }
        if self.specs.is_empty() {
            for link in links.iter().filter(|link| host.has_default_route(link)) {
                choose(&link.name, false);
            }
            for former in self.uplinks.iter().take(MAX_REMEMBERED) {
                choose(&former.name, false);
            }
        }
        chosen
    }

    fn lane(
        &mut self,
        host: &Snapshot,
        link: &Link,
        family: Family,
        backup: bool,
        others: &[Lane],
    ) -> Option<Lane> {
        let addresses = || link.addresses.iter().map(IpNet::addr);
        let first_address = addresses().find(|&ip| Family::of(ip) == family)?;
        let is_same = |lane: &&Lane| {
            (lane.link, lane.family()) == (link.index, family)
                && addresses().any(|ip| ip == lane.public)
        };

        let in_family = host
            .routes_through(link)
            .filter(|route| route.family() == family);
        let mut routes: Vec<Route> = in_family.copied().collect();
        if let Some(before) = self.interrupted.iter().find(is_same) {
            routes.extend(before.routes.iter().filter(|route| route.is_default()));
        }
        routes.sort_by_key(|route| (route.destination, route.metric));
        routes.dedup_by_key(|route| route.destination);
        let default_route = routes.iter().find(|route| route.is_default());
        // An interface given by its name may be a cable straight to the server.
        if default_route.is_none() && self.specs.iter().all(|s| s.interface() != link.name) {
            return None;
        }

        let mtu = default_route
            .and_then(|route| route.mtu)
            .unwrap_or(u32::MAX)
            .min(link.mtu);
        let (number, public) = match self.lanes.iter().find(is_same) {
            Some(lane) => (lane.number, lane.public),
            None => (self.fresh_number(others)?, first_address),
        };
        Some(Lane {
            private: self.plan.address(family, number),
            public,
            name: link.name.clone(),
            mtu: mtu.min(MAX_MTU.into()) as u16,
            backup,
            link: link.index,
            number,
            routes,
        })
    }

    /// Takes numbers in turn, so that NAT entries left by an old lane do not catch a new one.
    fn fresh_number(&mut self, others: &[Lane]) -> Option<u16> {
        LANE_NUMBERS.into_iter().find_map(|_| {
            let number = LANE_NUMBERS.start + (self.lanes_made % LANE_NUMBERS.len()) as u16;
            self.lanes_made += 1;
            self.lanes
                .iter()
                .chain(others)
                .all(|lane| lane.number != number)
                .then_some(number)
        })
    }
}

impl Lane {
    /// Opens a non-blocking kernel socket whose packets leave by this uplink, from its address.
    pub fn socket(&self, kind: Type) -> io::Result<Socket> {
        let address = SocketAddr::new(self.public, 0);
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        // The option is the same for both families.
        socket.bind_device_by_index_v4(NonZeroU32::new(self.link))?;
        socket.bind(&address.into())?;
        Ok(socket)
    }

    pub(crate) fn family(&self) -> Family {
        Family::of(self.private)
    }

    fn has_default_route(&self) -> bool {
        self.routes.iter().any(Route::is_default)
    }
}
