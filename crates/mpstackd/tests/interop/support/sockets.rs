//! Resets, and segments that no ordinary socket would send.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, bail};
use mpstack_lab::live::testbed::{Family, client_ip, server_ip};
use smoltcp::wire::TcpPacket;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use super::{OVER_UDP, Rig};

pub fn reset(stream: TcpStream) -> Result<()> {
    Ok(SockRef::from(&stream).set_linger(Some(Duration::ZERO))?)
}

pub fn expect_reset(mut stream: &TcpStream) -> Result<()> {
    match stream.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(()),
        other => bail!("expected a reset, got {other:?}"),
    }
}

/// Sends TCP segments of our own making from the testbed's client to its server's port 80.
pub struct RawSender {
    socket: Socket,
    /// What the carrier puts before a segment.
    header: &'static [u8],
}

impl RawSender {
    pub fn new(rig: &Rig) -> Result<Self> {
        let (kind, protocol, header) = match rig.setup.pairing {
            OVER_UDP => (Type::DGRAM, Protocol::UDP, &b"MP\x01\0"[..]),
            _ => (Type::RAW, Protocol::TCP, &[][..]),
        };
        let open = || Socket::new(Domain::IPV4, kind, Some(protocol));
        let socket = rig.bed.client().enter(open)??;
        Ok(Self { socket, header })
    }

    pub fn send_syn(&self, port: u16, options: &[u8]) -> Result<()> {
        let (IpAddr::V4(from), IpAddr::V4(to)) = (client_ip(0, Family::V4), server_ip(Family::V4))
        else {
            bail!("not IPv4");
        };
        let mut bytes = [&[0; 20], options].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let length = bytes.len() as u8;
        let mut tcp = TcpPacket::new_unchecked(&mut bytes);
        tcp.set_src_port(port);
        tcp.set_dst_port(80);
        tcp.set_header_len(length);
        tcp.set_syn(true);
        tcp.set_window_len(1000);
        tcp.fill_checksum(&from.into(), &to.into());
        let server = SocketAddr::from((to, 80)).into();
        self.socket
            .send_to(&[self.header, &bytes].concat(), &server)?;
        Ok(())
    }
}
