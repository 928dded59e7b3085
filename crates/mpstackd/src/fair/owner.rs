//! Who holds a share.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    net::IpAddr,
    sync::LazyLock,
};

use ipnet::IpNet;
use mpstack::Tenant;

use crate::config::Rank;

/// The parties that are no key. All strangers together count as one, however many addresses they have.
const LAN: u64 = 0;
const STRANGERS: u64 = 1;

/// A host that uses the tunnel, as a tag from which the server cannot tell its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Device(pub u16);

impl Device {
    /// Its top two bits give the rank.
    pub(crate) fn new(number: u16, rank: Rank) -> Self {
        Self(number | (rank as u16) << 14)
    }

    pub(crate) fn number(self) -> u16 {
        self.0 & 0x3fff
    }

    /// What shares the links.
    pub(crate) fn tenant(self) -> Tenant {
        Tenant::new(self.number().into(), self.rank().weight().into())
    }

    fn rank(self) -> Rank {
        Rank::ALL
            .get(usize::from(self.0 >> 14))
            .copied()
            .unwrap_or_default()
    }
}

/// Spreads addresses evenly, in a way that nobody outside this process can foresee.
pub fn spread(ip: IpAddr) -> u16 {
    opaque(ip.to_canonical()) as u16
}

/// A path in the tree of those who compete: a key, one process that holds it, and a device behind that.
/// Shares are equal at each level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner(pub(super) [u64; 3]);

impl Owner {
    pub fn client(key: impl Hash, process: impl Hash) -> Self {
        Self([opaque(key), opaque(process), 0])
    }

    /// One of this host's own users.
    pub fn local(device: Device) -> Self {
        Self([LAN, 0, 0]).device(device)
    }

    /// Somebody on the internet, by network and then by host.
    pub fn stranger(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        let lengths = if ip.is_ipv4() { [24, 32] } else { [48, 64] };
        let [network, host] = lengths.map(|length| opaque(IpNet::new_assert(ip, length).trunc()));
        Self([STRANGERS, network, host])
    }

    pub fn device(self, device: Device) -> Self {
        Self([self.0[0], self.0[1], device.number().into()])
    }

    /// A visitor to one of the key's published ports. Its visitors together count as one process.
    pub fn visitor(self, ip: IpAddr) -> Self {
        Self([self.0[0], STRANGERS, Self::stranger(ip).0[2]])
    }
}

/// Keyed, so that nobody can choose to collide with another.
fn opaque(name: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(name)
}
