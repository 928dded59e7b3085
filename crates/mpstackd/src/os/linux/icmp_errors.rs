//! The ICMP errors that the kernel queues for a socket (`IP_RECVERR` in ip(7)).

use std::{
    convert::Infallible,
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
};

use mpstack::IcmpError;
use nix::{
    libc::{EMSGSIZE, SO_EE_ORIGIN_ICMP, SO_EE_ORIGIN_ICMP6, sock_extended_err, sockaddr_in6},
    sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt},
};
use tokio::{io::Interest, net::UdpSocket};

use super::udp::canonical;
use crate::datagrams::message::{Note, QUOTED};

/// Each option fails on a socket that lacks its family.
pub fn enable(socket: &UdpSocket) {
    setsockopt(socket, sockopt::Ipv4RecvErr, &true).ok();
    setsockopt(socket, sockopt::Ipv6RecvErr, &true).ok();
}

/// Calls `take` with each failed datagram's destination, its start, and the error.
pub async fn for_each(socket: &UdpSocket, take: impl Fn(SocketAddr, &[u8], Note)) -> Infallible {
    loop {
        socket
            .async_io(Interest::ERROR, || read(socket, &take))
            .await
            .ok();
        tokio::task::coop::consume_budget().await;
    }
}

fn read(socket: &UdpSocket, take: impl Fn(SocketAddr, &[u8], Note)) -> io::Result<()> {
    let (mut quote, mut control) = (
        [0; QUOTED],
        nix::cmsg_space!(sock_extended_err, sockaddr_in6),
    );
    let mut buffers = [IoSliceMut::new(&mut quote)];
    let message = recvmsg::<SockaddrStorage>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(&mut control),
        MsgFlags::MSG_ERRQUEUE,
    )?;
    let to = message.address.and_then(canonical);
    let (error, length) = (
        message.cmsgs()?.find_map(icmp_error),
        message.bytes.min(QUOTED),
    );
    if let Some((to, error)) = to.zip(error) {
        take(to, &quote[..length], error);
    }
    Ok(())
}

fn icmp_error(control: ControlMessageOwned) -> Option<Note> {
    let (error, reporter): (_, IpAddr) = match control {
        ControlMessageOwned::Ipv4RecvErr(error, from) => (
            error,
            Ipv4Addr::from(from?.sin_addr.s_addr.to_ne_bytes()).into(),
        ),
        ControlMessageOwned::Ipv6RecvErr(error, from) => (error, from?.sin6_addr.s6_addr.into()),
        _ => return None,
    };
    let is_icmp = matches!(error.ee_origin, SO_EE_ORIGIN_ICMP | SO_EE_ORIGIN_ICMP6);
    let note = match error.ee_errno == EMSGSIZE as u32 {
        true => error.ee_info.try_into().ok().map(Note::TooBig),
        false => {
            IcmpError::new(reporter.to_canonical(), error.ee_type, error.ee_code).map(Note::Error)
        }
    };
    note.filter(|_| is_icmp)
}
