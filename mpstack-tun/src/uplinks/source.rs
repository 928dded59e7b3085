//! Which of a link's addresses its packets leave from.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::addresses::Family;
use crate::snapshot::{Link, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    /// For the internet.
    pub public: IpAddr,
    /// For peers with a unique local address, if the link has one besides (RFC 6724 5, rule 6).
    pub unique_local: Option<IpAddr>,
    /// Masquerading would pick another address: it ignores an IPv4 route's `src`, and prefers any
    /// other link's IPv6 address to a deprecated one.
    pub needs_snat: bool,
}

impl Source {
    /// Among equally good addresses, `current` stays.
    pub(super) fn choose(
        link: &Link,
        family: Family,
        route: Option<&Route>,
        current: Option<IpAddr>,
    ) -> Option<Self> {
        let candidates = || {
            link.addresses
                .iter()
                .filter(|net| Family::of(net.addr()) == family)
        };
        let (named, gateway) = route.map_or((None, None), |route| (route.source, route.gateway));
        let is_deprecated = |ip| link.deprecated.contains(&ip);
        let misses_gateway = |network: &&IpNet| !gateway.is_some_and(|ip| network.contains(&ip));
        let best = |for_unique_local: bool| {
            let rank = |network: &&IpNet| {
                let ip = network.addr();
                // The route's own choice, then RFC 6724 5, rules 3 and 6.
                (
                    Some(ip) != named,
                    is_deprecated(ip),
                    is_unique_local(ip) != for_unique_local,
                    misses_gateway(network),
                    Some(ip) != current,
                )
            };
            candidates().min_by_key(rank).map(IpNet::addr)
        };
        let public = best(false)?;
        let masqueraded = candidates().min_by_key(misses_gateway)?.addr();
        Some(Self {
            public,
            unique_local: best(true).filter(|&ip| ip != public && is_unique_local(ip)),
            needs_snat: match family {
                Family::V4 => named == Some(public) && public != masqueraded,
                Family::V6 => named == Some(public) || is_deprecated(public),
            },
        })
    }

    pub(crate) fn towards(&self, remote: IpAddr) -> IpAddr {
        let matching = self.unique_local.filter(|_| is_unique_local(remote));
        matching.unwrap_or(self.public)
    }
}

fn is_unique_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unique_local())
}
