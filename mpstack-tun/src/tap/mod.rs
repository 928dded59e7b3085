//! The device to which captured UDP and ping are routed, and by which their answers return.

mod fragments;
mod packet;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::Queue;
use fragments::Reassembly;

/// What a [`Captured`] datagram is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// UDP.
    Udp,
    /// An ICMP echo request on the way out, and its reply on the way back. The inner port is its
    /// identifier, the outer port is 0, and the payload starts at its sequence number.
    Ping,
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
    /// On the way back, makes it an error about a datagram that the inner end has sent.
    pub error: Option<IcmpError>,
}

/// Why a datagram did not arrive: "destination unreachable" or "time exceeded" (RFC 792, RFC 4443).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IcmpError {
    /// Who says so.
    pub reporter: IpAddr,
    /// The ICMP type, in the reporter's family.
    pub kind: u8,
    /// The ICMP code.
    pub code: u8,
}

impl IcmpError {
    /// `None` for other types, and for "fragmentation needed", which is for whoever fragments.
    pub fn new(reporter: IpAddr, kind: u8, code: u8) -> Option<Self> {
        let is_known = match reporter {
            IpAddr::V4(_) => matches!(kind, 3 | 11) && (kind, code) != (3, 4),
            IpAddr::V6(_) => matches!(kind, 1 | 3),
        };
        is_known.then_some(Self {
            reporter,
            kind,
            code,
        })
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
            error: None,
        }
    }
}

/// The device of a capture. Reads and writes never block.
#[derive(Debug)]
pub struct Tap {
    queue: Queue,
    number: u8,
    /// The smallest MTU of the captured interfaces. The kernel fragments only IPv4 for us.
    mtu: usize,
    last_id: AtomicU32,
}

/// Working space for [`Tap::receive`].
#[derive(Debug, Default)]
pub struct TapBuffer {
    incoming: Vec<u8>,
    reassembly: Reassembly,
}

impl Tap {
    pub(crate) fn new(queue: Queue, number: u8, mtu: usize) -> Self {
        Self {
            queue,
            number,
            mtu,
            last_id: AtomicU32::new(0),
        }
    }

    /// Tells the captures of one host apart.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Reads one packet, and calls `deliver` if that completes a datagram.
    pub fn receive(
        &self,
        buffer: &mut TapBuffer,
        deliver: impl FnOnce(Captured<'_>),
    ) -> io::Result<()> {
        buffer.incoming.resize(Queue::BUFFER_SIZE, 0);
        let read = self.queue.receive(&mut buffer.incoming)?;
        buffer
            .reassembly
            .read(&buffer.incoming[read.packet], deliver);
        Ok(())
    }

    /// Sends `answer` from its outer end to its inner one.
    pub fn send(&self, answer: Captured<'_>) -> io::Result<()> {
        let id = self.last_id.fetch_add(1, Relaxed);
        let packets = match answer.error {
            Some(error) => packet::write_error(answer, error).map(|packet| vec![packet]),
            None => packet::write(answer, id, self.mtu),
        };
        packets
            .ok_or(io::ErrorKind::InvalidInput)?
            .iter()
            .try_for_each(|packet| self.queue.send_packet(packet))
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// Reads `packets` in turn as a tap would, and returns how many datagrams they make.
pub fn parse_packets<'a>(packets: impl Iterator<Item = &'a [u8]>) -> usize {
    let (mut reassembly, mut count) = (Reassembly::default(), 0);
    packets.for_each(|packet| reassembly.read(packet, |_| count += 1));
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
            reassembly.read(packet, |datagram| {
                assert_eq!((datagram.outer, datagram.inner), ends());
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
            packet::write(
                Captured::new(Protocol::Udp, inner, outer, payload),
                id,
                1280,
            )
            .unwrap()
        };
        let (a, mut b) = (write(&ones, 1), write(&twos, 2));
        assert!(b.iter().all(|packet| packet.len() <= 1280));
        assert_eq!(read(&[&b[0], &a[0], &b[1], &a[1], &b[2]]), [ones, twos]);
        assert!(read(&[&b[0], &b[2]]).is_empty());
        b[1][100] ^= 1;
        assert!(read(&[&b[0], &b[1], &b[2]]).is_empty());
    }
}
