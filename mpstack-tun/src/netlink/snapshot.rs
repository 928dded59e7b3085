//! Reading the host's links, addresses and routes from the kernel.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkMessage};

use super::{Netlink, attribute, word};
use crate::error::Context;
use crate::snapshot::{Link, Snapshot};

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
