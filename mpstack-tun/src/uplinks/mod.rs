//! Which of the host's interfaces are uplinks, as they come, go and change their addresses.

#[cfg(target_os = "linux")]
mod choice;
mod lane;
mod source;
mod spec;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use ipnet::IpNet;

use crate::addresses::{Family, LANE_NUMBERS, MAX_MTU};
use crate::finding::quoted;
use crate::snapshot::{Link, Route};
use crate::{AddressPlan, Finding, Snapshot};
#[cfg(target_os = "linux")]
pub use choice::UplinkRoute;
pub use lane::Lane;
pub(crate) use source::Source;
pub use spec::PathSpec;

/// How many former uplinks are still reported, so that the list cannot grow without bound.
const MAX_REMEMBERED: usize = 32;

/// An interface that is, or should be, an uplink.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    /// The interface's name, and for each IPv4 gateway after its first, `NAME via GATEWAY`.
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

/// Follows the host's interfaces and keeps a [`Lane`] for each usable uplink.
#[derive(Clone, Debug, Default)]
pub struct Uplinks {
    plan: AddressPlan,
    specs: Vec<PathSpec>,
    uplinks: Vec<Uplink>,
    lanes: Vec<Lane>,
    /// Lanes whose link went down and lost its routes, which nothing may restore when it returns.
    interrupted: Vec<Lane>,
    /// Uplinks that this carrier cannot use, by name.
    unusable: Vec<(String, Finding)>,
    /// The carrier routes by tables of its own.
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

    /// Keeps using the gateway of a link that went down and came back without its default route,
    /// and uses every IPv4 gateway of an interface. Only a carrier with routing tables of its own
    /// can do that.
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

    /// Why the uplink called `name` has no lane although it has no [`LinkProblem`].
    pub fn obstacle(&self, name: &str) -> Option<&Finding> {
        let found = self.unusable.iter().find(|(unusable, _)| unusable == name);
        found.map(|(_, finding)| finding)
    }

    /// Catches up with the state of the host.
    pub fn update(&mut self, host: &Snapshot) {
        if self.remember_gateways {
            self.note_interruptions(host);
        }
        let mut lanes = Vec::new();
        let mut uplinks = Vec::new();
        self.unusable.clear();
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
                        let lane = self.lane(host, link, family, None, spec.is_backup(), &lanes);
                        lanes.extend(lane);
                    }
                    let routed = lanes[before..]
                        .iter()
                        .any(|lane| lane.default_route().is_some());
                    (!routed).then_some(LinkProblem::NoRoute)
                }
            };
            let uplink = Uplink {
                name,
                backup: spec.is_backup(),
                addresses,
                problem,
            };
            uplinks.push(uplink.clone());
            if let (Some(link), None) = (link, problem) {
                for gateway in self.add_further_gateways(host, link, uplink.backup, &mut lanes) {
                    let name = name_of(link, Some(gateway));
                    uplinks.push(Uplink {
                        name,
                        ..uplink.clone()
                    });
                }
            }
        }
        lanes.sort_by_key(|lane| lane.default_route().is_none());
        (self.lanes, self.uplinks) = (lanes, uplinks);
    }

    /// Makes a lane for each gateway of `link` after its first, or notes why not. Returns them.
    fn add_further_gateways(
        &mut self,
        host: &Snapshot,
        link: &Link,
        backup: bool,
        lanes: &mut Vec<Lane>,
    ) -> Vec<IpAddr> {
        // Two modems show in both families. An IPv6 router takes only its own prefix as a source
        // (RFC 8028), and the kernel does not tell which that is.
        let ipv4 = further_gateways(host, link, Family::V4);
        let is_usable = self.remember_gateways && !ipv4.is_empty();
        let gateways = if ipv4.is_empty() {
            further_gateways(host, link, Family::V6)
        } else {
            ipv4
        };
        for &gateway in &gateways {
            let lane =
                is_usable.then(|| self.lane(host, link, Family::V4, Some(gateway), backup, lanes));
            match lane.flatten() {
                Some(lane) => lanes.push(lane),
                None => {
                    let name = name_of(link, Some(gateway));
                    self.unusable
                        .push((name, needs_own_interface(link, gateway)));
                }
            }
        }
        gateways
    }

    fn note_interruptions(&mut self, host: &Snapshot) {
        let link_of = |lane: &Lane| host.links.iter().find(|link| link.index == lane.link);
        let down = self
            .lanes
            .iter()
            .filter(|lane| lane.further_gateway.is_none())
            .filter(|lane| link_of(lane).is_some_and(|link| !link.up));
        for lane in down {
            self.interrupted
                .retain(|old| (old.link, old.family()) != (lane.link, lane.family()));
            self.interrupted.push(lane.clone());
        }
        self.interrupted.retain(|lane| {
            let routed_again = |link: &Link| {
                link.up
                    && host
                        .uplink_routes(link, lane.family())
                        .iter()
                        .any(Route::is_default)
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
        // An unplugged modem stays on the list, with its counters. Only a further gateway's name
        // can have a space.
        let former = || {
            let names = self.uplinks.iter().map(|uplink| &uplink.name);
            names
                .filter(|name| !name.contains(' '))
                .take(MAX_REMEMBERED)
        };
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
            let present = links.iter().map(|link| &link.name);
            for name in present.chain(former()).filter(|name| spec.matches(name)) {
                choose(name, spec.is_backup());
            }
        }
        if self.specs.is_empty() {
            for link in links.iter().filter(|link| host.has_default_route(link)) {
                choose(&link.name, false);
            }
            former().for_each(|name| choose(name, false));
        }
        chosen
    }

    fn lane(
        &mut self,
        host: &Snapshot,
        link: &Link,
        family: Family,
        further_gateway: Option<IpAddr>,
        backup: bool,
        others: &[Lane],
    ) -> Option<Lane> {
        let is_same = |lane: &&Lane| {
            (lane.link, lane.family(), lane.further_gateway)
                == (link.index, family, further_gateway)
                && link.addresses.iter().any(|net| net.addr() == lane.public)
        };

        let mut routes = host.uplink_routes(link, family);
        routes.retain(|route| {
            // A policy table may be a VPN's, so it is used only if paths were given.
            (route.table == Route::MAIN_TABLE || !self.specs.is_empty())
                && (further_gateway.is_none() || [None, further_gateway].contains(&route.gateway))
        });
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
        let old = self.lanes.iter().find(is_same);
        let source = Source::choose(link, family, default_route, old.map(|lane| lane.public))?;
        // A socket is bound to its address, whereas translation follows the change.
        let number = match old.filter(|old| self.remember_gateways || old.source == source) {
            Some(lane) => lane.number,
            None => self.fresh_number(others)?,
        };
        let spec = self.specs.iter().find(|spec| spec.matches(&link.name));
        Some(Lane {
            private: self.plan.address(family, number),
            public: source.public,
            name: name_of(link, further_gateway),
            mtu: mtu.min(MAX_MTU.into()) as u16,
            backup,
            metered: spec.is_some_and(PathSpec::is_metered),
            overflow: spec.is_some_and(PathSpec::is_overflow),
            interactive: spec.is_some_and(PathSpec::is_interactive),
            link: link.index,
            number,
            routes,
            source,
            further_gateway,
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

/// The gateways of `link` in `family` after the one that the kernel prefers.
fn further_gateways(host: &Snapshot, link: &Link, family: Family) -> Vec<IpAddr> {
    let routes = host.uplink_routes(link, family);
    let mut gateways = Vec::new();
    for route in routes.iter().filter(|route| route.is_default()) {
        if !gateways.contains(&route.gateway) {
            gateways.push(route.gateway);
        }
    }
    gateways.into_iter().skip(1).flatten().collect()
}

fn name_of(link: &Link, further_gateway: Option<IpAddr>) -> String {
    match further_gateway {
        Some(gateway) => format!("{} via {gateway}", link.name),
        None => link.name.clone(),
    }
}

fn needs_own_interface(link: &Link, gateway: IpAddr) -> Finding {
    let subject = format!("uplink {}", name_of(link, Some(gateway)));
    let detail = "it is a second gateway on its interface, where only the first is used";
    let fix = format!(
        "give it a macvlan of its own: run `ip link add link {} name NAME up type macvlan`, and \
         move its address and default route there",
        quoted(&link.name)
    );
    Finding::warning(&subject, detail, fix)
}
