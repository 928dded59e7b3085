//! The kernel's table of neighbours.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::RouteNetlinkMessage;

use super::{Netlink, attribute};

/// `struct ndmsg`.
const HEADER_LEN: usize = 12;

/// Each neighbour's address and hardware address, where it has one of six bytes.
pub fn neighbours() -> io::Result<Vec<(IpAddr, [u8; 6])>> {
    Netlink::open()?.dump(RouteNetlinkMessage::GetNeighbour(Default::default()), parse)
}

pub(super) fn parse(payload: &[u8]) -> Option<(IpAddr, [u8; 6])> {
    let attributes = payload.get(HEADER_LEN..)?;
    let octets = attribute(attributes, libc::NDA_DST)?;
    let ip = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    let ip = ip.or(<[u8; 16]>::try_from(octets).map(IpAddr::from)).ok()?;
    Some((
        ip,
        attribute(attributes, libc::NDA_LLADDR)?.try_into().ok()?,
    ))
}
