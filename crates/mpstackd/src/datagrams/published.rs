//! The client's end of a published UDP port. Every visitor is led to one target, whatever the server
//! has written in its datagram.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{net::UdpSocket, task::JoinSet, time::Instant};

use super::{
    Batch, Meter, Way, lock,
    message::{Kind, Message, Peer, UDP_LIFETIME},
    meter::Counted,
    socket,
};
use crate::{
    devices::Devices,
    fair::{Owner, Table},
    log::warn_throttled,
    tunnel::ServerId,
};

/// Visitors' addresses can be forged, and each may cost a socket.
const MAX_VISITORS: usize = 256;

/// Sends from a server's port to a visitor. Returns whether that server has a datagram tunnel.
type Sender = Box<dyn Fn(ServerId, SocketAddr, &Message<'_>) -> bool + Send + Sync>;

pub struct PublishedPort {
    this: Weak<Self>,
    sender: Sender,
    meter: Arc<Meter>,
    devices: Arc<Devices>,
    pub(super) target: SocketAddr,
    way: Option<Arc<dyn Way>>,
    /// By the address that the target hears.
    visitors: Mutex<Table<SocketAddr, Visitor>>,
    /// The servers that have it open, each with its last visit. The newest is last.
    servers: Mutex<Vec<(ServerId, Instant)>>,
}

struct Visitor {
    address: SocketAddr,
    server: ServerId,
    /// Without a way: the socket that stands in for it, and the task that reads that.
    socket: Option<(Arc<UdpSocket>, JoinSet<()>)>,
    _counted: Counted,
}

/// Says that a server has the port open, until it is dropped.
pub struct OpenAt<'a>(&'a PublishedPort, ServerId);

impl PublishedPort {
    pub(super) fn new(
        sender: Sender,
        meter: Arc<Meter>,
        devices: Arc<Devices>,
        target: SocketAddr,
        way: Option<Arc<dyn Way>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            sender,
            meter,
            devices,
            target,
            way,
            visitors: Table::new(MAX_VISITORS).into(),
            servers: Mutex::default(),
        })
    }

    pub fn open_at(&self, server: ServerId) -> OpenAt<'_> {
        lock(&self.servers).push((server, Instant::now()));
        OpenAt(self, server)
    }

    pub(super) fn is_open_at(&self, server: ServerId) -> bool {
        self.quiet_for(server).is_some()
    }

    /// How long no visitor has come through this server, if it has the port open.
    pub fn quiet_for(&self, server: ServerId) -> Option<Duration> {
        let servers = lock(&self.servers);
        Some(servers.iter().find(|(id, _)| *id == server)?.1.elapsed())
    }

    pub(super) fn sweep(&self) {
        lock(&self.visitors).sweep(|_, _| true);
    }

    /// From a visitor, or an error about one.
    pub(super) fn take(&self, server: ServerId, message: &Message<'_>, batch: &mut Batch) {
        let (Peer::Address(from), Kind::Udp) = (&message.peer, message.kind) else {
            return;
        };
        let seen = (self.way.as_ref()).map_or(*from, |way| way.present(*from, self.target));
        let socket = match message.note {
            None => self.welcome(server, *from, seen),
            Some(_) => None,
        };
        match (&self.way, socket) {
            (Some(way), _) => way.answer(self.target, seen, message, batch),
            (None, Some(socket)) => batch.push(&socket, message.payload, self.target),
            (None, None) => {}
        }
    }

    /// From the target. Returns whether any server has the port open.
    pub(super) fn send(&self, message: &Message<'_>) -> bool {
        let Peer::Address(to) = &message.peer else {
            return false;
        };
        let visitor = lock(&self.visitors)
            .get(to)
            .map(|it| (it.server, it.address));
        let (visited, to) = (visitor.map(|it| it.0), visitor.map_or(*to, |it| it.1));
        let message = &Message {
            peer: Peer::Address(to),
            device: self.devices.at(self.target.ip()),
            ..*message
        };
        let newest = || lock(&self.servers).last().map(|&(server, _)| server);
        let server = visited
            .filter(|&server| self.is_open_at(server))
            .or_else(newest);
        server.is_some_and(|server| (self.sender)(server, to, message))
    }

    pub(super) fn is_visited_by(&self, peer: &Peer) -> bool {
        matches!(peer, Peer::Address(seen) if lock(&self.visitors).get(seen).is_some())
    }

    /// Notes the visit, and returns the visitor's socket if it needs one.
    fn welcome(
        &self,
        server: ServerId,
        from: SocketAddr,
        seen: SocketAddr,
    ) -> Option<Arc<UdpSocket>> {
        if let Some((_, visited_at)) = lock(&self.servers).iter_mut().find(|(id, _)| *id == server)
        {
            *visited_at = Instant::now();
        }
        let mut visitors = lock(&self.visitors);
        let visitor = match visitors.renew(&seen, UDP_LIFETIME) {
            Some(visitor) => visitor,
            None => {
                let socket = self
                    .way
                    .is_none()
                    .then(|| self.stand_in_for(from))
                    .transpose();
                let complain =
                    |error: &_| warn_throttled!("cannot open a socket for a visitor: {error}");
                let visitor = Visitor {
                    address: from,
                    server,
                    socket: socket.inspect_err(complain).ok()?,
                    _counted: self.meter.count_flow(),
                };
                visitors.insert(Owner::stranger(from.ip()), seen, UDP_LIFETIME, visitor)
            }
        };
        (visitor.server, visitor.address) = (server, from);
        Some(visitor.socket.as_ref()?.0.clone())
    }

    fn stand_in_for(&self, visitor: SocketAddr) -> io::Result<(Arc<UdpSocket>, JoinSet<()>)> {
        let any: IpAddr = match self.target {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = Arc::new(socket::bind((any, 0).into())?);
        let (reader, this) = (socket.clone(), self.this.clone());
        let read = async move {
            let answer = |from: socket::Ends, payload: &[u8]| {
                if let Some(this) = this.upgrade().filter(|this| from.peer == this.target) {
                    this.send(&Message::new(Kind::Udp, Peer::Address(visitor), payload));
                }
            };
            match socket::for_each(&reader, answer).await {}
        };
        Ok((socket, JoinSet::from_iter([read])))
    }
}

impl Drop for OpenAt<'_> {
    fn drop(&mut self) {
        lock(&self.0.servers).retain(|&(server, _)| server != self.1);
    }
}
