//! The names and addresses of a testbed. Paths count from 0, their names and subnets from 1.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// Both versions.
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// `10.a.b.host` or `fd00:a:b::host`.
    pub(super) fn address(self, [a, b]: Subnet, host: u8) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(10, a, b, host).into(),
            Self::V6 => Ipv6Addr::new(0xfd00, a.into(), b.into(), 0, 0, 0, 0, host.into()).into(),
        }
    }

    pub(super) fn cidr(self, subnet: Subnet, host: u8) -> String {
        let length = if self == Self::V4 { 24 } else { 64 };
        format!("{}/{length}", self.address(subnet, host))
    }

    pub(super) fn ip_flag(self) -> &'static str {
        if self == Self::V4 { "-4" } else { "-6" }
    }
}

pub(super) type Subnet = [u8; 2];

pub(super) const SERVER_SUBNET: Subnet = [9, 0];
pub(super) const LAN_SUBNET: Subnet = [7, 0];
/// On every subnet the gateway is host 1 and the other end host 2.
pub(super) const GATEWAY: u8 = 1;
pub(super) const HOST: u8 = 2;

/// A client's host number on every path. The first client is 0.
pub(super) fn client_host(client: usize) -> u8 {
    HOST + client as u8
}

pub(super) fn path_subnet(path: usize) -> Subnet {
    [1, path as u8 + 1]
}

/// The client's interface on a path: `wan1`, `wan2` and so on.
pub fn uplink(path: usize) -> String {
    format!("wan{}", path + 1)
}

/// The router's interface on a path: `port1`, `port2` and so on.
pub fn router_port(path: usize) -> String {
    format!("port{}", path + 1)
}

/// The client's address on a path: `10.1.1.2` or `fd00:1:1::2` on the first.
pub fn client_ip(path: usize, family: Family) -> IpAddr {
    family.address(path_subnet(path), HOST)
}

/// The client's address on its LAN: `10.7.0.1` or `fd00:7::1`.
pub fn lan_gateway(family: Family) -> IpAddr {
    family.address(LAN_SUBNET, GATEWAY)
}

/// The server's address: `10.9.0.2` or `fd00:9::2`.
pub fn server_ip(family: Family) -> IpAddr {
    family.address(SERVER_SUBNET, HOST)
}

pub(super) fn uplink_subnet(path: usize, family: Family) -> String {
    family.cidr(path_subnet(path), 0)
}

pub(super) fn public_ip(path: usize, family: Family, generation: u8) -> IpAddr {
    family.address([8, path as u8 + 1], generation % 250 + 1)
}
