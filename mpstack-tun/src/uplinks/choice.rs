//! The uplinks by which a kernel socket can reach a destination.

use std::net::IpAddr;

use super::Lane;
use crate::addresses::Family;
use crate::netlink::{Netlink, Via};

/// An uplink that has the family of a destination.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct UplinkRoute {
    /// Its name, which is that of its interface.
    pub uplink: String,
    /// That of its default route.
    pub gateway: Option<IpAddr>,
    /// Whether the host's own routes choose it.
    pub is_ordinary: bool,
    /// Whether it has a route of its own to the destination, as to its modem.
    pub is_specific: bool,
}

impl UplinkRoute {
    /// Asks the kernel, and sends nothing.
    pub fn all(lanes: &[Lane], to: IpAddr) -> Vec<Self> {
        let family = Family::of(to);
        let look_up = |mut it: Netlink| it.look_up(family.unspecified(), to, Via::Output(0));
        let ordinary = Netlink::open().and_then(look_up).ok();
        let fits = |lane: &&Lane| lane.family() == family && lane.further_gateway.is_none();
        let route = |lane: &Lane| Self {
            uplink: lane.name.clone(),
            gateway: lane.default_route().and_then(|route| route.gateway),
            is_ordinary: ordinary.is_some_and(|route| route.link == Some(lane.link)),
            is_specific: (lane.routes.iter())
                .any(|route| !route.is_default() && route.destination.contains(&to)),
        };
        lanes.iter().filter(fits).map(route).collect()
    }
}
