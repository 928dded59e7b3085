//! The network's addresses: private ones for the client, documentation ranges for the rest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub(super) fn server(ipv6: bool, index: u8) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, u16::from(index) + 1).into(),
        false => Ipv4Addr::new(192, 0, 2, index + 1).into(),
    }
}

/// The client's address on a path, after it has changed `changes` times.
pub(super) fn client(ipv6: bool, path: usize, changes: u16) -> IpAddr {
    let (subnet, host) = (path as u8 + 1, changes.wrapping_add(2));
    let [high, low] = host.to_be_bytes();
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, subnet.into(), 0, 0, 0, 0, host).into(),
        false => Ipv4Addr::new(10, subnet, high, low).into(),
    }
}

/// The address on a path of a client other than the first.
pub(super) fn neighbour(ipv6: bool, path: usize, client: u8) -> IpAddr {
    let subnet = path as u8 + 1;
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, subnet.into(), 1, 0, 0, 0, client.into()).into(),
        false => Ipv4Addr::new(172, 16, subnet, client).into(),
    }
}

/// The outer address of a path's NAT.
pub(super) fn public(ipv6: bool, path: usize) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, path as u16 + 1).into(),
        false => Ipv4Addr::new(198, 51, 100, path as u8 + 1).into(),
    }
}
