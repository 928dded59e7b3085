//! A fast flow's datagrams cross a socket many at a time, by Linux's UDP offloads (`UDP_GRO` and
//! `UDP_SEGMENT` in udp(7)).

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
};

use nix::{
    libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo},
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
        setsockopt, sockopt,
    },
};
use socket2::Socket;
use tokio::net::UdpSocket;

use crate::datagrams::Ends;

/// For a socket that is about to be bound to `address`.
pub fn prepare(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    // Kernels before 5.0 refuse, and then give one datagram at a time.
    setsockopt(socket, sockopt::UdpGroSegment, &true).ok();
    // A well-known port must answer from whichever address it was asked at.
    match address {
        _ if address.port() == 0 || !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => setsockopt(socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    Ok(())
}

/// An IPv4-mapped address becomes the IPv4 one.
pub(super) fn canonical(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
    let mut address = v4.or(address.as_sockaddr_in6().map(|&v6| v6.into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// Returns how many datagrams it got.
pub fn read(
    socket: &UdpSocket,
    scratch: &mut [u8],
    mut take: impl FnMut(Ends, &[u8]),
) -> io::Result<usize> {
    let (mut buffers, mut control) = (
        [IoSliceMut::new(scratch)],
        nix::cmsg_space!(i32, in6_pktinfo),
    );
    let flags = MsgFlags::empty();
    let message = recvmsg(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let (mut size, mut local) = (None, None);
    for control in message.cmsgs()? {
        match control {
            ControlMessageOwned::UdpGroSegments(bytes @ 1..) => size = Some(bytes as usize),
            ControlMessageOwned::Ipv4PacketInfo(info) => {
                local = Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into());
            }
            ControlMessageOwned::Ipv6PacketInfo(info) => {
                local = Some(IpAddr::from(info.ipi6_addr.s6_addr).to_canonical());
            }
            _ => {}
        }
    }
    let (peer, length) = (message.address.and_then(canonical), message.bytes);
    let peer = peer.ok_or(io::ErrorKind::InvalidData)?;
    let (from, bytes) = (Ends { peer, local }, &scratch[..length]);
    match size {
        Some(size) => bytes.chunks(size).for_each(|datagram| take(from, datagram)),
        None => take(from, bytes),
    }
    Ok(size.map_or(1, |size| length.div_ceil(size)))
}

/// With a `size`, the bytes are several datagrams.
pub fn send(socket: &UdpSocket, bytes: &[u8], ends: Ends, size: Option<u16>) -> nix::Result<usize> {
    let (v4, v6) = match ends.local {
        Some(IpAddr::V4(ip)) => {
            let ipi_spec_dst = in_addr {
                s_addr: u32::from_ne_bytes(ip.octets()),
            };
            (
                Some(in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst,
                    ipi_addr: ipi_spec_dst,
                }),
                None,
            )
        }
        Some(IpAddr::V6(ip)) => {
            let ipi6_addr = in6_addr {
                s6_addr: ip.octets(),
            };
            (
                None,
                Some(in6_pktinfo {
                    ipi6_addr,
                    ipi6_ifindex: 0,
                }),
            )
        }
        None => (None, None),
    };
    let mut control = Vec::from_iter(size.as_ref().map(ControlMessage::UdpGsoSegments));
    control.extend(v4.as_ref().map(ControlMessage::Ipv4PacketInfo));
    control.extend(v6.as_ref().map(ControlMessage::Ipv6PacketInfo));
    let to = SockaddrStorage::from(ends.peer);
    sendmsg(
        socket.as_raw_fd(),
        &[IoSlice::new(bytes)],
        &control,
        MsgFlags::empty(),
        Some(&to),
    )
}
