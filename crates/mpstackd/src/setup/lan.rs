//! Which of a host's interfaces lead to its LAN.

use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;
use mpstack::host::Interface;
use wildmatch::WildMatch;

/// Containers', virtual machines' and VPNs' interfaces, and modems'.
const NEVER: &str = "docker* br-???????????? podman* cni* flannel* cali* lxcbr* lxdbr* incusbr* virbr* \
    vmnet* vboxnet* wg* tun* tap* tailscale* zt* wan* wwan* ppp*";
const USUAL: &str = "lan* br-lan*";

/// None on a laptop. An interface that is neither called a LAN nor has a router's address is more
/// likely a modem's, and whoever is on a LAN may use the tunnel, so that is left to the user.
pub fn choose(interfaces: &[Interface]) -> Result<Vec<&Interface>> {
    let is = |patterns: &str, it: &Interface| {
        let mut patterns = patterns.split_whitespace();
        patterns.any(|pattern| WildMatch::new(pattern).matches(&it.name))
    };
    let possible =
        |it: &&Interface| !it.has_default_route && !it.addresses.is_empty() && !is(NEVER, it);
    let (likely, others): (Vec<_>, Vec<_>) = (interfaces.iter().filter(possible))
        .partition(|it| is(USUAL, it) || it.addresses.iter().any(is_a_routers));
    if likely.is_empty() && !others.is_empty() {
        let names: Vec<_> = others.into_iter().map(describe).collect();
        bail!(
            "cannot tell whether the LAN is on {}; name it with --transparent IFACE, or give \
             --transparent-host to bond only this machine",
            names.join(" or ")
        );
    }
    Ok(likely)
}

/// The first or last of a private subnet.
fn is_a_routers(address: &IpNet) -> bool {
    match (address.addr(), address.hosts()) {
        (own @ IpAddr::V4(ip), mut hosts) if ip.is_private() && address.prefix_len() <= 30 => {
            [hosts.next(), hosts.next_back()].contains(&Some(own))
        }
        _ => false,
    }
}

pub fn describe(interface: &Interface) -> String {
    let addresses: Vec<_> = interface
        .addresses
        .iter()
        .map(ToString::to_string)
        .collect();
    format!("{} ({})", interface.name, addresses.join(", "))
}

#[test]
fn a_lan_is_told_from_modems_containers_and_vpns() {
    let chosen = |others: &str| {
        let interface = |text: &str| {
            let (name, address) = text.split_once('=').unwrap();
            Interface {
                name: name.into(),
                addresses: Vec::from_iter(address.parse()),
                has_default_route: name == "eth0",
            }
        };
        let all = format!(
            "eth0=192.168.8.1/24 docker0=172.17.0.1/16 br-0123456789ab=172.18.0.1/16 wg0=10.8.0.1/24 eth9= {others}"
        );
        let all: Vec<_> = all.split_whitespace().map(interface).collect();
        choose(&all).map(|lans| Vec::from_iter(lans.iter().map(|it| &*it.name)).join(" "))
    };
    assert_eq!(chosen("").unwrap(), "");
    assert_eq!(
        chosen("br-lan=10.0.0.7/24 eth1=192.168.100.2/24").unwrap(),
        "br-lan"
    );
    assert_eq!(
        chosen("eth1=192.168.1.1/24 wlan0=192.168.2.254/24").unwrap(),
        "eth1 wlan0"
    );
    let doubt = chosen("eth1=192.168.100.2/24").unwrap_err().to_string();
    assert!(doubt.contains("eth1 (192.168.100.2/24)") && doubt.contains("--transparent"));
}
