//! One flow's socket towards the world.

use std::{
    collections::HashSet,
    convert::Infallible,
    io, mem,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Mutex,
};

use smoltcp::wire::{Icmpv4Packet, Ipv4Packet};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;

use crate::datagrams::{lock, socket};

/// A flow remembers between one and two times this many of its latest destinations.
const CONTACTS: usize = 128;
/// The types of an echo request and of its reply (RFC 792, RFC 4443).
const ECHO_V4: [u8; 2] = [8, 0];
const ECHO_V6: [u8; 2] = [128, 129];

pub struct Outside {
    socket: UdpSocket,
    echo: Option<Echo>,
    /// The latest, and those before.
    contacts: Mutex<[HashSet<SocketAddr>; 2]>,
}

#[derive(Clone, Copy)]
struct Echo {
    types: [u8; 2],
    /// Present on a raw socket. A ping socket picks and checks its own.
    id: Option<[u8; 2]>,
}

/// Whether this process may open either kind of socket for ping.
pub fn can_ping() -> bool {
    open_for_ping(Ipv4Addr::UNSPECIFIED.into()).is_ok()
}

/// Also returns whether it is raw.
fn open_for_ping(to: IpAddr) -> io::Result<(Socket, bool)> {
    let (domain, protocol) = match to {
        IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4),
        IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6),
    };
    let open = |kind: Type| Socket::new(domain, kind.nonblocking(), Some(protocol));
    let raw = |_| open(Type::RAW).map(|socket| (socket, true));
    open(Type::DGRAM)
        .map(|socket| (socket, false))
        .or_else(raw)
        .map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("{error}; ping needs CAP_NET_RAW or net.ipv4.ping_group_range"),
            )
        })
}

impl Outside {
    pub fn for_udp() -> io::Result<Self> {
        let socket = socket::bind((Ipv6Addr::UNSPECIFIED, 0).into())
            .or_else(|_| socket::bind((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        Ok(Self::new(socket, None))
    }

    pub fn for_ping(to: IpAddr) -> io::Result<Self> {
        let (socket, is_raw) = open_for_ping(to)?;
        let mut id = [0; 2];
        getrandom::fill(&mut id)?;
        let echo = Echo {
            types: if to.is_ipv4() { ECHO_V4 } else { ECHO_V6 },
            id: is_raw.then_some(id),
        };
        Ok(Self::new(UdpSocket::from_std(socket.into())?, Some(echo)))
    }

    fn new(socket: UdpSocket, echo: Option<Echo>) -> Self {
        Self {
            socket,
            echo,
            contacts: Mutex::default(),
        }
    }

    pub fn send(&self, to: SocketAddr, payload: &[u8]) {
        let [latest, earlier] = &mut *lock(&self.contacts);
        if latest.insert(to) && latest.len() >= CONTACTS {
            *earlier = mem::take(latest);
        }
        match self.echo {
            None => socket::send_to(&self.socket, payload, to),
            Some(echo) => {
                socket::send_to(&self.socket, &echo.request(payload), (to.ip(), 0).into())
            }
        }
    }

    /// Calls `take` with each answer's source, whether the flow has sent there, and the payload.
    pub async fn for_each(&self, take: impl Fn(SocketAddr, bool, &[u8])) -> Infallible {
        let each = |from: SocketAddr, bytes: &[u8]| {
            let from = SocketAddr::new(from.ip(), self.echo.map_or(from.port(), |_| 0));
            if let Some(payload) = self.echo.map_or(Some(bytes), |echo| echo.reply(bytes)) {
                let is_known = lock(&self.contacts).iter().any(|set| set.contains(&from));
                take(from, is_known, payload);
            }
        };
        socket::for_each(&self.socket, each).await
    }
}

impl Echo {
    fn request(self, payload: &[u8]) -> Vec<u8> {
        let id = self.id.unwrap_or_default();
        let mut message = [&[self.types[0], 0, 0, 0], &id[..], payload].concat();
        // The kernel fills in the checksum, except on a raw socket for IPv4.
        if self.types == ECHO_V4 {
            Icmpv4Packet::new_unchecked(&mut message).fill_checksum();
        }
        message
    }

    /// The payload, if it is a reply to us.
    fn reply(self, mut bytes: &[u8]) -> Option<&[u8]> {
        if self.types == ECHO_V4 && self.id.is_some() {
            bytes = Ipv4Packet::new_checked(bytes).ok()?.payload();
            Icmpv4Packet::new_checked(bytes)
                .ok()
                .filter(Icmpv4Packet::verify_checksum)?;
        }
        let (&[kind, _, _, _, high, low], payload) = bytes.split_first_chunk()?;
        (kind == self.types[1] && self.id.is_none_or(|id| id == [high, low])).then_some(payload)
    }
}
