//! The near end: leads the datagrams of all ways in to their exits, and the answers back.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use mpstack::IcmpError;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Batch, PublishedPort, Way,
    bootstrap::Bootstrap,
    datagram_tunnel::{DatagramTunnel, Opened},
    direct::Direct,
    flows::{Flow, Flows},
    keep_sweeping, lock,
    message::{CLOSE, Kind, Message, Note, Peer, published_flow, published_port},
    routes::{Exit, Routes},
};
use crate::{
    config::{ClientSettings, WhenDown},
    devices::Devices,
    relay::Framing,
    shared::Shared,
    tunnel::{ServerId, Servers},
};

/// How long a way in waits for the tunnel at its start.
const FIRST_ROUTE: Duration = Duration::from_secs(3);
/// A call, a game or a lookup pauses for this long. A transfer and its ACKs do not.
const MESSAGE_PAUSE: Duration = Duration::from_millis(12);

pub struct Switch {
    this: Weak<Self>,
    shared: Arc<Shared>,
    settings: watch::Receiver<ClientSettings>,
    servers: watch::Receiver<Servers>,
    flows: Mutex<Flows>,
    routes: watch::Sender<Routes>,
    published: Mutex<HashMap<u16, Weak<PublishedPort>>>,
    bootstrap: Arc<Bootstrap>,
    direct: Arc<Direct>,
    pub(super) devices: Arc<Devices>,
}

/// Has a server keep its flows, until it is dropped.
pub struct Route<'a> {
    switch: &'a Switch,
    server: ServerId,
}

impl Switch {
    pub fn new(
        shared: Arc<Shared>,
        settings: watch::Receiver<ClientSettings>,
        servers: watch::Receiver<Servers>,
        devices: Arc<Devices>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let switch = this.clone();
            let direct = Direct::new(shared.clone(), move |interface, number, message| {
                if let Some(switch) = switch.upgrade() {
                    switch.answer_directly(interface, number, &message);
                }
            });
            Self {
                this: this.clone(),
                flows: Flows::new(shared.datagrams.clone()).into(),
                routes: watch::Sender::default(),
                published: Mutex::default(),
                bootstrap: Bootstrap::new(shared.stack.clone(), servers.clone()),
                shared,
                settings,
                servers,
                direct,
                devices,
            }
        })
    }

    /// Follows the settings and the servers, and ends idle flows.
    pub async fn maintain(&self) -> Infallible {
        let (mut settings, mut servers) = (self.settings.clone(), self.servers.clone());
        let follow = async {
            loop {
                self.routes.send_modify(|routes| {
                    let settings = settings.borrow_and_update();
                    (routes.when_down, routes.is_needed) =
                        (settings.when_down, settings.needs_datagrams());
                    routes.follow(&servers.borrow_and_update());
                });
                tokio::select! {
                    Ok(()) = settings.changed() => {}
                    Ok(()) = servers.changed() => {}
                    else => std::future::pending().await,
                }
            }
        };
        tokio::select! {
            never = follow => never,
            never = keep_sweeping(|| self.sweep()) => never,
        }
    }

    fn sweep(&self) {
        lock(&self.flows).sweep();
        self.direct.sweep();
        self.published_ports().iter().for_each(|port| port.sweep());
        let datagram_tunnels = self.routes.borrow().datagram_tunnels.clone();
        for (server, datagram_tunnel) in datagram_tunnels {
            let has_call =
                lock(&self.flows).any(|it| it.may_be_called && it.server == Some(server));
            let expects = has_call || self.publishes_at(server);
            datagram_tunnel.inspect(|datagram_tunnel| datagram_tunnel.expect_datagrams(expects));
        }
    }

    /// Has the tunnel carry datagrams from here on, whatever the settings.
    pub fn demand(&self) {
        self.routes
            .send_if_modified(|routes| !std::mem::replace(&mut routes.is_demanded, true));
    }

    /// Waits until any way in has a use for datagrams, or none has.
    pub async fn until_wanted(&self, is_wanted: bool) {
        let mut routes = self.routes.subscribe();
        routes
            .wait_for(|routes| routes.is_wanted() == is_wanted)
            .await
            .ok();
    }

    /// Whether a new flow has a way out. Waits up to 3 s for one, unless the server declines.
    pub async fn has_route(&self) -> bool {
        let mut routes = self.routes.subscribe();
        let settled = routes.wait_for(|routes| routes.state() != "down");
        matches!(timeout(FIRST_ROUTE, settled).await, Ok(Ok(routes)) if routes.state() != "declined")
    }

    /// How datagrams travel, in a word, if any are wanted.
    pub fn state(&self) -> Option<&'static str> {
        let routes = self.routes.borrow();
        routes.is_wanted().then(|| routes.state())
    }

    pub fn add_route(&self, server: ServerId) -> Route<'_> {
        let route = Route {
            switch: self,
            server,
        };
        route.set(None);
        route
    }

    /// Leads the visitors of a server's port to `target`: through `way`, which can speak from their
    /// addresses, or else by a socket for each. What `target` sends leaves from that port.
    pub fn publish(
        &self,
        port: u16,
        target: SocketAddr,
        way: Option<Arc<dyn Way>>,
    ) -> Arc<PublishedPort> {
        let published = {
            let switch = self.this.clone();
            let send = move |server, to, message: &Message<'_>| {
                (switch.upgrade()).is_some_and(|it| it.send_from_port(server, port, to, message))
            };
            let (meter, devices) = (self.shared.datagrams.clone(), self.devices.clone());
            PublishedPort::new(Box::new(send), meter, devices, target, way)
        };
        lock(&self.published).insert(port, Arc::downgrade(&published));
        published
    }

    fn published_ports(&self) -> Vec<Arc<PublishedPort>> {
        let mut published = lock(&self.published);
        published.retain(|_, port| port.strong_count() > 0);
        published.values().filter_map(Weak::upgrade).collect()
    }

    fn publishes_at(&self, server: ServerId) -> bool {
        self.published_ports()
            .iter()
            .any(|port| port.is_open_at(server))
    }

    /// The flow of what `inner` gave to `way`, and the message as that flow sends it.
    fn admit<'a>(
        &self,
        way: &Arc<dyn Way>,
        inner: SocketAddr,
        message: &Message<'a>,
    ) -> Option<(Arc<Flow>, Message<'a>)> {
        let message = Message {
            kind: match message.kind {
                Kind::Udp if self.is_open(inner) => Kind::Open,
                kind => kind,
            },
            peer: message.peer.clone(),
            device: self.devices.at(inner.ip()),
            ..*message
        };
        let flow = lock(&self.flows).of(Arc::downgrade(way), inner, &message);
        if flow.is_none() {
            self.shared.datagrams.over_limit.add(1);
        }
        Some((flow?, message))
    }

    /// Like [`send`](Self::send), outside the tunnel.
    pub fn send_directly(&self, way: Arc<dyn Way>, inner: SocketAddr, message: &Message<'_>) {
        if let Some((flow, message)) = self.admit(&way, inner, message) {
            self.go_direct(&flow, &message);
        }
    }

    /// Sends what `inner` gave to `way`. Never waits.
    pub fn send(&self, way: &Arc<impl Way + 'static>, inner: SocketAddr, message: &Message<'_>) {
        let port = self.published_at(inner, message);
        if way.is_transparent() && port.is_some_and(|port| port.send(message)) {
            return;
        }
        let way = way.clone() as Arc<dyn Way>;
        let Some((flow, ref message)) = self.admit(&way, inner, message) else {
            return;
        };
        let (mut state, now) = (lock(&flow.state), Instant::now());
        if (state.sent_at.replace(now)).is_none_or(|at| now - at >= MESSAGE_PAUSE) {
            self.shared.tally.small_messages.add(1);
        }
        if matches!(message.peer, Peer::Address(to) if state.was_returned(to)) {
            drop(state);
            return self.go_direct(&flow, message);
        }
        // A lookup is over at once, so it need not wait for the flow's server.
        let server = state
            .server
            .filter(|_| !message.is_lookup() || state.may_be_called);
        let exit = self.routes.borrow().exit(server);
        if let Exit::Tunnel(server, datagram_tunnel) = &exit {
            state.server = Some(*server);
            state.may_be_called |= !flow.is_ping && !message.is_lookup();
            return self.go_through(datagram_tunnel, flow.number, message);
        }
        drop(state);
        let is_blocked = matches!(exit, Exit::Down(WhenDown::Block));
        match exit {
            _ if self.bootstrap.answer(&way, inner, message, is_blocked) => {}
            Exit::Down(WhenDown::Direct) => self.go_direct(&flow, message),
            _ => {
                self.shared.datagrams.no_route.add(1);
                if is_blocked {
                    self.refuse(&flow, message);
                }
            }
        }
    }

    fn go_direct(&self, flow: &Arc<Flow>, message: &Message<'_>) {
        self.devices
            .count_datagram(message.device, true, [message.payload.len(), 0]);
        self.direct.send(flow, message);
    }

    fn go_through(&self, datagram_tunnel: &DatagramTunnel, number: u32, message: &Message<'_>) {
        self.devices
            .count_datagram(message.device, false, [message.payload.len(), 0]);
        datagram_tunnel.send(message.device, number, message.encode());
    }

    fn is_open(&self, inner: SocketAddr) -> bool {
        let open = &self.settings.borrow().open_nat;
        open.iter().any(|range| range.contains(&inner.ip()))
    }

    /// Returns whether the message answers a visitor of a published port, and has been sent as such.
    pub fn answer_visitor(&self, inner: SocketAddr, message: &Message<'_>) -> bool {
        let port = self.published_at(inner, message);
        port.is_some_and(|port| port.is_visited_by(&message.peer) && port.send(message))
    }

    /// The port that leads to `inner`. Of several, the one that the message's destination has visited.
    fn published_at(&self, inner: SocketAddr, message: &Message<'_>) -> Option<Arc<PublishedPort>> {
        let published = lock(&self.published);
        let ports = published.values().filter_map(Weak::upgrade);
        ports
            .filter(|it| it.target == inner && message.kind != Kind::Ping)
            .max_by_key(|it| it.is_visited_by(&message.peer))
    }

    /// Returns whether the server has a datagram tunnel.
    fn send_from_port(
        &self,
        server: ServerId,
        port: u16,
        to: SocketAddr,
        message: &Message<'_>,
    ) -> bool {
        let Exit::Tunnel(used, datagram_tunnel) = self.routes.borrow().exit(Some(server)) else {
            return false;
        };
        if used == server {
            self.go_through(&datagram_tunnel, published_flow(port, to), message);
        }
        used == server
    }

    /// Answers "port unreachable" (RFC 792, RFC 4443 3.1), which a program hears at once.
    fn refuse(&self, flow: &Flow, message: &Message<'_>) {
        if let Peer::Address(to) = message.peer {
            let refusal = message.answered_by(Note::Error(IcmpError::port_unreachable(to.ip())));
            self.answer(flow.number, &refusal, false, &mut Batch::default());
        }
    }

    fn answer_directly(&self, interface: Option<&str>, number: u32, message: &Message<'_>) {
        let flow = lock(&self.flows).numbered(number);
        if flow.is_some_and(|flow| self.direct.settle(&flow, interface, message)) {
            self.answer(number, message, true, &mut Batch::default());
        }
    }

    /// Returns whether anybody still has the flow.
    fn answer(
        &self,
        number: u32,
        message: &Message<'_>,
        is_direct: bool,
        batch: &mut Batch,
    ) -> bool {
        let flow = lock(&self.flows).numbered(number);
        let Some((way, flow)) = flow.and_then(|flow| Some((flow.way.upgrade()?, flow))) else {
            return false;
        };
        let Peer::Address(from) = message.peer else {
            return true;
        };
        match (message.note, message.kind) {
            _ if flow.is_ping != (message.kind == Kind::Ping) => {}
            (Some(_), _) if !way.is_transparent() => {}
            (Some(Note::Returned), _) => self.send_returned(&flow, from, message),
            // The server may not have heard yet that a reload has closed it.
            (None, Kind::Open) if !self.is_open(flow.inner) => {}
            (Some(_), _) => way.answer(flow.inner, from, message, batch),
            (None, _) => {
                self.devices
                    .count_datagram(flow.device, is_direct, [0, message.payload.len()]);
                way.answer(flow.inner, from, message, batch);
            }
        }
        true
    }

    /// A datagram for the server's own address was for no outside port there, and so for one of its
    /// services. Those are reached by the ordinary route, and the server is trusted with no other address.
    fn send_returned(&self, flow: &Arc<Flow>, to: SocketAddr, message: &Message<'_>) {
        if self
            .servers
            .borrow()
            .reports
            .iter()
            .any(|it| it.addresses.contains(&to.ip()))
        {
            lock(&flow.state).note_returned(to);
            let message = Message {
                device: flow.device,
                ..Message::new(message.kind, Peer::Address(to), message.payload)
            };
            self.direct.send(flow, &message);
        }
    }
}

impl Route<'_> {
    /// Carries datagrams for as long as the channel lasts.
    pub async fn carry(&self, opened: Opened<impl Framing>) -> io::Error {
        struct Disconnect<'a>(&'a Route<'a>);
        impl Drop for Disconnect<'_> {
            fn drop(&mut self) {
                self.0.set(None);
            }
        }

        let (switch, datagram_tunnel, _disconnect) =
            (self.switch, &opened.datagram_tunnel, Disconnect(self));
        self.set(Some(datagram_tunnel.clone()));
        let deliver = |number, bytes: &[u8], batch: &mut Batch| {
            let Some(message) = Message::decode(bytes) else {
                return;
            };
            if let Some(port) = published_port(number) {
                let published = lock(&switch.published).get(&port).and_then(Weak::upgrade);
                if let Some(port) = published {
                    let device = switch.devices.at(port.target.ip());
                    switch
                        .devices
                        .count_datagram(device, false, [0, message.payload.len()]);
                    port.take(self.server, &message, batch);
                }
            } else if !switch.answer(number, &message, false, batch) {
                datagram_tunnel.send(Default::default(), number, CLOSE.into());
            }
        };
        opened.run(deliver).await
    }

    /// Whether any flow or published port is at this server.
    pub fn is_used(&self) -> bool {
        lock(&self.switch.flows).any(|flow| flow.server == Some(self.server))
            || self.switch.publishes_at(self.server)
    }

    pub fn is_on_udp(&self) -> bool {
        self.datagram_tunnel()
            .is_some_and(|datagram_tunnel| datagram_tunnel.is_on_udp())
    }

    /// For when the server may have restarted.
    pub fn probe(&self) {
        self.datagram_tunnel()
            .inspect(|datagram_tunnel| datagram_tunnel.probe());
    }

    fn datagram_tunnel(&self) -> Option<Arc<DatagramTunnel>> {
        self.switch
            .routes
            .borrow()
            .datagram_tunnels
            .get(&self.server)?
            .clone()
    }

    fn set(&self, datagram_tunnel: Option<Arc<DatagramTunnel>>) {
        let routes = &self.switch.routes;
        routes.send_modify(|routes| {
            drop(routes.datagram_tunnels.insert(self.server, datagram_tunnel))
        });
    }
}

impl Drop for Route<'_> {
    fn drop(&mut self) {
        let routes = &self.switch.routes;
        routes.send_modify(|routes| drop(routes.datagram_tunnels.remove(&self.server)));
    }
}
