//! Keeps a proxy's users from reaching the host itself or the network behind it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::lock;

/// How long a listing of the host's addresses and routes is trusted.
const REFRESH: Duration = Duration::from_secs(1);

/// The kernel takes an unspecified address for loopback, whichever range covers it.
const NEVER: [IpNet; 4] = [
    v4([0; 4], 32),
    v4([224, 0, 0, 0], 4),
    v6([0, 0], 128),
    v6([0xff00, 0], 8),
];
/// This host, whatever its addresses are. The stack's own are in 198.18.0.0/15.
const THIS_HOST: [IpNet; 5] = [
    v4([0; 4], 8),
    v4([127, 0, 0, 0], 8),
    v4([198, 18, 0, 0], 15),
    v6([0, 0], 127),
    v6([0xfe80, 0], 10),
];
/// The ranges of RFC 6890 that lead to a site's or a provider's own network.
const INNER: [IpNet; 7] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([240, 0, 0, 0], 4),
];
/// Azure's WireServer, which hands a machine its secrets. The other large clouds keep theirs in `INNER`.
const AZURE_PLATFORM: IpNet = v4([168, 63, 129, 16], 32);
/// NAT64 (RFC 6052) and 6to4 (RFC 3056), which lead to the IPv4 address behind their prefix.
const EMBEDDINGS: [Ipv6Net; 2] = [
    Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96),
    Ipv6Net::new_assert(Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16),
];
const TEREDO: IpNet = v6([0x2001, 0], 32);
/// RFC 4291 2.4.
const GLOBAL_UNICAST: IpNet = v6([0x2000, 0], 3);
const ALL_V4: IpNet = v4([0; 4], 0);
const ALL_V6: IpNet = v6([0, 0], 0);

/// The numbers are those of the tunnel's offer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Open = 0,
    Forbidden = 1,
    /// Allowed, but the host has no way there, as when it lacks the address family.
    NoRoute = 2,
}

/// In a list of rules, the first that covers an address decides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub range: IpNet,
    pub reach: Reach,
}

impl Rule {
    /// The range of most modems' admin pages.
    pub const NO_HOME_NETWORKS: Self = forbidden(v4([192, 168, 0, 0], 16));
}

pub struct Guard {
    /// `None` forbids only the host itself.
    allowed: Option<Vec<IpNet>>,
    /// Ours although no interface has them, as behind a cloud's NAT.
    announced: Vec<IpAddr>,
    rules: Mutex<Option<(Instant, Arc<[Rule]>)>>,
}

impl Guard {
    /// Forbids the host itself and inner networks, except for `allowed`.
    pub fn new(allowed: Vec<IpNet>, announced: Vec<IpAddr>) -> Self {
        Self {
            allowed: Some(allowed),
            announced,
            rules: Mutex::default(),
        }
    }

    pub fn of_own_addresses() -> Self {
        Self {
            allowed: None,
            ..Self::new(Vec::new(), Vec::new())
        }
    }

    /// Removes the forbidden addresses. The caller must connect to those left, not to their name.
    pub fn screen(&self, addresses: &mut Vec<SocketAddr>) -> io::Result<()> {
        let rules = self.rules()?;
        addresses.retain_mut(|address| {
            address.set_ip(address.ip().to_canonical());
            permits(&rules, address.ip())
        });
        Ok(())
    }

    /// Refuses everything while the host's addresses cannot be read.
    pub fn permits(&self, ip: IpAddr) -> bool {
        self.rules()
            .is_ok_and(|rules| permits(&rules, ip.to_canonical()))
    }

    pub fn rules(&self) -> io::Result<Arc<[Rule]>> {
        let mut cache = lock(&self.rules);
        let (_, rules) = match &mut *cache {
            Some(listing) if listing.0.elapsed() < REFRESH => listing,
            stale => {
                let own = [mpstack::host::addresses()?, self.announced.clone()].concat();
                let mut rules = rules(self.allowed.as_deref(), &own);
                for rule in rules.iter_mut().filter(|rule| rule.reach == Reach::Open) {
                    if !has_route(rule.range) {
                        rule.reach = Reach::NoRoute;
                    }
                }
                stale.insert((Instant::now(), rules.into()))
            }
        };
        Ok(rules.clone())
    }
}

/// Whether the host has a default route of the range's family, or a route to its first host.
fn has_route(range: IpNet) -> bool {
    // Addresses for documentation (RFC 5737, RFC 3849), which only a default route covers.
    let (any, anywhere) = match range {
        IpNet::V4(_) => (ALL_V4, v4([203, 0, 113, 1], 32)),
        IpNet::V6(_) => (ALL_V6, v6([0x2001, 0xdb8], 128)),
    };
    // Connecting a UDP socket sends nothing, but chooses the route and the source.
    let is_routed = |ip: IpAddr| {
        let socket = UdpSocket::bind((any.addr(), 0));
        let source = socket.and_then(|it| it.connect((ip, 9)).and_then(|()| it.local_addr()));
        source.is_ok_and(|source| match source.ip() {
            IpAddr::V4(source) => !source.is_unspecified(),
            IpAddr::V6(source) => !source.is_unicast_link_local(),
        } && source.ip().is_loopback() == ip.is_loopback())
    };
    let first = range.hosts().find(|ip| !ip.is_unspecified());
    let is_narrow = range.prefix_len() > GLOBAL_UNICAST.prefix_len();
    is_routed(anywhere.addr()) || (is_narrow && first.is_some_and(is_routed))
}

fn rules(allowed: Option<&[IpNet]>, own: &[IpAddr]) -> Vec<Rule> {
    let mut rules = Vec::from(NEVER.map(forbidden));
    rules.extend(allowed.unwrap_or_default().iter().copied().map(open));
    rules.extend(own.iter().map(|&ip| forbidden(ip.into())));
    rules.extend(THIS_HOST.map(forbidden));
    if allowed.is_some() {
        rules.extend(INNER.map(forbidden));
        rules.push(forbidden(AZURE_PLATFORM));
    }
    rules.push(open(ALL_V4));
    let embed = |prefix| {
        rules.iter().filter_map(move |rule| match rule.range {
            IpNet::V4(inner) => Some(Rule {
                range: embedded(prefix, inner),
                ..*rule
            }),
            IpNet::V6(_) => None,
        })
    };
    let embedded: Vec<_> = EMBEDDINGS.into_iter().flat_map(embed).collect();
    rules.extend(embedded);
    match allowed {
        Some(_) => rules.extend([forbidden(TEREDO), open(GLOBAL_UNICAST), forbidden(ALL_V6)]),
        None => rules.push(open(ALL_V6)),
    }
    rules
}

fn permits(rules: &[Rule], ip: IpAddr) -> bool {
    let rule = rules.iter().find(|rule| rule.range.contains(&ip));
    rule.is_some_and(|rule| rule.reach != Reach::Forbidden)
}

fn embedded(prefix: Ipv6Net, inner: Ipv4Net) -> IpNet {
    let bits = u128::from(inner.addr().to_bits()) << (96 - prefix.prefix_len());
    let address = Ipv6Addr::from_bits(prefix.addr().to_bits() | bits);
    IpNet::new_assert(address.into(), prefix.prefix_len() + inner.prefix_len())
}

const fn open(range: IpNet) -> Rule {
    Rule {
        range,
        reach: Reach::Open,
    }
}

const fn forbidden(range: IpNet) -> Rule {
    Rule {
        range,
        reach: Reach::Forbidden,
    }
}

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix)
}

const fn v6([first, second]: [u16; 2], prefix: u8) -> IpNet {
    IpNet::new_assert(
        IpAddr::V6(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0)),
        prefix,
    )
}

#[cfg(test)]
mod tests {
    fn permits(ip: &str, allowed: &[&str]) -> bool {
        let allowed: Vec<_> = allowed.iter().map(|range| range.parse().unwrap()).collect();
        let own = [
            "203.0.113.7".parse().unwrap(),
            "2001:db8::7".parse().unwrap(),
        ];
        let ip: std::net::IpAddr = ip.parse().unwrap();
        super::permits(&super::rules(Some(&allowed), &own), ip.to_canonical())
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
    fn each_large_clouds_platform_addresses_are_refused() {
        for (cloud, addresses) in [
            (
                "Amazon",
                "169.254.169.254 169.254.170.2 169.254.169.253 fd00:ec2::254",
            ),
            ("Google", "169.254.169.254 fd20:ce::254"),
            (
                "Azure",
                "169.254.169.254 168.63.129.16 64:ff9b::168.63.129.16",
            ),
            ("Alibaba", "100.100.100.200"),
            ("Oracle", "169.254.169.254 192.0.0.192 fd00:c1::a9fe:a9fe"),
            ("IBM", "169.254.169.254"),
            ("Tencent", "169.254.0.23"),
            ("Scaleway", "169.254.42.42 fd00:42::42"),
            ("OpenStack", "169.254.169.254 fe80::a9fe:a9fe"),
        ] {
            assert!(!addresses.split(' ').any(|ip| permits(ip, &[])), "{cloud}");
        }
    }

    #[test]
    fn allow_opens_its_range_and_no_more() {
        let allowed = ["10.1.0.0/16", "203.0.113.7/32", "0.0.0.0/8"];
        assert!(permits("10.1.2.3", &allowed) && permits("203.0.113.7", &allowed));
        assert!(!permits("10.2.0.1", &allowed) && !permits("0.0.0.0", &allowed));
    }
}
