//! The address from which a published service hears a visitor.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use mpstack::Interceptor;

use crate::fair::spread;

/// The well-known prefix for IPv4 addresses in IPv6 (RFC 6052 2.1).
const TRANSLATED: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

/// The visitor's own, unless that would look local or is of the other family. It then gets one in
/// 198.18.0.0/16, which is nobody's (RFC 2544 C.2.2) and which every system accepts as a source.
pub fn present(interceptor: &Interceptor, visitor: SocketAddr, target: SocketAddr) -> SocketAddr {
    let ip = visitor.ip().to_canonical();
    let is_remote = is_routable(ip) && !interceptor.is_local(ip);
    let [high, low] = spread(ip).to_be_bytes();
    let in_ipv4 = match ip {
        IpAddr::V4(ip) if is_remote => ip,
        _ => Ipv4Addr::new(198, 18, high, low),
    };
    let seen = match (ip, target) {
        (IpAddr::V6(_), SocketAddr::V6(_)) if is_remote => ip,
        (_, SocketAddr::V4(_)) => in_ipv4.into(),
        _ => Ipv6Addr::from_bits(TRANSLATED.to_bits() | u128::from(in_ipv4.to_bits())).into(),
    };
    (seen, visitor.port()).into()
}

fn is_routable(ip: IpAddr) -> bool {
    let is_on_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast() || ip.octets()[0] == 0,
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_on_link || ip.is_unspecified() || ip.is_multicast())
}
