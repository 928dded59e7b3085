//! Stand-in addresses for the clients of a listening socket.
//!
//! Clients behind one NAT share an IP address and may pick the same TCP port, so the stack sees
//! each UDP source as an IPv6 host of its own. The stand-in is a keyed hash of the source: a client
//! that a flood pushes out of the table gets the same one back with its next datagram.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// The table keeps between one and two generations of this many clients.
const GENERATION: usize = 50_000;

const PREFIX: u128 = 0xfd6d_7073_746c_0000 << 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Peer {
    pub remote: SocketAddr,
    /// The address that it sent to, from which we must answer.
    pub local: Option<IpAddr>,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    key: RandomState,
    /// Each with whether it has sent a segment.
    recent: HashMap<IpAddr, (Peer, bool)>,
    older: HashMap<IpAddr, (Peer, bool)>,
}

impl Peers {
    pub(super) fn stand_in(&self, peer: Peer) -> IpAddr {
        // An error gives the same addresses as a datagram, but not always in the same form.
        let local = peer.local.map(|ip| ip.to_canonical());
        let hash = self
            .key
            .hash_one((peer.remote.ip(), peer.remote.port(), local));
        Ipv6Addr::from_bits(PREFIX | u128::from(hash)).into()
    }

    /// Remembers `peer`, and returns its stand-in.
    pub(super) fn admit(&mut self, peer: Peer, is_segment: bool) -> IpAddr {
        let address = self.stand_in(peer);
        let entry = (peer, is_segment || self.sends_segments(address));
        if self.recent.insert(address, entry).is_none() && self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        address
    }

    pub(super) fn get(&self, stand_in: IpAddr) -> Option<Peer> {
        self.entry(stand_in).map(|(peer, _)| peer)
    }

    pub(super) fn sends_segments(&self, stand_in: IpAddr) -> bool {
        self.entry(stand_in).is_some_and(|(_, sends)| sends)
    }

    fn entry(&self, stand_in: IpAddr) -> Option<(Peer, bool)> {
        self.recent
            .get(&stand_in)
            .or_else(|| self.older.get(&stand_in))
            .copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(host: u32, port: u16) -> Peer {
        Peer {
            remote: (std::net::Ipv4Addr::from_bits(host), port).into(),
            local: None,
        }
    }

    #[test]
    fn clients_behind_one_nat_stay_apart() {
        let mut peers = Peers::default();
        let (first, second) = (
            peers.admit(peer(1, 1000), true),
            peers.admit(peer(1, 1001), true),
        );
        assert_eq!(peers.get(first), Some(peer(1, 1000)));
        assert_eq!(peers.get(second), Some(peer(1, 1001)));
    }

    #[test]
    fn a_flood_bounds_the_table_and_changes_no_stand_in() {
        let mut peers = Peers::default();
        let before = peers.admit(peer(1, 1000), true);
        for host in 2..3 * GENERATION as u32 {
            peers.admit(peer(host, 1), true);
        }
        assert!(peers.recent.len() + peers.older.len() <= 2 * GENERATION);
        assert_eq!(peers.get(before), None);
        assert_eq!(peers.admit(peer(1, 1000), true), before);
    }
}
