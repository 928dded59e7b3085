//! The packets of other hosts' flows, read and written as if by the far end.
//!
//! Nothing here needs an operating system.

mod fragments;
mod packet;
mod piece;

use std::net::{IpAddr, SocketAddr};

pub use fragments::Reassembly;
#[cfg(target_os = "linux")]
pub(crate) use packet::probe;
pub use packet::{Syn, ends};

/// What a flow speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP, which no [`Captured`] datagram has.
    Tcp,
    /// UDP.
    Udp,
    /// An ICMP echo request on the way out, and its reply on the way back. The inner port is its
    /// identifier, the outer port is 0, and the payload starts at its sequence number.
    Ping,
}

/// What tells one flow from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    /// What it speaks.
    pub protocol: Protocol,
    /// The end on the LAN, or on this host.
    pub inner: SocketAddr,
    /// The end in the world.
    pub outer: SocketAddr,
}

/// A whole datagram, in either direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Captured<'a> {
    /// What it is.
    pub protocol: Protocol,
    /// The end on the LAN, or on this host.
    pub inner: SocketAddr,
    /// The end in the world.
    pub outer: SocketAddr,
    /// What follows the UDP header, or the echo's identifier.
    pub payload: &'a [u8],
    /// On the way out, the hops that it has left.
    pub hop_limit: u8,
    /// On the way out, whether its sender wants an error rather than fragments: it came whole,
    /// and in IPv4 with DF set.
    pub dont_fragment: bool,
    /// On the way back, makes it an error about a datagram that the inner end has sent.
    pub error: Option<IcmpError>,
}

/// Why a packet did not arrive: "destination unreachable", "time exceeded" or "too big" (RFC 792,
/// RFC 4443).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IcmpError {
    /// Who says so.
    pub reporter: IpAddr,
    /// The ICMP type, in the reporter's family.
    pub kind: u8,
    /// The ICMP code.
    pub code: u8,
    /// For "too big", the largest IP packet that fits. Otherwise 0.
    pub mtu: u16,
}

impl IcmpError {
    /// `None` for other types, and for [`too_big`](Self::too_big).
    pub fn new(reporter: IpAddr, kind: u8, code: u8) -> Option<Self> {
        let is_known = match reporter {
            IpAddr::V4(_) => matches!(kind, 3 | 11) && (kind, code) != (3, 4),
            IpAddr::V6(_) => matches!(kind, 1 | 3),
        };
        is_known.then_some(Self::either(reporter, (kind, code), (kind, code)))
    }

    /// "Fragmentation needed" (RFC 1191 4), or IPv6's "packet too big".
    pub fn too_big(reporter: IpAddr, mtu: u16) -> Self {
        Self {
            mtu,
            ..Self::either(reporter, (3, 4), (2, 0))
        }
    }

    /// There is no route to the network.
    pub fn network_unreachable(reporter: IpAddr) -> Self {
        Self::either(reporter, (3, 0), (1, 0))
    }

    /// The host does not answer on its link.
    pub fn host_unreachable(reporter: IpAddr) -> Self {
        Self::either(reporter, (3, 1), (1, 3))
    }

    /// Nothing listens on the port.
    pub fn port_unreachable(reporter: IpAddr) -> Self {
        Self::either(reporter, (3, 3), (1, 4))
    }

    fn either(reporter: IpAddr, v4: (u8, u8), v6: (u8, u8)) -> Self {
        let (kind, code) = if reporter.is_ipv4() { v4 } else { v6 };
        Self {
            reporter,
            kind,
            code,
            mtu: 0,
        }
    }
}

impl<'a> Captured<'a> {
    /// A datagram between `inner` and `outer`.
    pub fn new(
        protocol: Protocol,
        inner: SocketAddr,
        outer: SocketAddr,
        payload: &'a [u8],
    ) -> Self {
        Self {
            protocol,
            inner,
            outer,
            payload,
            hop_limit: u8::MAX,
            dont_fragment: false,
            error: None,
        }
    }

    /// Its flow.
    pub fn ends(&self) -> Ends {
        Ends {
            protocol: self.protocol,
            inner: self.inner,
            outer: self.outer,
        }
    }

    /// The same with another payload.
    pub fn with_payload(self, payload: &[u8]) -> Captured<'_> {
        Captured { payload, ..self }
    }

    /// The packets that bring it to its inner end. IPv6 is cut to `mtu`, since no router may do so.
    /// `None` if its ends differ in family, or no packet can hold it.
    pub fn to_packets(self, id: u32, mtu: usize) -> Option<Vec<Vec<u8>>> {
        match self.error {
            Some(error) => packet::write_error(self, error).map(|packet| vec![packet]),
            None => packet::write(self, id, mtu),
        }
    }
}

/// Reads `packets` in turn as if from a device, and returns how many datagrams and SYNs they make.
pub fn parse_packets<'a>(packets: impl Iterator<Item = &'a [u8]>) -> usize {
    let (mut reassembly, mut count) = (Reassembly::default(), 0);
    for packet in packets {
        ends(packet);
        count += usize::from(Syn::read(packet).and_then(|syn| syn.reset()).is_some());
        reassembly.read(packet, false, |_| count += 1);
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> (SocketAddr, SocketAddr) {
        (
            "[fd00::1]:5".parse().unwrap(),
            "[2001:db8::1]:6".parse().unwrap(),
        )
    }

    /// The payloads that come out, which must have the ends of an answer read as a request.
    fn read(packets: &[&Vec<u8>]) -> Vec<Vec<u8>> {
        let (mut reassembly, mut payloads) = (Reassembly::default(), Vec::new());
        for packet in packets {
            reassembly.read(packet, false, |datagram| {
                assert_eq!((datagram.outer, datagram.inner), ends());
                assert_eq!(datagram.dont_fragment, packets.len() == 1);
                payloads.push(datagram.payload.to_vec());
            });
        }
        payloads
    }

    #[test]
    fn interleaved_fragments_make_their_datagrams_and_damaged_ones_make_none() {
        let (inner, outer) = ends();
        let (ones, twos) = (vec![1; 2000], vec![2; 3000]);
        let write = |payload, id| {
            let answer = Captured::new(Protocol::Udp, inner, outer, payload);
            answer.to_packets(id, 1280).unwrap()
        };
        let (a, mut b) = (write(&ones, 1), write(&twos, 2));
        assert!(b.iter().all(|packet| packet.len() <= 1280));
        assert_eq!(read(&[&write(b"whole", 3)[0]]), [b"whole"]);
        assert_eq!(read(&[&b[0], &a[0], &b[1], &a[1], &b[2]]), [ones, twos]);
        assert!(read(&[&b[0], &b[2]]).is_empty());
        b[1][100] ^= 1;
        assert!(read(&[&b[0], &b[1], &b[2]]).is_empty());
    }
}
