//! One flow's socket towards the world.

use std::{
    collections::HashSet,
    convert::Infallible,
    io, mem,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use mpstack::IcmpError;
use smoltcp::wire::{Icmpv4Packet, Ipv4Packet};
use socket2::{Domain, Protocol, SockRef, Socket, Type};
use tokio::net::UdpSocket;

use super::errors;
use crate::datagrams::{Batch, lock, socket};

/// A flow remembers between one and two times this many of its latest destinations.
const CONTACTS: usize = 128;
/// The types of an echo request and of its reply (RFC 792, RFC 4443).
const ECHO_V4: [u8; 2] = [8, 0];
const ECHO_V6: [u8; 2] = [128, 129];
/// The kernel reads this as -1, which stands for the route's hop limit.
const DEFAULT_HOPS: u32 = u32::MAX;

pub struct Outside {
    socket: Arc<UdpSocket>,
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
        errors::enable(&socket);
        Self {
            socket: socket.into(),
            echo,
            contacts: Mutex::default(),
        }
    }

    pub fn send(&self, to: SocketAddr, payload: &[u8], hop_limit: Option<u8>, batch: &mut Batch) {
        let [latest, earlier] = &mut *lock(&self.contacts);
        if latest.insert(to) && latest.len() >= CONTACTS {
            *earlier = mem::take(latest);
        }
        if self.echo.is_none() && hop_limit.is_none() {
            return batch.push(&self.socket, payload, to);
        }
        // The hop limit is the socket's, so what waits must leave before it changes.
        batch.flush();
        let socket = SockRef::from(&*self.socket);
        let set_hops = |hops| match to {
            SocketAddr::V4(_) => socket.set_ttl_v4(hops),
            SocketAddr::V6(_) => socket.set_unicast_hops_v6(hops),
        };
        let is_limited = hop_limit.is_some_and(|hops| set_hops(hops.into()).is_ok());
        match self.echo {
            None => socket::send_to(&self.socket, payload, to),
            Some(echo) => {
                socket::send_to(&self.socket, &echo.request(payload), (to.ip(), 0).into())
            }
        }
        if is_limited {
            set_hops(DEFAULT_HOPS).ok();
        }
    }

    pub fn has_sent_to(&self, peer: SocketAddr) -> bool {
        lock(&self.contacts).iter().any(|set| set.contains(&peer))
    }

    /// Calls `take` with each answer's source and payload, and with the destination and the start of
    /// each datagram that brought an error.
    pub async fn for_each(
        &self,
        take: impl Fn(SocketAddr, &[u8], Option<IcmpError>),
    ) -> Infallible {
        let each = |peer: SocketAddr, bytes: &[u8], error: Option<IcmpError>| {
            let Some(echo) = self.echo else {
                return take(SocketAddr::new(peer.ip(), peer.port()), bytes, error);
            };
            let payload = match error {
                Some(_) => echo.payload(echo.types[0], bytes),
                None => echo.reply(bytes),
            };
            if let Some(payload) = payload {
                take(SocketAddr::new(peer.ip(), 0), payload, error);
            }
        };
        tokio::select! {
            never = socket::for_each(&self.socket, |from, bytes| each(from, bytes, None)) => never,
            never = errors::for_each(&self.socket, |to, quote, error| each(to, quote, Some(error))) => never,
        }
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
        self.payload(self.types[1], bytes)
    }

    /// What follows the identifier, if the message has this type and is ours.
    fn payload(self, wanted: u8, message: &[u8]) -> Option<&[u8]> {
        let (&[kind, _, _, _, high, low], payload) = message.split_first_chunk()?;
        (kind == wanted && self.id.is_none_or(|id| id == [high, low])).then_some(payload)
    }
}
