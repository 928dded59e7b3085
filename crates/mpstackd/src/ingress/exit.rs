//! Where the proxies' connections leave: by the tunnel, or as `--when-down` says.

use std::{io, sync::Arc};

use bytes::Bytes;
use tokio::net::TcpStream;
use tracing::{info, warn};

use crate::{
    config::WhenDown,
    datagrams::{Screen, Switch},
    net::{self, Destination, Guard},
    relay::{End, Socket, relay},
    tunnel::{Client, Health, Lease, carry_datagrams, message::Refusal},
};

pub struct Exit {
    pub tunnel: Arc<Client>,
    pub when_down: WhenDown,
    pub datagrams: Arc<Switch>,
    /// A proxy's users must not reach, from inside, what this host offers only to itself.
    guard: Arc<Guard>,
}

/// A connection to a destination.
pub enum Onward {
    Tunnel(Lease),
    Direct(Socket),
}

impl Exit {
    pub fn new(tunnel: Arc<Client>, when_down: WhenDown, datagrams: Arc<Switch>) -> Arc<Self> {
        Arc::new(Self {
            tunnel,
            when_down,
            datagrams,
            guard: Guard::of_own_addresses().into(),
        })
    }

    pub async fn open(&self, to: &Destination) -> Result<Onward, Refusal> {
        match (self.tunnel.open(to).await, self.when_down) {
            (Some(answer), _) => answer.map(Onward::Tunnel),
            (None, WhenDown::Block) => Err(Refusal::Failed),
            (None, WhenDown::Direct) => Box::pin(self.open_directly(to)).await,
        }
    }

    async fn open_directly(&self, to: &Destination) -> Result<Onward, Refusal> {
        let mut addresses = to.resolve().await.map_err(|_| Refusal::UnknownName)?;
        self.guard.screen(&mut addresses)?;
        if addresses.is_empty() {
            return Err(Refusal::NotAllowed);
        }
        let stream = net::connect_tcp(addresses).await?;
        Ok(Onward::Direct(Socket::new(stream)))
    }

    /// Gives datagrams their way out, for ever.
    pub async fn route_datagrams(self: Arc<Self>) {
        let mut servers = self.tunnel.servers();
        let go_direct_when_down = async {
            self.datagrams.wanted().await;
            servers.mark_changed();
            while self.when_down == WhenDown::Direct && servers.changed().await.is_ok() {
                let guard = self.guard.clone();
                let screen: Screen = Arc::new(move |ip| guard.permits(ip));
                let is_down = servers.borrow().active().is_none();
                self.datagrams.set_direct(is_down.then_some(screen));
            }
        };
        let tunnel = carry_datagrams(self.tunnel.clone(), self.datagrams.clone());
        tokio::join!(tunnel, go_direct_when_down, self.datagrams.maintain());
    }

    /// Logs each change in where new connections go.
    pub async fn log_changes(self: Arc<Self>) {
        let mut servers = self.tunnel.servers();
        let mut logged = Some(servers.borrow().reports[0].server.clone());
        while servers.changed().await.is_ok() {
            let servers = servers.borrow();
            let active = servers.active();
            let server = active.map(|report| &report.server);
            if server == logged.as_ref() || active.is_some_and(|it| it.health == Health::Unknown) {
                continue;
            }
            match (server, self.when_down) {
                (Some(server), _) => info!("new connections go through {server}"),
                (None, WhenDown::Block) => warn!("no server answers: new connections fail"),
                (None, WhenDown::Direct) => {
                    warn!("no server answers: new connections go direct, outside the tunnel");
                }
            }
            logged = server.cloned();
        }
    }
}

impl Onward {
    /// Relays between it and a client, starting with what that sent behind its request.
    pub async fn relay(mut self, client: TcpStream, early: Bytes) -> io::Result<()> {
        self.as_mut()
            .queue()
            .extend((!early.is_empty()).then_some(early));
        let mut client = Socket::new(client);
        relay(&mut client, self.as_mut()).await?;
        self.close().await;
        client.close().await;
        Ok(())
    }

    /// For a connection whose two directions have both ended cleanly.
    pub async fn close(self) {
        match self {
            Self::Tunnel(lease) => lease.recycle(),
            Self::Direct(socket) => socket.close().await,
        }
    }
}

impl AsMut<dyn End> for Onward {
    fn as_mut(&mut self) -> &mut (dyn End + 'static) {
        match self {
            Self::Tunnel(lease) => lease.end(),
            Self::Direct(socket) => socket,
        }
    }
}
