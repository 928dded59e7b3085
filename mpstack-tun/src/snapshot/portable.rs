//! Reading the host's interfaces on any system, through `netdev`.

use std::io;

use ipnet::IpNet;
use netdev::Interface;

use super::{Link, Route, SAFE_MTU, Snapshot};
use crate::addresses::Family;

impl Snapshot {
    /// Reads the host's interfaces. Needs no privilege.
    #[cfg(not(target_os = "linux"))]
    pub fn take() -> io::Result<Self> {
        Self::take_portably()
    }

    /// What [`take`](Self::take) does off Linux. It knows only the default routes that have a gateway.
    pub fn take_portably() -> io::Result<Self> {
        let interfaces = netdev::get_interfaces();
        // That is how it fails, since every host has loopback.
        if interfaces.is_empty() {
            return Err(io::Error::other("cannot read the host's interfaces"));
        }
        Ok(Self {
            routes: interfaces.iter().flat_map(default_routes).collect(),
            links: interfaces.iter().map(link).collect(),
        })
    }
}

fn link(interface: &Interface) -> Link {
    let ipv4 = (interface.ipv4.iter()).filter(|net| !net.addr().is_link_local());
    let ipv6 = || {
        let all = interface.ipv6.iter().zip(&interface.ipv6_addr_flags);
        all.filter(|(net, is)| {
            !(net.addr().is_unicast_link_local() || is.tentative || is.duplicated)
        })
    };
    let addresses = (ipv4.map(|&net| IpNet::V4(net))).chain(ipv6().map(|(&net, _)| net.into()));
    let deprecated = ipv6().filter(|(_, is)| is.deprecated);
    // The other name is a GUID on Windows.
    let friendly_name = interface.friendly_name.as_ref().filter(|_| cfg!(windows));
    Link {
        index: interface.index,
        name: friendly_name.unwrap_or(&interface.name).clone(),
        mtu: interface.mtu.unwrap_or(SAFE_MTU),
        up: interface.is_up() && interface.is_running(),
        loopback: interface.is_loopback(),
        addresses: addresses.filter(|net| !net.addr().is_loopback()).collect(),
        deprecated: deprecated.map(|(net, _)| net.addr().into()).collect(),
    }
}

fn default_routes(interface: &Interface) -> impl Iterator<Item = Route> {
    let gateways = interface.gateway.iter().flat_map(|gateway| {
        let ipv4 = gateway.ipv4.first().map(|&ip| ip.into());
        [ipv4, gateway.ipv6.first().map(|&ip| ip.into())]
    });
    gateways.flatten().map(|gateway| Route {
        metric: u32::from(!interface.default),
        gateway: Some(gateway),
        ..Route::new(
            Route::MAIN_TABLE,
            Family::of(gateway).everything(),
            Some(interface.index),
        )
    })
}
