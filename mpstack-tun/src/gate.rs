//! Letting the host's INPUT rules decide who reaches a listener.
//!
//! Translating a port to the device would lead its packets past those rules. So the first packet
//! of each subflow travels towards the host like any other, and a chain at the very end of the
//! input hook hands what is left to the [`Gate`]. That sets up the translation for the rest.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

use crate::netlink::{Conntrack, Logged, NewEntry, PacketLog};
use crate::{AddressPlan, Ends, Protocol};

/// Receives the first packets of connections that the host's firewall has let in. It never blocks.
#[derive(Debug)]
pub struct Gate {
    plan: AddressPlan,
    log: PacketLog,
    conntrack: Conntrack,
}

impl Gate {
    pub(crate) fn open(plan: AddressPlan) -> io::Result<Self> {
        Ok(Self {
            plan,
            conntrack: Conntrack::open()?,
            log: PacketLog::open()?,
        })
    }

    pub(crate) fn group(&self) -> u16 {
        self.log.group
    }

    /// Reads once, and calls `deliver` with each packet as the device would have given it.
    /// Conntrack has checked its checksum, which is to be trusted.
    pub fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> io::Result<()> {
        self.log.receive(|Logged { prefix, packet, .. }| {
            let Some(private) = prefix.parse().ok().filter(|&ip| self.plan.contains(ip)) else {
                return;
            };
            let mut packet = packet.to_vec();
            let Some((client, public)) = redirect(&mut packet, private) else {
                return;
            };
            let entry = NewEntry {
                ends: Ends {
                    protocol: Protocol::Tcp,
                    inner: client,
                    outer: public,
                },
                translated_to: (private, public.port()).into(),
                mark: 0,
                label: None,
                is_opening: false,
            };
            match self.conntrack.create(&entry) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    tracing::debug!("cannot track a connection from {client}: {error}");
                }
                _ => deliver(&packet),
            }
        })
    }
}

impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.log.as_fd()
    }
}

/// Addresses a TCP packet to `private`, and returns the ends that it had.
fn redirect(packet: &mut [u8], private: IpAddr) -> Option<(SocketAddr, SocketAddr)> {
    let ends = |from: IpAddr, to: IpAddr, protocol, segment: &mut [u8]| {
        let tcp = TcpPacket::new_checked(segment).ok()?;
        (protocol == IpProtocol::Tcp)
            .then(|| ((from, tcp.src_port()).into(), (to, tcp.dst_port()).into()))
    };
    match private {
        IpAddr::V4(private) => {
            let mut ip = Ipv4Packet::new_checked(packet).ok()?;
            let (from, to) = (ip.src_addr(), ip.dst_addr());
            ip.set_dst_addr(private);
            ip.fill_checksum();
            ends(from.into(), to.into(), ip.next_header(), ip.payload_mut())
        }
        IpAddr::V6(private) => {
            let mut ip = Ipv6Packet::new_checked(packet).ok()?;
            let (from, to) = (ip.src_addr(), ip.dst_addr());
            ip.set_dst_addr(private);
            ends(from.into(), to.into(), ip.next_header(), ip.payload_mut())
        }
    }
}
