//! UDP datagrams. They have no checksum, since the session authenticates all of each.

use std::net::SocketAddr;

use smoltcp::wire::{IpProtocol, UDP_HEADER_LEN, UdpPacket};

use super::ip;

pub(crate) struct Datagram {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub payload: Vec<u8>,
}

impl Datagram {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (from, to, protocol, udp) = ip::parse(packet)?;
        let udp = (protocol == IpProtocol::Udp).then(|| UdpPacket::new_checked(udp).ok())??;
        Some(Self {
            from: (from, udp.src_port()).into(),
            to: (to, udp.dst_port()).into(),
            payload: udp.payload().to_vec(),
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut udp = UdpPacket::new_unchecked([&[0; UDP_HEADER_LEN], &self.payload[..]].concat());
        udp.set_src_port(self.from.port());
        udp.set_dst_port(self.to.port());
        udp.set_len((UDP_HEADER_LEN + self.payload.len()) as u16);
        ip::wrap(self.from.ip(), self.to.ip(), IpProtocol::Udp, udp.as_ref())
    }
}
