//! Datagrams between the first client and the server: in a session, or as plain UDP on one path.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use mpstack_core::{
    ConnectionConfig, Tenant,
    datagram::{
        Cipher, PacketKey, Rejections, Route, Session, SessionConfig, SessionStats, Ticket, Uplink,
    },
};
use rand::Rng;

use super::{HostId, Network, SERVER_PORT, Side, instant};
use crate::packet::{Datagram, Label, Packet};

const CLIENT_PORT: u16 = 40_000;

/// Detects changes as a cipher would, and hides nothing, so that captures can be read.
struct Checksum([u8; 32]);

impl Cipher for Checksum {
    fn key(&self, key: &[u8; 32]) -> Box<dyn PacketKey> {
        Box::new(Self(*key))
    }
}

impl PacketKey for Checksum {
    fn seal(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8]) -> [u8; 16] {
        let mut hasher = DefaultHasher::new();
        (self.0, nonce, header, payload).hash(&mut hasher);
        u128::from(hasher.finish()).to_be_bytes()
    }

    fn open(&self, nonce: [u8; 12], header: &[u8], payload: &mut [u8], tag: [u8; 16]) -> bool {
        self.seal(nonce, header, payload) == tag
    }
}

/// Datagrams without a session. A flow's number is the server's port.
pub(super) struct PlainUdp {
    path: usize,
    /// Indexed by the side that they have reached.
    arrived: [VecDeque<(u32, Bytes)>; 2],
}

impl Network {
    /// Sends datagrams as plain UDP on one path from now on, as hosts without mpstack do. Flows
    /// must be numbered below 65,536.
    pub fn open_plain_udp(&mut self, path: usize) {
        self.plain_udp = Some(PlainUdp {
            path,
            arrived: Default::default(),
        });
    }

    fn send_plain_udp(&mut self, from: Side, path: usize, flow: u32, payload: &[u8]) {
        let route = &self.routes[path];
        let port = u16::try_from(flow).expect("a plain UDP flow is numbered below 65,536");
        let server = SocketAddr::new(self.server_address().ip(), port);
        let client = SocketAddr::new(route.client_ip, CLIENT_PORT);
        let (source, to) = match (from, &route.nat) {
            (Side::Client, _) => (client, server),
            (Side::Server, None) => (server, client),
            (Side::Server, Some(_)) => panic!("plain UDP does not cross a NAT"),
        };
        let datagram = Datagram {
            from: source,
            to,
            payload: payload.to_vec(),
        };
        self.send_packet(from, client.ip(), udp_packet(self.now, &datagram));
    }

    /// Opens a datagram session between the first client and the server, in the groups of these
    /// settings and in place of any earlier one. `duplicates` limits its copies. UDP passes NATs,
    /// but no middlebox sees it.
    pub fn open_datagrams(
        &mut self,
        client: &ConnectionConfig,
        server: &ConnectionConfig,
        duplicates: Option<f64>,
    ) {
        let config = |connections| {
            let config = SessionConfig::new(connections, Arc::new(Checksum([0; 32])));
            duplicates
                .into_iter()
                .fold(config, SessionConfig::duplicates)
        };
        let (now, secret, address) = (self.instant(), self.rng.random(), self.server_address());
        let sessions = [
            Session::client(now, config(client), Ticket::from_bytes(secret), &[address]),
            Session::server(
                now,
                config(server),
                Ticket::from_bytes(secret),
                self.rng.random(),
            ),
        ];
        self.announce_uplinks();
        for (host, session) in self.hosts.iter_mut().zip(sessions) {
            let earlier = host.session;
            let all = host.endpoint().sessions_mut();
            earlier.into_iter().for_each(|id| all.remove(id));
            host.session = all.insert(now, session, None);
        }
    }

    /// Has one side send a datagram. It is lost if it is too large or that side has no session.
    pub fn send_datagram(&mut self, from: Side, flow: u32, datagram: Bytes) {
        self.send_datagram_as(from, Tenant::default(), flow, datagram);
    }

    /// The same on behalf of `tenant`.
    pub fn send_datagram_as(&mut self, from: Side, tenant: Tenant, flow: u32, datagram: Bytes) {
        let now = self.instant();
        if let Some(plain) = &self.plain_udp {
            self.send_plain_udp(from, plain.path, flow, &datagram);
        } else if let Some(session) = self.session(from) {
            session.send_as(now, tenant, flow, datagram).ok();
        }
    }

    /// Says that a flow's next datagrams, of so many bytes in all, are one object.
    pub fn declare_datagrams(&mut self, from: Side, flow: u32, bytes: u64) {
        let now = self.instant();
        if let Some(session) = self.session(from) {
            session.declare_object(now, flow, bytes);
        }
    }

    /// The next datagram that has reached one side, and its flow.
    pub fn recv_datagram(&mut self, at: Side) -> Option<(u32, Bytes)> {
        match &mut self.plain_udp {
            Some(plain) => plain.arrived[at as usize].pop_front(),
            None => {
                let host = &mut self.hosts[at as usize];
                let id = host.session?;
                host.sessions_mut().recv(id)
            }
        }
    }

    /// One side's view of the session.
    pub fn datagram_stats(&self, at: Side) -> SessionStats {
        let host = &self.hosts[at as usize];
        let session = host.session.and_then(|id| host.sessions().get(id));
        session.map_or_else(SessionStats::default, |it| it.stats(self.instant()))
    }

    /// The UDP packets that one side has dropped.
    pub fn datagram_rejections(&self, at: Side) -> Rejections {
        self.hosts[at as usize].sessions().rejections()
    }

    /// Makes a path drop UDP and nothing else, or pass it again.
    pub fn block_udp(&mut self, path: usize, blocked: bool) {
        self.routes[path].blocks_udp = blocked;
    }

    fn session(&mut self, side: Side) -> Option<&mut Session> {
        let host = &mut self.hosts[side as usize];
        let id = host.session?;
        host.endpoint().sessions_mut().get_mut(id)
    }

    pub(super) fn announce_uplinks(&mut self) {
        let now = self.instant();
        let sessions = self.hosts[Side::Client as usize].endpoint().sessions_mut();
        for (link, route) in (0..).zip(&self.routes).filter(|(_, route)| route.is_up) {
            let uplink = Uplink::new(route.client_ip, link).mtu(route.settings.mtu);
            sessions.add_uplink(now, uplink.backup(route.settings.backup));
        }
    }

    pub(super) fn deliver_datagram(&mut self, side: Side, mut datagram: Datagram) {
        if let Some(plain) = &mut self.plain_udp {
            let server = [datagram.from, datagram.to][side as usize];
            let arrived = (server.port().into(), datagram.payload.into());
            return plain.arrived[side as usize].push_back(arrived);
        }
        let (now, route) = (self.instant(), Route::new(datagram.to.ip(), datagram.from));
        let sessions = self.hosts[side as usize].endpoint().sessions_mut();
        // The endpoint counts what it rejects.
        _ = sessions.handle_packet(now, route, side == Side::Server, &mut datagram.payload);
    }

    /// Runs a host's session if it has work. Returns whether it had.
    pub(super) fn serve_datagrams(&mut self, host: HostId) -> bool {
        let (now, side) = (self.now, host.side());
        let sessions = self.hosts[host.index()].sessions_mut();
        let mut outgoing = std::mem::take(&mut self.outgoing);
        let session = sessions.poll(instant(now), |route, payload| {
            let (port, client) = match side {
                Side::Client => (CLIENT_PORT, route.local),
                Side::Server => (SERVER_PORT, route.remote.ip()),
            };
            let datagram = Datagram {
                from: SocketAddr::new(route.local, port),
                to: route.remote,
                payload: payload.to_vec(),
            };
            outgoing.push((client, udp_packet(now, &datagram)));
        });
        let had_work = session.is_some();
        for (client, packet) in outgoing.drain(..) {
            self.send_packet(side, client, packet);
        }
        self.outgoing = outgoing;
        had_work
    }
}

fn udp_packet(now: Duration, datagram: &Datagram) -> Packet {
    let label = Label {
        sent_at: now,
        is_udp: true,
        ..Label::default()
    };
    Packet {
        bytes: datagram.to_bytes(),
        label,
    }
}
