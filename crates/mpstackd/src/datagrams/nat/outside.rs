//! One flow's socket towards the world.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use smoltcp::wire::{Icmpv4Packet, Ipv4Packet};
use socket2::{Domain, Protocol, SockRef, Socket, Type};
use tokio::net::UdpSocket;

use super::Terms;
use crate::datagrams::{
    Batch,
    message::Note,
    socket::{self, Ends},
};
use crate::os::{self, icmp_errors};

/// Ports below this are for services (RFC 4787 REQ-3).
const FIRST_PORT: u16 = 1024;
const BIND_ATTEMPTS: usize = 32;
/// The types of an echo request and of its reply (RFC 792, RFC 4443).
const ECHO_V4: [u8; 2] = [8, 0];
const ECHO_V6: [u8; 2] = [128, 129];
/// The kernel reads this as -1, which stands for the route's hop limit.
const DEFAULT_HOPS: u32 = u32::MAX;

pub struct Outside {
    socket: Arc<UdpSocket>,
    echo: Option<Echo>,
    /// Of a UDP socket.
    pub port: Option<u16>,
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
    let open = |kind: Type| Socket::new(domain, kind, Some(protocol));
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
    /// On a port that no key may publish, or failing that on one that only this key may.
    pub fn for_udp(terms: &dyn Terms) -> io::Result<Self> {
        let bind = |port| {
            let bind = |any: IpAddr| socket::bind_with((any, port).into(), |it| terms.prepare(it));
            let socket =
                bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()));
            Self::on_port(socket?)
        };
        let kernels_choice = bind(0)?;
        if !kernels_choice
            .port
            .is_some_and(|port| terms.is_reserved(port))
        {
            return Ok(kernels_choice);
        }
        let start = FIRST_PORT + getrandom::u32()? as u16 % (u16::MAX - FIRST_PORT);
        let all = (start..=u16::MAX).chain(FIRST_PORT..start);
        let free = all.clone().filter(|&port| !terms.is_reserved(port));
        let own = all.filter(|&port| terms.is_own(port));
        let mut candidates = free.take(BIND_ATTEMPTS).chain(own.take(BIND_ATTEMPTS));
        let bound = candidates.find_map(|port| bind(port).ok());
        bound.ok_or(io::Error::other("the other keys' `ports` leave none"))
    }

    pub fn on_port(socket: UdpSocket) -> io::Result<Self> {
        let port = Some(socket.local_addr()?.port());
        Ok(Self {
            port,
            ..Self::new(socket, None)
        })
    }

    pub fn for_ping(to: IpAddr, terms: &dyn Terms) -> io::Result<Self> {
        let (socket, is_raw) = open_for_ping(to)?;
        socket.set_nonblocking(true)?;
        terms.prepare(&socket)?;
        let mut id = [0; 2];
        getrandom::fill(&mut id)?;
        let echo = Echo {
            types: if to.is_ipv4() { ECHO_V4 } else { ECHO_V6 },
            id: is_raw.then_some(id),
        };
        Ok(Self::new(UdpSocket::from_std(socket.into())?, Some(echo)))
    }

    fn new(socket: UdpSocket, echo: Option<Echo>) -> Self {
        icmp_errors::enable(&socket);
        Self {
            socket: socket.into(),
            echo,
            port: None,
        }
    }

    pub fn send(&self, to: Ends, payload: &[u8], hop_limit: Option<u8>, batch: &mut Batch) {
        if self.echo.is_none() && hop_limit.is_none() {
            return batch.push(&self.socket, payload, to);
        }
        // The hop limit is the socket's, so what waits must leave before it changes.
        batch.flush();
        let socket = SockRef::from(&*self.socket);
        let set_hops = |hops| match to.peer {
            SocketAddr::V4(_) => socket.set_ttl_v4(hops),
            SocketAddr::V6(_) => socket.set_unicast_hops_v6(hops),
        };
        let is_limited = hop_limit.is_some_and(|hops| set_hops(hops.into()).is_ok());
        match self.echo {
            None => socket::send_to(&self.socket, payload, to),
            Some(echo) => socket::send_to(
                &self.socket,
                &echo.request(payload),
                SocketAddr::new(to.peer.ip(), 0).into(),
            ),
        }
        if is_limited {
            set_hops(DEFAULT_HOPS).ok();
        }
    }

    /// Calls `take` with each answer's ends and payload, and with the destination and the start of
    /// each datagram that brought an error.
    pub async fn for_each(&self, take: impl Fn(Ends, &[u8], Option<Note>)) -> Infallible {
        let each = |ends: Ends, bytes: &[u8], error: Option<Note>| {
            // Without IPv6's scope and flow label.
            let at = |port| Ends {
                peer: SocketAddr::new(ends.peer.ip(), port),
                ..ends
            };
            let Some(echo) = self.echo else {
                return take(at(ends.peer.port()), bytes, error);
            };
            let payload = match error {
                Some(_) => echo.payload(echo.types[0], bytes),
                None => echo.reply(bytes),
            };
            if let Some(payload) = payload {
                take(at(0), payload, error);
            }
        };
        tokio::select! {
            never = socket::for_each(&self.socket, |from, bytes| each(from, bytes, None)) => never,
            never = icmp_errors::for_each(&self.socket, |to, quote, error| each(to.into(), quote, Some(error))) => never,
        }
    }
}

/// The MTU of the way to `to`, as far as the kernel knows it. Connecting sends nothing.
pub fn path_mtu(to: IpAddr, terms: &dyn Terms) -> io::Result<u16> {
    let to = SocketAddr::new(to, 9);
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    terms.prepare(&socket)?;
    socket.connect(&to.into())?;
    let mtu = os::path_mtu(&socket, to.is_ipv4());
    Ok(mtu?.try_into().unwrap_or(u16::MAX))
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
        self.payload(self.types[1], bytes)
    }

    /// What follows the identifier, if the message has this type and is ours.
    fn payload(self, wanted: u8, message: &[u8]) -> Option<&[u8]> {
        let (&[kind, _, _, _, high, low], payload) = message.split_first_chunk()?;
        (kind == wanted && self.id.is_none_or(|id| id == [high, low])).then_some(payload)
    }
}
