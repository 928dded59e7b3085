//! Whether the sender of an IPv6 datagram has cut it up.
//!
//! IPv6 has no DF: a sender allows fragments by making them. A firewall on the way to the device may
//! have joined them again, so we go by what the sender knows of its path (RFC 8201 4).

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use mpstack_tun::Captured;
use tokio::time::Instant;

/// RFC 8201 4.
const KNOWN_FOR: Duration = Duration::from_secs(600);
const MAX_PATHS: usize = 4096;
/// Those of IPv6 and UDP.
const HEADERS: usize = 48;

/// The "too big" errors that senders have been given, by their address and the destination's.
#[derive(Default)]
pub(super) struct PathMtus(HashMap<(IpAddr, IpAddr), (u16, Instant)>);

impl PathMtus {
    pub(super) fn note(&mut self, about: &Captured<'_>, mtu: u16) {
        if self.0.len() >= MAX_PATHS {
            self.0.clear();
        }
        self.0.insert(path(about), (mtu, Instant::now()));
    }

    pub(super) fn was_cut(&self, datagram: &Captured<'_>, link_mtu: usize) -> bool {
        let told = self.0.get(&path(datagram));
        let told = told.filter(|(_, at)| at.elapsed() < KNOWN_FOR);
        let mtu = told.map_or(link_mtu, |&(mtu, _)| link_mtu.min(mtu.into()));
        HEADERS + datagram.payload.len() > mtu
    }
}

/// A sender on loopback sets DF at any size, since the device is all that it knows of its path.
pub(super) fn hides_cuts(datagram: &Captured<'_>) -> bool {
    datagram.inner.is_ipv6() || datagram.inner.ip().is_loopback()
}

fn path(datagram: &Captured<'_>) -> (IpAddr, IpAddr) {
    (datagram.inner.ip(), datagram.outer.ip())
}
