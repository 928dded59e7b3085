//! Keeps the tunnel from reaching the server itself or the network behind it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use ipnet::IpNet;

/// How long a listing of the host's addresses is trusted.
const REFRESH: Duration = Duration::from_secs(1);

pub struct Guard {
    allowed: Vec<IpNet>,
    /// Ours although no interface has them, as behind a cloud's NAT.
    announced: Vec<IpAddr>,
    own: Mutex<Option<(Instant, Vec<IpAddr>)>>,
}

impl Guard {
    pub fn new(allowed: Vec<IpNet>, announced: Vec<IpAddr>) -> Self {
        Self {
            allowed,
            announced,
            own: Mutex::default(),
        }
    }

    /// Removes the forbidden addresses. The caller must connect to those left, not to their name.
    pub fn screen(&self, addresses: &mut Vec<SocketAddr>) -> io::Result<()> {
        let mut cache = self.own.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, own) = match &mut *cache {
            Some(listing) if listing.0.elapsed() < REFRESH => listing,
            stale => {
                let own = [mpstack::host::addresses()?, self.announced.clone()].concat();
                stale.insert((Instant::now(), own))
            }
        };
        addresses.retain_mut(|address| {
            address.set_ip(address.ip().to_canonical());
            permits(address.ip(), &self.allowed, own)
        });
        Ok(())
    }
}

fn permits(ip: IpAddr, allowed: &[IpNet], own: &[IpAddr]) -> bool {
    // The kernel takes an unspecified address for loopback, whichever range covers it.
    if ip.is_unspecified() || ip.is_multicast() {
        return false;
    }
    if allowed.iter().any(|range| range.contains(&ip)) {
        return true;
    }
    !own.contains(&ip)
        && match ip {
            IpAddr::V4(ip) => is_public(ip),
            IpAddr::V6(ip) => match embedded_ipv4(ip) {
                Some(inner) => permits(inner.into(), allowed, own),
                // Global unicast (RFC 4291 2.4), without Teredo.
                None => {
                    matches!(ip.segments(), [0x2000..=0x3fff, ..])
                        && ip.segments()[..2] != [0x2001, 0]
                }
            },
        }
}

/// Leaves out the ranges of RFC 6890 that lead to this host or to a provider's own network. The
/// stack's own addresses are in 198.18.0.0/15.
fn is_public(ip: Ipv4Addr) -> bool {
    let special = matches!(
        ip.octets(),
        [0 | 224..=255, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
    );
    !(special || ip.is_loopback() || ip.is_private() || ip.is_link_local())
}

/// Where a mapped, NAT64 or 6to4 address really leads.
fn embedded_ipv4(ip: Ipv6Addr) -> Option<Ipv4Addr> {
    match ip.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some((u32::from(high) << 16 | u32::from(low)).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    fn permits(ip: &str, allowed: &[&str]) -> bool {
        let allowed: Vec<_> = allowed.iter().map(|range| range.parse().unwrap()).collect();
        let own = [
            "203.0.113.7".parse().unwrap(),
            "2001:db8::7".parse().unwrap(),
        ];
        super::permits(ip.parse().unwrap(), &allowed, &own)
    }

    #[test]
    fn inner_addresses_are_refused_in_every_spelling() {
        let inner = "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.0.0.1 172.31.255.255 192.168.1.1 169.254.1.1 \
                     100.64.0.1 192.0.0.8 198.19.64.1 224.0.0.1 255.255.255.255 203.0.113.7 :: ::1 fe80::1 fd00::1 \
                     fec0::1 ff02::1 2001:db8::7 ::ffff:127.0.0.1 ::ffff:203.0.113.7 ::10.0.0.1 \
                     64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::1 2001::1";
        for ip in inner.split(' ') {
            assert!(!permits(ip, &[]), "{ip}");
        }
        for ip in [
            "203.0.113.8",
            "172.32.0.1",
            "100.128.0.1",
            "2001:db8::8",
            "64:ff9b::203.0.113.8",
        ] {
            assert!(permits(ip, &[]), "{ip}");
        }
    }

    #[test]
    fn allow_opens_its_range_and_no_more() {
        let allowed = ["10.1.0.0/16", "203.0.113.7/32", "0.0.0.0/8"];
        assert!(permits("10.1.2.3", &allowed) && permits("203.0.113.7", &allowed));
        assert!(!permits("10.2.0.1", &allowed) && !permits("0.0.0.0", &allowed));
    }
}
