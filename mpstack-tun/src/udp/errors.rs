//! What the kernel reports about datagrams that did not arrive (`IP_RECVERR` in ip(7)).

use std::future::Future;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use nix::sys::socket::{ControlMessageOwned as Control, MsgFlags, SockaddrStorage, recvmsg};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::frame::{Cause, Quote};
use super::peers::Peer;
use crate::sys;

/// One entry of a socket's error queue.
pub(super) enum Entry {
    /// An ICMP error that quotes a datagram.
    Returned(Peer, Cause, Quote),
    /// Our own interface towards `remote` is too small. It quotes nothing.
    Unsent {
        remote: SocketAddr,
        mtu: u32,
    },
    Other,
}

pub(super) fn read(socket: &impl AsRawFd) -> io::Result<Entry> {
    let (mut quote, mut control) = (Quote::default(), [0; 256]);
    let slices = &mut [IoSliceMut::new(&mut quote)];
    let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
    let message =
        recvmsg::<SockaddrStorage>(socket.as_raw_fd(), slices, Some(&mut control), flags)?;
    let (mut error, mut local) = (None, None);
    for control in message.cmsgs()? {
        match control {
            Control::Ipv4RecvErr(found, _) | Control::Ipv6RecvErr(found, _) => error = Some(found),
            Control::Ipv4PacketInfo(info) => {
                local = Some(Ipv4Addr::from(info.ipi_addr.s_addr.to_ne_bytes()).into());
            }
            Control::Ipv6PacketInfo(info) => {
                local = Some(IpAddr::from(Ipv6Addr::from(info.ipi6_addr.s6_addr)));
            }
            _ => {}
        }
    }
    let remote = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
        v4.or(address.as_sockaddr_in6().map(|&v6| SocketAddr::from(v6)))
    });
    let (Some(error), Some(remote)) = (error, remote) else {
        return Ok(Entry::Other);
    };
    let cause = match error.ee_errno.cast_signed() {
        libc::EMSGSIZE if error.ee_origin == libc::SO_EE_ORIGIN_LOCAL => {
            let mtu = error.ee_info;
            return Ok(Entry::Unsent { remote, mtu });
        }
        // RFC 792 lets a router quote no more than the UDP header.
        _ if message.bytes < size_of::<Quote>() => return Ok(Entry::Other),
        libc::EMSGSIZE => Cause::TooBig { mtu: error.ee_info },
        libc::ECONNREFUSED => Cause::PortClosed,
        libc::ENETUNREACH => Cause::NoRoute,
        libc::EHOSTUNREACH | libc::EHOSTDOWN | libc::EACCES => Cause::HostUnreachable,
        _ => return Ok(Entry::Other),
    };
    Ok(Entry::Returned(Peer { remote, local }, cause, quote))
}

type Waiting = Pin<Box<dyn Future<Output = io::Result<AsyncFd<OwnedFd>>> + Send>>;

/// Waits for errors on a [`BoundSocket`](super::BoundSocket), which do not make it readable.
pub struct ErrorWatch(Option<Waiting>);

impl ErrorWatch {
    /// Has the kernel keep the errors of `port`, and registers it with the current runtime.
    pub fn new(port: &super::BoundSocket) -> io::Result<Self> {
        port.state.enable_transport_errors((&port.socket).into())?;
        // Errors are always reported. No UDP socket has priority data, so datagrams wake nothing.
        let socket = sys::register(port.as_fd().try_clone_to_owned()?, Interest::PRIORITY)?;
        Ok(Self(Some(wait(socket))))
    }

    /// Is ready if errors have arrived since it was last ready.
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(waiting) = &mut self.0 else {
            return Poll::Pending;
        };
        // It fails only once the runtime is shutting down.
        self.0 = ready!(waiting.as_mut().poll(cx)).ok().map(wait);
        Poll::Ready(())
    }
}

fn wait(socket: AsyncFd<OwnedFd>) -> Waiting {
    Box::pin(async move {
        socket.ready(Interest::ERROR).await?.clear_ready();
        Ok(socket)
    })
}
