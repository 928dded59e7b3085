//! What belongs to one stack: its private addresses, which never appear on a wire, its name and
//! its routing tables.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use ipnet::IpNet;

/// Starts the name of every stack's device and firewall table.
pub(crate) const NAME_PREFIX: &str = "mpstack";

/// The largest packet that a lane carries.
pub(crate) const MAX_MTU: u16 = 9000;

/// Marks the stacks' kernel sockets, so that a proxy for the host's own traffic passes over them.
#[cfg(target_os = "linux")]
pub(crate) const OWN_SOCKET_MARK: u32 = 0x6d70_0000;

/// The upper half is "mp" in ASCII.
const FIRST_TABLE: u32 = 0x6d70_0000;
const TABLES_PER_SLOT: u32 = 1024;

/// How many stacks can share a network namespace.
pub(crate) const SLOTS: u8 = 32;

/// The base-2 logarithm of the number of addresses in a slot.
const SLOT_BITS: u8 = 10;
/// Within a slot, one address reaches the host itself, one stands for each listening port and one
/// for each lane.
const HOST_NUMBER: u16 = 1;
const PORT_NUMBERS: Range<u16> = 2..512;
pub(crate) const LANE_NUMBERS: Range<u16> = 512..1023;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    pub(crate) fn unspecified(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Self::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Stands for the internet in a question to the routing tables (RFC 5737, RFC 3849).
    #[cfg(target_os = "linux")]
    pub(crate) fn far_away(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(192, 0, 2, 253).into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0x6d70, 0, 0, 0, 0, 1).into(),
        }
    }

    /// How nft names its header.
    #[cfg(target_os = "linux")]
    pub(crate) fn keyword(self) -> &'static str {
        if self == Self::V4 { "ip" } else { "ip6" }
    }

    pub(crate) fn everything(self) -> IpNet {
        IpNet::new_assert(self.unspecified(), 0)
    }
}

/// One stack's block of private addresses.
///
/// IPv4 blocks come from the range that RFC 2544 sets aside for test equipment, which neither
/// LANs nor carriers use, and IPv6 blocks from a unique local prefix (RFC 4193).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressPlan {
    pub(crate) slot: u8,
}

impl AddressPlan {
    /// The address from which the stack reaches its own host, in the family of `destination`.
    pub fn host_address(self, destination: IpAddr) -> IpAddr {
        self.address(Family::of(destination), HOST_NUMBER)
    }

    pub(crate) fn address(self, family: Family, number: u16) -> IpAddr {
        let offset = u16::from(self.slot) << SLOT_BITS | number;
        match family {
            Family::V4 => {
                Ipv4Addr::from(Ipv4Addr::new(198, 19, 64, 0).to_bits() + u32::from(offset)).into()
            }
            Family::V6 => Ipv6Addr::new(0xfd6d, 0x7073, 0x746b, 0, 0, 0, 0, offset).into(),
        }
    }

    /// The name of the device and of the firewall table.
    #[cfg(target_os = "linux")]
    pub(crate) fn name(self) -> String {
        format!("{NAME_PREFIX}{}", self.slot)
    }

    /// The same for its interception.
    #[cfg(target_os = "linux")]
    pub(crate) fn interception_name(self) -> String {
        format!("{}in", self.name())
    }

    /// Those of the [tables](Self::tables) that its interception has.
    #[cfg(target_os = "linux")]
    pub(crate) fn interception_tables(self) -> [u32; 3] {
        [1, 2, 3].map(|offset| self.tables().start + offset)
    }

    /// The routing tables: one for the device, and one at each lane's number.
    #[cfg(target_os = "linux")]
    pub(crate) fn tables(self) -> Range<u32> {
        let first = FIRST_TABLE + u32::from(self.slot) * TABLES_PER_SLOT;
        first..first + TABLES_PER_SLOT
    }

    /// The whole block.
    #[cfg(target_os = "linux")]
    pub(crate) fn network(self, family: Family) -> IpNet {
        block(self.address(family, 0), SLOT_BITS)
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn contains(self, ip: IpAddr) -> bool {
        self.network(Family::of(ip)).contains(&ip)
    }

    /// The half of the block that lanes use.
    #[cfg(target_os = "linux")]
    pub(crate) fn lane_network(self, family: Family) -> IpNet {
        block(self.address(family, LANE_NUMBERS.start), SLOT_BITS - 1)
    }

    /// The number of an address for one more listening port.
    pub(crate) fn free_port_number(self, taken: impl Fn(u16) -> bool) -> std::io::Result<u16> {
        PORT_NUMBERS
            .into_iter()
            .find(|&number| !taken(number))
            .ok_or_else(|| {
                let message = format!("a stack listens on at most {} ports", PORT_NUMBERS.len());
                std::io::Error::new(std::io::ErrorKind::QuotaExceeded, message)
            })
    }
}

/// The slot that owns a routing table.
pub(crate) fn slot_of_table(table: u32) -> Option<u8> {
    let slot = table.checked_sub(FIRST_TABLE)? / TABLES_PER_SLOT;
    u8::try_from(slot).ok().filter(|&slot| slot < SLOTS)
}

#[cfg(target_os = "linux")]
fn block(start: IpAddr, bits: u8) -> IpNet {
    IpNet::new_assert(start, IpNet::from(start).max_prefix_len() - bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_do_not_overlap_and_stay_in_the_reserved_range() {
        let reserved: IpNet = "198.18.0.0/15".parse().unwrap();
        for slot in 0..SLOTS {
            let (plan, next) = (AddressPlan { slot }, AddressPlan { slot: slot + 1 });
            assert!(reserved.contains(&plan.network(Family::V4)));
            for family in Family::BOTH {
                let last_lane = plan.address(family, LANE_NUMBERS.end - 1);
                let last_port = plan.address(family, PORT_NUMBERS.end - 1);
                assert!(plan.network(family).contains(&last_lane));
                assert!(plan.lane_network(family).contains(&last_lane));
                assert!(!plan.lane_network(family).contains(&last_port));
                assert!(!next.network(family).contains(&last_lane));
            }
        }
    }
}
