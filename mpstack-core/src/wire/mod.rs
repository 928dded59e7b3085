//! Wire formats: IP and TCP headers, TCP and MPTCP options, ICMP errors and checksums.

mod checksum;
mod header;
mod icmp;
pub(crate) mod mptcp;
mod options;
mod packet;

use std::net::{IpAddr, SocketAddr};
use std::ops::BitOr;

pub(crate) use checksum::{PayloadSum, dss_checksum};
pub(crate) use header::{Header, HeaderBytes, finish_segment};
pub(crate) use icmp::{IcmpCause, IcmpError};
pub(crate) use options::{Options, Timestamp};
pub use packet::Checksum;
pub(crate) use packet::{Packet, Segment, parse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParseError {
    MalformedPacket,
    MalformedOption,
    BadChecksum,
}

pub(crate) const TCP_HEADER_LEN: usize = 20;

/// The two ends of one subflow, as this host sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FourTuple {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// From one of this host's addresses to one of the peer's ports. Several subflows may share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub local: IpAddr,
    pub remote: SocketAddr,
}

impl FourTuple {
    pub fn path(&self) -> Path {
        Path {
            local: self.local.ip(),
            remote: self.remote,
        }
    }

    pub fn ip_header_len(&self) -> usize {
        if self.local.is_ipv4() { 20 } else { 40 }
    }
}

/// TCP's control bits (RFC 9293 3.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flags(u8);

impl Flags {
    pub const FIN: Self = Self(0x01);
    pub const SYN: Self = Self(0x02);
    pub const RST: Self = Self(0x04);
    pub const PSH: Self = Self(0x08);
    pub const ACK: Self = Self(0x10);
    const POSITION: usize = 13;

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The 64-bit number nearest to `near` whose low 32 bits are `low`.
pub(crate) fn widen(low: u32, near: u64) -> u64 {
    near.wrapping_add_signed(i64::from(low.wrapping_sub(near as u32) as i32))
}

#[cfg(test)]
mod tests {
    use super::widen;

    #[test]
    fn widening_crosses_the_wrap_both_ways() {
        assert_eq!(widen(5, 0x1_ffff_fff0), 0x2_0000_0005);
        assert_eq!(widen(0xffff_fff0, 0x2_0000_0005), 0x1_ffff_fff0);
        assert_eq!(widen(3, u64::MAX - 1), 3);
    }
}
