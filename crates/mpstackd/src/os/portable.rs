//! The same names as on Linux. Each does what is right where the system has no such thing.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use mpstack::{Carrier, PathSpec, Stack, Stream, host::Finding};
use socket2::Socket;
use tokio::net::TcpStream;

/// Both are in the current folder.
pub const DEFAULT_CONFIG: &str = "mpstackd.toml";
pub const DEFAULT_STATE_DIR: &str = "mpstackd-state";
pub const DEFAULT_CARRIER: Carrier = Carrier::Udp;

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(
        io::ErrorKind::Unsupported,
        "that needs Linux",
    ))
}

pub mod cpu {
    pub fn quota() -> Option<f64> {
        None
    }

    pub fn time_used() -> std::time::Duration {
        std::time::Duration::ZERO
    }
}

pub enum Interceptor {}

impl Interceptor {
    pub fn is_behind(&self, _: IpAddr) -> bool {
        match *self {}
    }

    pub async fn connect(&self, _: SocketAddr, _: SocketAddr) -> io::Result<Stream> {
        match *self {}
    }
}

#[derive(Clone)]
pub struct UplinkRoute {
    pub uplink: String,
    pub gateway: Option<IpAddr>,
    pub is_ordinary: bool,
    pub is_specific: bool,
}

/// What leaves outside the tunnel follows the system's own routes.
pub fn routes_to(_: &Stack, _: IpAddr) -> Vec<UplinkRoute> {
    Vec::new()
}

/// The UDP carrier needs nothing of the host.
pub fn diagnose(_: Carrier, _: &[PathSpec]) -> Vec<Finding> {
    Vec::new()
}

pub fn diagnose_lans(_: &[String]) -> Vec<Finding> {
    Vec::new()
}

pub fn exempt(_: &Socket, _: Option<&str>) -> io::Result<()> {
    Ok(())
}

pub fn lift_blocks() -> io::Result<()> {
    Ok(())
}

pub fn neighbours() -> io::Result<Vec<(IpAddr, [u8; 6])>> {
    unsupported()
}

pub fn unacknowledged_bytes(_: &TcpStream) -> io::Result<usize> {
    unsupported()
}

pub fn unlock_buffer_sizes(_: &TcpStream) -> io::Result<()> {
    unsupported()
}

pub fn path_mtu(_: &Socket, _: bool) -> io::Result<u32> {
    unsupported()
}

pub fn is_in_ram(_: &Path) -> bool {
    false
}

/// There is no service, so files stay with whoever made them.
pub fn hand_over(_: &Path, _: Option<&str>) -> io::Result<()> {
    Ok(())
}

pub fn let_all_read(_: &Path) -> io::Result<()> {
    Ok(())
}

/// There is no control socket, so nobody ever asks.
pub mod control {
    use std::io;

    pub use tokio::net::{TcpStream as Stream, tcp::WriteHalf};

    pub struct Listener;

    impl Listener {
        pub fn open() -> io::Result<Self> {
            Ok(Self)
        }

        pub async fn accept(&self) -> io::Result<(Stream, u32)> {
            std::future::pending().await
        }
    }

    pub fn is_trusted(_: u32) -> bool {
        false
    }

    pub fn names() -> io::Result<Vec<String>> {
        Err(io::Error::other(
            "that needs Linux; here, `status --admin PORT` asks a daemon",
        ))
    }

    pub fn connect(_: &str) -> io::Result<std::net::TcpStream> {
        super::unsupported()
    }
}

pub mod icmp_errors {
    use std::{convert::Infallible, net::SocketAddr};

    use tokio::net::UdpSocket;

    use crate::datagrams::message::Note;

    pub fn enable(_: &UdpSocket) {}

    pub async fn for_each(_: &UdpSocket, _: impl Fn(SocketAddr, &[u8], Note)) -> Infallible {
        std::future::pending().await
    }
}

/// One datagram at a time, from whichever address the system chooses.
pub mod udp {
    use std::{io, net::SocketAddr};

    use socket2::{SockRef, Socket};
    use tokio::net::UdpSocket;

    use crate::datagrams::Ends;

    pub fn prepare(_: &Socket, _: SocketAddr) -> io::Result<()> {
        Ok(())
    }

    pub fn read(
        socket: &UdpSocket,
        scratch: &mut [u8],
        mut take: impl FnMut(Ends, &[u8]),
    ) -> io::Result<usize> {
        let (length, mut peer) = socket.try_recv_from(scratch)?;
        peer.set_ip(peer.ip().to_canonical());
        take(peer.into(), &scratch[..length]);
        Ok(1)
    }

    pub fn send(
        socket: &UdpSocket,
        bytes: &[u8],
        ends: Ends,
        size: Option<u16>,
    ) -> io::Result<usize> {
        let to = match (ends.peer, socket.local_addr()?) {
            _ if size.is_some() => return super::unsupported(),
            (SocketAddr::V4(to), SocketAddr::V6(_)) => (to.ip().to_ipv6_mapped(), to.port()).into(),
            (to, _) => to,
        };
        SockRef::from(socket).send_to(bytes, &to.into())
    }
}
